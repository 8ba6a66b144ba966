"""The parts of an array's type that `jax.numpy` cannot set: weakness and explicit sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def typed_like(x: jax.Array, aval: Any) -> jax.Array:
    """`x` with the dtype of `aval`, and as weakly typed."""
    own = jax.typeof(x)
    if (own.dtype, own.weak_type) == (aval.dtype, aval.weak_type):
        return x
    converted: jax.Array = lax.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )
    return converted


def left_to_partitioner(
    fun: Callable[..., jax.Array], x: jax.Array, out_sharding: Any
) -> Callable[..., jax.Array]:
    """`fun`, free of the rules of explicit sharding if they would apply to `x`."""
    sharding = jax.typeof(x).sharding
    if all(entry is None for entry in sharding.spec):
        return fun

    def automatic(*args: Any) -> jax.Array:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            axes = sharding.mesh.explicit_axes
            result: jax.Array = jax.sharding.auto_axes(fun, axes=axes, out_sharding=out_sharding)(
                *args
            )
            return result

    return automatic
