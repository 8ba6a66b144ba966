"""A jaxpr read as a tree of named ops: what the passes and the reports look at."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mixedprec.formats import ROUNDING_NAME, is_float
from mixedprec.ir import compat
from mixedprec.ir.compat import Equation, Jaxpr, Value
from mixedprec.ir.names import Scope, scope_of, source_of
from mixedprec.ir.opcodes import CALLS, MATMUL_OPCODES, PRIMITIVE_OPCODES
from mixedprec.ir.stacks import with_hoisted_scopes, without_doubled_scopes
from mixedprec.ir.weights import Weight, WeightTracker, has_matmul

_MOVES_DATA = frozenset(
    """copy select broadcast reshape convert compare slice dynamic-slice dynamic-update-slice
    gather scatter custom-call""".split()
)


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One equation, with its name.

    Attributes:
        opcodes: Its HLO opcodes, the main one first, then its primitive's name.
        bodies: What a call or a control-flow op runs. Empty for every other op.
        hidden: What an op computes inside that can be seen but not rewritten.
        unreadable: Whether it runs a program that cannot even be seen.
        has_batching_rule: Whether it is, or holds, a `custom_vmap` call.
        constants: The positions of the operands that it reads as constants.
        carried: The positions of the operands that a loop replaces at each step.
        weight: For a matmul without a scope, the path of the weight that it reads.
        serial: Tells ops apart for random noise; see `number_ops`.
    """

    eqn: Equation
    primitive: str
    scope: Scope
    opcodes: tuple[str, ...]
    bodies: tuple["Body", ...] = ()
    hidden: tuple["Body", ...] = ()
    unreadable: bool = False
    has_batching_rule: bool = False
    constants: tuple[int, ...] = ()
    carried: Sequence[int] = ()
    serial: int = 0
    weight: str = ""

    @property
    def name(self) -> str:
        name = self.scope.name(self.primitive)
        return f"{self.weight}/{name}" if self.weight else name

    @property
    def is_rounding(self) -> bool:
        """Whether this is one of our own roundings, which no rule selects or enters."""
        return self.primitive == "jit" and self.eqn.params["name"] == ROUNDING_NAME

    @property
    def is_matmul(self) -> bool:
        return any(opcode in self.opcodes for opcode in MATMUL_OPCODES)

    @property
    def entered(self) -> tuple["Body", ...]:
        """The bodies that hold the function's own ops."""
        return () if not self.bodies or self.is_rounding else self.bodies

    def bind(self, args: Sequence[Value], **changes: Any) -> list[Value]:
        """Apply the primitive to new operands, optionally with some parameters changed."""
        primitive = self.eqn.primitive
        params = {**self.eqn.params, **changes} if changes else self.eqn.params
        results = primitive.bind(*args, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]


@dataclasses.dataclass(eq=False)
class Body:
    """A jaxpr and its ops. Call sites with one jaxpr and one scope share one body.

    Attributes:
        closed: The object as JAX holds it, which stands for `jaxpr` and `consts` together.
        operands: For each argument, the position of the calling op's operand that feeds it.
        constant_args: For each argument, whether it is a constant throughout the body.
        weights: For each argument, the weight that it is. Empty if no op needs to know.
    """

    closed: Jaxpr
    jaxpr: Jaxpr
    consts: Sequence[Value]
    operands: tuple[int, ...]
    constant_args: tuple[bool, ...]
    weights: tuple[Weight | None, ...]
    scope: Scope
    ops: list[Op]
    constant_results: tuple[int, ...]

    @functools.cached_property
    def has_batching_rule(self) -> bool:
        return any(op.has_batching_rule for op in self.ops)

    @functools.cached_property
    def last_readers(self) -> dict[Any, Op | None]:
        """The op after which each variable is dead; None for results."""
        readers: dict[Any, Op | None] = {
            var: op for op in self.ops for var in op.eqn.invars if type(var) is not core.Literal
        }
        readers.update((var, None) for var in self.jaxpr.outvars if type(var) is not core.Literal)
        return readers


