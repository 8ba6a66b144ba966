"""Padding rules for indexed reads and writes: bounds are the real ones, and padding is dropped."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.ir.compat import Value
from mixedprec.passes.padding.plan import Dims, Size
from mixedprec.passes.padding.step import Step, extended, identity_of, require, rule, varies

_Mode = lax.GatherScatterMode


def _widened(indices: Value) -> Value:
    """Indices in a type that can hold any padded length."""
    indices = jnp.asarray(indices)
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def _last_start(step: Step, size: Size, window: Size, dtype: Any) -> Value:
    return lax.convert_element_type(step.real(size) - step.real(window), dtype)


def _overhang(dims: Dims, windows: Dims) -> list[int]:
    """How far a padded window can stick out of the padded array, from a real start."""
    return [w.padded * (w.varies and w != size) for size, w in zip(dims, windows, strict=True)]


def _clamped_starts(step: Step, starts: Sequence[Value], windows: Dims) -> list[Value]:
    clamped = []
    for start, size, window in zip(map(_widened, starts), step.ins[0], windows, strict=True):
        last = _last_start(step, size, window, start.dtype)
        clamped.append(lax.clamp(lax.full_like(last, 0), start, last))
    return clamped


@rule("dynamic_slice")
def _dynamic_slice(step: Step) -> list[Value]:
    (x, *starts), windows = step.args, step.outs[0]
    x = extended(x, _overhang(step.ins[0], windows))
    return step.bind([x, *_clamped_starts(step, starts, windows)])


@rule("dynamic_update_slice")
def _dynamic_update_slice(step: Step) -> list[Value]:
    (x, update, *starts), windows = step.args, step.ins[1]
    starts, overhang = _clamped_starts(step, starts, windows), _overhang(step.ins[0], windows)
    if not any(overhang):
        return step.bind([x, update, *starts])
    wide = extended(x, overhang)
    inside = step.is_real(windows, range(len(windows)))
    update = lax.select(inside, update, lax.dynamic_slice(wide, starts, update.shape))
    return [_corner(step.bind([wide, update, *starts])[0], x.shape)]


def _corner(x: Value, shape: tuple[int, ...]) -> Value:
    return lax.slice(x, [0] * len(shape), shape)


def _bounded(step: Step, axes: Sequence[int], windows: Dims, drop: bool) -> Value:
    """The index operand, with the real bounds enforced by clamping or by pointing far outside."""
    require(not step.ins[1][-1].varies, "has index vectors of a padded length")
    indices = _widened(step.args[1])
    if not axes:
        return indices
    lasts = [_last_start(step, step.ins[0][axis], windows[axis], indices.dtype) for axis in axes]
    last = jnp.broadcast_to(jnp.stack(lasts), indices.shape)
    if drop:
        return lax.select(indices > last, _outside(indices), indices)
    return lax.clamp(lax.full_like(last, 0), indices, last)


def _outside(indices: Value) -> Value:
    return lax.full_like(indices, np.iinfo(np.int32).max)


def _drops(step: Step) -> bool:
    mode = step.params["mode"]
    require(mode in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS), f"has mode {mode}")
    # Out of bounds despite a promise, XLA clamps a gather and drops a scatter.
    return mode is _Mode.FILL_OR_DROP or (mode is not _Mode.CLIP and step.op.primitive != "gather")


@rule("gather")
def _gather(step: Step) -> list[Value]:
    axes, windows = step.params["dimension_numbers"].start_index_map, step.sized
    x, indices = step.args
    if varies(size for axis in axes for size in (step.ins[0][axis], windows[axis])):
        indices = _bounded(step, axes, windows, _drops(step))
        overhang = _overhang(step.ins[0], windows)
        x = extended(x, [extra * (axis in axes) for axis, extra in enumerate(overhang)])
    return step.bind([x, indices], indices_are_sorted=False, unique_indices=False)


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(step: Step) -> list[Value]:
    numbers, (x, _, updates) = step.params["dimension_numbers"], step.args
    axes, dims = numbers.scatter_dims_to_operand_dims, step.ins[0]
    window_sizes = iter(step.ins[2][axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = tuple(Size(1) if axis in single else next(window_sizes) for axis in range(len(dims)))

    indices = _bounded(step, axes, windows, _drops(step))
    rows = step.is_real(step.ins[1], range(len(step.ins[1]) - 1))
    if rows is not None:
        require(axes, "repeats an update as often as the padded size says")
        indices = lax.select(rows, indices, _outside(indices))

    def scatter(target: Value, updates: Value) -> Value:
        options = {"mode": _Mode.FILL_OR_DROP, "indices_are_sorted": False, "unique_indices": False}
        wide = step.bind([extended(target, overhang), indices, updates], **options)[0]
        return _corner(wide, x.shape) if any(overhang) else wide

    overhang, operation = _overhang(dims, windows), step.op.primitive.removeprefix("scatter-")
    if not any(overhang):
        return [scatter(x, updates)]
    # The padding of each window lands on real elements, and must leave them as they are.
    if operation != "scatter":
        identity = identity_of(operation, step.dtype())
        return [scatter(x, step.masked(2, numbers.update_window_dims, identity))]
    is_set = step.params["update_jaxpr"] is None
    may_overlap = len(step.ins[1]) > 1 and any(overhang[axis] for axis in axes)
    require(is_set and not may_overlap, "writes windows of a padded length that may overlap")
    inside = step.is_real(step.ins[2], numbers.update_window_dims)
    return [lax.select(scatter(jnp.zeros(x.shape, bool), inside), scatter(x, updates), x)]
