"""What a number format is, and the rounding kernels. Arrays in, arrays out."""

from mixedprec.formats.carrier import is_float
from mixedprec.formats.equation import ROUNDING_NAME
from mixedprec.formats.format import Format
from mixedprec.formats.kernel import ROUNDING_MODES
from mixedprec.formats.noise import fold_seed, seed_from_key
from mixedprec.formats.rounder import Rounder, round_selected
from mixedprec.formats.single import round_to
from mixedprec.formats.spelling import nearest_names

__all__ = [
    "ROUNDING_MODES",
    "ROUNDING_NAME",
    "Format",
    "Rounder",
    "fold_seed",
    "is_float",
    "nearest_names",
    "round_selected",
    "round_to",
    "seed_from_key",
]
