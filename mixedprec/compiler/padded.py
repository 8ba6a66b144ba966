"""An executable for a bucket of sizes, and what each size needs to use it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from mixedprec.compiler.cost import Cost, copy_cost, cost_of
from mixedprec.compiler.executable import Executable
from mixedprec.compiler.resize import Resizer
from mixedprec.compiler.signature import Call, holds_frozen, thaw
from mixedprec.compiler.store import Key
from mixedprec.formats.array_types import typed_like
from mixedprec.ir.compat import Value
from mixedprec.ir.program import read_jaxpr
from mixedprec.passes.padding import Binding, Outline, Plan, UnprovableError, run_padded
from mixedprec.runtime import Backend, placement

# What a padded call spends in Python beyond an exact one, in the seconds of `Cost`.
_SECONDS_PER_PADDED_CALL = 4e-5


class Trace:
    """The function as traced at one size."""

    def __init__(self, traced: jax.stages.Traced) -> None:
        self.body = read_jaxpr(traced.jaxpr, share=False)
        self.out_tree = traced.out_tree
        self.inputs = [var.aval for var in self.body.jaxpr.invars]
        self.outputs = [atom.aval for atom in self.body.jaxpr.outvars]
        self.donated = [info.donated for info in jax.tree.leaves(traced.args_info)]

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.body)

    @functools.cached_property
    def cost(self) -> Cost:
        return cost_of(self.body)

    def cost_for(self, real: "Trace") -> Cost:
        """What it costs to serve `real` with this trace, the copies in and out included."""
        pairs = zip((*self.inputs, *self.outputs), (*real.inputs, *real.outputs), strict=True)
        copies = copy_cost([ours for ours, theirs in pairs if ours != theirs])
        return Cost(self.cost.work + copies.work, self.cost.memory + copies.memory, self.cost.ops)

    def require_twin(self, real: "Trace") -> None:
        self.outline.require_twin(real.outline)
        weak = [[aval.weak_type for aval in trace.outputs] for trace in (self, real)]
        if self.out_tree != real.out_tree or weak[0] != weak[1]:
            raise UnprovableError("the structure of the result depends on the size")


class PaddedExecutable(Executable):
    """Takes a binding and the padded leaves of a call, and returns the padded result's leaves.

    Attributes:
        token: Stands for this executable in size records, which must not keep it alive.
    """

    def __init__(
        self,
        key: Key,
        name: str,
        padded: Trace,
        plan: Plan,
        options: Mapping[str, Any],
        backend: Backend | None,
    ) -> None:
        def run(binding: Binding, *leaves: Value) -> list[Value]:
            results = run_padded(plan, binding, leaves)
            return [typed_like(x, aval) for x, aval in zip(results, padded.outputs, strict=True)]

        run.__name__ = run.__qualname__ = name
        # Padded arguments are copies, so donating them would gain the caller nothing.
        resized = {leaf for leaf, _ in key.padded_axes}
        donated = [1 + i for i, flag in enumerate(padded.donated) if flag and i not in resized]
        kept = {name: options[name] for name in ("compiler_options",) if name in options}
        super().__init__(run, {**kept, "donate_argnums": donated}, backend)
        self.key, self.padded, self.plan, self.token = key, padded, plan, object()


class SizeRecord:
    """The proof that one size may use a padded executable, and the work that this has wasted."""

    def __init__(
        self, executable: PaddedExecutable, real: Trace, binding: Binding, platform: str
    ) -> None:
        padded = executable.padded
        self.key, self.token = executable.key, executable.token
        with jax.transfer_guard("allow"):
            self._binding = jax.device_put(binding)
        self._pad = Resizer(real.inputs, padded.inputs, platform)
        self._trim = Resizer(padded.outputs, real.outputs, platform)
        self._has_frozen = holds_frozen(real.out_tree)
        # As with jax.jit, a donated argument goes only if a result could take its buffer.
        reusable = {(aval.shape, aval.dtype) for aval in real.outputs}
        self._consumed = [
            leaf
            for leaf in {leaf for leaf, _ in self.key.padded_axes}
            if real.donated[leaf] and (real.inputs[leaf].shape, real.inputs[leaf].dtype) in reusable
        ]
        waste = padded.cost_for(real).seconds(platform) - real.cost.seconds(platform)
        self._calls_left = real.cost.compile_seconds / (waste + _SECONDS_PER_PADDED_CALL)

    @property
    def is_hot(self) -> bool:
        """Whether padding has by now wasted as much as a compile would cost."""
        return self._calls_left <= 0

    def arguments(self, call: Call) -> tuple[Any, ...]:
        return self._binding, *self._pad(call.leaves, to_device=False)

    def run(self, executable: PaddedExecutable, call: Call) -> Any:
        padded_results = executable.call(*self.arguments(call))
        with placement(executable.backend):
            results = self._trim(padded_results)
        self._calls_left -= 1
        for leaf in self._consumed:
            if isinstance(call.leaves[leaf], jax.Array):
                call.leaves[leaf].delete()
        result = executable.padded.out_tree.unflatten(results)
        return thaw(result) if self._has_frozen else result
