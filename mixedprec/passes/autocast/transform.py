"""`autocast`: the function transform."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, Self, TypeVar, overload

import jax
from jax.custom_derivatives import SymbolicZero

from mixedprec.config import NoMatchError, Selector
from mixedprec.formats import nearest_names
from mixedprec.ir.compat import Value
from mixedprec.ir.program import Body, walk
from mixedprec.ir.tracing import Holes, StaticArguments, trace_call
from mixedprec.passes.autocast.flow import Flow, outer_boundary
from mixedprec.passes.autocast.rewrite import AutocastPass
from mixedprec.passes.marks import Mark
from mixedprec.passes.wrapping import transform
from mixedprec.runtime import (
    ComputePrecision,
    Plan,
    Policy,
    Settings,
    Type,
    TypeLike,
    configuration,
    resolve,
)

P = ParamSpec("P")
R = TypeVar("R")
Mode = Literal["training", "inference"]
_Run = Callable[[Body, list[Value]], list[Value]]


@dataclasses.dataclass(frozen=True)
class Request:
    """All that autocast was told. Calling it makes one call of a function, autocast.

    Attributes:
        settings: They win over `configuration`, which is read at each trace.
        mode: If None, training for a function that is or gets differentiated, else inference.
        keep: The ops to leave as they are.
    """

    settings: Settings
    mode: Mode | None = None
    keep: Selector | None = None

    @classmethod
    def of(
        cls,
        policy: Policy | ComputePrecision | str | None,
        dtype: TypeLike | None,
        mode: Mode | None,
        keep: str | Iterable[str] | Selector,
    ) -> Self:
        """Checks the user's keywords."""
        if mode not in (None, "training", "inference"):
            raise ValueError(f"mode must be 'training' or 'inference', not {mode!r}.")
        settings = Settings.of(policy=policy, training_type=dtype, inference_type=dtype)
        if isinstance(keep, Selector):
            return cls(settings, mode, keep)
        is_many = isinstance(keep, Iterable) and not isinstance(keep, str)
        names: tuple[Any, ...] = () if keep is None else tuple(keep) if is_many else (keep,)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"keep takes parts of op names, such as ['head'], not {names!r}.")
        return cls(settings, mode, Selector(substrings=names) if names else None)

    def plans(self) -> dict[Mode, Plan]:
        """The plan for each mode that may apply, under the settings in force now."""
        resolved = resolve(self.settings.over(configuration.settings))
        plans: dict[Mode, Plan] = {"training": resolved.training, "inference": resolved.inference}
        return {self.mode: plans[self.mode]} if self.mode else plans

    def flow(self, body: Body) -> Flow:
        """The analysis of a traced function. Raises `NoMatchError` for a name that it lacks."""
        if self.keep:
            _check_names(self.keep, body)
        mode = self.mode or ("training" if _has_backward_pass(body) else "inference")
        return Flow(self.plans()[mode], self.keep)

    def __call__(
        self,
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: StaticArguments,
    ) -> Any:
        with Mark.SETTLED.on_new_ops(bool(self.settings.policy or self.settings.training_type)):
            return self._call(fun, args, kwargs, static)

    def _call(
        self,
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: StaticArguments,
    ) -> Any:
        # With `keep`, a misspelt name is reported on a laptop too, and not first on a GPU.
        if self.keep is None and all(plan.type is Type.FP32 for plan in self.plans().values()):
            return fun(*args, **kwargs)
        call = trace_call(fun, args, kwargs, static)
        plan = self.flow(call.body).plan
        training = self.plans().get("training", plan)
        run: _Run = functools.partial(_run, plan, self.keep)
        if training != plan:
            run = _differentiated_as(run, functools.partial(_run, training, self.keep))
        return call.result.fill(run(call.body, call.args))


def _run(plan: Plan, keep: Selector | None, body: Body, args: list[Value]) -> list[Value]:
    recomputes = plan.type is not Type.FP32 and not plan.fp32_results
    flow, boundary = Flow(plan, keep), outer_boundary(body)
    return AutocastPass(flow=flow, boundary=boundary, recomputes=recomputes).rewrite(body, args)


