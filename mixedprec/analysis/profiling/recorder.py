"""Runs a program op by op, and takes a reading of each floating-point result.

Outside control flow nothing is compiled but single ops, which JAX has mostly cached: one program
with a reduction after each op would take many times as long to compile as the function itself.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import lax

from mixedprec.analysis.profiling.ledger import Ledger
from mixedprec.analysis.profiling.measure import EXTREMES, NAN, Tally, measure
from mixedprec.formats import Format
from mixedprec.ir import compat
from mixedprec.ir.calls import inline, shard_map_like
from mixedprec.ir.compat import Value
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.program import Body, Op, holds_floats

LOOPS = ("scan", "while")
_COMPILED_WHOLE = (*LOOPS, "cond", "shard_map")
# Their result has the same statistics as their operand.
_REARRANGES = frozenset("reshape squeeze transpose broadcast_in_dim rev copy stop_gradient".split())

# A result of an op, or with no op, an argument of the function.
Place = tuple[Op | None, int]
# The batch, then the index of each enclosing loop, negated if the loop runs backwards.
Moment = tuple[int, ...]


class Record(NamedTuple):
    """All that was seen in one place."""

    tally: Tally
    first_overflow: Moment | None
    first_nan: Moment | None

    def merge(self, other: "Record") -> "Record":
        return Record(
            self.tally + other.tally,
            self.first_overflow or other.first_overflow,
            self.first_nan or other.first_nan,
        )


def is_call(op: Op) -> bool:
    return bool(op.bodies) and not op.is_rounding


def _measurable(atoms: Sequence[Any]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if holds_floats(atom) and math.prod(atom.aval.shape)]


class Recording:
    """The records of one program, over any number of batches."""

    def __init__(self, body: Body, format: Format) -> None:
        self.body, self.format = body, format
        self.records: dict[Place, Record] = {}
        self.measured: dict[Op, list[int]] = {}
        self.same_as: dict[Place, Place] = {}
        # For each body of control flow: its places, and how many loops enclose it.
        self.places: dict[Body, list[Place]] = {}
        self.depths: dict[Body, int] = {}
        self.compiled = functools.cache(lambda op: jax.jit(functools.partial(self._run_whole, op)))
        self._plan(body, [], 0)

    def _plan(self, body: Body, places: list[Place], depth: int) -> None:
        known: dict[Any, Place] = {}
        for op in body.ops:
            for inner in op.bodies if is_call(op) else ():
                if op.primitive in _COMPILED_WHOLE:
                    self.depths[inner] = depth + (op.primitive in LOOPS)
                    self._plan(inner, self.places.setdefault(inner, []), self.depths[inner])
                else:
                    self._plan(inner, places, depth)
            if is_call(op) or not (positions := _measurable(op.eqn.outvars)):
                continue
            if op.primitive in _REARRANGES and not op.constants and op.eqn.invars[0] in known:
                self.same_as[op, 0] = known[op.eqn.outvars[0]] = known[op.eqn.invars[0]]
            else:
                self.measured[op] = positions
                known.update((op.eqn.outvars[i], (op, i)) for i in positions)
                places += [(op, i) for i in positions]

    def add(self, args: list[Value], batch: int) -> None:
        """Runs the program on one batch."""
        recorder = _Recorder(recording=self)
        for position in _measurable(self.body.jaxpr.invars):
            recorder.readings[None, position] = measure(args[position], self.format)
        recorder.run(self.body, args)
        for place, reading in recorder.readings.items():
            vector = np.asarray(reading, np.int64)
            self._add(place, vector[:EXTREMES], vector[EXTREMES:], [(batch,), (batch,)])
        for body, ledger in recorder.ledgers.items():
            extremes, sums, carries, first = (np.asarray(part, np.int64) for part in ledger)
            for row, place in enumerate(self.places[body]):
                moments = [(batch, *steps) for steps in first[row].tolist()]
                self._add(place, extremes[row], sums[row] + (carries[row] << 32), moments)

    def record(self, place: Place) -> Record | None:
        """None if the place holds no floats, or never ran."""
        return self.records.get(self.same_as.get(place, place))

    def aval(self, place: Place) -> Any:
        op, position = place
        return (op.eqn.outvars if op else self.body.jaxpr.invars)[position].aval

    def _add(
        self, place: Place, extremes: np.ndarray, sums: np.ndarray, moments: Sequence[Moment]
    ) -> None:
        tally = Tally.of(extremes, sums, self.aval(place))
        overflow, nan = moments
        new = Record(tally, overflow if tally.out_of_range else None, nan if sums[NAN] else None)
        if tally.size:
            self.records[place] = self.records[place].merge(new) if place in self.records else new

    def bodies_in(self, op: Op) -> Iterator[Body]:
        for body in op.bodies if is_call(op) else ():
            if self.places.get(body):
                yield body
            for inner in body.ops:
                yield from self.bodies_in(inner)

    def _run_whole(self, op: Op, args: list[Value]) -> tuple[list[Value], list[Ledger]]:
        recorder = _Recorder(recording=self, is_eager=False)
        return recorder.apply(op, args), recorder.recall(op)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Recorder(Interpreter):
    """Collects `readings`. Inside control flow, each body adds them to its ledger.

    Attributes:
        steps: The indices of the enclosing loops.
        axes: The manual mesh axes, along which the ledgers vary.
    """

    recording: Recording
    readings: dict[Place, Value] = dataclasses.field(default_factory=dict)
    ledgers: dict[Body, Ledger] = dataclasses.field(default_factory=dict)
    is_eager: bool = True
    steps: tuple[Value, ...] = ()
    axes: frozenset[Any] = frozenset()

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        if not is_call(op):
            results = op.bind(args)
            for position in self.recording.measured.get(op, ()):
                self.readings[op, position] = measure(results[position], self.recording.format)
            return results
        if op.primitive not in _COMPILED_WHOLE:  # Nothing is differentiated, so calls are inlined.
            args = _constrained(args, op.eqn.params.get("in_shardings"))
            return _constrained(inline(self, op, args), op.eqn.params.get("out_shardings"))
        if self.is_eager:
            results, ledgers = self.recording.compiled(op)(args)
            self.remember(op, ledgers)
            return list(results)
        return self._shard_map(op, args) if op.primitive == "shard_map" else self.enter(op, args)

    def run(self, body: Body, args: Sequence[Value], only: set[Op] | None = None) -> list[Value]:
        results = super().run(body, args, only)
        if places := self.recording.places.get(body):
            self._post(
                body, Ledger.of([self._varying(self.readings.pop(p)) for p in places], self.steps)
            )
        return results

    @property
    def counts_steps(self) -> bool:
        return True

    def at_step(self, index: Value) -> Self:
        return dataclasses.replace(self, steps=(*self.steps, index))

    def scan_step(
        self, op: Op, index: Value, consts: list[Value], carry: list[Value], slices: list[Value]
    ) -> list[Value]:
        ordinal = -index if op.eqn.params["reverse"] else index
        return super().scan_step(op, ordinal, consts, carry, slices)

    def recall(self, op: Op) -> list[Ledger]:
        return [
            self.ledgers.get(body) or self._empty(body) for body in self.recording.bodies_in(op)
        ]

    def remember(self, op: Op, memory: list[Ledger]) -> None:
        self.ledgers.update(zip(self.recording.bodies_in(op), memory, strict=True))

    def _empty(self, body: Body) -> Ledger:
        empty = Ledger.empty(len(self.recording.places[body]), self.recording.depths[body])
        return Ledger(*map(self._varying, empty))

    def _post(self, body: Body, ledger: Ledger) -> None:
        self.ledgers[body] = self.ledgers[body].merge(ledger) if body in self.ledgers else ledger

    def _varying(self, x: Value) -> Value:
        missing = tuple(self.axes - compat.varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    def _shard_map(self, op: Op, args: list[Value]) -> list[Value]:
        # Shards may take different branches, so they keep their own books until they are done.
        axes = tuple(sorted(op.eqn.params["newly_manual_axes"], key=str))

        def run(steps: tuple[Value, ...], args: list[Value]) -> tuple[list[Value], list[Ledger]]:
            varying = self.axes.union(axes) if op.eqn.params["check_vma"] else frozenset()
            local = dataclasses.replace(self, steps=steps, axes=varying, ledgers={})
            results = inline(local, op, args)
            return results, [ledger.across_shards(axes) for ledger in local.recall(op)]

        results, ledgers = shard_map_like(op, run)(self.steps, args)
        for body, ledger in zip(self.recording.bodies_in(op), ledgers, strict=True):
            self._post(body, ledger)
        return list(results)


def _constrained(values: list[Value], shardings: Sequence[Any] | None) -> list[Value]:
    """Where a jit would have put its arguments or results."""
    if shardings is None:
        return values
    return [
        jax.device_put(value, sharding) if isinstance(sharding, jax.sharding.Sharding) else value
        for value, sharding in zip(values, shardings, strict=True)
    ]
