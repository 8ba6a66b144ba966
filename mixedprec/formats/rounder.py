"""One complete way of rounding, as a value."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_tuple

from mixedprec.formats.carrier import is_float, narrow, widen
from mixedprec.formats.equation import as_equation
from mixedprec.formats.format import Format, FormatLike, format_of_dtype
from mixedprec.formats.grid import Grid, grid_for, layout_for, select_grid, to_bits, to_float
from mixedprec.formats.kernel import ROUNDING_MODES, round_bits
from mixedprec.formats.noise import noise_for
from mixedprec.formats.scaling import TOP_EXPONENT, Scaling, count_scales, round_scaled
from mixedprec.formats.spelling import nearest_names

_SCALE_BITS = {None: 32, "e8m0": 8, "e4m3": 8}


@dataclasses.dataclass(frozen=True)
class Rounder:
    """A format, a mode, an overflow rule, a scaling, and what happens to the gradient.

    Build one with `Rounder.of` or `Rounder.xla`, and call it on arrays. A block format's
    `scaling` is its block size.
    """

    format: Format | None
    xla_bits: tuple[int, int] | None = None
    rounding: str = "nearest_even"
    overflow: str | None = None
    scaling: Scaling | None = None
    gradient: Rounder | None = None

    @classmethod
    def of(
        cls,
        format: FormatLike,
        *,
        rounding: str = "nearest_even",
        overflow: str | None = None,
        scaling: str | int | None = None,
        gradient: Rounder | None = None,
    ) -> Rounder:
        """Rounds to `format`, with the options of `round_to`. `gradient` rounds the cotangent."""
        format = Format(format)
        return cls(
            format,
            rounding=_choice("rounding", rounding, ROUNDING_MODES),
            overflow=None if overflow is None else _choice("overflow", overflow, ["saturate"]),
            scaling=_checked_scaling(scaling, format),
            gradient=gradient,
        )

    @classmethod
    def xla(
        cls, exponent_bits: int, mantissa_bits: int, gradient: Rounder | None = None
    ) -> Rounder:
        """XLA's `reduce-precision`: ties to even, subnormals flushed, overflow to inf."""
        bits = operator.index(exponent_bits), operator.index(mantissa_bits)
        if not (1 <= bits[0] < 2**31 and 0 <= bits[1] < 2**31):
            raise ValueError(
                "exponent_bits must be at least 1 and mantissa_bits at least 0, both below 2^31, "
                f"not {exponent_bits} and {mantissa_bits}."
            )
        return cls(None, bits, gradient=gradient)

    @property
    def needs_seed(self) -> bool:
        return self.rounding == "stochastic" or bool(self.gradient and self.gradient.needs_seed)

    @property
    def is_scaled(self) -> bool:
        """Whether an element's result depends on other elements (in the forward direction)."""
        return self.scaling is not None

    @property
    def ignores_scale(self) -> bool:
        """Whether it rounds a float32 alike when that is multiplied by a power of two."""
        exponent_bits = self.format.exponent_bits if self.format else (self.xla_bits or (0,))[0]
        return self.is_scaled or exponent_bits >= 8

    def storage_bits(self, shape: Sequence[int], axes: Sequence[int] = (-1,)) -> float:
        """The bits that an array of this shape takes, with its scales."""
        size = math.prod(shape)
        if self.format is None:
            return float(size * (1 + sum(self.xla_bits or ())))
        bits = size * self.format.bits
        if self.scaling is not None and size:
            scales = count_scales(tuple(shape), _checked_axes(axes, len(shape)), self.scaling)
            bits += scales * _SCALE_BITS[self.format.block_scale]
            bits += _SCALE_BITS[None] * (self.format.block_scale == "e4m3")
        return float(bits)

    def __call__(
        self, x: jax.Array, *, axes: Sequence[int] = (-1,), seed: jax.Array | None = None
    ) -> jax.Array:
        """Rounds `x`, as one equation named `ROUNDING_NAME`.

        `axes` are the contracted ones: a channel's scale is shared over them, and blocks run along
        the last one listed.
        """
        return equation_for(self, tuple(axes))(x, _checked_seed(seed, self.needs_seed))

    def __str__(self) -> str:
        words = [str(self.format) if self.format else "xla({},{})".format(*self.xla_bits or ())]
        if self.rounding != "nearest_even":
            words.append(self.rounding)
        if self.overflow:
            words.append(self.overflow)
        if isinstance(self.scaling, str):
            words.append(f"per {self.scaling}")
        elif self.scaling and self.format and not self.format.block_size:
            words.append(f"per block of {self.scaling}")
        if self.gradient:
            words.append(f"(gradient: {self.gradient})")
        return " ".join(words)


def round_selected(
    x: jax.Array,
    rounders: tuple[Rounder, ...],
    index: jax.Array | int,
    *,
    axes: Sequence[int] = (-1,),
    seed: jax.Array | None = None,
) -> jax.Array:
    """`rounders[index](x)` for a traced index, or `x` for -1. Gradients pass straight through."""
    seed = _checked_seed(seed, any(rounder.rounding == "stochastic" for rounder in rounders))
    return _selecting_equation(tuple(rounders), tuple(axes))(x, seed, index)


