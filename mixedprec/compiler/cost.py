"""Estimates of what a program costs. No clock is read, so that every run decides alike."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from mixedprec.ir.operands import contracted_axes
from mixedprec.ir.program import Body, Op

# Round figures for one CPU core. Only their ratios matter.
_SECONDS_PER_MULTIPLY = 2e-11
_SECONDS_PER_BYTE, _SECONDS_PER_COPIED_BYTE = 5e-11, 1e-10
_SECONDS_PER_COMPILE, _COMPILE_SECONDS_PER_OP = 0.02, 1e-3
_ACCELERATOR_SPEEDUP = 200
_STEPS_OF_A_WHILE_LOOP = 10


class Cost(NamedTuple):
    """Work in CPU seconds, the most bytes alive at once, and the number of ops."""

    work: float
    memory: int
    ops: int

    @property
    def compile_seconds(self) -> float:
        return _SECONDS_PER_COMPILE + _COMPILE_SECONDS_PER_OP * self.ops

    def seconds(self, platform: str) -> float:
        return self.work / (1 if platform == "cpu" else _ACCELERATOR_SPEEDUP)


def cost_of(body: Body) -> Cost:
    last_readers, work, ops = body.last_readers, 0.0, len(body.ops)
    peak = now = sum(map(_bytes, body.jaxpr.invars))
    dying: dict[Op | None, int] = {}
    for op in body.ops:
        made = 0
        for var in op.eqn.outvars:
            size, reader = _bytes(var), last_readers.get(var, op)
            made += size
            dying[reader] = dying.get(reader, 0) + size
        now += made
        inner_memory = 0
        for inner in op.bodies:
            cost = cost_of(inner)
            steps = _STEPS_OF_A_WHILE_LOOP if op.primitive == "while" else 1
            work += cost.work * op.eqn.params.get("length", steps)
            ops += cost.ops
            inner_memory = max(inner_memory, cost.memory - sum(map(_bytes, inner.jaxpr.invars)))
        if not op.bodies:
            work += made * _SECONDS_PER_BYTE + _multiplies(op) * _SECONDS_PER_MULTIPLY
        peak = max(peak, now + max(0, inner_memory - made))
        now -= dying.pop(op, 0)
    return Cost(work, peak, ops)


def copy_cost(avals: Iterable[Any]) -> Cost:
    size = sum(map(_size, avals))
    return Cost(size * _SECONDS_PER_COPIED_BYTE, size, 0)


def _bytes(var: Any) -> int:
    return _size(var.aval)


def _size(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "shape") else 0


def _multiplies(op: Op) -> int:
    axes = contracted_axes(op, 1)
    if axes is None:
        return 0
    kernel, result = op.eqn.invars[1].aval.shape, op.eqn.outvars[0].aval.shape
    return math.prod([*result, *(kernel[axis] for axis in axes)])
