"""The function that a report is about, traced once for each kind of batch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax

from mixedprec.ir import jitted
from mixedprec.ir.compat import Value
from mixedprec.ir.tracing import StaticArguments, TracedCall, flatten_call, trace_call

T = TypeVar("T")
Batch = tuple[Any, ...]


def subject_statics(
    fun: Callable[..., Any],
    args: Batch,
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


class Subject(Generic[T]):
    """Calls `prepare` on each new trace. Batches of the same types share what it made."""

    def __init__(
        self,
        fun: Callable[..., Any],
        kwargs: Mapping[str, Any] | None,
        static: StaticArguments,
        prepare: Callable[[TracedCall], T],
    ) -> None:
        self._fun, self._kwargs, self._static, self._prepare = fun, kwargs or {}, static, prepare
        self._known: list[tuple[Any, T]] = []

    def bind(self, batch: Batch) -> tuple[T, list[Value]]:
        """What was made of the batch's trace, and the arrays that its program takes."""
        if not isinstance(batch, tuple):
            raise TypeError(
                f"Each batch must be a tuple of all the function's arguments, like args, not a "
                f"{type(batch).__name__}. For one more batch, write [(params, x)]."
            )
        _, leaves, arguments, untraced, _ = flatten_call(
            self._fun, batch, self._kwargs, self._static
        )
        if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
            raise TypeError("This report runs the function, so it needs real arrays as arguments.")
        types = untraced, arguments, list(map(jax.typeof, leaves))
        for known, prepared in self._known:
            if known == types:
                return prepared, leaves
        call = trace_call(self._fun, batch, self._kwargs, self._static, share=False)
        self._known.append((types, self._prepare(call._replace(args=[]))))
        return self._known[-1][1], leaves
