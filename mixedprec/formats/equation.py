"""Packs a rounding of real arrays into one jaxpr equation with a straight-through derivative."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from mixedprec.formats.array_types import left_to_partitioner, typed_like
from mixedprec.formats.noise import fold_seed

ROUNDING_NAME = "mixedprec_round"


class Rounding(Protocol):
    def __call__(self, x: jax.Array, seed: Any = None, /, *operands: jax.Array) -> jax.Array: ...


def as_equation(
    round_real: Rounding, round_cotangent: Rounding | None = None
) -> Callable[..., jax.Array]:
    """A jitted `(x, seed, *operands)` that keeps the type of `x`. The seed may be None."""

    @jax.custom_jvp
    def straight_through(x: jax.Array, *operands: Any) -> jax.Array:
        if x.size == 0:
            return x
        by_parts = functools.partial(_by_parts, round_real)
        # Blocks may straddle explicit shards.
        result = left_to_partitioner(by_parts, x, jax.typeof(x).sharding)(x, *operands)
        return typed_like(result, jax.typeof(x))

    @straight_through.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        tangent = tangents[0]
        if round_cotangent is not None:
            tangent = _identity_with_transpose(tangent, round_cotangent, *primals[:2])
        return straight_through(*primals), tangent

    def equation(x: jax.Array, seed: jax.Array | None = None, *operands: jax.Array) -> jax.Array:
        return straight_through(x, seed, *operands)

    equation.__name__ = equation.__qualname__ = ROUNDING_NAME
    return jax.jit(equation)


def _by_parts(
    round_real: Rounding, x: jax.Array, seed: jax.Array | None, *operands: jax.Array
) -> jax.Array:
    if not jnp.iscomplexobj(x):
        return round_real(x, seed, *operands)
    other_seed = None if seed is None else fold_seed(seed, 0)
    real = round_real(lax.real(x), seed, *operands)
    return lax.complex(real, round_real(lax.imag(x), other_seed, *operands))


def _identity_with_transpose(
    tangent: jax.Array, round_cotangent: Rounding, x: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """Solves `1 * result = tangent`: the one public linear op whose transpose can be chosen, and
    which also batches and differentiates. A `custom_vjp` would rule out forward mode."""
    if seed is not None:
        # Under shard_map, what the solve closes over must vary along the same axes as its operand.
        seed = fold_seed(seed, 1) + lax.full_like(x, 0, seed.dtype, seed.shape)

    def transposed(_: object, cotangent: jax.Array) -> jax.Array:
        return round_cotangent(cotangent, seed)

    result: jax.Array = lax.custom_linear_solve(lambda t: t, tangent, lambda _, t: t, transposed)
    return result
