"""Padding rules for ops that move elements: the real ones must end up in the leading corner."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.ir.compat import Value
from mixedprec.passes.padding.plan import Dims, Size
from mixedprec.passes.padding.step import Step, positions, require, rule, take, varies


@rule("transpose squeeze stack unstack iota empty optimization_barrier")
def _keeps_corner(step: Step) -> list[Value]:
    return step.bind()


@rule("device_put")
def _device_put(step: Step) -> list[Value]:
    require(all(device is None for device in step.params["devices"]), "places a padded array")
    return step.bind()


@rule("broadcast_in_dim")
def _broadcast(step: Step) -> list[Value]:
    for size, axis in zip(step.ins[0], step.params["broadcast_dimensions"], strict=True):
        require(size in (step.outs[0][axis], Size(1)), "broadcasts an axis whose length is 1")
    return step.bind()


@rule("reshape")
def _reshape(step: Step) -> list[Value]:
    x, dims, order = step.args[0], step.ins[0], step.params["dimensions"]
    if order is not None:
        x, dims = lax.transpose(x, order), tuple(dims[axis] for axis in order)
    return [reshaped(step, x, dims, step.outs[0])]


def reshaped(step: Step, x: Value, old: Dims, new: Dims) -> Value:
    shape = _padded(new)
    if 0 in shape:
        return lax.reshape(x, shape)
    groups = list(_groups(old, new))
    # The real sizes of the other groups cancel, so the span between these has one real size.
    moving = [i for i, (a, b) in enumerate(groups) if a != b and varies((*a, *b))]
    if not moving:
        return lax.reshape(x, shape)
    span = groups[moving[0] : moving[-1] + 1]
    source, target = (tuple(size for group in span for size in group[side]) for side in (0, 1))
    if not varies((*source[1:], *target[1:])):
        return lax.reshape(x, shape)  # Only the slowest axis is padded, so the padding stays last.

    flat = _flat_positions(step, target)
    index, stride = lax.full_like(flat, 0), 1
    for size in reversed(source):
        index += lax.rem(flat, step.real(size)) * stride
        flat, stride = lax.div(flat, step.real(size)), stride * size.padded
    before = math.prod(size.padded for group in groups[: moving[0]] for size in group[0])
    rows = lax.reshape(x, (before, stride, x.size // (before * stride)))
    return lax.reshape(take(rows, index.ravel(), 1), shape)


def _padded(dims: Dims) -> tuple[int, ...]:
    return tuple(size.padded for size in dims)


def _groups(old: Dims, new: Dims) -> Iterator[tuple[Dims, Dims]]:
    """The shortest runs of old and of new axes that hold the same padded elements."""
    sides = [[size for size in dims if size != Size(1)] for dims in (old, new)]
    while sides[0]:
        runs: list[Dims] = [(side.pop(0),) for side in sides]
        while (excess := math.prod(_padded(runs[0])) - math.prod(_padded(runs[1]))) != 0:
            runs[excess > 0] += (sides[excess > 0].pop(0),)
        yield runs[0], runs[1]


@rule("random_bits random_split")
def _random(step: Step) -> list[Value]:
    # Only this generator makes an element's bits a function of its key and its flat position.
    partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    is_threefry = (
        step.dtype() == jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype
    )
    require(is_threefry and partitionable, "draws bits that depend on the array's shape")
    keys, drawn = step.ins[0], step.outs[0][len(step.ins[0]) :]
    if not varies(drawn[1:]):
        return step.bind()
    count = math.prod(_padded(drawn))
    (flat,) = step.bind(shape=(count,))
    index = _flat_positions(step, drawn)
    return [lax.reshape(take(flat, index.ravel(), len(keys)), _padded(step.outs[0]))]


def _flat_positions(step: Step, dims: Dims) -> Value:
    """For each element of a padded array, its position in the flattened real one."""
    flat = lax.full(_padded(dims), np.int32(0))
    for axis, size in enumerate(dims):
        flat = flat * step.real(size) + lax.broadcasted_iota(np.int32, flat.shape, axis)
    return flat


@rule("rev")
def _reverse(step: Step) -> list[Value]:
    x, dims, axes = step.args[0], step.ins[0], step.params["dimensions"]
    for axis in axes:
        if dims[axis].varies:
            x = take(x, step.real(dims[axis]) - 1 - positions(dims[axis].padded), axis)
    return step.bind([x], dimensions=tuple(axis for axis in axes if not dims[axis].varies))


@rule("tile")
def _tile(step: Step) -> list[Value]:
    x, reps = step.args[0], list(step.params["reps"])
    for axis, (size, result) in enumerate(zip(step.ins[0], step.outs[0], strict=True)):
        if size.varies and size != result:
            x, reps[axis] = take(x, lax.rem(positions(result.padded), step.real(size)), axis), 1
    return step.bind([x], reps=tuple(reps))


@rule("slice")
def _slice(step: Step) -> list[Value]:
    x, params = step.args[0], step.params
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    strides = list(params["strides"] or [1] * len(starts))
    for axis, start in enumerate(step.sized):
        if start.varies:
            length = step.outs[0][axis].padded
            x = take(x, step.real(start) + positions(length) * int(strides[axis]), axis)
            starts[axis], limits[axis], strides[axis] = 0, length, 1
    return [lax.slice(x, starts, limits, strides)]


@rule("concatenate")
def _concatenate(step: Step) -> list[Value]:
    axis, (joined,) = step.params["dimension"], step.bind()
    parts, offset, shifted = [dims[axis] for dims in step.ins], np.int32(0), False
    for x, size in zip(step.args, parts, strict=True):
        if shifted:  # Each part overwrites the padding of the one before it.
            joined = lax.dynamic_update_slice_in_dim(joined, jnp.asarray(x), offset, axis)
        offset, shifted = offset + step.real(size), shifted or size.varies
    return [joined]


@rule("split")
def _split(step: Step) -> list[Value]:
    axis, offset, parts = step.params["axis"], np.int32(0), []
    for dims in step.outs:
        parts.append(lax.dynamic_slice_in_dim(step.args[0], offset, dims[axis].padded, axis))
        offset = offset + step.real(dims[axis])
    return parts


@rule("pad")
def _pad(step: Step) -> list[Value]:
    fill, config = step.args[1], list(step.params["padding_config"])
    require(not varies(step.sized[2::3]), "spaces its elements by the size")
    touched = [
        axis
        for axis, amounts in enumerate(config)
        if any(amounts) or varies(step.sized[3 * axis : 3 * axis + 3])
    ]
    x = step.masked(0, touched, fill)
    for axis, before in enumerate(step.sized[::3]):
        if before.varies:
            size, length = step.ins[0][axis], step.outs[0][axis].padded
            x = padded_along(step, x, axis, size, before, config[axis][2] + 1, length, fill)
            config[axis] = (0, 0, 0)
    return step.bind([x, fill], padding_config=tuple(config))


def padded_along(
    step: Step,
    x: Value,
    axis: int,
    size: Size,
    before: Size,
    spacing: int,
    length: int,
    fill: Value,
) -> Value:
    """`x` spaced out along an axis, after a number of `fill`s that is known only at run time."""
    place, spacing32 = positions(length) - step.real(before), np.int32(spacing)
    index = lax.div(place, spacing32)
    is_element = (place >= 0) & (lax.rem(place, spacing32) == 0) & (index < step.real(size))
    taken = take(x, index, axis)
    inside = lax.broadcast_in_dim(is_element, taken.shape, (axis,))
    return lax.select(inside, taken, lax.full_like(taken, fill))
