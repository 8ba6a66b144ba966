"""The statistics of one array: reduced on the device in one pass, and added up on the host."""

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.formats import Format
from mixedprec.formats.array_types import left_to_partitioner
from mixedprec.formats.carrier import widen
from mixedprec.formats.grid import layout_for
from mixedprec.formats.kernel import magnitude_of

# A reading is one vector: three maxima, then the counts named here, then the histogram.
EXTREMES = 3
TOO_HIGH, TOO_LOW, INF, MINUS_INF, NAN, TOO_SMALL, RUNS = range(7)
OUT_OF_RANGE = frozenset({TOO_HIGH, TOO_LOW, INF, MINUS_INF})
DATED = NAN + 1  # The events before this one have their first moment noted.
_HISTOGRAM_START = 7
LOWEST_EXPONENT, _BINS = -127, 256
SUMS = _HISTOGRAM_START + _BINS
# Binning costs five times as much an element as all the other statistics together.
HISTOGRAM_SAMPLE = 2048


def _pattern_at_most(bound: Fraction, dtype: np.dtype[Any], inclusive: bool) -> int:
    value = dtype.type(min(bound, Fraction(float(np.finfo(dtype).max))))
    exact = Fraction(float(value))
    return int(value.view(f"i{dtype.itemsize}")) - (
        exact > bound or (exact == bound and not inclusive)
    )


@functools.cache
def safe_patterns(format: Format, dtype: np.dtype[Any]) -> tuple[int, int]:
    """The largest magnitudes that round to zero, and that do not overflow, as bit patterns."""
    exponent = max(math.frexp(format.max)[1] - 1, format.min_exponent)
    step = Fraction(2) ** (exponent - format.mantissa_bits)
    tie_rounds_down = format.exact_max / step % 2 == 0
    return (
        _pattern_at_most(Fraction(format.smallest_subnormal) / 2, dtype, inclusive=True),
        _pattern_at_most(format.exact_max + step / 2, dtype, inclusive=tie_rounds_down),
    )


@functools.partial(jax.jit, static_argnums=1)
def measure(x: jax.Array, format: Format) -> jax.Array:
    """A reading of a non-empty float array. Bit patterns keep subnormals, which a CPU flushes."""
    return left_to_partitioner(functools.partial(_measure, format=format), x, jax.P())(x)


def _measure(x: jax.Array, format: Format) -> jax.Array:
    bits = widen(jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x)
    layout = layout_for(bits.dtype)
    vanishing, safe = safe_patterns(format, layout.float_dtype)
    magnitude, nothing = magnitude_of(bits), -layout.inf
    finite, negative = magnitude < layout.inf, bits < 0
    ordered = jnp.where(negative, -magnitude, magnitude)
    extremes = [
        jnp.where(finite, ordered, nothing),
        jnp.where(finite, -ordered, nothing),
        jnp.where(magnitude > 0, -magnitude, nothing),
    ]
    events = [
        finite & (ordered > safe),
        finite & (ordered < -safe),
        ordered == layout.inf,
        ordered == -layout.inf,
        magnitude > layout.inf,
        (magnitude > 0) & (magnitude <= vanishing),
    ]

    def combine(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
        return [
            *map(lax.max, a[:EXTREMES], b[:EXTREMES]),
            *map(lax.add, a[EXTREMES:], b[EXTREMES:]),
        ]

    # One reduction of many operands is vectorised, and ten times as fast as one for each.
    totals = lax.reduce(
        [*extremes, *(event.astype(bits.dtype) for event in events)],
        [bits.dtype.type(start) for start in [nothing] * EXTREMES + [0] * len(events)],
        combine,
        range(bits.ndim),
    )
    totals.insert(EXTREMES + RUNS, jnp.ones_like(totals[0]))
    return jnp.concatenate([jnp.stack(totals), _histogram(bits)]).astype(int)


def _histogram(bits: jax.Array) -> jax.Array:
    layout = layout_for(bits.dtype)
    if bits.size > HISTOGRAM_SAMPLE:
        # Random places, as a stride could skip a channel of outliers.
        places = np.sort(np.random.default_rng(0).choice(bits.size, HISTOGRAM_SAMPLE, False))
        bits = bits.at[np.unravel_index(places, bits.shape)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    magnitude = magnitude_of(bits).ravel()
    bins = (magnitude >> layout.mantissa_bits) - layout.bias - LOWEST_EXPONENT
    counted = ((magnitude > 0) & (magnitude < layout.inf)).astype(bits.dtype)
    return jnp.zeros_like(counted, shape=_BINS).at[jnp.clip(bins, 0, _BINS - 1)].add(counted)


@dataclasses.dataclass(frozen=True)
class Tally:
    """Readings added up. `low`, `high` and `smallest` are infinite if there was no such value."""

    size: int
    low: float
    high: float
    smallest: float
    sums: np.ndarray

    @classmethod
    def of(cls, extremes: np.ndarray, sums: np.ndarray, aval: Any) -> Self:
        is_complex = aval.dtype.kind == "c"
        layout = layout_for(np.finfo(aval.dtype).dtype if is_complex else aval.dtype)
        patterns = np.minimum(abs(extremes), layout.inf).astype(layout.int_dtype)
        high, low, smallest = np.copysign(patterns.view(layout.float_dtype), extremes).tolist()
        size = int(sums[RUNS]) * math.prod(aval.shape) * (1 + is_complex)
        return cls(size, 0.0 - low, high, -smallest, sums)

    def __add__(self, other: Self) -> Self:
        low, high = min(self.low, other.low), max(self.high, other.high)
        smallest = min(self.smallest, other.smallest)
        return type(self)(self.size + other.size, low, high, smallest, self.sums + other.sums)

    def share(self, *events: int) -> float:
        return sum(int(self.sums[event]) for event in events) / max(self.size, 1)

    @property
    def out_of_range(self) -> float:
        return self.share(*OUT_OF_RANGE)

    @property
    def histogram(self) -> dict[int, float]:
        counts = self.sums[_HISTOGRAM_START:]
        (bins,) = counts.nonzero()
        shares = counts[bins] / counts.sum()
        return dict(zip((bins + LOWEST_EXPONENT).tolist(), shares.tolist(), strict=True))
