"""The interpreter that takes a reading of each floating-point result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mixedprec.analysis.profiling.ledger import Ledger
from mixedprec.analysis.profiling.measure import measure
from mixedprec.analysis.profiling.places import CONTROL_FLOW, Place, Places
from mixedprec.formats import Format
from mixedprec.ir import compat
from mixedprec.ir.calls import inline, shard_map_like
from mixedprec.ir.compat import Value
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.program import Body, Op


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recorder(Interpreter):
    """Collects `readings`, which each body that has a ledger posts to it when it ends.

    Attributes:
        steps: The indices of the enclosing loops.
        compiled_op: In an eager run, gives the function that runs one control-flow op.
        axes: The manual mesh axes, along which the ledgers vary.
    """

    places: Places
    format: Format
    steps: tuple[Value, ...]
    compiled_op: Callable[[Op], Any] | None = None
    readings: dict[Place, Value] = dataclasses.field(default_factory=dict)
    ledgers: dict[Body, Ledger] = dataclasses.field(default_factory=dict)
    axes: frozenset[Any] = frozenset()

    def measure(self, op: Op | None, values: Sequence[Value]) -> None:
        for position in self.places.measured.get(op, ()):
            self.readings[op, position] = measure(values[position], self.format)

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        if not op.entered:
            results = op.bind(args)
            self.measure(op, results)
            return results
        if op.primitive not in CONTROL_FLOW:  # Nothing is differentiated, so calls are inlined.
            args = _constrained(args, op.eqn.params.get("in_shardings"))
            return _constrained(inline(self, op, args), op.eqn.params.get("out_shardings"))
        if self.compiled_op:
            results, ledgers = self.compiled_op(op)(args, *self.steps)
            self.remember(op, ledgers)
            return list(results)
        return self._shard_map(op, args) if op.primitive == "shard_map" else self.enter(op, args)

    def finish(self, body: Body, results: list[Value]) -> list[Value]:
        if rows := self.places.rows.get(body):
            readings = [self._varying(self.readings.pop(place)) for place in rows]
            table = np.stack(readings) if self.compiled_op else jnp.stack(readings)
            self._post(body, Ledger.of(table, self.steps))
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
        return [self.ledgers.get(body) or self._empty(body) for body in self.places.ledgers_in(op)]

    def remember(self, op: Op, memory: list[Ledger]) -> None:
        self.ledgers.update(zip(self.places.ledgers_in(op), memory, strict=True))

    def _empty(self, body: Body) -> Ledger:
        empty = Ledger.empty(len(self.places.rows[body]), self.places.depths[body])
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
        for body, ledger in zip(self.places.ledgers_in(op), ledgers, strict=True):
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
