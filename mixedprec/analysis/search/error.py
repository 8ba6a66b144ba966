"""How far rounded outputs are from exact ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from mixedprec.analysis.conventions import MASK_VALUE
from mixedprec.formats import is_float
from mixedprec.ir.compat import Value

Metric: TypeAlias = Callable[[Any, Any], Any]
_MASK_GAP = 100


def _floats(value: Any) -> list[Value]:
    arrays = (x for x in jax.tree.leaves(value) if isinstance(x, jax.Array))
    return [x for x in arrays if is_float(x.dtype) and x.size]


def _wide(x: jax.Array) -> jax.Array:
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def _is_low(x: jax.Array) -> jax.Array:
    lowest = float(jnp.finfo(x.dtype).min) if x.dtype == jnp.float16 else MASK_VALUE
    return _wide(x).real <= lowest


def _masks(x: jax.Array) -> jax.Array:
    """Where a finite stand-in for -inf is, far below all else. It would swamp the norm."""
    sizes, low = abs(_wide(x)), _is_low(x)
    rest = jnp.where(low | jnp.isinf(sizes), 0, sizes).max()
    return low & (rest > 0) & (rest * _MASK_GAP < jnp.where(low, sizes, jnp.inf).min())


@jax.jit
def _peak_and_norm(values: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The largest finite magnitude, and the L2 norm in units of it, where no square overflows."""
    sizes = [jnp.where(jnp.isinf(x) | _masks(x), 0, abs(_wide(x))) for x in values]
    peak = jnp.stack([x.max() for x in sizes]).max()
    peak = jnp.where(peak > 0, peak, 1)
    return peak, jnp.sqrt(sum(jnp.square(x / peak).sum() for x in sizes))


@jax.jit
def _distance(rounded: list[jax.Array], exact: list[jax.Array], unit: jax.Array) -> jax.Array:
    gaps = [
        # A logit that is masked on both sides has not moved.
        jnp.where((_wide(a) == _wide(b)) | (_masks(b) & _is_low(a)), 0, abs(_wide(a) - _wide(b)))
        for a, b in zip(rounded, exact, strict=True)
    ]
    return jnp.sqrt(sum(jnp.square(gap / unit).sum() for gap in gaps))


def _has_nan(value: Any) -> bool:
    return any(jnp.isnan(x).any() for x in _floats(value))


_NAN_IN_REFERENCE = (
    "The function gives NaN even without rounding, so no error can be measured. "
    "mp.profile(fun, args).first_nan names the op."
)


class RelativeL2:
    """|rounded - exact| / |exact|, over all floating-point outputs of all batches together."""

    power: int | None = 2  # The squares of independent errors add up.

    def __init__(self, exact: Sequence[Any]) -> None:
        self._exact = list(map(_floats, exact))
        if not all(self._exact):
            raise ValueError(
                "The function returns no floats to compare. Pass a metric, such as "
                "metric=lambda rounded, exact: (rounded != exact).mean()."
            )
        scaled = list(map(_peak_and_norm, self._exact))
        self._units = [unit for unit, _ in scaled]
        self._norm = math.hypot(*(float(unit) * float(norm) for unit, norm in scaled))
        if math.isnan(self._norm):
            raise ValueError(_NAN_IN_REFERENCE)

    def __call__(self, rounded: Iterable[Any]) -> float:
        triples = zip(map(_floats, rounded), self._exact, self._units, strict=True)
        distance = math.hypot(*(float(_distance(a, b, u)) * float(u) for a, b, u in triples))
        if distance == 0:
            return 0.0
        return distance / self._norm if self._norm and math.isfinite(distance) else math.inf


class MeanMetric:
    """The mean of the user's `metric(rounded, exact)` over the batches."""

    power: int | None = None

    def __init__(self, exact: Sequence[Any], metric: Metric) -> None:
        self._exact, self._metric = exact, metric
        if any(map(_has_nan, exact)):
            raise ValueError(_NAN_IN_REFERENCE)

    def __call__(self, rounded: Iterable[Any]) -> float:
        error = sum(map(self._of_batch, rounded, self._exact)) / len(self._exact)
        return error if math.isfinite(error) else math.inf

    def _of_batch(self, rounded: Any, exact: Any) -> float:
        if _has_nan(rounded):  # An argmax or a maximum in the metric would hide it.
            return math.inf
        error = self._metric(rounded, exact)
        if error is None or jnp.ndim(error):
            raise TypeError(
                f"metric(rounded, exact) must return one number, not {error!r:.80}. Take its mean."
            )
        return float(error)