@functools.lru_cache(maxsize=512)
def equation_for(rounder: Rounder, axes: tuple[int, ...]) -> Callable[..., jax.Array]:
    """The jitted `(x, seed)` behind a rounder."""
    gradient = rounder.gradient

    def round_real(x: jax.Array, seed: jax.Array | None = None, *_: jax.Array) -> jax.Array:
        return _round_family((rounder,), axes, x, seed, 0)

    def round_cotangent(x: jax.Array, seed: jax.Array | None = None, *_: jax.Array) -> jax.Array:
        return gradient(x, axes=axes, seed=seed) if gradient else x

    return as_equation(round_real, round_cotangent if gradient else None)


@functools.lru_cache(maxsize=128)
def _selecting_equation(
    rounders: tuple[Rounder, ...], axes: tuple[int, ...]
) -> Callable[..., jax.Array]:
    # A family shares its code and differs only in its grids, which are looked up at run time.
    families: dict[Hashable, list[Rounder]] = {}
    places = [(0, 0)]
    for rounder in rounders:
        block_scale = rounder.format and rounder.format.block_scale
        structure = rounder.xla_bits, rounder.rounding, rounder.scaling, block_scale
        family = families.setdefault(structure, [])
        places.append((1 + list(families).index(structure), len(family)))
        family.append(rounder)
    branches = [functools.partial(_round_family, family, axes) for family in families.values()]

    def round_real(x: jax.Array, seed: jax.Array | None = None, *index: jax.Array) -> jax.Array:
        table = jnp.asarray(places, np.int32)
        branch, member = lax.dynamic_index_in_dim(
            table, index[0] + 1, keepdims=False, allow_negative_indices=False
        )
        result: jax.Array = lax.switch(branch, [lambda x, *_: x, *branches], x, seed, member)
        return result

    return as_equation(round_real)


def _round_family(
    family: Sequence[Rounder],
    axes: tuple[int, ...],
    x: jax.Array,
    seed: jax.Array | None,
    member: jax.Array | int,
) -> jax.Array:
    """Rounds a real array with `family[member]`."""
    if not is_float(x.dtype):
        raise TypeError(f"Only floating-point arrays are rounded, not {x.dtype}. Cast it first.")
    first = family[0]
    if first.xla_bits is not None:
        return _reduce_precision(x, *first.xla_bits)
    formats = [rounder.format for rounder in family if rounder.format]
    grid = select_grid([_grid(rounder, x.dtype) for rounder in family], member, layout_for(x.dtype))
    noise = None
    if first.rounding == "stochastic" and seed is not None:
        noise = functools.partial(noise_for, seed)
    if first.scaling is None:
        bits = round_bits(widen(x), grid, first.rounding, noise(x.shape) if noise else None)
        own = format_of_dtype(x.dtype)
        in_range = own is not None and all(format.max <= own.max for format in formats)
        return narrow(bits, x.dtype, exact=in_range)

    axes = () if first.scaling == "tensor" else _checked_axes(axes, x.ndim)
    block_scale = formats[0].block_scale
    bits = round_scaled(widen(x), grid, first.rounding, first.scaling, block_scale, axes, noise)
    return narrow(bits, x.dtype, exact=False, clamp=True)


def _grid(rounder: Rounder, dtype: np.dtype[Any]) -> Grid:
    format = rounder.format
    assert format is not None
    if rounder.scaling is None:
        return grid_for(format, dtype, rounder.overflow == "saturate")
    top_exponent = None if format.block_scale == "e8m0" else TOP_EXPONENT
    return grid_for(format, layout_for(dtype).float_dtype, True, top_exponent)


def _reduce_precision(x: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    native = x.dtype == np.float16 or x.dtype.itemsize >= 4
    wide = x if native else to_float(widen(x))
    result: jax.Array = lax.reduce_precision(wide, exponent_bits, mantissa_bits)
    if mantissa_bits == 0:
        result = jnp.where(jnp.isnan(wide), wide, result)  # XLA would make it inf.
    return result if native else narrow(to_bits(result), x.dtype, exact=True)


def _choice(option: str, value: object, choices: Sequence[str], more: str = "") -> str:
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ValueError(
        f"Unknown {option} {value!r}. Did you mean {nearest_names(str(value), choices)[0]!r}? "
        f"The choices are {', '.join(choices)}{more}."
    )


def _checked_scaling(scaling: object, format: Format) -> Scaling | None:
    if format.block_size is not None:
        if scaling not in (None, format.block_size):
            raise ValueError(
                f"{format} has its own scale for each block of {format.block_size}. "
                f"Leave out scaling={scaling!r}, or name an element format."
            )
        return format.block_size
    if scaling is None:
        return None
    if isinstance(scaling, int | np.integer) and not isinstance(scaling, bool):
        if scaling < 1:
            raise ValueError(f"A block holds at least one element, not {scaling}.")
        return int(scaling)
    choice = _choice("scaling", scaling, ["tensor", "channel"], ", or a block size such as 32")
    return "tensor" if choice == "tensor" else "channel"


def _checked_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    if rank == 0 and tuple(axes) == (-1,):
        return ()
    return tuple(normalize_axis_tuple(tuple(axes), rank))


def _checked_seed(seed: jax.Array | None, needed: bool) -> jax.Array | None:
    if needed and seed is None:
        raise ValueError("Stochastic rounding needs a seed: pass seed=seed_from_key(key).")
    return seed if needed else None
