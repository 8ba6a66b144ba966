"""Readings added up: on the device over loops and shards, and in NumPy over batches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mixedprec.analysis.profiling.measure import DATED, EXTREMES, SUMS
from mixedprec.ir.compat import Value

NEVER = np.iinfo(np.int32).max


class Ledger(NamedTuple):
    """One row for each value of a body.

    Attributes:
        sums: The low 32 bits of the counts, and `carries` the rest.
        first: For each kind of overflow, and for NaN, the loop indices of the first, or `NEVER`.
    """

    extremes: Value
    sums: Value
    carries: Value
    first: Value

    @classmethod
    def empty(cls, rows: int, depth: int) -> Self:
        zeros = jnp.zeros((rows, SUMS), jnp.uint32)
        lowest = -np.iinfo(jnp.result_type(int)).max
        first = jnp.full((rows, DATED, depth), NEVER, jnp.int32)
        return cls(jnp.full((rows, EXTREMES), lowest, int), zeros, zeros, first)

    @classmethod
    def of(cls, table: Value, steps: Sequence[Value]) -> Self:
        """The ledger of one run, from a row of readings for each value."""
        xp = table.__array_namespace__()
        sums = table[:, EXTREMES:].astype(np.uint32)
        happened = sums[:, :DATED, None] > 0
        first = xp.where(happened, xp.array(steps, np.int32), NEVER)
        return cls(table[:, :EXTREMES], sums, xp.zeros_like(sums), first)

    def merge(self, other: "Ledger") -> "Ledger":
        xp = self.sums.__array_namespace__()
        sums = self.sums + other.sums
        carries = self.carries + other.carries + (sums < self.sums).astype(np.uint32)
        is_later = xp.zeros(self.first.shape[:-1], bool)
        for level in reversed(range(self.first.shape[-1])):
            ours, theirs = self.first[..., level], other.first[..., level]
            is_later = xp.where(ours == theirs, is_later, ours > theirs)
        first = xp.where(is_later[..., None], other.first, self.first)
        return Ledger(xp.maximum(self.extremes, other.extremes), sums, carries, first)

    def across_shards(self, axes: tuple[str, ...]) -> "Ledger":
        """Inside a shard_map: the ledger of all shards, on each of them."""
        gathered = jax.lax.all_gather(self, axes)
        merged = jax.lax.associative_scan(Ledger.merge, gathered)
        # Every shard has the same result already; the maximum tells JAX so.
        result: Ledger = jax.lax.pmax(jax.tree.map(lambda x: x[-1], merged), axes)
        return result
