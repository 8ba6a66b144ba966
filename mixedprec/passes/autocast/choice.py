"""Which type one matmul runs in, and why."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.ir.operands import contracted_axes
from mixedprec.ir.program import Op
from mixedprec.passes.autocast.operands import INT8_MAX
from mixedprec.passes.autocast.origins import Origin
from mixedprec.runtime import Plan, Type

# Below this many rows, columns or terms, finding fp8's scales costs more than fp8 saves.
LARGE = 1024
_MOST_INT8_TERMS = 2**31 // INT8_MAX**2
_CASTABLE = (jnp.float32, jnp.bfloat16, jnp.float16)
_LINALG_FILE = re.compile(r"[/\\]jax[/\\]_src[/\\].*linalg")
_PLAIN_LINALG = frozenset(["matmul", "vecdot", "tensordot", "multi_dot"])


class Choice(NamedTuple):
    """`type` is None if the op stays as written. `gradient` is the position of such an operand."""

    reason: str
    type: Type | None = None
    derivative_type: Type = Type.BF16
    gradient: int | None = None


def choose(op: Op, origins: Sequence[Origin], plan: Plan) -> Choice:
    """The choice for a matmul that `keep` does not name."""
    if plan.type is Type.FP32:
        return Choice("the plan is float32")
    if reason := _exemption(op, origins):
        return Choice(reason)
    is_dot = op.primitive == "dot_general"
    type: Type = plan.type
    reason = "convolution" if "conv" in op.primitive else "matmul"
    if plan.small_matmul_type and not (is_dot and min(_sizes(op)) >= LARGE):
        type, reason = plan.small_matmul_type, f"small {reason}"
    if type.bytes == 1 and (obstacle := _needs_16_bits(op, type)):
        type, reason = Type.BF16, obstacle
    if type is not Type.BF16 and _has_partial_sums(op):
        type, reason = Type.BF16, "reduced or unreduced sharding takes no scale"
    if all(atom.aval.dtype.itemsize <= type.bytes for atom in op.eqn.invars[:2]):
        return Choice("already narrow")
    derivative_type = type if type is Type.FP16 or (type is Type.FP8 and is_dot) else Type.BF16
    if not op.scope.backward:
        return Choice(reason, type, derivative_type)
    gradient = int(origins[0] < origins[1] == Origin.GRADIENT)
    return Choice(f"{reason} of gradients", derivative_type, derivative_type, gradient)


def _exemption(op: Op, origins: Sequence[Origin]) -> str | None:
    operands = [atom.aval.dtype for atom in op.eqn.invars[:2]]
    # Pixels, masks and quantised weights count as the floats that they are multiplied with.
    operands = [dtype for dtype in operands if not _is_byte(dtype)] or operands
    for dtype in (*operands, op.eqn.outvars[0].aval.dtype):
        if dtype not in _CASTABLE:
            return f"{dtype.name} is left alone"
    precision = op.eqn.params["precision"]
    for asked in precision if isinstance(precision, tuple) else (precision,):
        if asked not in (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT):
            return f"asks for precision {getattr(asked, 'name', asked)}"
    if Origin.POSITION in origins[:2]:
        return "position arithmetic"
    if op.primitive == "dot_general" and not op.scope.backward and _terms(op) == 1:
        return "outer product"  # Sums nothing, so gains nothing; rotary angles are made so.
    if op.primitive == "dot_general" and _is_reduction(op, origins):
        return "inner product"
    if _is_in_linalg(op):
        return "linear algebra"
    return None


def _is_byte(dtype: Any) -> bool:
    return bool(dtype.itemsize == 1 and not jnp.issubdtype(dtype, jnp.floating))


def _is_reduction(dot: Op, origins: Sequence[Origin]) -> bool:
    """Whether a dot is a loss or a norm that is written as one, or the derivative of that.

    It is no work for a matrix unit, and log-probabilities may hold a mask's large constant.
    """
    summed, batch = dot.eqn.params["dimension_numbers"]
    left, right = dot.eqn.invars
    is_vector = [atom.aval.ndim == len(summed[0]) + len(batch[0]) for atom in (left, right)]
    if dot.scope.backward:
        return not summed[0] and any(is_vector) and Origin.DATA not in origins
    return all(is_vector) and (left is right or max(origins) >= Origin.ACTIVATION)


def _has_partial_sums(op: Op) -> bool:
    specs = [atom.aval.sharding.spec for atom in (*op.eqn.invars, *op.eqn.outvars)]
    return any(spec.reduced or spec.unreduced for spec in specs)


def _is_in_linalg(op: Op) -> bool:
    traceback = op.eqn.source_info.traceback
    frames = traceback.frames if traceback else ()
    names = {frame.function_name for frame in frames if _LINALG_FILE.search(frame.file_name)}
    return bool(names - _PLAIN_LINALG)


def _needs_16_bits(op: Op, type: Type) -> str | None:
    if op.primitive == "ragged_dot_general" or op.eqn.params.get("batch_group_count", 1) > 1:
        return "has no 8-bit form"
    if type is Type.INT8 and _terms(op) > _MOST_INT8_TERMS:
        return "could overflow int32"
    return None


def _count(lengths: Iterable[Any]) -> float:
    """Their product. Under `jax.export` a length may be symbolic, and so have no bound."""
    product = math.prod(lengths)
    return math.inf if jax.export.is_symbolic_dim(product) else float(product)


def _terms(op: Op) -> float:
    shape = op.eqn.invars[1].aval.shape
    return _count(shape[axis] for axis in contracted_axes(op, 1) or ())


def _sizes(dot: Op) -> list[float]:
    """The rows, columns and terms of each matrix product in a dot."""
    summed, batch = dot.eqn.params["dimension_numbers"]
    free = [
        _count(n for axis, n in enumerate(atom.aval.shape) if axis not in (*gone, *shared))
        for atom, gone, shared in zip(dot.eqn.invars, summed, batch, strict=True)
    ]
    return [*free, _terms(dot)]
