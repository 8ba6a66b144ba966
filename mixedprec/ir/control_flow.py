"""Rebuilding scan, while and cond through their public front ends."""

import functools
from typing import TYPE_CHECKING, Any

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

    def step(carry: list[Value], x: tuple[Value, list[Value]]) -> tuple[list[Value], list[Value]]:
        index, slices = x
        results = interpreter.scan_step(op, index, consts, carry, slices)
        return interpreter.settled(results[:n_carries], carried), results[n_carries:]

    # A position, not a counter: the reversed scan of a backward pass then sees the same indices.
    indices = lax.iota(jnp.int32, params["length"]) if interpreter.counts_steps else None
    carry, ys = lax.scan(
        step,
        interpreter.settled(args[n_consts : n_consts + n_carries], carried),
        (indices, xs),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys]


def _while(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    test, body = op.bodies
    start = len(args) - len(op.eqn.outvars)
    carried = op.eqn.outvars
    batched = bool(test.jaxpr.outvars[0].aval.shape)  # vmap leaves one predicate for each lane.

    def run(part: Body, state: tuple[Value, list[Value]]) -> list[Value]:
        index, carry = state
        operands = [*args[:start], *carry]
        return interpreter.at_step(index).run(part, [operands[i] for i in part.operands])

    def goes_on(state: tuple[Value, list[Value]]) -> Value:
        return interpreter.settled(run(test, state), test.jaxpr.outvars)[0]

    def step(state: tuple[Value, list[Value]]) -> tuple[Value, list[Value]]:
        index, old = state
        new = interpreter.settled(run(body, state), carried)
        if batched:
            lanes = goes_on(state)
            new = [
                lax.select(lax.broadcast_in_dim(lanes, jnp.shape(a), range(lanes.ndim)), a, b)
                for a, b in zip(new, old, strict=True)
            ]
        return None if index is None else index + 1, new

    first = jnp.int32(0) if interpreter.counts_steps else None
    state = first, interpreter.settled(args[start:], carried)
    return lax.while_loop(lambda s: jnp.any(goes_on(s)) if batched else goes_on(s), step, state)[1]


def _cond(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    def branch(body: Body) -> list[Value]:
        return interpreter.settled(interpreter.run(body, args[1:]), op.eqn.outvars)

    branches = [functools.partial(branch, body) for body in op.bodies]
    platforms = op.eqn.params.get("branches_platforms")
    if platforms is None:
        return list(lax.switch(interpreter.settle(args[0], op.eqn.invars[0].aval), branches))
    by_platform: dict[str, Any] = {
        name: branch
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ("default",)
    }
    return list(lax.platform_dependent(**by_platform))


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
