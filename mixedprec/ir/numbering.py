"""Serial numbers for ops, such that an op that remat recomputes has its original's number."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend import core

from mixedprec.ir.program import Body, Op


def number_ops(body: Body) -> None:
    """Set every op's `serial`. The body must have been read with `share=False`."""
    numbering = _Numbering()
    numbering.visit(body, [next(numbering.fresh) for _ in body.jaxpr.invars])


class _Numbering:
    """Value numbering: a recomputed op comes from the same line and reads the same values."""

    def __init__(self) -> None:
        self.fresh = itertools.count(1)
        self.known: dict[Hashable, int] = {}

    def number(self, op: Op, inputs: Sequence[Hashable]) -> int:
        key = (op.primitive, id(op.eqn.source_info.traceback), *inputs)
        if not (op.scope.recomputed and key in self.known):
            self.known[key] = next(self.fresh)
        return self.known[key]

    def visit(self, body: Body, args: Sequence[Hashable]) -> list[Hashable]:
        values: dict[Any, Hashable] = dict(zip(body.jaxpr.invars, args, strict=True))
        values.update(zip(body.jaxpr.constvars, map(id, body.consts), strict=True))

        def read(atoms: Sequence[Any]) -> list[Hashable]:
            return [repr(a.val) if type(a) is core.Literal else values[a] for a in atoms]

        for op in body.ops:
            values.update(zip(op.eqn.outvars, self.results(op, read(op.eqn.invars)), strict=True))
        return read(body.jaxpr.outvars)

    def results(self, op: Op, inputs: list[Hashable]) -> list[Hashable]:
        if op.primitive == "scan":
            return self.scan_results(op, inputs)
        op.serial = self.number(op, inputs)
        results = [self.visit(body, [inputs[i] for i in body.operands]) for body in op.bodies]
        if len(results) == 1:
            return results[0]
        if op.primitive == "reduce_precision":  # Remat puts one on each value that it saves.
            return inputs
        return [(op.serial, position) for position in range(len(op.eqn.outvars))]

    def scan_results(self, op: Op, inputs: list[Hashable]) -> list[Hashable]:
        # A stacked value has the number of its slices, so it is known again in the backward scan.
        op.serial = next(self.fresh)
        (body,) = op.bodies
        makers = {var: inner for inner in body.ops for var in inner.eqn.outvars}
        for position, result in zip(op.carried, body.jaxpr.outvars, strict=False):
            # Differentiation makes a new scan, but keeps the op that computes each carry.
            maker = op if type(result) is core.Literal else makers.get(result, op)
            inputs[position] = self.number(maker, ["carry", inputs[position]])
        results = self.visit(body, inputs)
        return [
            *((inputs[position], "last") for position in op.carried),
            *results[len(op.carried) :],
        ]
