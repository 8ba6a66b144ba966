"""What one call from Python costs, beside jax.jit."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from harness import Row, parse_options, race, show

import mixedprec as mp

RULE = "OP_OUTPUTS=8,7:add"


def add_ends(leaves, y):
    return leaves[0] + leaves[-1] + y


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    for count in (2, 200):
        yield from compare(options, count)
    yield from hot_and_alternating(options)


def compare(options, count):
    leaves, y = [jnp.ones(8) + i for i in range(count - 1)], jnp.ones(8)
    plain, cached = jax.jit(add_ends), mp.jit(add_ends, config=options)
    rounded = mp.reduce_precision(jax.jit(add_ends), RULE)
    times = race(
        {
            "jax": lambda: plain(leaves, y),
            "jit": lambda: cached(leaves, y),
            "rounded": lambda: rounded(leaves, y),
        }
    )
    yield Row(f"mp.jit hit, {count} leaves", "jax.jit", times["jit"], times["jax"], "<= 1.2")
    case = f"reduce_precision(jitted), {count} leaves"
    yield Row(case, "jax.jit", times["rounded"], times["jax"], "<= 2")


def hot_and_alternating(options):
    def layer(w, x):
        return jnp.tanh(x @ w)

    w, batches = jnp.ones((64, 64)), [jnp.ones((size, 64)) for size in (16, 24, 40)]
    plain, cached = jax.jit(layer), mp.jit(layer, config=options)
    for x in batches:
        for _ in range(2000):  # Enough for each size to earn its own executable.
            cached(w, x)
    times = race({"jax": lambda: plain(w, x), "jit": lambda: cached(w, x)})
    yield Row("mp.jit, a size that became hot", "jax.jit", times["jit"], times["jax"], "<= 1.1")
    sizes = itertools.cycle(batches)
    times = race({"jax": lambda: plain(w, next(sizes)), "jit": lambda: cached(w, next(sizes))})
    yield Row("mp.jit, three hot sizes in turn", "jax.jit", times["jit"], times["jax"])


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
