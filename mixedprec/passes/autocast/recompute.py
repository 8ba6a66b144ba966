"""Finds the float32 stretches between matmuls that a backward pass should run again.

A norm, a softmax or a GELU computes in float32, and its derivative would keep several float32
arrays. Run again from the matmul's result, it keeps only that, and its gradient is still exact.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.core import Literal

from mixedprec.ir.program import Body, Op, walk
from mixedprec.passes.autocast.flow import Decision
from mixedprec.passes.autocast.origins import Origin
from mixedprec.passes.autocast.tables import CHEAP, COMPARISONS, NONLINEAR

STRETCH = "recomputed stretch"


class _Signature(NamedTuple):
    """All that running a body reads of its jaxpr."""

    invars: Sequence[Any]
    outvars: Sequence[Any]
    constvars: Sequence[Any] = ()


def with_stretches(body: Body, decisions: Mapping[Op, Decision]) -> Body:
    """`body`, with each such stretch of ops gathered into one call named `STRETCH`."""
    ops: list[Op] = []
    for cheap, group in itertools.groupby(body.ops, _is_cheap):
        run = list(group)
        if cheap and any(Origin.ACTIVATION in decisions[op].origins and _saves(op) for op in run):
            ops.append(_gather(body, run))
        else:
            ops += run
    return dataclasses.replace(body, ops=ops)


def is_worth_saving(primitive: Any, *avals: Any, **params: Any) -> bool:
    """The checkpoint policy of a stretch: a mask, such as relu's, is smaller than its operand."""
    return primitive.name in COMPARISONS


def _with_contents(op: Op) -> list[Op]:
    return [op, *(site.op for body in op.bodies for site in walk(body))]


def _is_cheap(op: Op) -> bool:
    return not (op.scope.backward or op.eqn.effects) and all(
        part.primitive in CHEAP for part in _with_contents(op)
    )


def _saves(op: Op) -> bool:
    return any(
        part.primitive in NONLINEAR and not (part.primitive in ("mul", "div") and part.constants)
        for part in _with_contents(op)
    )


def _gather(body: Body, ops: list[Op]) -> Op:
    made, inside = dict.fromkeys(var for op in ops for var in op.eqn.outvars), set(ops)
    read = (atom for op in ops for atom in op.eqn.invars if type(atom) is not Literal)
    invars = list(dict.fromkeys(var for var in read if var not in made))
    outvars = [var for var in made if body.last_readers.get(var, ops[0]) not in inside]
    inner = dataclasses.replace(body, jaxpr=_Signature(invars, outvars), consts=(), ops=ops)
    unnamed = ops[0].eqn.source_info.replace(name_stack=source_info_util.new_name_stack())
    eqn = ops[0].eqn.replace(invars=invars, outvars=outvars, source_info=unnamed)
    return Op(eqn, STRETCH, body.scope, (), bodies=(inner,))
