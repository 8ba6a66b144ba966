"""Which sizes and constants of a padded program are given at run time."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, Op
from mixedprec.passes.padding.outline import Outline, UnprovableError, shape_of

FIXED = -1


class Size(NamedTuple):
    """A number of the padded program. Sizes that are equal here are equal in every real one."""

    padded: int
    slot: int = FIXED

    @property
    def varies(self) -> bool:
        return self.slot != FIXED


Dims = tuple[Size, ...]


class Binding(NamedTuple):
    """What one real size puts into the slots."""

    sizes: Any
    values: list[Any]


class Plan:
    """A padded program, with a slot for whatever differed in the real programs seen so far.

    Places that always changed alike share a slot, which is how rules know that axes are equal.
    """

    _size_slots: np.ndarray[Any, Any]
    _value_slots: list[int]

    def __init__(
        self, padded: Outline, witnesses: Sequence[Outline], earlier: "Plan | None"
    ) -> None:
        for witness in witnesses:
            padded.require_twin(witness)
        self.padded = padded
        self._numbers = np.array(padded.numbers, np.int64)
        self._is_length = np.ones(len(self._numbers), bool)
        self._is_length[padded.offsets] = False

        histories = zip(padded.numbers, *(witness.numbers for witness in witnesses), strict=True)
        old_slots = earlier._size_slots.tolist() if earlier else itertools.repeat(FIXED)
        size_slots, self._size_sources = _assign_slots(
            (old, *history) if old != FIXED or len(set(history)) > 1 else None
            for old, history in zip(old_slots, histories, strict=False)
        )
        self._size_slots = np.array(size_slots, np.int64)

        values = zip(padded.values, *(witness.values for witness in witnesses), strict=True)
        old_slots = earlier._value_slots if earlier else itertools.repeat(FIXED)
        self._value_slots, self._value_sources = _assign_slots(
            (old, *map(_contents, (first, *rest)))
            if old != FIXED or not all(_same(first, other) for other in rest)
            else None
            for old, (first, *rest) in zip(old_slots, values, strict=False)
        )

    def bind(self, real: Outline) -> Binding | None:
        """The slots' contents for a real program; None if it needs a plan with more slots."""
        padded = self.padded
        padded.require_twin(real)
        numbers = np.array(real.numbers, np.int64)
        differs = numbers != self._numbers
        outside = self._is_length & differs & ((numbers < 1) | (numbers > self._numbers))
        outside |= differs & (np.abs(self._numbers) >= 2**31)
        if outside.any():
            site = real.site_of_number(int(outside.argmax()))
            raise UnprovableError.at(site, "has an axis that is empty, or that padding shortens")

        sizes = numbers[self._size_sources]
        expected = np.where(
            self._size_slots == FIXED, self._numbers, np.append(sizes, 0)[self._size_slots]
        )
        if not np.array_equal(numbers, expected):
            return None
        sources = [real.values[source] for source in self._value_sources]
        for slot, ours, theirs in zip(self._value_slots, padded.values, real.values, strict=True):
            if not _same(ours if slot == FIXED else sources[slot], theirs):
                return None
        shapes = [padded.values[source][1].shape for source in self._value_sources]
        arrays = [
            pad_on_host(_array(value), shape) for value, shape in zip(sources, shapes, strict=True)
        ]
        return Binding(sizes.astype(np.int32), arrays)

    def sizes_of(self, part: Op | Body, atoms: Sequence[Any], extra: int = 0) -> list[Dims]:
        """The axes of a part's atoms, in the outline's order, then its `extra` parameters."""
        start, found = self.padded.starts[part][0], []
        for count in (*(len(shape_of(atom)) for atom in atoms), extra):
            slots = self._size_slots[start : start + count].tolist()
            found.append(tuple(map(Size, self._numbers[start : start + count].tolist(), slots)))
            start += count
        return found

    def value_slots(self, part: Op | Body, count: int) -> list[int]:
        """The slots of a part's literals, then of its constants."""
        start = self.padded.starts[part][1]
        return self._value_slots[start : start + count]


def _assign_slots(histories: Iterable[Hashable | None]) -> tuple[list[int], list[int]]:
    """A slot for each place, and for each slot the first place that has it."""
    slots: list[int] = []
    known: dict[Hashable, int] = {}
    sources: list[int] = []
    for place, history in enumerate(histories):
        if history is not None and history not in known:
            known[history] = len(sources)
            sources.append(place)
        slots.append(FIXED if history is None else known[history])
    return slots, sources


def _array(typed: tuple[Value, Any]) -> np.ndarray[Any, Any]:
    value, aval = typed
    if isinstance(value, jax.Ref) or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        raise UnprovableError("the function makes a new key or ref outside the trace at each call")
    return np.asarray(value, aval.dtype)


def _contents(typed: tuple[Value, Any]) -> Hashable:
    array = _array(typed)
    return array.dtype, array.shape, array.tobytes()


def _same(first: tuple[Value, Any], second: tuple[Value, Any]) -> bool:
    return first[0] is second[0] or _contents(first) == _contents(second)


def pad_on_host(array: np.ndarray[Any, Any], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
