"""Traces the call that a report is about."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mixedprec.ir import jitted
from mixedprec.ir.tracing import StaticArguments, TracedCall, trace_call


def subject_statics(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> StaticArguments:
    """The arguments that stay untraced: those named here, and those of a jitted `fun`."""
    if not isinstance(args, tuple):
        raise TypeError(
            f"args must be a tuple of the function's arguments, not a {type(args).__name__}. "
            "For one argument, write (x,)."
        )
    static = StaticArguments.of(fun, static_argnums, static_argnames)
    if jitted.is_jitted(fun):
        static = static.with_options(jitted.inherited_options(fun, args, kwargs))
    return static


def trace_subject(
    fun: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> TracedCall:
    static = subject_statics(fun, args, kwargs or {}, static_argnums, static_argnames)
    return trace_call(fun, args, kwargs or {}, static)
