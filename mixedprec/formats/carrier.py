"""Moves arrays of any float type to and from the bit patterns that the kernel works on.

XLA may skip a cast to a narrow type that a cast back follows ("excess precision"), and the CPU's
bfloat16 casts flush subnormals, so neither direction leaves any rounding to a cast.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.formats.format import format_of_dtype
from mixedprec.formats.grid import FLOAT32, grid_for, to_bits, to_float
from mixedprec.formats.kernel import magnitude_of, round_bits


def is_float(dtype: Any) -> bool:
    """Whether arrays of `dtype` are rounded: real floating and complex types are."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def widen(x: jax.Array) -> jax.Array:
    """The patterns of `x` as float32, or as float64 if it is that."""
    if x.dtype.itemsize >= 4:
        return to_bits(x)
    if x.dtype.itemsize == 1:
        return _onto_dtype(to_bits(x.astype(jnp.float32)), x.dtype)
    half = lax.bitcast_convert_type(x, jnp.int16)
    high = half.astype(jnp.int32) << 16
    if x.dtype == jnp.bfloat16:
        return high
    magnitude = lax.bitcast_convert_type(half & 0x7FFF, x.dtype).astype(jnp.float32)
    return to_bits(magnitude) | (high & -(1 << 31))


def narrow(bits: jax.Array, dtype: np.dtype[Any], *, exact: bool, clamp: bool = False) -> jax.Array:
    """The inverse of `widen`.

    `exact` promises that `dtype` holds the finite values. Otherwise they are rounded as a cast
    would, except that with `clamp` they stay finite.
    """
    if dtype.itemsize >= 4:
        return to_float(bits)
    if not exact or dtype.itemsize == 1:
        rounded = _onto_dtype(bits, dtype, clamp)
        bits = jnp.where(magnitude_of(bits) == FLOAT32.inf, bits, rounded) if clamp else rounded
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.int16), dtype)
    return to_float(bits).astype(dtype)


def _onto_dtype(bits: jax.Array, dtype: np.dtype[Any], saturate: bool = False) -> jax.Array:
    own = format_of_dtype(dtype)
    return bits if own is None else round_bits(bits, grid_for(own, FLOAT32.float_dtype, saturate))
