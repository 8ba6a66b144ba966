"""A format's values, described in the bit patterns of the float type that carries them."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.formats.format import Format, format_of_dtype

Parameter = int | jax.Array


class Layout(NamedTuple):
    """float32 or float64, seen as a signed integer. Magnitudes order as their patterns do."""

    float_dtype: np.dtype[Any]
    int_dtype: np.dtype[Any]
    width: int
    mantissa_bits: int
    bias: int
    one: int  # The lowest exponent bit, which is also the pattern of the smallest normal.
    inf: int


FLOAT32 = Layout(np.dtype("float32"), np.dtype("int32"), 32, 23, 127, 1 << 23, 0xFF << 23)
FLOAT64 = Layout(np.dtype("float64"), np.dtype("int64"), 64, 52, 1023, 1 << 52, 0x7FF << 52)


def layout_for(dtype: np.dtype[Any]) -> Layout:
    """The layout in which arrays, or bit patterns, of this real dtype are rounded."""
    return FLOAT64 if dtype.itemsize == 8 else FLOAT32


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, layout_for(x.dtype).int_dtype)


def to_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, layout_for(bits.dtype).float_dtype)


class Grid(NamedTuple):
    """The kernel's parameters. It leaves out the steps that Python ints show to be needless."""

    dropped: Parameter  # Mantissa bits that a normal value loses. Negative if it would gain some.
    step_exponent: Parameter  # The biased exponent of the finest step between values.
    tiny: Parameter  # The smallest positive value; 0 if clearing mantissa bits can reach zero.
    half_tiny: Parameter
    tiny_exponent: Parameter
    limit: Parameter  # A rounded magnitude above this has overflowed.
    ceiling: Parameter  # The largest magnitude that both the format and the array's dtype hold.
    negative_ceiling: Parameter  # For two's complement, which reaches further down; else 0.
    overflowed: Parameter  # inf or NaN; 0 to saturate.
    keeps_nan: Parameter
    keeps_negative_zero: Parameter
    below_normals: Parameter  # Whether its normal values go on below the carrier's.
    fits_adder: Parameter  # Whether a floating-point addition can round to it.


def known(parameter: Parameter) -> int | None:
    """The parameter's value if it is static."""
    return parameter if isinstance(parameter, int) else None


def _exponent(value: Fraction) -> int:
    """floor(log2(value)), for a fraction whose denominator is a power of two."""
    return value.numerator.bit_length() - value.denominator.bit_length()


def _pattern(value: Fraction, layout: Layout) -> int:
    """The pattern of the largest carrier value that is at most `value`; inf past its range."""
    exponent = max(_exponent(value), 1 - layout.bias) if value else 1 - layout.bias
    significand = math.floor(value / Fraction(2) ** (exponent - layout.mantissa_bits))
    return min((exponent + layout.bias - 1) * layout.one + significand, layout.inf)


def _floor(value: Fraction, format: Format) -> Fraction:
    """The largest value of `format` that is at most `value`."""
    value = min(value, format.exact_max)
    if value < format.smallest_subnormal:
        return Fraction(0)
    step = Fraction(2) ** (max(_exponent(value), format.min_exponent) - format.mantissa_bits)
    return value // step * step


@functools.lru_cache(maxsize=1024)
def grid_for(
    format: Format, dtype: np.dtype[Any], saturate: bool = False, top_exponent: int | None = None
) -> Grid:
    """The grid that rounds arrays of `dtype` to `format`.

    With `top_exponent`, the format is made symmetric and is moved by a power of two, so that its
    largest value has that exponent.
    """
    layout = layout_for(dtype)
    moved = 0 if top_exponent is None else top_exponent - _exponent(format.exact_max)
    unit = Fraction(2) ** moved
    top = format.exact_max * unit
    normal_exponent = format.min_exponent + moved + layout.bias
    step_exponent = normal_exponent - format.mantissa_bits
    dropped = layout.mantissa_bits - format.mantissa_bits
    smallest = Fraction(format.smallest_subnormal) * unit
    tiny = _pattern(smallest, layout)
    if tiny <= (layout.one if format.subnormals else 1):
        tiny = 0

    ceiling, bottom = top, Fraction(0)
    if top_exponent is None:
        holder = format_of_dtype(dtype) or Format(layout.float_dtype)
        ceiling = _floor(_floor(top, holder), format)
        bottom = _floor(top + smallest, holder) if format.is_integer else bottom
    saturate = saturate or not format.nan
    overflowed = layout.inf if format.inf else layout.inf | layout.one >> 1
    return Grid(
        dropped=dropped,
        step_exponent=step_exponent,
        tiny=tiny,
        half_tiny=_pattern(smallest / 2, layout),
        tiny_exponent=_exponent(smallest) + layout.bias,
        limit=min(_pattern(ceiling if saturate else top, layout), layout.inf - 1),
        ceiling=_pattern(ceiling, layout),
        negative_ceiling=_pattern(bottom, layout),
        overflowed=0 if saturate else overflowed,
        keeps_nan=int(format.nan),
        keeps_negative_zero=int(format.negative_zero),
        below_normals=int(normal_exponent < 1),
        fits_adder=int(
            format.subnormals
            and 0 < dropped < layout.mantissa_bits
            and step_exponent > 1
            and _exponent(top) + 2 + dropped < layout.bias
        ),
    )


def select_grid(grids: Sequence[Grid], index: jax.Array | int, layout: Layout) -> Grid:
    """`grids[index]`. Parameters on which all agree stay static."""
    if len(set(grids)) == 1:
        return grids[0]
    row = lax.dynamic_index_in_dim(
        jnp.asarray(grids, layout.int_dtype), index, keepdims=False, allow_negative_indices=False
    )
    return Grid._make(
        values[0] if len(set(values)) == 1 else row[column]
        for column, values in enumerate(zip(*grids, strict=True))
    )
