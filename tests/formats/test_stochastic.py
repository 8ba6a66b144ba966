"""Keys are fixed, and each bound is five standard deviations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mixedprec.formats import Rounder, fold_seed, round_to, seed_from_key
from mixedprec.formats.noise import noise_for

KEY = jax.random.key(0)
SEED = seed_from_key(KEY)
noise = jax.jit(noise_for, static_argnums=1)


@pytest.mark.parametrize(
    ("name", "dtype", "low", "high"),
    [
        ("float8_e4m3fn", np.float32, [1, 15, 2.0**-9, 0], [1.125, 16, 2.0**-8, 2.0**-9]),
        ("float8_e4m3fn", np.float64, [1, 15, 2.0**-9, 0], [1.125, 16, 2.0**-8, 2.0**-9]),
        ("bfloat16", np.float32, [1, 0, 2.0**-133], [1 + 2.0**-7, 2.0**-133, 2.0**-132]),
        ("e8m7_nosub", np.float32, [0], [2.0**-126]),
        ("e5m2_nosub", np.float32, [0], [2.0**-14]),
        ("int4", np.float32, [0, 1, 6], [1, 2, 7]),
    ],
)
def test_it_picks_a_neighbour_without_bias(name, dtype, low, high):
    count, shares = 20_000, np.array([0, 2.0**-9, 0.25, 0.5, 0.875])
    low, high = (np.outer([1, -1], ends).reshape(-1, 1, 1) for ends in (low, high))
    x = np.repeat(low + (high - low) * shares[:, None], count, axis=-1).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        result = np.asarray(round_to(x, name, rounding="stochastic", key=KEY), float)
    assert np.all((result == low) | (result == high))
    error = np.abs((result == high).mean(-1) - shares)
    assert np.all(error <= 5 * np.sqrt(shares * (1 - shares) / count))


@pytest.mark.parametrize(("name", "scaling"), [("mxfp4", None), ("int4", "channel")])
def test_it_is_unbiased_under_a_scale(name, scaling):
    row = np.float32([6, -4.4, 0.3, 0.01])
    x = np.tile(row, (40_000, 1))
    result = np.asarray(round_to(x, name, rounding="stochastic", scaling=scaling, key=KEY), float)
    assert np.all(np.abs(result.mean(0) - row) <= 5 * result.std(0) / 200)


def test_small_additions_accumulate_in_one_jitted_loop():
    rounder = Rounder.of("bfloat16", rounding="stochastic")
    step = lambda i, x: rounder(x + 2.0**-10, seed=fold_seed(SEED, i))  # noqa: E731
    sums = jax.jit(lambda x: jax.lax.fori_loop(0, 1000, step, x))(jnp.ones(2000))
    assert sums.mean() == pytest.approx(1 + 1000 * 2.0**-10, abs=0.012)
    assert sums.std() == pytest.approx(2.0**-7 * np.sqrt(1000 * 7 / 64), rel=0.15)


def assert_independent_and_uniform(first, second):
    """Chi-squared on pairs of top nibbles, and of bottom ones."""
    for shift in (28, 0):
        high, low = ((np.asarray(words).ravel() >> shift) & 15 for words in (first, second))
        counts = np.bincount(high * 16 + low, minlength=256)
        statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert abs(statistic - 255) < 5 * np.sqrt(2 * 255)


@pytest.mark.parametrize("words", [[0, 0], [1, 0], [0x12345678, 0x9ABCDEF0]])
def test_elements_are_independent(words):
    seed = np.uint32(words)
    line, cube = np.asarray(noise(seed, (2**19,))), np.asarray(noise(seed, (64, 64, 64)))
    for lag in [3, 5, 7, 100, *(2**power for power in range(18))]:
        assert_independent_and_uniform(line[:-lag], line[lag:])
    for bit in range(32):
        assert abs(((line >> bit) & 1).mean() - 0.5) < 5 * 0.5 / np.sqrt(line.size)
    upper = np.triu_indices(64, 1)
    for axes in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]:
        turned = cube.transpose(axes)
        assert_independent_and_uniform(turned[::2], turned[1::2])
        assert_independent_and_uniform(turned[upper], turned.swapaxes(0, 1)[upper])


def test_related_seeds_are_independent():
    seeds = [SEED, fold_seed(SEED, 0), fold_seed(SEED, 1), seed_from_key(jax.random.key(1))]
    seeds += [fold_seed(seeds[1], 1), fold_seed(seeds[2], 0), fold_seed(seeds[1], 0)]
    streams = [noise(seed, (2**16,)) for seed in seeds]
    for position, first in enumerate(streams):
        for second in streams[:position]:
            assert_independent_and_uniform(first, second)


def test_one_element_is_independent_across_folds_and_keys():
    counts = jnp.arange(2**17)
    for seed_of in (lambda n: fold_seed(SEED, n), lambda n: seed_from_key(jax.random.key(n))):
        words = jax.jit(jax.vmap(lambda n, seed_of=seed_of: noise_for(seed_of(n), ())))(counts)
        assert_independent_and_uniform(*np.asarray(words).reshape(-1, 2).T)


def test_noise_does_not_depend_on_lengths():
    assert_array_equal(noise(SEED, (5, 9, 33))[:3, :4, :7], noise(SEED, (3, 4, 7)))


def test_seeds():
    assert_array_equal(seed_from_key(jax.random.PRNGKey(0)), SEED)
    assert_array_equal(jax.jit(fold_seed)(SEED, -3), fold_seed(SEED, -3))
    assert seed_from_key(jax.random.key(0, impl="rbg")).shape == (2,)
    for bad in (0, jax.random.split(KEY), jnp.zeros(2)):
        with pytest.raises(TypeError, match="one PRNG key"):
            seed_from_key(bad)


def test_complex_parts_get_their_own_noise():
    result = round_to(jnp.full(1000, 0.5 + 0.5j), "int4", rounding="stochastic", key=KEY)
    assert 0.42 < (result.real == result.imag).mean() < 0.58


def test_a_missing_key_is_an_error():
    with pytest.raises(ValueError, match="needs a key"):
        round_to(1.0, "bf16", rounding="stochastic")
    with pytest.raises(ValueError, match="needs a seed"):
        Rounder.of("bf16", rounding="stochastic")(jnp.ones(1))
