"""The pass that makes a padded program compute the real one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from mixedprec.ir.calls import inline
from mixedprec.ir.compat import Value
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.program import Body, Op, Site, holds_floats
from mixedprec.passes.padding import arithmetic, indexing, layout  # noqa: F401 (they fill RULES)
from mixedprec.passes.padding.outline import SIZED, UnprovableError
from mixedprec.passes.padding.plan import FIXED, Binding, Plan
from mixedprec.passes.padding.step import RULES, RefusedError, Sizes, Step, require, varies

_KEPT_CALLS = ("scan", "while", "cond", "remat2")
_SHARDING_OPS = ("shard_map", "sharding_constraint", "reshard")


def run_padded(plan: Plan, binding: Binding, args: Sequence[Value]) -> list[Value]:
    """Evaluate a plan's program. The padding of floating-point results is zero."""
    context = list(binding.sizes), binding.values
    return PaddingPass(plan=plan, context=context).run(plan.padded.body, args)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaddingPass(Interpreter):
    """The context is the contents of the plan's slots: the sizes, and the values."""

    plan: Plan
    callers: tuple[Op, ...] = ()

    @property
    def counts_steps(self) -> bool:
        return True

    def constants(self, body: Body) -> Sequence[Value]:
        literals = sum(type(atom) is core.Literal for atom in body.jaxpr.outvars)
        slots = self.plan.value_slots(body, literals + len(body.consts))[literals:]
        return [self._value(slot, const) for slot, const in zip(slots, body.consts, strict=True)]

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        step = self._step(op, self._with_literals(op, op.eqn.invars, args))
        try:
            require(not _is_sharded(op), "shards an array")
            if op.bodies:
                inner = dataclasses.replace(self, callers=(*self.callers, op))
                if op.primitive in _KEPT_CALLS:
                    return inner.enter(op, step.args)
                return inline(inner, op, step.args)
            if any(map(varies, (*step.ins, *step.outs, step.sized))) or op.primitive == "div":
                require(not op.eqn.effects, "has an effect that would see the padding")
                require(op.primitive in RULES, "has no padding rule")
                return RULES[op.primitive](step)
            return step.bind()
        except (
            RefusedError,
            NotImplementedError,
            TypeError,
        ) as refusal:  # Or a dtype that lax lacks.
            raise UnprovableError.at(Site(op, self.callers), str(refusal)) from None

    def finish(self, body: Body, results: list[Value]) -> list[Value]:
        atoms = body.jaxpr.outvars
        results = self._with_literals(body, atoms, results)
        caller = self.callers[-1] if self.callers else None
        if caller and not (caller.primitive == "while" and body is caller.bodies[0]):
            return results
        # A padded lane must not keep a vmapped loop going, nor a padded NaN trip jax_debug_nans.
        sizes = Sizes(self.context[0])
        return [
            sizes.mask(x, dims, range(len(dims)), 0) if caller or holds_floats(atom) else x
            for x, atom, dims in zip(results, atoms, self.plan.sizes_of(body, atoms), strict=False)
        ]

    def scan_step(
        self, op: Op, index: Value, consts: list[Value], carry: list[Value], slices: list[Value]
    ) -> list[Value]:
        def run() -> list[Value]:
            return self.run(op.bodies[0], [*consts, *carry, *slices])

        def skip() -> list[Value]:
            avals = [atom.aval for atom in op.bodies[0].jaxpr.outvars[len(carry) :]]
            return [*carry, *(jnp.zeros(aval.shape, aval.dtype) for aval in avals)]

        step = self._step(op, [])
        (length,) = step.sized
        # A branch, not a select: a padded step must have no effects, and may never end.
        return list(lax.cond(index < step.real(length), run, skip)) if length.varies else run()

    def _step(self, op: Op, args: list[Value]) -> Step:
        eqn, name = op.eqn, SIZED.get(op.primitive)
        extra = len(jax.tree.leaves(eqn.params[name])) if name else 0
        *dims, sized = self.plan.sizes_of(op, (*eqn.invars, *eqn.outvars), extra)
        count = len(eqn.invars)
        return Step(self.context[0], op, args, dims[:count], dims[count:], sized)

    def _with_literals(
        self, part: Op | Body, atoms: Sequence[Any], values: list[Value]
    ) -> list[Value]:
        places = [place for place, atom in enumerate(atoms) if type(atom) is core.Literal]
        for place, slot in zip(places, self.plan.value_slots(part, len(places)), strict=True):
            values[place] = self._value(slot, values[place])
        return values

    def _value(self, slot: int, fixed: Value) -> Value:
        return fixed if slot == FIXED else self.context[1][slot]


def _is_sharded(op: Op) -> bool:
    params = op.eqn.params
    given = [*params.get("in_shardings", ()), *params.get("out_shardings", ())]
    given += params["devices"] if op.primitive == "device_put" else ()
    return op.primitive in _SHARDING_OPS or any(
        isinstance(sharding, jax.sharding.Sharding) for sharding in given
    )
