"""Random programs at random sizes equal jax.jit, with NaN planted in all padding."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from poison import assert_close, check

import mixedprec as mp

# Each maps a matrix to a matrix whose sides are at least 2, and keeps values near 1.
STEPS = [
    lambda x: jnp.tanh(x) + 1 / len(x),
    lambda x: x.T,
    lambda x: x - x.mean(0),
    lambda x: x / jnp.sqrt(x.var(1, keepdims=True) + 1),
    lambda x: jax.nn.softmax(x, 0),
    lambda x: jnp.sin(x @ x.T / x.shape[1]),
    lambda x: x[::-1],
    lambda x: jnp.concatenate([x[1:], 2 * x[:2]]),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: jnp.pad(x, [(1, 2), (0, 0)], mode="edge"),
    lambda x: jnp.cumsum(x, 1) / np.arange(1, x.shape[1] + 1),
    lambda x: x[(jnp.arange(len(x)) * 3) % len(x)],
    lambda x: x.at[jnp.arange(len(x)) // 2].add(x) / 2,
    lambda x: jnp.repeat(x, 2, 0),
    lambda x: x * jax.random.uniform(jax.random.key(0), x.shape),
    lambda x: lax.scan(lambda c, row: (jnp.tanh(c + row),) * 2, x[-1], x, reverse=True)[1],
    lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 1), "SAME") / 4,
    lambda x: jax.nn.softplus(x - jax.nn.logsumexp(x)),
]
NESTS = [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: lax.cond(True, f, f, x)]


def program(rng):
    steps = [rng.choice(NESTS)(rng.choice(STEPS)) for _ in range(4)]

    def forward(x):
        for step in steps:
            x = step(x)
        return x

    return lambda x: (forward(x), jax.grad(lambda x: jnp.sin(forward(x)).mean())(x))


@pytest.mark.parametrize("seed", range(16))
def test_the_pass(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(4, 12), rng.randint(4, 14)) for _ in range(2)]
    check(program(rng), lambda n, m: (normal(n, m),), sizes, (12, 14))


@pytest.mark.parametrize("seed", range(100, 106))
def test_jit(seed):
    rng = random.Random(seed)
    fun = program(rng)
    ours, theirs = mp.jit(fun), jax.jit(fun)
    for _ in range(4):
        x = normal(rng.randint(4, 20), rng.randint(4, 20))
        assert_close(ours(x), theirs(x))
    assert ours.cache_info().padded_calls > 0
