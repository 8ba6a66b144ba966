"""What an existing `jax.jit` treats as static or donated, which an outer jit must repeat."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax

from mixedprec.ir.tracing import StaticArguments, replaced

_JITTED = type(jax.jit(lambda: None))


def is_jitted(fun: object) -> bool:
    return isinstance(fun, _JITTED)


def split_method(fun: Any) -> tuple[Callable[..., Any], Any] | None:
    """If `fun` is a jitted method: the jitted function, and the object that it is bound to."""
    if inspect.ismethod(fun) and is_jitted(fun.__func__):
        return fun.__func__, fun.__self__
    return None


class _Probe:
    """Passed as one argument: jit flattens it if it is traced, and hashes it if it is static."""

    flattened = False

    def flatten(self) -> NoReturn:
        self.flattened = True
        raise LookupError

    def __hash__(self) -> NoReturn:
        raise LookupError


jax.tree_util.register_pytree_node(_Probe, _Probe.flatten, lambda *_: _Probe())


def static_arguments(fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> StaticArguments:
    """Which arguments of this call the jitted `fun` takes as static. JAX does not publish it."""

    def is_static(place: int | str) -> bool:
        probe = _Probe()
        blank_args, blank_kwargs = replaced(
            ([None] * len(args), dict.fromkeys(kwargs)), {place: probe}
        )
        with contextlib.suppress(Exception):  # The probe stops the trace before `fun` runs.
            fun.trace(*blank_args, **blank_kwargs)
        return not probe.flattened

    return StaticArguments(
        frozenset(filter(is_static, range(len(args)))), frozenset(filter(is_static, kwargs))
    )


def inherited_options(
    fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, tuple[Any, ...]]:
    """The options that make an outer jit treat this call's arguments as the jitted `fun` does."""
    static = static_arguments(fun, args, kwargs)
    by_position, by_name = fun.trace(*args, **kwargs).args_info  # type: ignore[attr-defined]
    traced = [position for position in range(len(args)) if position not in static.positions]

    def donated(info: Any) -> bool:
        return any(leaf.donated for leaf in jax.tree.leaves(info))

    return {
        "static_argnums": tuple(static.positions),
        "static_argnames": tuple(static.names),
        "donate_argnums": tuple(p for p, i in zip(traced, by_position, strict=True) if donated(i)),
        "donate_argnames": tuple(name for name, info in by_name.items() if donated(info)),
    }
