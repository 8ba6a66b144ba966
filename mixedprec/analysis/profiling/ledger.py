"""Readings added up on the device, over the steps of loops and over shards."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mixedprec.analysis.profiling.measure import EXTREMES, INF, MINUS_INF, NAN, SUMS, TOO_LARGE

NEVER = np.iinfo(np.int32).max


class Ledger(NamedTuple):
    """One row for each value of a body.

    Attributes:
        sums: The low 32 bits of the counts, and `carries` the rest.
        first: The loop indices of the first overflow, then those of the first NaN, or `NEVER`.
    """

    extremes: jax.Array
    sums: jax.Array
    carries: jax.Array
    first: jax.Array

    @classmethod
    def empty(cls, rows: int, depth: int) -> Self:
        zeros = jnp.zeros((rows, SUMS), jnp.uint32)
        lowest = -np.iinfo(jnp.result_type(int)).max
        first = jnp.full((rows, 2, depth), NEVER, jnp.int32)
        return cls(jnp.full((rows, EXTREMES), lowest, int), zeros, zeros, first)

    @classmethod
    def of(cls, readings: Sequence[jax.Array], steps: Sequence[jax.Array]) -> Self:
        table = jnp.stack(readings)
        sums = table[:, EXTREMES:].astype(jnp.uint32)
        overflows = sums[:, TOO_LARGE] | sums[:, INF] | sums[:, MINUS_INF]
        happened = jnp.stack([overflows, sums[:, NAN]], 1)[..., None] > 0
        first = jnp.where(happened, jnp.array(steps, jnp.int32), NEVER)
        return cls(table[:, :EXTREMES], sums, jnp.zeros_like(sums), first)

    def merge(self, other: "Ledger") -> "Ledger":
        sums = self.sums + other.sums
        carries = self.carries + other.carries + (sums < self.sums).astype(jnp.uint32)
        is_later = jnp.zeros(self.first.shape[:-1], bool)
        for level in reversed(range(self.first.shape[-1])):
            ours, theirs = self.first[..., level], other.first[..., level]
            is_later = jnp.where(ours == theirs, is_later, ours > theirs)
        first = jnp.where(is_later[..., None], other.first, self.first)
        return Ledger(jnp.maximum(self.extremes, other.extremes), sums, carries, first)

    def across_shards(self, axes: tuple[str, ...]) -> "Ledger":
        """Inside a shard_map: the ledger of all shards, on each of them."""
        gathered = jax.lax.all_gather(self, axes)
        merged = jax.lax.associative_scan(Ledger.merge, gathered)
        # Every shard has the same result already; the maximum tells JAX so.
        result: Ledger = jax.lax.pmax(jax.tree.map(lambda x: x[-1], merged), axes)
        return result
