"""Finds the float32 stretches between matmuls that a backward pass should run again.

A norm, a softmax or a GELU computes in float32, and its derivative would keep several float32
arrays. Run again from the matmul's result, it keeps only that, and its gradient is still exact.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.core import Literal

from mixedprec.ir.custom_rules import ancestors
from mixedprec.ir.program import Body, Op, holds_floats, walk
from mixedprec.passes.autocast.flow import Decision
from mixedprec.passes.autocast.origins import Origin
from mixedprec.passes.autocast.tables import CHEAP, COMPARISONS, NONLINEAR

STRETCH, REPLAY = "stretch", "replay"


class _Signature(NamedTuple):
    """All that running a body reads of its jaxpr."""

    invars: Sequence[Any]
    outvars: Sequence[Any]
    constvars: Sequence[Any] = ()


def with_stretches(body: Body, decisions: Mapping[Op, Decision]) -> Body:
    """`body`, arranged so that its backward pass runs each such stretch again.

    If that pass is yet to be made, each stretch becomes a call named `STRETCH`. If it is in the
    body already, a call named `REPLAY` goes before the first op that reads what a stretch made.
    """
    runs = [(cheap, list(group)) for cheap, group in itertools.groupby(body.ops, _is_cheap)]
    marked = [
        (
            cheap and any(Origin.ACTIVATION in decisions[op].origins and _saves(op) for op in run),
            run,
        )
        for cheap, run in runs
    ]
    if any(op.scope.backward for op in body.ops):
        ops = list(_with_replays(body, [run for chosen, run in marked if chosen], decisions))
    else:
        ops = [op for chosen, run in marked for op in ([_gather(body, run)] if chosen else run)]
    return dataclasses.replace(body, ops=ops)


def _with_replays(
    body: Body, stretches: list[list[Op]], decisions: Mapping[Op, Decision]
) -> Iterator[Op]:
    forward = [op for op in body.ops if not op.scope.backward]
    kept = set(_read(op for op in forward if decisions[op].casts))
    kept.update(var for op in forward if decisions[op].narrow for var in op.eqn.outvars)
    wanted = set(_read(op for op in body.ops if op.scope.backward)) - kept
    gradients = {var for op in body.ops if op.scope.backward for var in op.eqn.outvars}
    pending = {}
    for run in stretches:
        saved = [var for op in run for var in op.eqn.outvars if var in wanted and holds_floats(var)]
        pending.update(dict.fromkeys(saved, (run, saved)))
    for op in body.ops:
        for var in _read([op]) if op.scope.backward else ():
            if var in pending:
                run, saved = pending[var]
                for each in saved:
                    del pending[each]
                ops = ancestors(dataclasses.replace(body, ops=run), saved)
                # The op's gradient passes through too, so that the replay can't run any sooner.
                gradient = [var for var in _read([op]) if var in gradients][:1]
                yield _call(REPLAY, body, ops, saved, passed=gradient)
        yield op


def _read(ops: Iterable[Op]) -> list[Any]:
    return [atom for op in ops for atom in op.eqn.invars if type(atom) is not Literal]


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
    made, inside = (var for op in ops for var in op.eqn.outvars), set(ops)
    results = [var for var in made if body.last_readers.get(var, ops[0]) not in inside]
    return _call(STRETCH, body, ops, results)


def _call(
    name: str, body: Body, ops: list[Op], results: list[Any], passed: Sequence[Any] = ()
) -> Op:
    made = {var for op in ops for var in op.eqn.outvars}
    invars = list(dict.fromkeys(var for var in (*_read(ops), *passed) if var not in made))
    outvars = [*results, *passed]
    inner = dataclasses.replace(body, jaxpr=_Signature(invars, outvars), consts=(), ops=ops)
    unnamed = ops[0].eqn.source_info.replace(name_stack=source_info_util.new_name_stack())
    eqn = ops[0].eqn.replace(invars=invars, outvars=outvars, source_info=unnamed)
    return Op(eqn, name, body.scope, (), bodies=(inner,))
