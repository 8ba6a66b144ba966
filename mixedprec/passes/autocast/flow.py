"""Decides the type of every op. The pass and `explain` both ask here.

A value is stored narrow only if it comes from a matmul and all of its uses end in matmuls. So
whatever reaches a softmax, a norm, a carry or a result is never rounded on the way.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from mixedprec.config import Selector
from mixedprec.ir.program import Body, Op, holds_floats
from mixedprec.passes.autocast import origins, tables
from mixedprec.passes.autocast.choice import Choice, choose
from mixedprec.passes.autocast.origins import Origin
from mixedprec.passes.marks import Mark
from mixedprec.runtime import Plan, Type

KEPT, SETTLED = "named in keep", "settled by an inner autocast"


class Need(enum.IntEnum):
    """How exactly a value is needed. It takes the highest need among its uses."""

    NONE = 0
    OPERAND = 1  # A matmul is going to round this very value.
    ROUGH = 2  # It feeds tolerant arithmetic, whose result a matmul is going to round.
    EXACT = 3


class Boundary(NamedTuple):
    """What a call knows of its operands' origins and its results' needs."""

    origins: tuple[Origin, ...]
    needs: tuple[Need, ...] = ()


@dataclasses.dataclass
class Decision:
    """What happens to one op.

    Attributes:
        origins: Those of its operands.
        choice: For a matmul, the type of its operands.
        needs: Those of its results. Empty if they must all keep their types.
        narrow: Whether its results are stored in bfloat16.
        enters: For a call, whether anything inside it changes.
        kept: Whether `keep` names it.
    """

    origins: tuple[Origin, ...]
    choice: Choice | None = None
    needs: tuple[Need, ...] = ()
    narrow: bool = False
    enters: bool = False
    kept: bool = False

    @property
    def boundary(self) -> Boundary:
        return Boundary(self.origins, self.needs)

    @property
    def casts(self) -> bool:
        return self.choice is not None and self.choice.type is not None


class _Traced(NamedTuple):
    ops: dict[Op, tuple[tuple[Origin, ...], Choice | None]]
    results: list[Origin]
    has_matmul: bool


class Layout(NamedTuple):
    """The decisions for a body, and the needs of its arguments."""

    decisions: dict[Op, Decision]
    needs: list[Need]
    changes: bool


class Flow:
    """The analysis of one program under one plan. Bodies are analysed once for each boundary."""

    def __init__(self, plan: Plan, keep: Selector | None) -> None:
        self.plan, self.keep = plan, keep
        # float16 would overflow in activations, and flush their gradients to zero.
        self.stores_narrow = plan.type in (Type.BF16, Type.FP8) and not plan.fp32_results
        self._traced = functools.cache(self._trace)
        self.layout = functools.cache(self._lay_out)

    def keeps(self, op: Op) -> bool:
        return self.keep is not None and self.keep.matches(op.name, op.opcodes, op.scope.backward)

    def spares(self, op: Op) -> str | None:
        """Why an op stays as written, if the user has asked for that."""
        return SETTLED if Mark.SETTLED.is_on(op) else KEPT if self.keeps(op) else None

    def opens(self, op: Op) -> bool:
        """Whether an op's bodies are looked into."""
        if not op.entered:
            return False
        return op.primitive not in tables.FRAGILE and not Mark.SETTLED.is_on(op)

    def _enter(self, body: Body, operands: Sequence[Origin]) -> _Traced:
        return self._traced(body, tuple(operands[i] for i in body.operands))

    def _trace(self, body: Body, given: tuple[Origin, ...]) -> _Traced:
        jaxpr = body.jaxpr
        known = dict(zip(jaxpr.invars, given, strict=True))
        for var, value in zip(jaxpr.constvars, body.consts, strict=True):
            known[var] = origins.of_constant(var, value)

        def read(atoms: Iterable[Any]) -> list[Origin]:
            return [Origin.CONSTANT if type(a) is Literal else known[a] for a in atoms]

        ops, has_matmul = {}, False
        for op in body.ops:
            operands, choice = read(op.eqn.invars), None
            if op.primitive in tables.MATMULS:
                spared = self.spares(op)
                choice = Choice(spared) if spared else choose(op, operands, self.plan)
            if self.opens(op):
                results = self._trace_call(op, operands)
                has_matmul |= any(self._enter(inner, operands).has_matmul for inner in op.bodies)
            elif choice and choice.type:
                has_matmul = True
                results = [Origin.GRADIENT if op.scope.backward else Origin.ACTIVATION]
            else:
                results = [origins.of_result(op, var, operands) for var in op.eqn.outvars]
            known.update(zip(op.eqn.outvars, results, strict=True))
            ops[op] = tuple(operands), choice
        return _Traced(ops, read(jaxpr.outvars), has_matmul)

    def _trace_call(self, op: Op, operands: list[Origin]) -> list[Origin]:
        """The origins of a call's results. Raises those of a loop's carries in `operands`."""
        while True:
            bodies = op.bodies[-1:] if op.primitive == "while" else op.bodies
            each = [self._enter(body, operands).results for body in bodies]
            results, before = [max(found) for found in zip(*each, strict=True)], list(operands)
            for position, origin in zip(op.carried, results, strict=False):
                operands[position] = max(operands[position], origin)
            if operands == before:
                return results

    def _lay_out(self, body: Body, boundary: Boundary) -> Layout:
        traced = self._enter(body, boundary.origins)
        needs: dict[Any, Need] = {}

        def require(atoms: Sequence[Any], wanted: Iterable[Need]) -> None:
            for atom, need in zip(atoms, wanted, strict=False):
                if type(atom) is not Literal:
                    needs[atom] = max(needs.get(atom, Need.NONE), need)

        results = body.jaxpr.outvars
        require(results, (*boundary.needs, *[Need.EXACT] * len(results)))
        forward = {var for op in body.ops if not op.scope.backward for var in op.eqn.outvars}
        decisions = {}
        for op in reversed(body.ops):
            decision = decisions[op] = Decision(*traced.ops[op])
            wanted = self._decide(op, decision, [needs.get(v, Need.NONE) for v in op.eqn.outvars])
            if op.scope.backward:  # A derivative uses what the forward pass stored, as it is.
                saved = [type(atom) is not Literal and atom in forward for atom in op.eqn.invars]
                wanted = [Need.NONE if s else n for s, n in zip(saved, wanted, strict=True)]
            require(op.eqn.invars, wanted)
        changes = any(d.casts or d.narrow or d.enters or d.kept for d in decisions.values())
        return Layout(decisions, [needs.get(var, Need.NONE) for var in body.jaxpr.invars], changes)

    def _decide(self, op: Op, decision: Decision, needs: list[Need]) -> list[Need]:
        """Fills in a decision from the needs of the results, and returns those of the operands."""
        count, need = len(op.eqn.invars), max(needs, default=Need.NONE)
        if self.opens(op):
            return self._decide_call(op, decision, needs)
        may_narrow = self.stores_narrow and all(
            holds_floats(var) and var.aval.dtype == jnp.float32 for var in op.eqn.outvars
        )
        if decision.casts:
            decision.narrow = may_narrow and Need.NONE < need < Need.EXACT
            return [Need.OPERAND] * count
        if self.spares(op):
            decision.kept = self.keeps(op)
            return [Need.EXACT] * count
        if op.primitive in tables.MOVES:
            # A weight is not narrowed here, as its gradient would be rounded too.
            sources = set(decision.origins) - {Origin.CONSTANT}
            activations = bool(sources) and min(sources) >= Origin.ACTIVATION
            decision.narrow = may_narrow and need is Need.OPERAND and activations
            decision.narrow &= all(map(_may_be_cast, op.eqn.invars))
            return [need] * count
        is_steep = op.primitive == "integer_pow" and abs(op.eqn.params["y"]) > 3  # GELU cubes.
        if op.primitive in tables.TOLERANT and not is_steep:
            return [need and max(need, Need.ROUGH)] * count
        tests_sign = op.primitive in tables.COMPARISONS and any(map(_is_zero, op.eqn.invars))
        sums_bias_gradient = op.primitive == "reduce_sum" and op.scope.backward
        if sums_bias_gradient:
            return [Need.NONE]
        return [Need.NONE if tests_sign else Need.EXACT] * count

    def _decide_call(self, op: Op, decision: Decision, needs: list[Need]) -> list[Need]:
        passes = op.primitive in tables.PLAIN_CALLS or self.is_activation(op, decision.origins)
        if passes:
            decision.needs = tuple(needs)
        layouts = [self.layout(body, decision.boundary) for body in op.bodies]
        # A backward rule can't be seen yet, and may hold matmuls though its function has none.
        unseen = op.primitive == "custom_vjp_call" and self.plan.type is not Type.FP32
        decision.enters = unseen or any(layout.changes for layout in layouts)
        return layouts[0].needs if passes else [Need.EXACT] * len(op.eqn.invars)

    def is_activation(self, op: Op, operands: Sequence[Origin]) -> bool:
        """Whether an op is a function like relu: a custom derivative, floats, and no matmul."""
        return (
            op.primitive == "custom_jvp_call"
            and all(map(holds_floats, (*op.eqn.invars, *op.eqn.outvars)))
            and not op.eqn.effects
            and not self._enter(op.bodies[0], operands).has_matmul
        )


def _may_be_cast(atom: Any) -> bool:
    """False for a complex operand, and for a scalar variable, whose gradient is a sum."""
    if not holds_floats(atom):
        return True
    return bool(atom.aval.dtype == jnp.float32 and (type(atom) is Literal or atom.aval.ndim))


def _is_zero(atom: Any) -> bool:
    return type(atom) is Literal and not jnp.ndim(atom.val) and bool(atom.val == 0)


def outer_boundary(body: Body) -> Boundary:
    """The boundary of a whole function."""
    return Boundary(tuple(map(origins.of_argument, body.jaxpr.invars)))
