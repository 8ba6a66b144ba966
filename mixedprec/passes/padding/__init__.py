"""Runs a program traced at a padded size so that it computes the one traced at the real size.

Every real array is the leading corner of its padded twin, and the rest of the twin is garbage.
Each rule keeps that true for one kind of op, for all sizes.
"""

from mixedprec.passes.padding.outline import Outline, UnprovableError
from mixedprec.passes.padding.padding_pass import run_padded
from mixedprec.passes.padding.plan import Binding, Plan

__all__ = ["Binding", "Outline", "Plan", "UnprovableError", "run_padded"]