class Site(NamedTuple):
    """An op, and the calls that lead to it, outermost first."""

    op: Op
    callers: tuple[Op, ...]

    @property
    def source(self) -> str:
        return source_of([op.eqn for op in (*self.callers, self.op)])


def walk(body: Body, callers: tuple[Op, ...] = ()) -> Iterator[Site]:
    """Every op in program order, each call before its contents, once for each call site."""
    for op in body.ops:
        yield Site(op, callers)
        for inner in op.entered:
            yield from walk(inner, (*callers, op))


def holds_floats(atom: Any) -> bool:
    """Whether a variable or literal is an array of real or complex floats."""
    return isinstance(atom.aval, jax.core.ShapedArray) and is_float(atom.aval.dtype)


def read_jaxpr(
    jaxpr: Jaxpr,
    scope: Scope = Scope(),  # noqa: B008
    constant_args: Sequence[bool] = (),
    *,
    share: bool = True,
    weights: Sequence[Weight | None] = (),
) -> Body:
    """Read a jaxpr. With `share=False` every call site gets ops of its own."""
    count = len(compat.open_jaxpr(jaxpr)[0].invars)
    constant_args = tuple(constant_args) or (False,) * count
    return _Reader(share).read(jaxpr, scope, tuple(range(count)), constant_args, weights)


class _Entry(NamedTuple):
    """A body as a call runs it. Carried operands change from step to step."""

    jaxpr: Jaxpr
    operands: Sequence[int]
    carried: Sequence[int] = ()


