"""Rounding under a shared scale: per tensor, per channel or per block.

Scales come from finite values alone, and inf and NaN pass through unchanged.
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.formats.format import BlockScale, Format
from mixedprec.formats.grid import Grid, Parameter, grid_for, known, layout_for, to_bits, to_float
from mixedprec.formats.kernel import magnitude_of, round_bits, round_magnitude, with_sign

Scaling = Literal["tensor", "channel"] | int

# Where a format's largest value is put under a free scale. Any exponent gives the same results, as
# long as the values and the scale stay inside float32.
TOP_EXPONENT = 32
_E8M0_LIMIT = 127
# XLA's CPU backend fuses and vectorises a reduction up to this length. For a longer one it copies
# the operand and runs a scalar loop.
_FUSED_RUN = 32
_E4M3 = Format("float8_e4m3fn")


def count_scales(shape: tuple[int, ...], axes: tuple[int, ...], scaling: Scaling) -> int:
    if scaling == "tensor":
        return 1
    if isinstance(scaling, str) or not axes:
        return math.prod(length for axis, length in enumerate(shape) if axis not in axes)
    return math.prod(-(-n // scaling) if axis == axes[-1] else n for axis, n in enumerate(shape))


def round_scaled(
    bits: jax.Array,
    grid: Grid,
    rounding: str,
    scaling: Scaling,
    block_scale: BlockScale | None,
    axes: tuple[int, ...],
    noise: Callable[[tuple[int, ...]], jax.Array] | None,
) -> jax.Array:
    """Rounds the patterns of a non-empty array. `noise` gives random words for a shape."""

    def round_groups(bits: jax.Array, over: tuple[int, ...], words: jax.Array | None) -> jax.Array:
        magnitude = magnitude_of(bits)
        finite = magnitude < layout_for(bits.dtype).inf
        if block_scale == "e8m0":
            moved = _microscaled(grid, _finite_peak_exponent(magnitude, over))
            rounded = round_magnitude(magnitude, bits, moved, rounding, words)
        else:
            peak = _finite_peak(magnitude, over)
            peak = _two_level(peak) if block_scale == "e4m3" else peak
            rounded = _round_under_peak(bits, peak, grid, rounding, words)
        return jnp.where(finite, with_sign(rounded, bits, grid), bits)

    if isinstance(scaling, str) or not axes:
        over = tuple(range(bits.ndim)) if scaling == "tensor" else axes
        return round_groups(bits, over, noise(bits.shape) if noise else None)

    axis, length = axes[-1], bits.shape[axes[-1]]
    size = min(scaling, length)
    if ragged := -length % size:
        bits = jnp.pad(bits, [(0, ragged * (other == axis)) for other in range(bits.ndim)])
    blocked = (*bits.shape[:axis], -1, size, *bits.shape[axis + 1 :])
    words = noise(bits.shape).reshape(blocked) if noise else None
    rounded = round_groups(bits.reshape(blocked), (axis + 1,), words).reshape(bits.shape)
    return lax.slice_in_dim(rounded, 0, length, axis=axis) if ragged else rounded


def _finite_peak(magnitude: jax.Array, over: tuple[int, ...]) -> jax.Array:
    """The largest finite magnitude over some axes, which are kept; 0 if there is none."""
    layout = layout_for(magnitude.dtype)

    def peak(lifted: jax.Array, axes: tuple[int, ...], keepdims: bool) -> jax.Array:
        return jnp.maximum(lifted.max(axes, keepdims=keepdims), layout.one) - layout.one

    lifted = magnitude + layout.one  # inf and NaN wrap around to negative numbers.
    last = magnitude.ndim - 1
    if last in over and lifted.shape[last] > _FUSED_RUN and lifted.shape[last] % _FUSED_RUN == 0:
        folded = lifted.reshape(*lifted.shape[:-1], _FUSED_RUN, -1)
        return peak(folded, (last,), False).max(over, keepdims=True)
    return peak(lifted, over, True)


def _finite_peak_exponent(magnitude: jax.Array, over: tuple[int, ...]) -> jax.Array:
    """The exponent field of `_finite_peak`. In a narrow type, a block is one vector to reduce."""
    layout = layout_for(magnitude.dtype)
    # The field of inf and NaN wraps around to 0.
    lifted = ((magnitude >> layout.mantissa_bits) + 1) & (layout.inf >> layout.mantissa_bits)
    peak = lifted.astype(f"uint{layout.width // 4}").max(over, keepdims=True)
    return peak.astype(layout.int_dtype) - 1


def _microscaled(grid: Grid, peak_exponent: jax.Array) -> Grid:
    """The OCP rule: the scale is 2^(floor(log2(peak)) - the format's largest exponent).

    The grid moves and the values stay, which is exact even among the carrier's subnormals.
    """
    layout = layout_for(peak_exponent.dtype)
    power = peak_exponent - (grid.ceiling >> layout.mantissa_bits)
    power = jnp.minimum(jnp.maximum(power, -_E8M0_LIMIT), _E8M0_LIMIT)

    def moved(pattern: Parameter) -> jax.Array:
        result = pattern + power * layout.one
        return jnp.where(result < layout.one, (result + layout.one) >> 1, result)

    step_exponent = grid.step_exponent + power
    tiny = jnp.where(step_exponent > 1, step_exponent * layout.one, 0)
    negative_ceiling = grid.negative_ceiling
    if known(negative_ceiling) != 0:
        bottom = moved(negative_ceiling)
        negative_ceiling = jnp.where((negative_ceiling != 0) & (bottom < layout.inf), bottom, 0)
    return grid._replace(
        step_exponent=step_exponent,
        tiny=tiny,
        half_tiny=tiny - layout.one,
        tiny_exponent=step_exponent,
        ceiling=moved(grid.ceiling),
        negative_ceiling=negative_ceiling,
        below_normals=int(layout.bias <= _E8M0_LIMIT),
        fits_adder=0,
    )


def _unit_powers(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two that brings `peak` near 1, and its inverse, so that no scale overflows."""
    layout = layout_for(peak.dtype)
    power = jnp.minimum(jnp.maximum(peak & layout.inf, layout.one), layout.inf - 2 * layout.one)
    return to_float(layout.inf - layout.one - power), to_float(power)


def _divide(dividend: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A correctly rounded quotient of non-negative values, with 0 / 0 = 0.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which moves ties. It
    can't when the divisor depends on the dividend.
    """
    return dividend / jnp.where(dividend > 0, divisor, 1)


def _two_level(peak: jax.Array) -> jax.Array:
    """NVFP4's block peaks: a float8_e4m3fn multiple of one unit for the whole tensor."""
    tensor_peak = jnp.max(peak)
    down, up = _unit_powers(tensor_peak)
    unit = _divide(to_float(tensor_peak) * down, _E4M3.max)
    multiple = to_bits(_divide(to_float(peak) * down, unit))
    multiple = to_float(round_bits(multiple, grid_for(_E4M3, unit.dtype, saturate=True)))
    rounded = to_bits(jnp.maximum(multiple, _E4M3.smallest_subnormal) * unit)
    return jnp.where(multiple == _E4M3.max, tensor_peak, to_bits(to_float(rounded) * up))


def _round_under_peak(
    bits: jax.Array, peak: jax.Array, grid: Grid, rounding: str, noise: jax.Array | None
) -> jax.Array:
    """Magnitudes of round(x / scale) * scale, where the scale takes `peak` to the format's max."""
    layout = layout_for(bits.dtype)
    magnitude = jnp.minimum(magnitude_of(bits), peak)
    down, up = _unit_powers(peak)
    scale = _divide(to_float(peak) * down, to_float(jnp.asarray(grid.ceiling, layout.int_dtype)))
    scaled = to_bits(_divide(to_float(magnitude) * down, scale))
    # The scale is inexact, and that must not move the peak, going in or coming out.
    scaled = jnp.where(magnitude >= jnp.maximum(peak, 1), grid.ceiling, scaled)
    rounded = round_magnitude(scaled, bits, grid, rounding, noise)
    restored = jnp.minimum(to_bits(to_float(rounded) * scale * up), peak)
    return jnp.where(rounded == grid.ceiling, peak, restored)
