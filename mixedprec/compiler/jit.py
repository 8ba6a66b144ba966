"""`jit`: the caching compiler."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

import jax

from mixedprec.compiler.cache import CacheInfo
from mixedprec.compiler.dispatch import Dispatcher
from mixedprec.compiler.executable import WrongSignatureError, guess
from mixedprec.compiler.pipeline import Pipeline, after_self, checked_convention
from mixedprec.compiler.post_fusion import outermost_only, post_fusion_pipeline
from mixedprec.compiler.signature import read_call
from mixedprec.config import Config, ConfigSource, load_config, parse_rules
from mixedprec.ir.jitted import split_method
from mixedprec.ir.models.layers import split_model
from mixedprec.ir.tracing import declare_static
from mixedprec.passes.reduce_precision import is_post_fusion, is_stochastic
from mixedprec.passes.wrapping import bound_to, named_like
from mixedprec.runtime import ComputePrecision, Policy, Settings

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Jitted(Protocol[P, R_co]):
    """What `jit` returns."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> "Jitted[Q, R]": ...

    def cache_info(self) -> CacheInfo:
        """Returns the counts since the function was made or cleared."""

    def cache_clear(self) -> None:
        """Frees every executable and zeroes the counts."""

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """Returns the rewritten program for exactly these arguments, outside the cache."""


@overload
def jit(
    fun: Callable[P, R],
    *,
    config: ConfigSource | None = None,
    policy: Policy | ComputePrecision | str | None = None,
    cache_capacity: int | None = None,
    use_shortcut: bool | None = None,
    **jax_jit_options: Any,
) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    config: ConfigSource | None = None,
    policy: Policy | ComputePrecision | str | None = None,
    cache_capacity: int | None = None,
    use_shortcut: bool | None = None,
    **jax_jit_options: Any,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    *,
    config: ConfigSource | None = None,
    policy: Policy | ComputePrecision | str | None = None,
    cache_capacity: int | None = None,
    use_shortcut: bool | None = None,
    **jax_jit_options: Any,
) -> Any:
    """Compiles `fun` like `jax.jit`, under a policy and rules, and with a bounded cache.

    A keyword wins over the config, and the config over `mixedprec.configuration`.

    Args:
        fun: Any JAX function, jitted or not. Leave it out to get a decorator.
        config: Rules, a policy and compiler options: anything that `load_config` takes.
        policy: Runs matmuls in the type that this policy gives the hardware.
        cache_capacity: How many executables to keep. 64 by default.
        use_shortcut: Whether new sizes are padded to share an executable. True by default.
        **jax_jit_options: What `jax.jit` takes, such as `static_argnums` or `donate_argnums`.

    Returns:
        A function like `fun`, with `cache_info()`, `cache_clear()` and `lower()`.

    Example:
        >>> add = jit(lambda x, y: x + y, config="OP_OUTPUTS=8,7:add")
        >>> float(add(1.0, 2.0**-9)), add.cache_info().misses
        (1.0, 1)
    """
    loaded = Config() if config is None else load_config(config)
    again = functools.partial(
        jit,
        config=None if config is None else loaded,
        policy=policy,
        cache_capacity=cache_capacity,
        use_shortcut=use_shortcut,
    )
    if fun is None:
        return functools.partial(again, **jax_jit_options)
    if bound := split_model(fun) or split_method(fun):
        # As an argument, a model's weights are not baked in, and its state comes back.
        return _bound_to(bound[1], again(bound[0], **after_self(jax_jit_options)), like=fun)

    options = loaded.caching_compiler_options
    capacity = options.cache_capacity if cache_capacity is None else operator.index(cache_capacity)
    if capacity < 1:
        raise ValueError(f"cache_capacity must be at least 1, not {capacity}.")
    shortcut = options.use_shortcut if use_shortcut is None else use_shortcut
    if shortcut not in (True, False):
        raise TypeError(f"use_shortcut must be True or False, not {shortcut!r}.")
    settings = Settings.of(policy=policy).over(Settings.from_config(loaded))
    rules = parse_rules(loaded)
    given = checked_convention(fun, jax_jit_options)
    if any(map(is_post_fusion, rules)):
        # Padding would change the fusions, so each size is compiled exactly.
        pipeline = post_fusion_pipeline(fun, rules, settings, given)
        return outermost_only(_compiled(pipeline, capacity, use_shortcut=False))
    return _compiled(Pipeline(fun, rules, settings, given), capacity, shortcut)


def _bound_to(owner: Any, jitted: Any, like: Callable[..., Any]) -> Callable[..., Any]:
    call = bound_to(owner, jitted, like)
    vars(call).update(
        cache_info=jitted.cache_info,
        cache_clear=jitted.cache_clear,
        lower=functools.partial(jitted.lower, owner),
    )
    return call


def _compiled(pipeline: Pipeline, capacity: int, use_shortcut: bool) -> Jitted[..., Any]:
    # A plain function binds as a method, and is the cheapest thing to call.
    def call(*args: Any, **kwargs: Any) -> Any:
        store = dispatcher.store
        likeliest = store.guesses.likeliest or store.guesses.by_shapes(args)
        if likeliest is not None:
            guess.name = likeliest.logged_name
            try:
                result = likeliest.call(*args, **kwargs)
                store.hits += 1
                return result
            except (WrongSignatureError, TypeError):  # TypeError: a leaf that is no array.
                store.guesses.was_wrong(args, likeliest)
            finally:
                guess.name = None
        return dispatcher(args, kwargs)

    name = named_like(pipeline.fun, call, is_stochastic(pipeline.rules)).__name__
    dispatcher = Dispatcher(pipeline, name, capacity, use_shortcut)

    def cache_clear() -> None:
        nonlocal dispatcher
        dispatcher = Dispatcher(pipeline, name, capacity, use_shortcut)

    def lower(*args: Any, **kwargs: Any) -> jax.stages.Lowered:
        convention = pipeline.convention(args, kwargs)
        given = read_call(args, kwargs, convention.static, None)
        executable = pipeline.executable(convention)
        return executable.lower(executable.trace(given.args, given.kwargs))

    declare_static(call, lambda args, kwargs: pipeline.convention(args, kwargs).static)
    vars(call).update(
        cache_info=lambda: dispatcher.store.info(), cache_clear=cache_clear, lower=lower
    )
    return cast(Jitted[..., Any], call)
