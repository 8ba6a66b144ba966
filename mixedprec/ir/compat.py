"""Every difference between the supported JAX versions."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

# JAX annotates little of its IR, and from 0.11 a closed jaxpr is a plain one.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Value: TypeAlias = Any


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Value]]:
    """A jaxpr's equations and the values of its constants, whether it is closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def hoist_constants(closed: Jaxpr) -> tuple[Jaxpr, Sequence[Value]]:
    """An open jaxpr that takes the constants as its first arguments, and their values."""
    jaxpr, consts = open_jaxpr(closed)
    if consts:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return jaxpr, consts


def close_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return core.ClosedJaxpr(jaxpr, ())


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def jaxprs_in(value: object) -> Iterator[Jaxpr]:
    """The jaxprs in a parameter, found by type because parameter names change."""
    if is_jaxpr(value):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from jaxprs_in(item)


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def varying_axes(value: Value) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between shards."""
    return frozenset(jax.typeof(value).manual_axis_type.varying)


def invalid_value_in_jit(error: Exception) -> str | None:
    """What a bound jit found, "nan" or "inf", if this is the private error that it then raises."""
    return error.args[-1] if type(error).__name__ == "InternalFloatingPointError" else None


def with_equations(closed: Jaxpr, eqns: Sequence[Equation]) -> Jaxpr:
    """A jaxpr, as closed or open as it was, with other equations over the same variables."""
    jaxpr = open_jaxpr(closed)[0]
    changed = jaxpr.replace(eqns=list(eqns))
    return changed if jaxpr is closed else closed.replace(jaxpr=changed)
