"""Turns a rewrite of one call into a function transform that can stand in for the original."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax

from mixedprec.ir.jitted import (
    Options,
    inherited_options,
    is_jitted,
    split_method,
    stand_in_for_jit,
)
from mixedprec.ir.models.layers import Bound, split_model
from mixedprec.ir.tracing import StaticArguments, declare_static, declared_static, parameters_of

ROUNDING_KEY = "rounding_key"


class Rewrite(Protocol):
    """Makes one call of `fun`, changed."""

    def __call__(
        self,
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: StaticArguments,
    ) -> Any: ...


def key_users(fun: Callable[..., Any]) -> int:
    """How many of `fun` and the transforms inside it take the rounding key."""
    return int(getattr(fun, "rounding_key_users", ROUNDING_KEY in parameters_of(fun)))


def own_keywords(fun: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's keywords, less the one that is meant for the wrapper alone."""
    if ROUNDING_KEY not in kwargs or key_users(fun):
        return kwargs
    return {name: value for name, value in kwargs.items() if name != ROUNDING_KEY}


def named_like(
    fun: Callable[..., Any], wrapper: Callable[..., Any], uses_key: bool = False
) -> Callable[..., Any]:
    """Give `wrapper` the name, docstring and signature of `fun`, but none of its attributes."""
    if not callable(fun):
        raise TypeError(
            f"Expected a function, got {type(fun).__name__}. As a decorator, pass the options "
            "by keyword: @mp.reduce_precision(config=...)."
        )
    functools.update_wrapper(wrapper, fun, updated=())
    if not hasattr(fun, "__name__"):
        wrapper.__name__ = wrapper.__qualname__ = type(fun).__name__
    wrapper.rounding_key_users = key_users(fun) + uses_key  # type: ignore[attr-defined]
    return wrapper


def bound_to(owner: Any, fun: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` with `owner` as its first argument, standing in for `like`."""
    call = named_like(like, Bound(fun, owner))
    call.rounding_key_users = key_users(fun)  # type: ignore[attr-defined]
    return call


def rewritten(
    fun: Callable[..., Any], rewrite: Rewrite, static: StaticArguments, uses_key: bool = False
) -> Callable[..., Any]:
    """`fun`, traced and rewritten at every call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return rewrite(fun, args, kwargs, static)

    declare_static(call, functools.partial(declared_static, fun))
    return named_like(fun, call, uses_key)


def transform(
    fun: Callable[..., Any], rewrite: Rewrite, static: StaticArguments, uses_key: bool = False
) -> Callable[..., Any]:
    """`fun` rewritten: compiled once if it was jitted, and otherwise as eager as it was."""
    if bound := split_model(fun):
        inner = transform(bound[0], rewrite, static.after_self(), uses_key)
        return bound_to(bound[1], inner, like=fun)
    if bound := split_method(fun):
        method = transform(bound[0], rewrite, static.after_self(), uses_key)
        return types.MethodType(method, bound[1])
    if not is_jitted(fun):
        return rewritten(fun, rewrite, static, uses_key)

    jits: dict[Hashable, Callable[..., Any]] = {}

    def options_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Options:
        return inherited_options(fun, args, own_keywords(fun, kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        form = (len(args), *kwargs) if kwargs else len(args)
        jitted = jits.get(form)
        if jitted is None:
            options = options_of(args, kwargs)
            outer = jax.jit(rewritten(fun, rewrite, static.with_options(options)), **options)  # type: ignore[call-overload]
            jitted = jits.setdefault(form, outer)
        return jitted(*args, **kwargs)

    stand_in_for_jit(call, options_of)
    return named_like(fun, call, uses_key)
