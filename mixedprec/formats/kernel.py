"""The rounding kernel.

It works on bit patterns, so it sees the subnormals that floating-point arithmetic flushes, and XLA
can't take it for a pair of casts and remove it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.formats.grid import Grid, Layout, Parameter, known, layout_for, to_bits, to_float

ROUNDING_MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic")


def round_bits(
    bits: jax.Array, grid: Grid, rounding: str = "nearest_even", noise: jax.Array | None = None
) -> jax.Array:
    """Rounds the patterns of float32 or float64 values. `noise` is uint32, for "stochastic"."""
    layout = layout_for(bits.dtype)
    magnitude = magnitude_of(bits)
    result = with_sign(round_magnitude(magnitude, bits, grid, rounding, noise), bits, grid)
    if known(grid.keeps_nan) == 1:
        nan = bits
    else:
        # The cast of ml_dtypes gives a zero of the opposite sign.
        zero = (~bits & -(1 << layout.width - 1)) * grid.keeps_negative_zero
        nan = zero if known(grid.keeps_nan) == 0 else jnp.where(grid.keeps_nan == 1, bits, zero)
    return jnp.where(magnitude > layout.inf, nan, result)


def magnitude_of(bits: jax.Array) -> jax.Array:
    return bits & (1 << layout_for(bits.dtype).width - 1) - 1


def with_sign(magnitude: jax.Array, signed: jax.Array, grid: Grid) -> jax.Array:
    """Gives `magnitude` the sign of `signed`, except to a zero that has none."""
    result = magnitude | (signed & -(1 << layout_for(signed.dtype).width - 1))
    if known(grid.keeps_negative_zero) == 1:
        return result
    return jnp.where((magnitude | grid.keeps_negative_zero) == 0, 0, result)


def round_magnitude(
    magnitude: jax.Array, signed: jax.Array, grid: Grid, rounding: str, noise: jax.Array | None
) -> jax.Array:
    """Rounds magnitudes, given the signs of `signed`. The result for NaN means nothing."""
    layout = layout_for(magnitude.dtype)
    outward = signed >= 0 if rounding == "up" else signed < 0 if rounding == "down" else None
    if rounding == "nearest_even" and known(grid.fits_adder):
        rounded = _round_by_adding(magnitude, grid, layout)
    else:
        if noise is not None:
            noise = noise.astype(f"uint{layout.width}") << layout.width - 32
        rounded = _round_by_masking(magnitude, grid, layout, rounding, outward, noise)
        if known(grid.tiny) != 0:
            rises = _rises_to_tiny(magnitude, grid, layout, rounding, outward, noise)
            rounded = jnp.where(magnitude < grid.tiny, jnp.where(rises, grid.tiny, 0), rounded)

    ceiling = grid.ceiling
    if known(grid.negative_ceiling) != 0:
        ceiling = jnp.where(signed < 0, jnp.maximum(grid.negative_ceiling, ceiling), ceiling)
    if known(grid.overflowed) == 0:
        return jnp.minimum(rounded, ceiling)
    overflowed: Parameter = grid.overflowed
    if known(overflowed) is None:
        overflowed = jnp.where(overflowed == 0, ceiling, overflowed)
    if rounding in ("toward_zero", "odd", "up", "down"):
        # Rounding inwards never takes a finite value out of range.
        escapes = magnitude == layout.inf
        escapes = escapes if outward is None else escapes | outward
        overflowed = jnp.where(escapes, overflowed, ceiling)
    return jnp.where(rounded > grid.limit, overflowed, rounded)


def _round_by_adding(magnitude: jax.Array, grid: Grid, layout: Layout) -> jax.Array:
    """Ties to even in half the steps: adds and removes a power of two whose last bit is a step."""
    capped = jnp.minimum(magnitude, (grid.limit & layout.inf) + 2 * layout.one)
    finest = (grid.step_exponent + layout.mantissa_bits) * layout.one
    power = to_float(jnp.maximum((capped & layout.inf) + grid.dropped * layout.one, finest))
    return to_bits((to_float(capped) + power) - power)


def _round_by_masking(
    magnitude: jax.Array,
    grid: Grid,
    layout: Layout,
    rounding: str,
    outward: jax.Array | None,
    noise: jax.Array | None,
) -> jax.Array:
    """Adds what the mode asks for and clears the dropped bits. A carry moves into the exponent."""
    shift = _dropped_bits(magnitude, grid, layout)
    mask = (1 << shift) - 1
    increment: Parameter
    if noise is not None:
        increment = (noise >> jnp.asarray(layout.width - shift, noise.dtype)).astype(
            layout.int_dtype
        )
    elif outward is not None:
        increment = jnp.where(outward, mask, 0)
    elif rounding == "toward_zero":
        return magnitude & ~mask
    elif rounding == "nearest_away":
        increment = (1 << shift) >> 1
    elif rounding == "nearest_even":
        increment = (mask + _last_kept_bit(magnitude, shift, grid, layout)) >> 1
    else:
        increment = mask & (_last_kept_bit(magnitude, shift, grid, layout) - 1)
    return (magnitude + increment) & ~mask


def _dropped_bits(magnitude: jax.Array, grid: Grid, layout: Layout) -> Parameter:
    """How many low bits of each pattern lie below the format's step there."""
    dropped, step_exponent = known(grid.dropped), known(grid.step_exponent)
    if None not in (dropped, step_exponent) and (
        grid.step_exponent + layout.mantissa_bits - 1 == grid.dropped
    ):
        return max(0, int(grid.dropped))  # It turns subnormal just where the carrier does.
    exponent = magnitude >> layout.mantissa_bits
    if not known(grid.tiny) or grid.tiny < layout.one:
        exponent = jnp.maximum(exponent, 1)
    least = grid.dropped
    if known(grid.below_normals) != 0:
        least = jnp.maximum(least - _leading_mantissa_zeros(magnitude, layout), 0)
    elif dropped is None or dropped < 0:
        least = jnp.maximum(least, 0)
    return jnp.maximum(grid.step_exponent + layout.mantissa_bits - exponent, least)


