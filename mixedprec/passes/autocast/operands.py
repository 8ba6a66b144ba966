"""Narrow copies of a matmul's operands, each with the scale that undoes it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from mixedprec.ir.compat import Value

INT8_MAX = 127
_MANTISSA_BITS, _BIAS = 23, 127


def cast(x: Value, dtype: Any) -> Value:
    """`x` in a type; the very same value if it has that type already."""
    return x if jnp.result_type(x) == dtype else lax.convert_element_type(x, dtype)


def per_tensor(x: Value, dtype: Any) -> tuple[Value, Value | None]:
    """`x` in a float type, scaled into its range if that is shorter than float32's.

    The scale is a power of two, so it changes no digit. Infinities and NaNs don't affect it.
    """
    binades = jnp.finfo(dtype).maxexp
    if binades > _BIAS or jnp.result_type(x) == dtype:
        return cast(x, dtype), None
    x = cast(x, jnp.float32)
    largest = jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0), initial=0)
    exponent = lax.bitcast_convert_type(largest, jnp.int32) >> _MANTISSA_BITS
    # The largest value lands one binade under the top, so that rounding up can't overflow.
    exponent = jnp.maximum(exponent - (binades - 2), 1)
    return cast(x * _power_of_two(2 * _BIAS - exponent), dtype), _power_of_two(exponent)


def _power_of_two(biased_exponent: Value) -> Value:
    return lax.bitcast_convert_type(biased_exponent << _MANTISSA_BITS, jnp.float32)


def per_channel(x: Value, summed: Sequence[int]) -> tuple[Value, Value]:
    """`x` in int8, with a scale for each position on the axes that are not summed over.

    A channel that holds an infinity or a NaN gets a scale that is not finite either.
    """
    x, summed = cast(x, jnp.float32), tuple(summed)
    scale = jnp.max(jnp.abs(x), summed, initial=0) / INT8_MAX
    divisor = jnp.expand_dims(jnp.where(scale > 0, scale, 1), summed)
    return cast(jnp.clip(jnp.round(x / divisor), -INT8_MAX, INT8_MAX), jnp.int8), scale
