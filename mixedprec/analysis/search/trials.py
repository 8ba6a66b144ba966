"""Runs a function under any assignment of formats to layers, with one compile for them all."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from mixedprec.analysis.search.error import MeanMetric, Metric, RelativeL2
from mixedprec.analysis.search.layers import Choice, Groups, Layers
from mixedprec.analysis.subject import Batch, Subject
from mixedprec.compiler.cost import cost_of
from mixedprec.config import Config, parse_rules
from mixedprec.formats import Rounder, round_selected
from mixedprec.ir.compat import Value
from mixedprec.ir.program import Op
from mixedprec.ir.tracing import TracedCall
from mixedprec.passes.rounding import RoundingPass, scaled_axes
from mixedprec.passes.selection import Placement, Selection

# For each layer, the position of its format among the choices.
Assignment = tuple[int, ...]
UNROUNDED = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SelectingPass(RoundingPass):
    """Has a rule for each layer. The context is the assignment, as an array."""

    rounders: tuple[Rounder, ...]

    @property
    def counts_steps(self) -> bool:
        return False

    def at_step(self, index: Value) -> Self:
        return self

    def cache_key(self, op: Op) -> Hashable | None:
        return self.selection.rules, self.rounders

    def round(self, placement: Placement, value: Value, op: Op | None) -> Value:
        index = self.context[placement.rule]
        return round_selected(value, self.rounders, index, axes=scaled_axes(placement, op))


class Program:
    """One trace of the function, with its layers."""

    def __init__(self, call: TracedCall, choices: Sequence[Choice], groups: Groups | None) -> None:
        self.call, self.layers = call, Layers(call.body, choices[0].rule, groups)
        for choice in choices[1:]:  # One format may be refused where another is not.
            Selection([choice.rule]).check(call.body)
        selection, rounders = self.layers.selection(), tuple(c.rule.rounder for c in choices)

        def trial(assignment: Value, args: list[Value]) -> list[Value]:
            selecting = _SelectingPass(selection=selection, rounders=rounders, context=assignment)
            return selecting.rewrite(call.body, args)

        self.run = jax.jit(trial)


class Trials:
    """The function on some batches."""

    def __init__(
        self, subject: Subject[Program], batches: Iterable[Batch], metric: Metric | None
    ) -> None:
        self.calls = [subject.bind(batch) for batch in batches]
        self.layers = self.calls[0][0].layers
        for program, args in self.calls:
            self.require_same_layers(program.layers)
            if any(isinstance(arg, jax.Ref) for arg in args):
                raise TypeError(
                    "A search runs the function many times, and a ref among its arguments would "
                    "change from run to run. Make the ref inside the function."
                )
        self.unrounded: Assignment = (UNROUNDED,) * len(self.layers.members)
        # From the same executable, so that a layer's error holds no difference in fusion.
        exact = list(self._outputs(self.unrounded))
        self.distance = RelativeL2(exact) if metric is None else MeanMetric(exact, metric)
        self.baseline = self.distance(exact)

    def require_same_layers(self, layers: Layers) -> None:
        if layers.members != self.layers.members:
            odd = sorted({*layers.op_names} ^ {*self.layers.op_names}) or ["their order"]
            raise ValueError(
                f"Every batch must run the same layers, but they differ in {odd[0]}. "
                "Search each kind of call by itself."
            )

    @property
    def work(self) -> float:
        """Estimated CPU seconds for one assignment."""
        return sum(cost_of(program.call.body).work for program, _ in self.calls)

    def error(self, assignment: Assignment) -> float:
        return self.distance(self._outputs(assignment))

    def error_under(self, config: Config) -> float:
        """The error through the ordinary pass, as users will run it."""
        rounding = RoundingPass(selection=Selection(parse_rules(config)))
        compiled = {
            program: jax.jit(lambda args, body=program.call.body: rounding.rewrite(body, args))
            for program, _ in self.calls
        }
        return self.distance(p.call.result.value(compiled[p](args)) for p, args in self.calls)

    def single(self, layer: int, choice: int) -> Assignment:
        return (*self.unrounded[:layer], choice, *self.unrounded[layer + 1 :])

    def storage(self, layer: str, rounder: Rounder | None) -> tuple[float, int]:
        """A layer's bits, and the numbers that they hold, over all the batches."""
        all_layers = [program.layers for program, _ in self.calls]
        bits = sum(layers.bits(layer, rounder) for layers in all_layers)
        return bits, sum(layers.size(layer) for layers in all_layers)

    def _outputs(self, assignment: Assignment) -> Iterable[Any]:
        indices = np.array(assignment, np.int32)
        return (p.call.result.value(p.run(indices, args)) for p, args in self.calls)
