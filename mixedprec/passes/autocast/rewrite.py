"""The pass that carries out what `Flow` decides."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.formats.array_types import typed_like
from mixedprec.formats.eager import is_eager
from mixedprec.ir.calls import inline
from mixedprec.ir.compat import Value
from mixedprec.ir.custom_rules import CUSTOM_RULES
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.program import Body, Op, holds_floats, read_jaxpr
from mixedprec.passes.autocast.flow import Boundary, Decision, Flow
from mixedprec.passes.autocast.matmul import Product, narrow_matmul
from mixedprec.passes.autocast.operands import cast
from mixedprec.passes.autocast.origins import Origin
from mixedprec.passes.autocast.recompute import REPLAY, STRETCH, is_worth_saving, with_stretches
from mixedprec.passes.marks import Mark


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutocastPass(Interpreter):
    """Runs matmuls narrow. A value that was float32 may be bfloat16 between them.

    Attributes:
        boundary: That of the call whose bodies `run` is given.
        decisions: Those of the body whose ops `apply` is given.
        recomputes: Whether float32 stretches are run again for the backward pass.
        linear: Whether this is the tangent half of a custom rule, which JAX may transpose.
    """

    flow: Flow
    boundary: Boundary
    recomputes: bool
    linear: bool = False
    decisions: Mapping[Op, Decision] = dataclasses.field(default_factory=dict)

    def rewrite(self, body: Body, args: Sequence[Value]) -> list[Value]:
        """Run a whole function. Its results keep their types."""
        return self.settled(self.run(body, args), body.jaxpr.outvars)

    def run(self, body: Body, args: Sequence[Value], only: set[Op] | None = None) -> list[Value]:
        decisions = self.flow.layout(body, self.boundary).decisions
        if self.recomputes and only is None and not is_eager():
            body = with_stretches(body, decisions)
        # `only` would spare the matmuls with which a custom rule prepares its derivative.
        return Interpreter.run(dataclasses.replace(self, decisions=decisions), body, args)

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        if op.primitive in (STRETCH, REPLAY):
            once = dataclasses.replace(self, recomputes=False)
            stretch = functools.partial(Interpreter.run, once, op.bodies[0])
            if op.primitive == REPLAY:  # The barrier keeps XLA from merging it with the first run.
                return stretch(lax.optimization_barrier(args))
            return list(jax.checkpoint(stretch, policy=is_worth_saving)(args))
        decision = self.decisions[op]
        if decision.casts:
            return [self._matmul(op, args, decision)]
        if decision.narrow:
            pairs = zip(args, op.eqn.invars, strict=True)
            return op.bind([cast(x, jnp.bfloat16) if holds_floats(a) else x for x, a in pairs])
        if not decision.enters:
            with Mark.SETTLED.on_new_ops(decision.kept):
                return op.bind(self.settled(args, op.eqn.invars))
        inner = dataclasses.replace(self, boundary=decision.boundary, decisions={})
        if op.primitive in CUSTOM_RULES:  # A rule outlives this call, so it must not hold on to it.
            inner = dataclasses.replace(inner, flow=Flow(self.flow.plan, self.flow.keep))
        if self.flow.is_activation(op, decision.origins):
            return dataclasses.replace(inner, recomputes=False)._activation(op, args)
        return inner.enter(op, args)

    def settle(self, value: Value, aval: Any) -> Value:
        was_float32 = isinstance(aval, jax.core.ShapedArray) and aval.dtype == jnp.float32
        if was_float32 and jax.typeof(value).dtype == jnp.bfloat16:
            return typed_like(value, aval)
        return value

    def cache_key(self, op: Op) -> Hashable | None:
        return self.flow.plan, self.flow.keep, self.boundary, self.recomputes, self.linear

    def derivative(
        self, op: Op, fun: Callable[..., Any], args: Sequence[Any], backward: bool
    ) -> Any:
        closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        body = read_jaxpr(closed, op.scope._replace(backward=backward or op.scope.backward))
        inner = AutocastPass(
            flow=Flow(self.flow.plan, self.flow.keep),
            boundary=Boundary((Origin.GRADIENT,) * len(body.jaxpr.invars)),
            recomputes=False,
            linear=not backward,
        )
        results = inner.rewrite(body, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _matmul(self, op: Op, args: list[Value], decision: Decision) -> Value:
        choice, aval = decision.choice, op.eqn.outvars[0].aval
        assert choice is not None and choice.type is not None

        def function(*args: Value) -> Value:
            return op.bind(args, preferred_element_type=jnp.dtype(jnp.float32))[0]

        dtype = jnp.bfloat16 if decision.narrow else aval.dtype
        product = Product(function, choice.type, choice.derivative_type, choice.gradient, dtype)
        for position, atom in enumerate(op.eqn.invars[:2]):
            if not holds_floats(atom):
                args[position] = cast(args[position], jnp.float32)
        result = narrow_matmul(op, args, product, self.linear)
        return typed_like(result, aval) if aval.weak_type and not decision.narrow else result

    def _activation(self, op: Op, args: list[Value]) -> list[Value]:
        """Run a function like relu on narrow values, with the derivative that it came with."""
        call = jax.custom_jvp(lambda *args: inline(self, op, list(args)))

        def jvp(primals: Any, tangents: Any) -> tuple[list[Value], list[Value]]:
            results = call(*primals)
            primals, tangents = (self.settled(xs, op.eqn.invars) for xs in (primals, tangents))
            _, dots = jax.jvp(lambda *args: op.bind(args), primals, tangents)
            return results, [cast(dot, x.dtype) for dot, x in zip(dots, results, strict=True)]

        call.defjvp(jvp)
        return list(call(*args))
