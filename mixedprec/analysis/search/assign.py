"""Finds the assignment with the fewest bits whose measured error is within a budget.

Each layer's error alone gives a model in which errors add up. The model only proposes: every
answer has been measured.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

# For each layer, the column of its option. Column 0 leaves the layer unrounded.
Columns = tuple[int, ...]

_FRONT_SIZE = 2048
_ENUMERABLE = 300_000
_MOVES_PAIRED = 300


class Search:
    """One search. `errors` holds every assignment that has been run.

    Args:
        bits: For each layer and option, its bits.
        measure: Runs an assignment.
        baseline: The error when nothing is rounded.
        power: The power of the error that adds up over layers, if known.
    """

    def __init__(
        self,
        bits: np.ndarray,
        measure: Callable[[Columns], float],
        budget: float,
        baseline: float,
        power: int | None,
    ) -> None:
        self.bits, self._measure, self.budget, self._baseline = bits, measure, budget, baseline
        layers, options = bits.shape
        self._rows = np.arange(layers)
        self.errors: dict[Columns, float] = {(0,) * layers: baseline}
        self.alone = np.full(bits.shape, math.inf)
        saves = bits < bits[:, :1]
        for layer, column in np.ndindex(layers, options):
            if column == 0 or saves[layer, column]:
                columns = tuple(column * (other == layer) for other in range(layers))
                self.alone[layer, column] = self.error(columns)
        self.uniform = [tuple((column * saves[:, column]).tolist()) for column in range(1, options)]
        for columns in self.uniform:
            self.error(columns)
        self._power = power or min((1, 2), key=self._misfit)
        self._harm = self._harm_of(self.alone, self._power)

    def error(self, columns: Columns) -> float:
        if columns not in self.errors:
            self.errors[columns] = self._measure(columns)
        return self.errors[columns]

    def total_bits(self, columns: Columns) -> float:
        return float(self.bits[self._rows, columns].sum())

    def within_budget(self) -> list[Columns]:
        """The measured assignments that meet the budget, best first."""
        passing = (columns for columns, error in self.errors.items() if error <= self.budget)
        return sorted(passing, key=lambda columns: (self.total_bits(columns), self.errors[columns]))

    def run(self, patience: int) -> None:
        """Searches until `patience` more runs are spent, or no cheaper assignment is left."""
        front = self._front()
        cheap, safe = -1, len(front)
        while safe - cheap > 1:
            middle = (cheap + safe) // 2
            passes = self.error(tuple(front[middle].tolist())) <= self.budget
            cheap, safe = (cheap, middle) if passes else (middle, safe)
        limit = len(self.errors) + patience
        while self._improve(limit):
            pass

    def _harm_of(self, errors: np.ndarray | float, power: int) -> np.ndarray:
        # A loss that falls by chance has still been disturbed, and may rise on other data.
        return np.minimum(np.abs(np.subtract(errors, self._baseline)), 1e100) ** power

    def _misfit(self, power: int) -> float:
        """How badly the power predicts the error of one format throughout."""
        harm, misfit = self._harm_of(self.alone, power), 0.0
        for columns in self.uniform:
            predicted = harm[self._rows, columns].sum() ** (1 / power)
            measured = abs(self.errors[columns] - self._baseline)
            if 0 < predicted < 1e99 and 0 < measured < math.inf:
                misfit += abs(math.log(predicted / measured))
        return misfit

    def _front(self) -> np.ndarray:
        """The assignments that the model finds best for their bits, from few bits to many."""
        bits, harm, trail = np.zeros(1), np.zeros(1), []
        for layer in self._rows:
            usable = np.flatnonzero(np.isfinite(self.alone[layer]))
            bits = np.add.outer(bits, self.bits[layer, usable]).ravel()
            harm = np.add.outer(harm, self._harm[layer, usable]).ravel()
            order = np.lexsort((harm, bits))
            least = np.minimum.accumulate(harm[order])
            kept = order[np.r_[True, least[1:] < least[:-1]]]
            if len(kept) > _FRONT_SIZE:
                kept = kept[np.linspace(0, len(kept) - 1, _FRONT_SIZE).astype(int)]
            bits, harm = bits[kept], harm[kept]
            trail.append((kept // len(usable), usable[kept % len(usable)]))
        points, columns = np.arange(len(bits)), []
        for parents, chosen in reversed(trail):
            columns.append(chosen[points])
            points = parents[points]
        return np.stack(columns[::-1], 1)

    def _improve(self, limit: int) -> bool:
        """Runs cheaper assignments, the most promising first, until one meets the budget."""
        best = next(iter(self.within_budget()), (0,) * len(self._rows))
        bits, harm, candidate = self._all() if self._is_small else self._near(best)
        # The model is trusted only for the difference from the best assignment.
        room = self._harm_of(self.budget, self._power) - self._harm_of(
            self.errors[best], self._power
        )
        excess = np.maximum(harm - self._harm[self._rows, best].sum() - room, 0)
        cheaper = np.flatnonzero((bits < self.total_bits(best)) & (harm < 1e99))
        for index in cheaper[np.lexsort((bits[cheaper], excess[cheaper]))]:
            if len(self.errors) >= limit:
                break
            columns = candidate(index)
            if columns not in self.errors and self.error(columns) <= self.budget:
                return True
        return False

    @property
    def _is_small(self) -> bool:
        layers, options = self.bits.shape
        return bool(options**layers <= _ENUMERABLE)

    def _all(self) -> tuple[np.ndarray, np.ndarray, Callable[[int], Columns]]:
        layers, options = self.bits.shape
        table = np.indices((options,) * layers).reshape(layers, -1).T
        bits, harm = self.bits[self._rows, table].sum(1), self._harm[self._rows, table].sum(1)
        return bits, harm, lambda index: tuple(table[index].tolist())

    def _near(self, best: Columns) -> tuple[np.ndarray, np.ndarray, Callable[[int], Columns]]:
        """Assignments that differ from `best` in one or two layers."""
        more_bits = (self.bits - self.bits[self._rows, best][:, None]).ravel()
        more_harm = (self._harm - self._harm[self._rows, best][:, None]).ravel()
        options = self.bits.shape[1]
        # Savings that cost little harm, and their opposites, which make room for them.
        rate = np.abs(more_harm) / np.where(more_bits, np.abs(more_bits), 1)
        savings = sorted(np.flatnonzero(more_bits < 0), key=lambda m: rate[m])[:_MOVES_PAIRED]
        reliefs = sorted(np.flatnonzero(more_harm < 0), key=lambda m: -rate[m])[:_MOVES_PAIRED]
        stay = best[0]  # The move that changes nothing.
        pairs = itertools.product([stay, *reliefs], savings)
        moves = np.array(
            [(a, b) for a, b in pairs if a == stay or a // options != b // options], int
        )
        moves = moves.reshape(-1, 2)

        def candidate(index: int) -> Columns:
            changes = dict(divmod(int(move), options) for move in moves[index])
            return tuple(changes.get(layer, column) for layer, column in enumerate(best))

        bits = self.total_bits(best) + more_bits[moves].sum(1)
        return bits, self._harm[self._rows, best].sum() + more_harm[moves].sum(1), candidate
