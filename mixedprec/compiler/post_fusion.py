"""`jit` with post-fusion rules: each executable is marked for the pass that runs inside XLA."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from mixedprec.compiler.executable import Executable
from mixedprec.compiler.pipeline import Convention, Pipeline
from mixedprec.config import ConfigError, Rule
from mixedprec.formats.eager import is_eager
from mixedprec.ir.models import state
from mixedprec.ir.tracing import replaced, trace_call
from mixedprec.passes.fusion.hook import Plan, raising_no_match, require_hook
from mixedprec.passes.fusion.labels import Labels
from mixedprec.passes.fusion.selection import check_expressible
from mixedprec.passes.reduce_precision import is_post_fusion
from mixedprec.passes.wrapping import named_like
from mixedprec.runtime import Backend, Settings, placement


@dataclasses.dataclass(frozen=True)
class PostFusionPipeline(Pipeline):
    """A pipeline whose executables also apply the post-fusion rules among `all_rules`."""

    all_rules: tuple[Rule, ...] = dataclasses.field(kw_only=True)

    def executable(self, convention: Convention, capture: bool = False) -> "PostFusionExecutable":
        plan = Plan(self.all_rules, capture)
        fun = _marked(self.function(convention), convention, plan)
        return PostFusionExecutable(fun, convention.options, self.settings.backend, plan)


def post_fusion_pipeline(
    fun: Callable[..., Any], rules: tuple[Rule, ...], settings: Settings, given: Convention
) -> PostFusionPipeline:
    check_expressible(rules)
    # The jaxpr pass ignores the others, but numbers the rules in its errors.
    early = () if all(map(is_post_fusion, rules)) else rules
    return PostFusionPipeline(fun, early, settings, given, all_rules=rules)


def outermost_only(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, refused wherever it would not be compiled as a program of its own."""

    @functools.wraps(call)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not is_eager():
            raise ConfigError(
                f"{call.__name__} has post-fusion rules, which are defined by the fusions of a "
                "whole compiled program, but it was called under another transform (such as jit, "
                "grad, vmap or scan). Make mp.jit the outermost, as in mp.jit(jax.grad(f), "
                "config=...), or move the rules to OP_INPUTS or OP_OUTPUTS."
            )
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            raise ConfigError(
                f"{call.__name__} has post-fusion rules, but under jax_disable_jit nothing is "
                "fused. Call it inside `with jax.disable_jit(False):`, or move the rules to "
                "OP_INPUTS or OP_OUTPUTS."
            )
        return call(*args, **kwargs)

    return checked


def _marked(fun: Callable[..., Any], convention: Convention, plan: Plan) -> Callable[..., Any]:
    """`fun` with a tag on each op, under a name that the pass knows."""
    statics = {name: value for name, value in convention.options.items() if "static_" in name}
    # As one call, the tagged program is bound in one step. XLA inlines it before it fuses.
    jitted = jax.jit(fun, **statics)

    def as_one_call(*args: Any, **kwargs: Any) -> Any:
        # The trace has live NNX objects, to name their layers, and jit alone would drop updates.
        untraced, dynamic = convention.static.split(args, kwargs)
        packed, stateful = state.pack(dynamic)
        args, kwargs = replaced(packed, untraced)
        return state.write_back(stateful, jitted(*args, **kwargs))

    named_like(fun, as_one_call)

    def marked(*args: Any, **kwargs: Any) -> Any:
        if is_eager():  # jax_debug_nans, looking for the op at fault.
            return fun(*args, **kwargs)
        untraced, dynamic = convention.static.split(args, kwargs)

        def tagged(tree: Any) -> Any:
            call = trace_call(as_one_call, *replaced(tree, untraced), convention.static)
            plan.labels = Labels(call.body)
            return call.result.fill(core.jaxpr_as_fun(plan.labels.tagged_program())(*call.args))

        with jax.disable_jit(False):
            return state.Unpacked(dynamic).call(tagged)

    named_like(fun, marked)
    with contextlib.suppress(ValueError):  # Some builtins have no signature.
        vars(marked)["__signature__"] = inspect.signature(fun)
    del vars(marked)["__wrapped__"]  # JAX would name the module after the innermost function.
    # JAX ends a module's name at the first space.
    marked.__name__ = marked.__qualname__ = "_".join(marked.__name__.split()) + plan.marker
    return marked


class PostFusionExecutable(Executable):
    """A cache entry that keeps its plan alive, as JAX may compile it again."""

    def __init__(
        self,
        fun: Callable[..., Any],
        options: Mapping[str, Any],
        backend: Backend | None,
        plan: Plan,
    ) -> None:
        super().__init__(fun, options, backend)
        self.plan = plan

    def lower(self, traced: jax.stages.Traced) -> jax.stages.Lowered:
        require_hook("cpu")  # Arguments may be committed to it, whatever the default is.
        if self.backend is not Backend.CPU:
            require_hook(jax.default_backend())
        return _Lowered(super().lower(traced), self.plan)

    def compile(self, traced: jax.stages.Traced) -> None:
        lowered = self.lower(traced)
        with placement(self.backend):
            lowered.compile()


class _Lowered(jax.stages.Lowered):
    """A lowered program that can be compiled, rounded, after its function is gone."""

    def __init__(self, lowered: jax.stages.Lowered, plan: Plan) -> None:
        self.lowered, self.plan = lowered, plan

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("lowered"), name)

    def compile(self, *args: Any, **kwargs: Any) -> jax.stages.Compiled:
        with raising_no_match():
            return self.lowered.compile(*args, **kwargs)
