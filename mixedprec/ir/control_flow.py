"""Rebuilding scan, while and cond through their public front ends."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.ir import compat
from mixedprec.ir.calls import EnterRule, stage
from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, Op

if TYPE_CHECKING:
    from mixedprec.ir.interpreter import Interpreter


def _scan(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    (body,), params = op.bodies, op.eqn.params
    n_consts, n_carries = compat.scan_counts(op.eqn)
    consts, xs = args[:n_consts], args[n_consts + n_carries :]
    carried = body.jaxpr.invars[n_consts : n_consts + n_carries]

    def step(state: tuple[list[Value], Any], x: tuple[Value, list[Value]]) -> tuple[Any, Any]:
        (carry, memory), (index, slices) = state, x
        interpreter.remember(op, memory)
        results = interpreter.scan_step(op, index, consts, carry, slices)
        carry = interpreter.settled(results[:n_carries], carried)
        return (carry, interpreter.recall(op)), results[n_carries:]

    # A position, not a counter: the reversed scan of a backward pass then sees the same indices.
    indices = lax.iota(jnp.int32, params["length"]) if interpreter.counts_steps else None
    first = interpreter.settled(args[n_consts : n_consts + n_carries], carried)
    (carry, memory), ys = lax.scan(
        step,
        (first, interpreter.recall(op)),
        (indices, xs),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    interpreter.remember(op, memory)
    return [*carry, *ys]


class _WhileState(NamedTuple):
    step: Value
    carry: list[Value]
    goes_on: Value
    memory: Any


def _while(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    test, body = op.bodies
    start = len(args) - len(op.eqn.outvars)
    carried = op.eqn.outvars
    batched = bool(test.jaxpr.outvars[0].aval.shape)  # vmap leaves one predicate for each lane.
    # The test's result is carried if the step needs it, or if the test must update the memory.
    tests_in_step = batched or bool(interpreter.recall(op))

    def run(part: Body, index: Value, carry: list[Value], atoms: Any) -> list[Value]:
        operands = [*args[:start], *carry]
        results = interpreter.at_step(index).run(part, [operands[i] for i in part.operands])
        return interpreter.settled(results, atoms)

    def state_at(index: Value, carry: list[Value]) -> _WhileState:
        goes_on = run(test, index, carry, test.jaxpr.outvars)[0] if tests_in_step else None
        return _WhileState(index, carry, goes_on, interpreter.recall(op))

    def condition(state: _WhileState) -> Value:
        if tests_in_step:
            return jnp.any(state.goes_on)
        return run(test, state.step, state.carry, test.jaxpr.outvars)[0]

    def step(state: _WhileState) -> _WhileState:
        index, old, lanes, memory = state
        interpreter.remember(op, memory)
        new = run(body, index, old, carried)
        if batched:
            new = [
                lax.select(lax.broadcast_in_dim(lanes, jnp.shape(a), range(lanes.ndim)), a, b)
                for a, b in zip(new, old, strict=True)
            ]
        return state_at(None if index is None else index + 1, new)

    index = jnp.int32(0) if interpreter.counts_steps else None
    first = state_at(index, interpreter.settled(args[start:], carried))
    last = lax.while_loop(condition, step, first)
    interpreter.remember(op, last.memory)
    return last.carry


def _cond(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    before = interpreter.recall(op)

    def branch(body: Body) -> tuple[list[Value], Any]:
        interpreter.remember(op, before)
        results = interpreter.settled(interpreter.run(body, args[1:]), op.eqn.outvars)
        return results, interpreter.recall(op)

    branches = [functools.partial(branch, body) for body in op.bodies]
    platforms = op.eqn.params.get("branches_platforms")
    if platforms is None:
        results, memory = lax.switch(interpreter.settle(args[0], op.eqn.invars[0].aval), branches)
    else:
        by_platform: dict[str, Any] = {
            name: branch
            for names, branch in zip(platforms, branches, strict=True)
            for name in names or ("default",)
        }
        results, memory = lax.platform_dependent(**by_platform)
    interpreter.remember(op, memory)
    return list(results)


def _cached(rule: EnterRule) -> EnterRule:
    def enter(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
        if interpreter.cache_key(op) is None:
            return rule(interpreter, op, args)
        params = tuple(p for p in op.eqn.params.values() if not any(compat.jaxprs_in(p)))
        staged, operands = stage(interpreter, op, args, rule, params)
        return list(staged.out_tree.unflatten(jax.core.eval_jaxpr(staged.jaxpr, (), *operands)))

    return enter


CONTROL_FLOW_RULES: dict[str, EnterRule] = {
    "scan": _cached(_scan),
    "while": _cached(_while),
    "cond": _cached(_cond),
}