def _leading_mantissa_zeros(magnitude: jax.Array, layout: Layout) -> jax.Array:
    """How many binades below the carrier's smallest normal a magnitude lies."""
    return jnp.maximum(lax.clz(magnitude) - (layout.width - 1 - layout.mantissa_bits), 0)


def _last_kept_bit(magnitude: jax.Array, shift: Parameter, grid: Grid, layout: Layout) -> jax.Array:
    """Whether the format's code for the value just below is odd."""
    # When no mantissa bit is kept, codes count binades, starting from the finest step's.
    flip = (~grid.step_exponent & 1) * layout.one
    bit = ((magnitude if known(flip) == 0 else magnitude ^ flip) >> shift) & 1
    if known(grid.below_normals) != 0 and known(grid.dropped) in (None, layout.mantissa_bits):
        code = 2 - _leading_mantissa_zeros(magnitude, layout) - grid.step_exponent
        counts_binades = (magnitude < layout.one) & (grid.dropped == layout.mantissa_bits)
        bit = jnp.where(counts_binades, jnp.maximum(code, 0) & 1, bit)
    return bit


def _rises_to_tiny(
    magnitude: jax.Array,
    grid: Grid,
    layout: Layout,
    rounding: str,
    outward: jax.Array | None,
    noise: jax.Array | None,
) -> jax.Array | bool:
    """Whether a magnitude below the smallest positive value goes to it, and not to zero."""
    if noise is not None:
        exponent = jnp.maximum(magnitude >> layout.mantissa_bits, 1)
        significand = (magnitude - (exponent - 1) * layout.one).astype(noise.dtype)
        # magnitude / tiny, as a binary fraction that fills the word.
        left = exponent + (layout.width - layout.mantissa_bits - grid.tiny_exponent)
        share = significand << jnp.maximum(left, 0).astype(noise.dtype)
        return noise < share >> jnp.maximum(-left, 0).astype(noise.dtype)
    if outward is not None:
        return outward & (magnitude > 0)
    if rounding == "nearest_even":
        return magnitude > grid.half_tiny
    if rounding == "nearest_away":
        return magnitude >= grid.half_tiny
    return rounding == "odd" and magnitude > 0
