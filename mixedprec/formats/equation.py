"""Packs a rounding of real arrays into one jaxpr equation with a straight-through derivative."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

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
        return _with_weak_type_of(x, _by_parts(round_real, x, *operands))

    @straight_through.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        tangent = tangents[0]
        if round_cotangent is not None:
            tangent = _identity_with_transpose(tangent, round_cotangent, primals[1])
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


def _with_weak_type_of(x: jax.Array, result: jax.Array) -> jax.Array:
    if not jax.typeof(x).weak_type:
        return result
    weak: jax.Array = lax.convert_element_type_p.bind(
        result, new_dtype=x.dtype, weak_type=True, sharding=None
    )
    return weak


def _identity_with_transpose(
    tangent: jax.Array, round_cotangent: Rounding, seed: jax.Array | None
) -> jax.Array:
    """Solves `1 * result = tangent`: the one public linear op whose transpose can be chosen, and
    which also batches and differentiates. A `custom_vjp` would rule out forward mode."""

    def transposed(_: object, cotangent: jax.Array) -> jax.Array:
        return round_cotangent(cotangent, None if seed is None else fold_seed(seed, 1))

    result: jax.Array = lax.custom_linear_solve(lambda t: t, tangent, lambda _, t: t, transposed)
    return result
