"""Tells an enclosing autocast, such as `jit`'s, which ops an inner one has settled.

The mark is a transform on the name stack: derivatives inherit it, and it is no part of a name.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from jax.extend import source_info_util

from mixedprec.ir.program import Op

_MARK = "autocast"


def settling(active: bool = True) -> AbstractContextManager[Any]:
    """A context whose ops no enclosing autocast changes."""
    return source_info_util.transform_name_stack(_MARK) if active else nullcontext()


def is_settled(op: Op) -> bool:
    stack = op.eqn.source_info.name_stack.stack
    return any(entry.name == _MARK and type(entry).__name__ != "Scope" for entry in stack)
