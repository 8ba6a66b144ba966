"""A counter-based generator for stochastic rounding. A seed is two uint32 words."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_Words = tuple[jax.Array, jax.Array]

# 2^32 over the golden ratio, and MurmurHash3's two finalising multipliers.
_SPREAD, _FIRST, _SECOND = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def seed_from_key(key: jax.Array) -> jax.Array:
    """The seed for one PRNG key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and len(shape) == 1):
        found = type(key).__name__ if dtype is None else f"{dtype}{list(shape)}"
        raise TypeError(f"Expected one PRNG key, such as jax.random.key(0), not {found}.")
    data = jax.random.key_data(key) if typed else jnp.asarray(key)
    words = data[0], data[0] ^ _SPREAD
    for position in range(1, data.shape[0]):
        words = _fold(words, data[position])
    return jnp.stack(words)


@jax.jit
def _fold_word(seed: jax.Array, word: jax.Array) -> jax.Array:
    return jnp.stack(_fold((seed[0], seed[1]), word))


def fold_seed(seed: jax.Array, n: int | jax.Array) -> jax.Array:
    """A seed whose noise is independent of `seed`'s, and of any other `n`'s (modulo 2^32)."""
    word = np.uint32(n % 2**32) if isinstance(n, int) else n.astype(np.uint32)
    folded: jax.Array = _fold_word(seed, word)
    return folded


def noise_for(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform uint32 words that depend on the seed and each element's indices, not on `shape`."""

    def indices(axis: int) -> jax.Array:
        line = tuple(length if other == axis else 1 for other, length in enumerate(shape))
        return lax.broadcasted_iota(np.uint32, line, axis)

    words = seed[0], seed[1]
    for axis in range(len(shape) - 1):
        words = _fold(words, indices(axis))
    return _hash(words, indices(len(shape) - 1) if shape else jnp.uint32(0))


def _hash(words: _Words, counter: jax.Array) -> jax.Array:
    # The second word enters midway, so two streams are never shifted copies of each other.
    mixed = counter * _SPREAD + words[0]
    mixed = (mixed ^ (mixed >> 16)) * _FIRST + words[1]
    mixed = (mixed ^ (mixed >> 15)) * _SECOND
    return mixed ^ (mixed >> 16)


def _fold(words: _Words, counter: jax.Array) -> _Words:
    # Two Feistel rounds: for one counter, distinct seeds stay distinct.
    second = words[1] + _hash((words[0], words[0]), ~counter)
    return words[0] + _hash((second, second), counter), second
