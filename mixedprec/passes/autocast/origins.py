"""Where each value comes from: the forward half of autocast's analysis."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mixedprec.ir.compat import Value
from mixedprec.ir.program import Op, holds_floats
from mixedprec.passes.autocast.tables import MOVES, SCRAMBLES

_EXACT_IN_BFLOAT16 = 256
_LARGEST_POSITION_TABLE = 2**20


class Origin(enum.IntEnum):
    """A value takes the highest origin among those that it is computed from."""

    CONSTANT = 0  # Also scalars, integers and masks.
    POSITION = 1  # Whole numbers in a float array, and arithmetic on nothing else.
    DATA = 2  # Arguments and weights.
    ACTIVATION = 3  # Computed from a narrow matmul.
    GRADIENT = 4


def of_argument(atom: Any) -> Origin:
    return Origin.DATA if holds_floats(atom) and atom.aval.ndim else Origin.CONSTANT


def of_constant(atom: Any, value: Value) -> Origin:
    """The origin of an array that the function closes over."""
    origin = of_argument(atom)
    if origin is Origin.CONSTANT or isinstance(value, jax.core.Tracer):
        return origin
    readable = getattr(value, "is_fully_addressable", True) and atom.aval.dtype == jnp.float32
    if readable and 0 < atom.aval.size <= _LARGEST_POSITION_TABLE:
        array = np.asarray(value)
        if _EXACT_IN_BFLOAT16 < array.max() < np.inf and (array == array.round()).all():
            return Origin.POSITION
    return origin


def of_result(op: Op, result: Any, operands: Sequence[Origin]) -> Origin:
    """The origin of a result of an op that is neither a call nor a narrow matmul."""
    if not holds_floats(result):
        return Origin.CONSTANT
    origin = max(operands, default=Origin.CONSTANT)
    if op.scope.backward:
        return origin if op.primitive in MOVES else Origin.GRADIENT
    if not result.aval.ndim:
        return Origin.CONSTANT
    if op.primitive == "iota" or (op.primitive == "convert_element_type" and _counts(op)):
        return Origin.POSITION
    if op.primitive in SCRAMBLES or not operands:
        origin = max(origin, Origin.DATA)
    if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in op.eqn.invars):
        origin = Origin.DATA
    return min(origin, Origin.ACTIVATION)


def _counts(conversion: Op) -> bool:
    """Whether it reads integers too wide to be pixels or quantised weights."""
    dtype = conversion.eqn.invars[0].aval.dtype
    return bool(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize > 1)