class _Reader:
    def __init__(self, share: bool) -> None:
        self.share = share
        self.bodies: dict[tuple[Any, ...], Body] = {}
        self.forward_paths: set[str] = set()

    def read(
        self,
        closed: Jaxpr,
        scope: Scope,
        operands: tuple[int, ...],
        constant: tuple[bool, ...],
        weights: Sequence[Weight | None],
    ) -> Body:
        needed = any(weights) and not scope.is_named and has_matmul(closed)
        weights = tuple(weights) if needed else ()
        key = (closed, scope, operands, constant, weights)
        if self.share and key in self.bodies:
            return self.bodies[key]
        jaxpr, consts = compat.open_jaxpr(closed)
        known = {*jaxpr.constvars, *(v for v, c in zip(jaxpr.invars, constant, strict=True) if c)}

        def constants(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(i for i, a in enumerate(atoms) if type(a) is core.Literal or a in known)

        tracker, ops = WeightTracker(jaxpr.invars, weights), []
        for eqn in with_hoisted_scopes(jaxpr.eqns, scope):
            own = scope_of(eqn, scope)
            if not own.backward:
                self.forward_paths.add(own.path)
            elif scope.backward:
                eqn = without_doubled_scopes(eqn, scope, self.forward_paths)
                own = scope_of(eqn, scope)
            ops.append(self.read_op(eqn, own, constants(eqn.invars), tracker))
            if weights:
                tracker.see(ops[-1])
        tracker.finish()
        results = constants(jaxpr.outvars)
        body = Body(closed, jaxpr, consts, operands, constant, weights, scope, ops, results)
        self.bodies[key] = body
        return body

    def read_op(
        self, eqn: Equation, scope: Scope, constants: tuple[int, ...], tracker: WeightTracker
    ) -> Op:
        primitive = eqn.primitive.name
        op = Op(eqn, primitive, scope, _opcodes(primitive), constants=constants)
        if primitive in _ENTRIES:
            op.opcodes = ()
            entries = _ENTRIES[primitive](eqn)
            op.carried = entries[0].carried
            # A constant goes on into the body, where the op that reads it gives it a name.
            passed = {i for e in entries for i in e.operands if i not in op.carried} & {*constants}
            weights = [None if i in op.carried else tracker.of(a) for i, a in enumerate(eqn.invars)]
            op.bodies = tuple(
                self.read(
                    jaxpr,
                    scope,
                    tuple(operands),
                    tuple(i in passed for i in operands),
                    [weights[i] for i in operands],
                )
                for jaxpr, operands, _ in entries
            )
            op.has_batching_rule = primitive == "custom_vmap_call" or any(
                body.has_batching_rule for body in op.bodies
            )
            if not op.is_rounding:
                op.constants = tuple(i for i in constants if i not in passed)
        elif primitive not in PRIMITIVE_OPCODES or primitive in ("pallas_call", "cudnn_fusion"):
            op.hidden = _hidden_bodies(eqn, scope)
            op.unreadable = primitive in CALLS and not op.hidden
        return op


@functools.cache
def _opcodes(primitive: str) -> tuple[str, ...]:
    return (*PRIMITIVE_OPCODES.get(primitive, ("custom-call",)), primitive)


def _trace_rule(rule: Callable[..., Any], eqn: Equation) -> Jaxpr:
    with eqn.ctx.manager:
        avals = [atom.aval for atom in eqn.invars]
        return jax.make_jaxpr(lambda *args: rule(*args, **eqn.params))(*avals)


def _hidden_bodies(eqn: Equation, scope: Scope) -> tuple[Body, ...]:
    """What a kernel or another library's primitive computes, if that is more than moving data."""
    jaxprs = list(compat.jaxprs_in(tuple(eqn.params.values())))
    if not jaxprs:
        try:
            jaxprs = [_trace_rule(eqn.primitive.impl, eqn)]
        except Exception:  # Not written in JAX: one opaque instruction, as XLA sees it.
            return ()
        if any(inner.primitive is eqn.primitive for inner in jaxprs[0].eqns):
            return ()
    inner_scope = scope._replace(path=scope.name(eqn.primitive.name))
    bodies = tuple(read_jaxpr(jaxpr, inner_scope) for jaxpr in jaxprs)
    computes = any(
        op.opcodes and op.opcodes[0] not in _MOVES_DATA and any(map(holds_floats, op.eqn.outvars))
        for body in bodies
        for op, _ in walk(body)
    )
    return bodies if computes else ()


def _call(eqn: Equation) -> list[_Entry]:
    jaxpr = next(compat.jaxprs_in(tuple(eqn.params.values())))
    return [_Entry(jaxpr, range(len(eqn.invars)))]


def _scan(eqn: Equation) -> list[_Entry]:
    consts, carries = compat.scan_counts(eqn)
    return [_Entry(eqn.params["jaxpr"], range(len(eqn.invars)), range(consts, consts + carries))]


def _while(eqn: Equation) -> list[_Entry]:
    test, step = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    carried = range(test + step, len(eqn.invars))
    return [
        _Entry(eqn.params["cond_jaxpr"], [*range(test), *carried], carried),
        _Entry(eqn.params["body_jaxpr"], range(test, len(eqn.invars)), carried),
    ]


def _cond(eqn: Equation) -> list[_Entry]:
    return [_Entry(branch, range(1, len(eqn.invars))) for branch in eqn.params["branches"]]


def _linear_solve(eqn: Equation) -> list[_Entry]:
    # Only `solve` runs; the other three jaxprs serve derivatives.
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    operands = [*range(start, start + lengths.solve), *range(sum(lengths), len(eqn.invars))]
    return [_Entry(eqn.params["jaxprs"].solve, operands)]


def _expansion(eqn: Equation) -> list[_Entry]:
    return [_Entry(_trace_rule(eqn.primitive.to_lojax, eqn), range(len(eqn.invars)))]


_ENTRIES: dict[str, Callable[[Equation], list[_Entry]]] = {
    **dict.fromkeys(
        """jit remat2 call closed_call eval_jaxpr composite xla_metadata_call shard_map
        custom_jvp_call custom_vjp_call custom_vmap_call linear_call""".split(),
        _call,
    ),
    "remat_opt": lambda eqn: [_Entry(eqn.params["fwd_jaxpr"], range(len(eqn.invars)))],
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "call_hi_primitive": _expansion,
}
