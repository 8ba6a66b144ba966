"""Rebuilding calls that carry their own derivative or batching rule.

The rules are lazy and private, so each is reached by transforming the original op. The forward
half of the result is rewritten like the function itself; the linear half goes to `derivative`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from mixedprec.formats import is_float
from mixedprec.ir.calls import EnterRule, inline
from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, Op, read_jaxpr, walk

if TYPE_CHECKING:
    from mixedprec.ir.interpreter import Interpreter


def _call_body(interpreter: "Interpreter", op: Op) -> Callable[..., list[Value]]:
    interpreter = interpreter.with_context(None)  # The rule outlives the trace of the context.

    def call(context: Any, args: list[Value]) -> list[Value]:
        return interpreter.settled(
            inline(interpreter.with_context(context), op, args), op.eqn.outvars
        )

    return call


def _read_transformed(op: Op, fun: Callable[..., Any], args: list[Value]) -> tuple[Body, Any]:
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    body = op.bodies[0]
    constant = {i for i, flag in zip(body.operands, body.constant_args, strict=True) if flag}
    flags = [i in constant for i in range(len(args))]
    by_operand = dict(zip(body.operands, body.weights, strict=False))
    weights = [by_operand.get(i) for i in range(len(args))]
    return read_jaxpr(closed, op.scope, flags, share=False, weights=weights), jax.tree.structure(
        shapes
    )


def ancestors(body: Body, atoms: Sequence[Any]) -> list[Op]:
    """The ops that `atoms` are computed from, in program order."""
    needed = {atom for atom in atoms if type(atom) is not core.Literal}
    ops = []
    for op in reversed(body.ops):
        if not needed.isdisjoint(op.eqn.outvars):
            ops.append(op)
            needed.update(atom for atom in op.eqn.invars if type(atom) is not core.Literal)
    return ops[::-1]


def _leaves(ops: Sequence[Op]) -> list[Op]:
    nested = ([op, *(site.op for body in op.bodies for site in walk(body))] for op in ops)
    return [op for group in nested for op in group if op.opcodes]


@jax.tree_util.register_static
class _Saved(tuple[int]):
    """Stands for the operand at a position."""


def _forward_half(
    interpreter: "Interpreter",
    op: Op,
    args: list[Value],
    perturbed: list[int],
    split: Callable[..., tuple[Any, Any]],
    call: Callable[..., list[Value]],
) -> tuple[list[Value], Any]:
    """The op's results, and the linear function that `split` (linearize or vjp) gives for it."""

    def forward(*args: Value) -> tuple[Any, Any]:
        def of_perturbed(*values: Value) -> list[Value]:
            changed = dict(zip(perturbed, values, strict=True))
            return op.bind([changed.get(i, arg) for i, arg in enumerate(args)])

        # A program cannot return a ref, so one that the rule saves is named by its position.
        refs = {id(x): _Saved([i]) for i, x in enumerate(args) if isinstance(x, jax.Ref)}
        results, linear = split(of_perturbed, *(args[i] for i in perturbed))
        return results, jax.tree.map(lambda x: refs.get(id(x), x), linear)

    body, tree = _read_transformed(op, forward, args)
    # Ops that only prepare the derivative are no part of the function.
    primal_ops = ancestors(body, body.jaxpr.outvars[: len(op.eqn.outvars)])
    new = _leaves(primal_ops)
    old = _leaves(ancestors(op.bodies[0], op.bodies[0].jaxpr.outvars))
    same_ops = [leaf.name for leaf in new] == [leaf.name for leaf in old]
    for position, leaf in enumerate(new):
        leaf.serial = old[position].serial if same_ops else hash((op.serial, position)) % 2**31
    outputs = interpreter.run(body, args, only=set(primal_ops))
    results, linear = tree.unflatten(interpreter.settled(outputs, body.jaxpr.outvars))
    linear = jax.tree.map(
        lambda x: args[x[0]] if type(x) is _Saved else x,
        linear,
        is_leaf=lambda x: type(x) is _Saved,
    )
    if not (same_ops or op.eqn.effects):
        # The rule reaches its value another way, but value_and_grad must agree with a plain call.
        results = call(interpreter.context, args)
    return results, linear