def _differentiated_as(inference: _Run, training: _Run) -> _Run:
    """Runs as `inference`, unless the caller turns out to take a derivative."""

    def run(body: Body, args: list[Value]) -> list[Value]:
        # A custom rule must not close over a tracer, so those among the constants are operands.
        traced, holes = Holes.punch(list(body.consts), lambda x: isinstance(x, jax.core.Tracer))
        bare, count = dataclasses.replace(body, consts=()), len(traced)

        def under(mode: _Run, *values: Value) -> list[Value]:
            whole = dataclasses.replace(bare, consts=holes.fill(values[:count]))
            return mode(whole, list(values[count:]))

        def jvp(values: Any, dots: Any) -> Any:
            perturbed = {i: dot for i, dot in enumerate(dots) if type(dot) is not SymbolicZero}

            def of_perturbed(changed: dict[int, Value]) -> list[Value]:
                return under(training, *(changed.get(i, x) for i, x in enumerate(values)))

            return jax.jvp(of_perturbed, [{i: values[i] for i in perturbed}], [perturbed])

        call = jax.custom_jvp(functools.partial(under, inference))
        call.defjvp(jvp, symbolic_zeros=True)
        return call(*traced, *args)

    return run


def _has_backward_pass(body: Body) -> bool:
    return any(op.scope.backward for op, _ in walk(body))


def _check_names(keep: Selector, body: Body) -> None:
    ops = [op for op, _ in walk(body) if op.opcodes]
    each = {word: Selector(substrings=(word,)) for word in keep.substrings}
    each |= {word: Selector(regexes=(word,)) for word in keep.regexes}
    for word, selector in each.items():
        if not any(selector.matches(op.name, op.opcodes, op.scope.backward) for op in ops):
            names = dict.fromkeys(part for op in ops for part in (*op.name.split("/"), op.name))
            raise NoMatchError(
                f"keep={word!r} names nothing in this function. "
                f"The nearest names: {', '.join(nearest_names(word, list(names))) or 'none'}. "
                "Parts of a function get their names from jax.named_scope."
            )


@overload
def autocast(
    fun: Callable[P, R],
    *,
    policy: Policy | ComputePrecision | str | None = None,
    dtype: TypeLike | None = None,
    mode: Mode = "training",
    keep: str | Iterable[str] | Selector = (),
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, R]: ...
@overload
def autocast(
    *,
    policy: Policy | ComputePrecision | str | None = None,
    dtype: TypeLike | None = None,
    mode: Mode = "training",
    keep: str | Iterable[str] | Selector = (),
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def autocast(
    fun: Callable[..., Any] | None = None,
    *,
    policy: Policy | ComputePrecision | str | None = None,
    dtype: TypeLike | None = None,
    mode: Mode = "training",
    keep: str | Iterable[str] | Selector = (),
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Any:
    """Runs the matmuls and convolutions of `fun`, and of its gradient, in a narrow type.

    They accumulate in float32, and what is fragile stays float32. A keyword wins over
    `mixedprec.configuration`; with nothing set, the policy is AUTO.

    Args:
        fun: Any JAX function, jitted or not. Leave it out to get a decorator.
        policy: Chooses the type from the hardware.
        dtype: The type, whatever the hardware: "bf16", "fp16", "fp8", "int8" or "fp32".
        mode: Whether the configuration's training type or its inference type applies.
        keep: Ops whose names hold one of these strings stay as they are. Or a `Selector`.
        static_argnums: Positions of arguments that are not traced.
        static_argnames: The same, by name.

    Returns:
        A function like `fun`, whose results have the same dtypes.

    Raises:
        NoMatchError: At a call, if a name in `keep` matches no op.

    Example:
        >>> import jax.numpy as jnp
        >>> dot = autocast(jnp.dot, dtype="bf16")
        >>> dot(jnp.array([1 + 2**-10, 1000]), jnp.ones(2))
        Array(1001., dtype=float32)
    """
    request = Request.of(policy, dtype, mode, keep)

    def decorate(fun: Callable[..., Any]) -> Callable[..., Any]:
        return transform(fun, request, StaticArguments.of(fun, static_argnums, static_argnames))

    return decorate if fun is None else decorate(fun)
