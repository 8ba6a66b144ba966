"""Which values of a program are measured, and in which body's ledger each has its row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mixedprec.ir.program import Body, Op, holds_floats

LOOPS = ("scan", "while")
CONTROL_FLOW = (*LOOPS, "cond", "shard_map")
# Their result has the same statistics as their operand.
_REARRANGES = frozenset("reshape squeeze transpose broadcast_in_dim rev copy stop_gradient".split())

# A result of an op, or with no op, an argument of the function.
Place = tuple[Op | None, int]


def _measurable(atoms: Sequence[Any]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if holds_floats(atom) and math.prod(atom.aval.shape)]


class Places:
    """The function has a ledger, and so has each body of control flow. Plain calls have none.

    Attributes:
        measured: For each op, the positions of the results that are measured.
        same_as: Places that need no measuring, and the place that stands for each.
        rows: The places in each ledger.
        depths: How many loops enclose each ledger's body. The batches are the outermost.
    """

    def __init__(self, body: Body) -> None:
        self.body = body
        self.measured: dict[Op | None, list[int]] = {None: _measurable(body.jaxpr.invars)}
        self.same_as: dict[Place, Place] = {}
        self.rows: dict[Body, list[Place]] = {body: [(None, i) for i in self.measured[None]]}
        self.depths = {body: 1}
        self._visit(body, body)

    def _visit(self, body: Body, owner: Body) -> None:
        known: dict[Any, Place] = {}
        for op in body.ops:
            for inner in op.entered:
                if op.primitive in CONTROL_FLOW:
                    self.rows[inner] = []
                    self.depths[inner] = self.depths[owner] + (op.primitive in LOOPS)
                self._visit(inner, inner if inner in self.rows else owner)
            if op.entered or not (positions := _measurable(op.eqn.outvars)):
                continue
            if op.primitive in _REARRANGES and not op.constants and op.eqn.invars[0] in known:
                self.same_as[op, 0] = known[op.eqn.outvars[0]] = known[op.eqn.invars[0]]
            else:
                self.measured[op] = positions
                known.update((op.eqn.outvars[i], (op, i)) for i in positions)
                self.rows[owner] += [(op, i) for i in positions]

    def ledgers_in(self, op: Op) -> Iterator[Body]:
        for body in op.entered:
            if self.rows.get(body):
                yield body
            for inner in body.ops:
                yield from self.ledgers_in(inner)

    def aval(self, place: Place) -> Any:
        op, position = place
        return (op.eqn.outvars if op else self.body.jaxpr.invars)[position].aval