def _dense(tangent: Value) -> Value:
    if type(tangent) is not SymbolicZero:
        return tangent
    if tangent.dtype == jax.dtypes.float0:
        return np.zeros(tangent.shape, tangent.dtype)
    return ad.zeros_like_aval(tangent.aval)


def _custom_jvp(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    bare = interpreter.with_context(None)
    call = jax.custom_jvp(_call_body(bare, op))

    def jvp(primals: Any, tangents: Any) -> tuple[list[Value], list[Value]]:
        (context, args), (_, dots) = primals, tangents
        perturbed = [
            i for i, dot in enumerate(dots) if type(dot) is not SymbolicZero and is_float(dot.dtype)
        ]
        results, linear = _forward_half(
            bare.with_context(context), op, args, perturbed, jax.linearize, call
        )
        return results, bare.derivative(op, linear, [dots[i] for i in perturbed], backward=False)

    call.defjvp(jvp, symbolic_zeros=True)
    return list(call(interpreter.context, interpreter.settled(args, op.eqn.invars)))


@jax.tree_util.register_static
class _Positions(tuple[int, ...]):
    """Operand positions, saved among the residuals without becoming arrays."""


def _custom_vjp(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    bare = interpreter.with_context(None)
    call = jax.custom_vjp(_call_body(bare, op))
    count = len(args)

    def forward(*primals: Any) -> tuple[list[Value], Any]:
        context, args = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        perturbed = [
            i
            for i, arg in enumerate(primals[1])
            if arg.perturbed and not isinstance(args[i], jax.Ref)
        ]
        results, pullback = _forward_half(
            bare.with_context(context), op, args, perturbed, jax.vjp, call
        )
        return results, (_Positions(perturbed), pullback)

    def backward(saved: Any, cotangents: list[Value]) -> tuple[None, list[Value]]:
        perturbed, pullback = saved
        gradients = bare.derivative(op, pullback, [list(map(_dense, cotangents))], backward=True)
        found = dict(zip(perturbed, gradients, strict=True))
        return None, [found.get(i) for i in range(count)]

    call.defvjp(forward, backward, symbolic_zeros=True)
    return list(call(interpreter.context, interpreter.settled(args, op.eqn.invars)))


def _custom_vmap(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    bare = interpreter.with_context(None)
    call = jax.custom_batching.custom_vmap(_call_body(bare, op))

    def rule(size: int, batched: Any, context: Any, args: list[Value]) -> Any:
        # The batched rule is one program, so the first lane's context (its seed) serves it.
        context = jax.tree.map(lambda x, mapped: x[0] if mapped else x, context, batched[0])
        axes = [0 if mapped else None for mapped in batched[1]]
        if not any(batched[1]):
            return call(context, args), [False] * len(op.eqn.outvars)
        mapped = jax.vmap(op.bind, in_axes=(axes,), axis_size=size)
        body, _ = _read_transformed(op, lambda *args: mapped(list(args)), args)
        for position, leaf in enumerate(_leaves(body.ops)):
            leaf.serial = hash((op.serial, position)) % 2**31
        results = bare.settled(bare.with_context(context).run(body, args), body.jaxpr.outvars)
        return [jnp.asarray(result) for result in results], [True] * len(results)

    call.def_vmap(rule)
    return list(call(interpreter.context, interpreter.settled(args, op.eqn.invars)))


CUSTOM_RULES: dict[str, EnterRule] = {
    **dict.fromkeys(
        ("custom_jvp_call", "custom_linear_solve", "linear_call", "call_hi_primitive"), _custom_jvp
    ),
    "custom_vjp_call": _custom_vjp,
    "custom_vmap_call": _custom_vmap,
}
CUSTOM_DERIVATIVES = CUSTOM_RULES.keys() - {"custom_vmap_call"}
