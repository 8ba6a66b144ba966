"""How far rounded outputs are from exact ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from mixedprec.formats import is_float
from mixedprec.ir.compat import Value

Metric: TypeAlias = Callable[[Any, Any], Any]


def _floats(values: Sequence[Value]) -> list[Value]:
    return [x for x in values if is_float(jnp.result_type(x)) and jnp.size(x)]


def _wide(x: jax.Array) -> jax.Array:
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


@jax.jit
def _peak_and_norm(values: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The largest finite magnitude, and the L2 norm in units of it, where no square overflows."""
    sizes = [jnp.where(jnp.isinf(x), 0, abs(x)) for x in map(_wide, values)]
    peak = jnp.stack([x.max() for x in sizes]).max()
    peak = jnp.where(peak > 0, peak, 1)
    return peak, jnp.sqrt(sum(jnp.square(x / peak).sum() for x in sizes))


@jax.jit
def _distance(rounded: list[jax.Array], exact: list[jax.Array], unit: jax.Array) -> jax.Array:
    pairs = zip(map(_wide, rounded), map(_wide, exact), strict=True)
    # A logit that is masked with -inf on both sides has not moved.
    gaps = [jnp.where(a == b, 0, abs(a - b)) for a, b in pairs]
    return jnp.sqrt(sum(jnp.square(gap / unit).sum() for gap in gaps))


def _has_nan(value: Any) -> bool:
    leaves = [x for x in jax.tree.leaves(value) if isinstance(x, jax.Array)]
    return any(jnp.isnan(x).any() for x in _floats(leaves))


_NAN_IN_REFERENCE = (
    "The function gives NaN even without rounding, so no error can be measured. "
    "mp.profile(fun, args).first_nan names the op."
)


class RelativeL2:
    """|rounded - exact| / |exact|, over all floating-point outputs of all batches together."""

    power: int | None = 2  # The squares of independent errors add up.

    def __init__(self, exact: Sequence[Any]) -> None:
        self._exact = [self._leaves(value) for value in exact]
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

    @staticmethod
    def _leaves(value: Any) -> list[Value]:
        return _floats([x for x in jax.tree.leaves(value) if isinstance(x, jax.Array)])

    def __call__(self, rounded: Iterable[Any]) -> float:
        triples = zip(map(self._leaves, rounded), self._exact, self._units, strict=True)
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
