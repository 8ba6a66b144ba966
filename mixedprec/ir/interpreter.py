"""The one jaxpr interpreter. A pass is a subclass that overrides a few hooks."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Self

from jax.extend import core, source_info_util

from mixedprec.ir import compat
from mixedprec.ir.calls import CALL_RULES, inline
from mixedprec.ir.compat import Value
from mixedprec.ir.control_flow import CONTROL_FLOW_RULES
from mixedprec.ir.custom_rules import CUSTOM_RULES
from mixedprec.ir.program import Body, Op, Site

_RULES = {**CALL_RULES, **CONTROL_FLOW_RULES, **CUSTOM_RULES}
_PLAIN_CALLS = ("jit", "remat2", "custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpreter:
    """Runs a body op by op, eagerly or into the enclosing trace, and so rewrites it.

    Attributes:
        context: A pytree of arrays that the hooks need, such as a seed. It is handed into every
            nested body as an operand, so that no derivative rule closes over a tracer.
    """

    context: Any = None

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        """Hook: evaluate one op. Calls and control flow go on to `enter`."""
        return self.enter(op, args) if op.entered else op.bind(args)

    def constants(self, body: Body) -> Sequence[Value]:
        """Hook: the values of the arrays that a body closes over."""
        return body.consts

    def finish(self, body: Body, results: list[Value]) -> list[Value]:
        """Hook: see a body's results as they leave it."""
        return results

    def settle(self, value: Value, aval: Any) -> Value:
        """Hook: give a value its original type, where a loop, branch or custom rule needs it."""
        return value

    @property
    def counts_steps(self) -> bool:
        """Hook: whether loops must supply an index. If not, it is None."""
        return False

    def at_step(self, index: Value) -> Self:
        """Hook: the interpreter for one iteration of a loop."""
        return self

    def scan_step(
        self, op: Op, index: Value, consts: list[Value], carry: list[Value], slices: list[Value]
    ) -> list[Value]:
        """Hook: one iteration of a scan."""
        return self.at_step(index).run(op.bodies[0], [*consts, *carry, *slices])

    def recall(self, op: Op) -> Any:
        """Hook: arrays that the hooks update inside a loop or branch, which must carry them."""
        return None

    def remember(self, op: Op, memory: Any) -> None:
        """Hook: take back what `recall` gave, as it stands in a body or after the op."""

    def cache_key(self, op: Op) -> Hashable | None:
        """Hook: all that the rewrite of a call depends on, but for its jaxprs, scope and types.

        None turns caching off. The key must not refer to the program.
        """
        return None

    def derivative(
        self, op: Op, fun: Callable[..., Any], args: Sequence[Any], backward: bool
    ) -> Any:
        """Hook: run the linear half of a custom rule, on tangents or (backward) on cotangents."""
        return fun(*args)

    def with_context(self, context: Any) -> Self:
        return self if context is self.context else dataclasses.replace(self, context=context)

    def enter(self, op: Op, args: list[Value]) -> list[Value]:
        """Rebuild a call or a control-flow op around its rewritten bodies."""
        return _RULES[op.primitive](self, op, args)

    def settled(self, values: Sequence[Value], atoms: Sequence[Any]) -> list[Value]:
        return [self.settle(value, atom.aval) for value, atom in zip(values, atoms, strict=True)]

    def run(self, body: Body, args: Sequence[Value], only: set[Op] | None = None) -> list[Value]:
        """Evaluate a body. If `only` is given, all its other ops stay as they are."""
        jaxpr, last_readers = body.jaxpr, body.last_readers
        env = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*self.constants(body), *args), strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [atom.val if type(atom) is core.Literal else env[atom] for atom in atoms]

        outer_names = source_info_util.current_name_stack()
        for op in body.ops:
            eqn = op.eqn
            traceback, names = eqn.source_info.traceback, outer_names + eqn.source_info.name_stack
            if op.weight:  # As a scope, the name outlasts whatever a pass does to the weight.
                names = outer_names.extend(op.weight) + eqn.source_info.name_stack
            with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
                try:
                    if only is None or op in only:
                        results = self.apply(op, read(eqn.invars))
                    else:
                        results = op.bind(self.settled(read(eqn.invars), eqn.invars))
                except Exception as error:
                    if kind := compat.invalid_value_in_jit(error):
                        self._raise_invalid_value(kind, op, read(eqn.invars))
                    raise
            env.update(zip(eqn.outvars, results, strict=True))
            for atom in eqn.invars:  # An eager run would otherwise hold every activation.
                if type(atom) is not core.Literal and last_readers[atom] is op:
                    env.pop(atom, None)
        results = read(jaxpr.outvars)
        return self.finish(body, results) if only is None else results

    def _raise_invalid_value(self, kind: str, op: Op, args: list[Value]) -> NoReturn:
        """Do what `jax.jit` does under `jax_debug_nans`: run op by op to find the one at fault."""
        if op.primitive in _PLAIN_CALLS and not op.is_rounding:
            inline(self, op, args)
        where = "a rounding" if op.is_rounding or not op.bodies else "a call"
        raise FloatingPointError(
            f"invalid value ({kind}) encountered in {where} at {Site(op, ()).source} ({op.name})"
        ) from None
