"""Rebuilding plain calls: jit, remat and shard_map, with all their parameters kept."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax

from mixedprec.formats.eager import is_eager
from mixedprec.ir import compat
from mixedprec.ir.compat import Jaxpr, Value
from mixedprec.ir.program import Op

if TYPE_CHECKING:
    from mixedprec.ir.interpreter import Interpreter

EnterRule: TypeAlias = Callable[["Interpreter", Op, list[Value]], list[Value]]

# Passes that one jaxpr may have cached: a search tries thousands of configs on one model.
_REWRITES_PER_JAXPR = 512


class Staged(NamedTuple):
    """A traced rewrite. Its arguments are its constants, the context, then the op's operands."""

    jaxpr: Jaxpr
    closed: Jaxpr
    consts: Sequence[Value]
    out_tree: Any


_staged: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Staged]] = weakref.WeakKeyDictionary()


def stage(
    interpreter: "Interpreter", op: Op, args: list[Value], rule: EnterRule, params: Hashable = ()
) -> tuple[Staged, list[Value]]:
    """Trace `rule`, and return it with its operands.

    A repeat gives the very same jaxpr, so that call sites share it and eager calls do not
    recompile. `params` holds those parameters of the op that `rule` reads.
    """
    leaves, tree = jax.tree.flatten((interpreter.context, args))
    pass_key = interpreter.cache_key(op)
    cache = {} if pass_key is None else _staged.setdefault(op.bodies[0].closed, {})
    bodies = tuple(
        (weakref.ref(body.closed), body.constant_args, body.weights) for body in op.bodies
    )
    avals = tuple(map(jax.typeof, leaves))
    key = (pass_key, op.primitive, op.scope, bodies, params, tree, avals)
    staged = cache.get(key)
    if staged is None:
        closed, shapes = jax.make_jaxpr(
            lambda context, args: rule(interpreter.with_context(context), op, args),
            return_shape=True,
        )(interpreter.context, args)
        jaxpr, hoisted = compat.hoist_constants(closed)
        staged = Staged(jaxpr, compat.close_jaxpr(jaxpr), hoisted, jax.tree.structure(shapes))
        if len(cache) >= _REWRITES_PER_JAXPR:
            cache.clear()
        cache[key] = staged
    return staged, [*staged.consts, *leaves]


def inline(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    (body,) = op.bodies
    return interpreter.run(body, [args[i] for i in body.operands])


@functools.cache
def _unspecified_sharding() -> Any:
    return jax.make_jaxpr(jax.jit(lambda x: -x))(0).eqns[0].params["in_shardings"][0]


def _jit(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    staged, operands = stage(interpreter, op, args, inline)
    params, extra = op.eqn.params, len(operands) - len(args)
    results = op.bind(
        operands,
        jaxpr=staged.closed,
        in_shardings=(_unspecified_sharding(),) * extra + params["in_shardings"],
        in_layouts=(None,) * extra + params["in_layouts"],
        donated_invars=(False,) * extra + params["donated_invars"],
    )
    return list(staged.out_tree.unflatten(results))


def _remat(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    staged, operands = stage(interpreter, op, args, inline)
    prevent_cse = op.eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * (len(operands) - len(args)) + prevent_cse
    results = op.bind(operands, jaxpr=staged.jaxpr, prevent_cse=prevent_cse)
    return list(staged.out_tree.unflatten(results))


def shard_map_like(op: Op, fun: Callable[[Any, list[Value]], Any]) -> Callable[..., Any]:
    """Maps `fun(extra, operands) -> (results, extra)` as `op` does. Extras are replicated."""
    # A body traces only with its mesh axes bound, so go back in through the front door.
    params = op.eqn.params
    return jax.shard_map(
        fun,
        mesh=params["mesh"],
        in_specs=(jax.P(), list(params["in_specs"])),
        out_specs=(list(params["out_specs"]), jax.P()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def _shard_map(interpreter: "Interpreter", op: Op, args: list[Value]) -> list[Value]:
    mapped = shard_map_like(
        op, lambda context, args: (inline(interpreter.with_context(context), op, args), None)
    )
    # Jitted, because an eager shard_map compiles op by op and refuses some bodies.
    return list((jax.jit(mapped) if is_eager() else mapped)(interpreter.context, args)[0])


CALL_RULES: dict[str, EnterRule] = {
    "jit": _jit,
    "remat2": _remat,
    "shard_map": _shard_map,
    **dict.fromkeys(
        ("call", "closed_call", "eval_jaxpr", "composite", "xla_metadata_call", "remat_opt"), inline
    ),
}
