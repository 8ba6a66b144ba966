"""What an existing `jax.jit` treats as static or donated, which an outer jit must repeat."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax

from mixedprec.ir.tracing import StaticArguments, replaced

JITTED = type(jax.jit(lambda: None))

Options: TypeAlias = dict[str, tuple[Any, ...]]
# Not an attribute, which functools.wraps would copy to a wrapper that is not jitted.
_stand_ins: weakref.WeakKeyDictionary[Any, Callable[..., Options]] = weakref.WeakKeyDictionary()


def stand_in_for_jit(fun: Callable[..., Any], options_of: Callable[..., Options]) -> None:
    """Let `fun` count as jitted, with the options that `options_of(args, kwargs)` gives."""
    _stand_ins[fun] = options_of


def is_jitted(fun: object) -> bool:
    return isinstance(fun, JITTED) or (inspect.isfunction(fun) and fun in _stand_ins)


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
) -> Options:
    """The options that make an outer jit treat this call's arguments as the jitted `fun` does."""
    if not isinstance(fun, JITTED):
        return _stand_ins[fun](args, kwargs)
    static = static_arguments(fun, args, kwargs)
    by_position, by_name = fun.trace(*args, **kwargs).args_info
    traced = [position for position in range(len(args)) if position not in static.positions]

    def donated(info: Any) -> bool:
        return any(leaf.donated for leaf in jax.tree.leaves(info))

    return {
        "static_argnums": tuple(static.positions),
        "static_argnames": tuple(static.names),
        "donate_argnums": tuple(p for p, i in zip(traced, by_position, strict=True) if donated(i)),
        "donate_argnames": tuple(name for name, info in by_name.items() if donated(info)),
    }
