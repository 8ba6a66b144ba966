"""The pass that inserts the roundings that rules select."""

import dataclasses
import zlib
from collections.abc import Hashable, Sequence
from typing import NoReturn, Self

import jax
from jax import lax
from jax.extend.core import Literal, primitives

from mixedprec.config import NoMatchError
from mixedprec.formats import fold_seed, is_float
from mixedprec.ir import compat
from mixedprec.ir.compat import Value
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.numbering import number_ops
from mixedprec.ir.operands import contracted_axes
from mixedprec.ir.program import Body, Op, walk
from mixedprec.ir.variation import Variation, find_variation
from mixedprec.passes.selection import Placement, Selection


def scaled_axes(placement: Placement, op: Op | None) -> tuple[int, ...]:
    """The axes that a scale runs along: a matmul operand's contracted ones, or else the last."""
    is_read = placement.side in ("input", "constant")
    axes = contracted_axes(op, placement.position) if op and is_read else None
    return (-1,) if axes is None else axes


def _refusing_derivatives(results: list[Value], rule: str) -> list[Value]:
    def refuse(*_: object) -> NoReturn:
        raise NoMatchError(
            f"{rule} rounds no gradient: all its ops lie under a custom derivative, such as that "
            "of jax.nn.relu or of an autocast matmul. Wrap the function that calls jax.grad, and "
            "select the backward ops with phase: BACKWARD."
        )

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return [identity(x) if is_float(jax.typeof(x).dtype) else x for x in results]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundingPass(Interpreter):
    """Rounds what `selection` says. The context is the seed, if any rule is stochastic.

    Attributes:
        variation: Inside a shard_map whose types do not say so, what differs between shards.
    """

    selection: Selection
    variation: Variation | None = None

    def rewrite(self, body: Body, args: Sequence[Value]) -> list[Value]:
        """Run a whole function, its parameters rounded too."""
        self.selection.check(body)
        if self.counts_steps:
            number_ops(body)
        results = self.run(body, self._round_all(self.selection.on_parameters(body), list(args)))
        for index in self.selection.idle_gradients(body)[:1]:
            if not (rule := self.selection.rules[index]).optional:
                results = _refusing_derivatives(results, f"Rule {index + 1} ({rule})")
        return results

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        placements = self.selection.on_op(op)
        if not placements:
            return self._evaluate(op, args)
        results = None
        for placement in placements:
            if results is None and placement.side.endswith("output"):
                results = self._evaluate(op, args)
            if placement.side.startswith("ref"):
                self._round_in_ref(placement, op, args)
            else:
                self._round_all([placement], args if results is None else results, op)
        return self._evaluate(op, args) if results is None else results

    def finish(self, body: Body, results: list[Value]) -> list[Value]:
        return self._round_all(self.selection.on_results(body), results)

    @property
    def counts_steps(self) -> bool:
        return self.context is not None

    def at_step(self, index: Value) -> Self:
        return self if index is None else self.with_context(fold_seed(self.context, index))

    def cache_key(self, op: Op) -> Hashable | None:
        if not self.counts_steps:
            return self.selection.rules
        if self.variation is not None:
            return None
        return self.selection.rules, *(site.op.serial for body in op.bodies for site in walk(body))

    def round(self, placement: Placement, value: Value, op: Op | None) -> Value:
        """Apply one rounding to its value."""
        rounder = self.selection.rules[placement.rule].rounder
        seed = self._seed(placement, value, op) if rounder.needs_seed else None
        return rounder(value, axes=scaled_axes(placement, op), seed=seed)

    def _round_all(
        self, placements: list[Placement], values: list[Value], op: Op | None = None
    ) -> list[Value]:
        for placement in placements:
            values[placement.position] = self.round(placement, values[placement.position], op)
        return values

    def _evaluate(self, op: Op, args: list[Value]) -> list[Value]:
        if not op.entered:
            return op.bind(args)
        # A batching rule may hold other ops than the function that it stands for.
        if not (any(map(self.selection.rules_used, op.bodies)) or op.has_batching_rule):
            return op.bind(args)
        if op.primitive == "shard_map" and self.counts_steps and not op.eqn.params["check_vma"]:
            return dataclasses.replace(self, variation=find_variation(op)).enter(op, args)
        return self.enter(op, args)

    def _round_in_ref(self, placement: Placement, op: Op, args: list[Value]) -> None:
        ref, _, *indices = args
        part = primitives.get_p.bind(ref, *indices, **op.eqn.params)
        primitives.swap_p.bind(ref, self.round(placement, part, op), *indices, **op.eqn.params)

    def _seed(self, placement: Placement, value: Value, op: Op | None) -> Value:
        place = (op.serial if op else 0, placement.rule, placement.side, placement.position)
        seed = fold_seed(fold_seed(self.context, place[0]), zlib.crc32(repr(place).encode()) >> 1)
        # A value that all shards hold alike gets like noise, and so stays replicated.
        axes = compat.varying_axes(value)
        if self.variation and op and not isinstance(placement.atom, Literal):
            axes |= self.variation.get((op, placement.atom), frozenset())
        for axis in sorted(axes, key=str):
            seed = fold_seed(seed, lax.axis_index(axis))
        return seed
