"""Sees through the scaling of autocast's matmuls, whose multiples are no values of the user's."""

import collections
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from mixedprec.ir.program import Body, Op, walk
from mixedprec.passes.marks import Mark

_CARRIES_A_SCALE = ("broadcast_in_dim", "reshape", "transpose", "pvary", "convert_element_type")


def stand_ins(body: Body) -> dict[Op, Op | None]:
    """For a scaled matmul, the op that gives its true result. For the ops that scale, None."""
    found: dict[Op, Op | None] = {}
    if any(Mark.SCALED.is_on(op) for op, _ in walk(body)):
        _visit(body, set(), found)
    return found


def _variables(op: Op) -> list[Any]:
    return [None if type(atom) is core.Literal else atom for atom in op.eqn.invars]


def _visit(body: Body, scales: set[Any], found: dict[Op, Op | None]) -> None:
    readers, exponents = collections.defaultdict(list), set()
    for op in body.ops:
        inputs = _variables(op)
        for var in inputs:
            readers[var].append(op)
        for inner in op.entered:
            passed = zip(inner.jaxpr.invars, inner.operands, strict=True)
            _visit(inner, {var for var, i in passed if inputs[i] in scales}, found)
        if op.primitive == "shift_left":
            exponents.update(op.eqn.outvars)
        elif (op.primitive == "bitcast_convert_type" and inputs[0] in exponents) or (
            op.primitive in _CARRIES_A_SCALE and inputs[0] in scales
        ):
            scales.update(op.eqn.outvars)
            found[op] = None

    def only_reader(op: Op) -> Op | None:
        users = [user for var in op.eqn.outvars for user in readers[var]]
        return users[0] if len(users) == 1 else None

    def rescales(op: Op) -> bool:
        return op.primitive == "mul" and not scales.isdisjoint(_variables(op))

    for op in body.ops:
        if op in found or op.entered:
            continue
        if Mark.SCALED.is_on(op):
            found[op] = None
            if not op.is_matmul:
                continue
            # An integer sum is converted, and then multiplied by the scale of each operand.
            steps, last = 3 * (op.eqn.outvars[0].aval.dtype == jnp.int32), op
            while (user := only_reader(last)) and (
                steps > 0 or rescales(user) or Mark.SCALED.is_on(user)
            ):
                if user.is_matmul:
                    break
                found[user], last, steps = None, user, steps - 1
            found[op] = last
        elif rescales(op) and (user := only_reader(op)) and "convert" in user.opcodes:
            found[op] = found[user] = None
