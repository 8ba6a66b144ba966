"""`round_to`: rounds one array."""

import functools
import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mixedprec.formats.eager import is_eager
from mixedprec.formats.format import FormatLike
from mixedprec.formats.noise import seed_from_key
from mixedprec.formats.rounder import Rounder, equation_for

_WORTH_WIDE_VECTORS = 2**14
_array_types: set[type] = set()  # isinstance would add a twentieth to a small call.


def round_to(
    x: ArrayLike | Sequence[Any],
    format: FormatLike,
    *,
    rounding: str = "nearest_even",
    overflow: str | None = None,
    scaling: str | int | None = None,
    key: jax.Array | None = None,
    axis: int | tuple[int, ...] = -1,
) -> jax.Array:
    """Rounds an array to the values of a format. Derivatives pass straight through.

    Args:
        x: A floating-point or complex array, or Python numbers.
        format: A name such as "float8_e4m3fn" or "mxfp4", a dtype, or a `Format`.
        rounding: "nearest_even", "nearest_away", "toward_zero", "up", "down", "odd" or
            "stochastic".
        overflow: None for what a cast to the format does, or "saturate".
        scaling: None, "tensor", "channel", or a block size.
        key: The PRNG key for stochastic rounding.
        axis: The axis along which blocks run, or over which a channel shares its scale.

    Returns:
        An array with the shape and dtype of `x`. Without `jax_enable_x64`, Python floats and NumPy
        float64 arrays are rounded from their full precision, and come back as float32.

    Example:
        >>> float(round_to(300.0, "float8_e4m3fn"))
        288.0
        >>> float(round_to(1000.0, "float8_e4m3fn", overflow="saturate"))
        448.0
    """
    name: Any = format  # Every dtype is hashable, though its type does not say so.
    rounded, vectorised, stochastic = _prepared(name, rounding, overflow, scaling, axis)
    is_array = type(x) in _array_types or _is_array(x)
    if is_array and prod(x.aval.shape) >= _WORTH_WIDE_VECTORS and is_eager():  # type: ignore[union-attr]
        rounded = vectorised
    if stochastic:
        if key is None:
            raise ValueError("Stochastic rounding needs a key: pass key=jax.random.key(0).")
        return rounded(x if is_array else _as_array(x), key)
    if is_array:
        return rounded(x)
    x = _as_array(x)
    dtype = np.dtype(type(x)) if isinstance(x, float | complex) else x.dtype
    if dtype.kind not in "fc" or jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return rounded(x)
    # JAX would first round the input to float32, and rounding twice can land on the wrong side.
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        result = np.asarray(rounded(np.asarray(x)))
    with np.errstate(over="ignore"):
        return jnp.asarray(result.item() if type(x) in (float, complex) else result)


def _is_array(x: object) -> bool:
    if isinstance(x, jax.Array | jax.core.Tracer):
        _array_types.add(type(x))
    return type(x) in _array_types


def _as_array(x: Any) -> Any:
    """Python's numbers count as floats; arrays keep their dtype."""
    if type(x) in (int, float, complex):
        return x * 1.0 if isinstance(x, int) else x
    if not isinstance(x, list | tuple):
        if (array := np.asarray(x)).dtype == object:
            raise TypeError(
                f"round_to takes one array, not {type(x).__name__}. For a pytree, use jax.tree.map."
            )
        return array
    if any(map(_is_array, jax.tree.leaves(x))):
        return jnp.asarray(x)
    array = np.asarray(x)
    return array.astype(float) if array.dtype.kind == "i" else array


@functools.lru_cache(maxsize=512, typed=True)
def _prepared(
    format: Any, rounding: str, overflow: str | None, scaling: str | int | None, axis: Any
) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array], bool]:
    """The jitted function, the same for large arrays outside any trace, and if they take a key."""
    rounder = Rounder.of(format, rounding=rounding, overflow=overflow, scaling=scaling)
    equation = equation_for(rounder, axis if isinstance(axis, tuple) else (operator.index(axis),))

    def round_stochastically(x: jax.Array, key: jax.Array) -> jax.Array:
        return equation(x, seed_from_key(key))

    rounded = jax.jit(round_stochastically) if rounder.needs_seed else equation
    # XLA's CPU backend leaves AVX-512 unused unless asked, which only an outermost jit can do.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return rounded, jax.jit(rounded, compiler_options=options), rounder.needs_seed
