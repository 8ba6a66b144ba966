"""One op of a padded program, as its rule sees it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from mixedprec.ir.compat import Value
from mixedprec.ir.program import Op
from mixedprec.passes.padding.plan import Dims, Size


class RefusedError(Exception):
    """A rule cannot hide the padding. The message completes a sentence about the op."""


@dataclasses.dataclass
class Sizes:
    """The real sizes, as traced scalars."""

    slots: Sequence[Value]

    def real(self, size: Size) -> Value:
        """A size's real value, as an int32 scalar."""
        return self.slots[size.slot] if size.varies else np.int32(size.padded)

    def is_real(self, dims: Dims, axes: Iterable[int]) -> Value:
        """Which elements lie within the real lengths of some axes; None if all do."""
        shape, inside = tuple(size.padded for size in dims), None
        for axis in axes:
            if dims[axis].varies:
                line = lax.lt(positions(shape[axis]), self.real(dims[axis]))
                spread = lax.broadcast_in_dim(line, shape, (axis,))
                inside = spread if inside is None else lax.bitwise_and(inside, spread)
        return inside

    def mask(self, x: Value, dims: Dims, axes: Iterable[int], fill: Value) -> Value:
        """`x` with `fill` in the padding of some axes. A select, as garbage may be NaN."""
        inside = self.is_real(dims, axes)
        return x if inside is None else lax.select(inside, x, lax.full_like(x, fill))


@dataclasses.dataclass
class Step(Sizes):
    """An op, its padded operands, and the sizes of operands, results and its sized parameter."""

    op: Op
    args: list[Value]
    ins: list[Dims]
    outs: list[Dims]
    sized: Dims

    @property
    def params(self) -> dict[str, Any]:
        return self.op.eqn.params  # type: ignore[no-any-return]

    def bind(self, args: Sequence[Value] | None = None, **changes: Any) -> list[Value]:
        return self.op.bind(self.args if args is None else args, **changes)

    def masked(self, position: int, axes: Iterable[int] | None, fill: Value) -> Value:
        """An operand, masked along some axes or along all."""
        dims = self.ins[position]
        return self.mask(
            self.args[position], dims, range(len(dims)) if axes is None else axes, fill
        )

    def dtype(self, position: int = 0) -> np.dtype[Any]:
        return self.op.eqn.invars[position].aval.dtype  # type: ignore[no-any-return]


Rule: TypeAlias = Callable[[Step], list[Value]]
RULES: dict[str, Rule] = {}


def rule(primitives: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives.split(), function))
        return function

    return register


def require(condition: object, why: str) -> None:
    if not condition:
        raise RefusedError(why)


def varies(sizes: Iterable[Size]) -> bool:
    return any(size.varies for size in sizes)


def positions(length: int) -> Value:
    return lax.iota(np.int32, length)


def take(x: Value, indices: Value, axis: int) -> Value:
    return jnp.take(x, indices, axis, mode="clip")


def extended(x: Value, extra: Sequence[int]) -> Value:
    """`x` with more garbage at the ends of its axes."""
    if not any(extra):
        return x
    return lax.pad(x, lax.full_like(x, 0, shape=()), [(0, count, 0) for count in extra])


def identity_of(operation: str, dtype: np.dtype[Any]) -> Value:
    """The value that changes nothing when it is combined with another."""
    if operation in ("max", "min"):
        require(dtype.kind != "c", "orders complex numbers")
        if dtype == np.bool_:
            return operation == "min"
        if jnp.issubdtype(dtype, jnp.integer):
            limits = ml_dtypes.iinfo(dtype)
            return np.array(limits.min if operation == "max" else limits.max, dtype)
        infinity = np.array(-np.inf if operation == "max" else np.inf).astype(dtype)
        require(np.isinf(infinity.astype(np.float32)), f"compares {dtype}, which has no infinity")
        return infinity
    if operation == "and":
        return np.array(-1).astype(dtype)
    return np.array({"prod": 1, "mul": 1, "add": -0.0}.get(operation, 0)).astype(dtype)
