"""What one call from Python costs, beside jax.jit."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import workloads
from harness import Row, parse_options, race, show

import mixedprec as mp

RULE = "OP_OUTPUTS=8,7:add"


def add_ends(leaves, y):
    return leaves[0] + leaves[-1] + y


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    for count in (2, 200):
        yield from compare(options, count)
    sizes = (8, 12, 20)
    layer = lambda w, x: jnp.tanh(x @ w), jnp.ones((64, 64)), [jnp.ones((n, 64)) for n in sizes]
    yield from hot_and_alternating(options, "one small layer", *layer)
    tokens = [jnp.asarray(workloads.random_tokens(n)) for n in sizes]
    transformer = workloads.transformer, workloads.transformer_params(), tokens
    yield from hot_and_alternating(options, "transformer", *transformer)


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


def hot_and_alternating(options, name, fun, w, batches):
    plain, cached = jax.jit(fun), mp.jit(fun, config=options)
    times = race({"jax": lambda: plain(w, batches[0]), "jit": lambda: cached(w, batches[0])})
    yield Row(f"{name}, a fixed size", "jax.jit", times["jit"], times["jax"], "<= 1.1")
    for x in batches:
        padded_calls = None
        while padded_calls != (padded_calls := cached.cache_info().padded_calls):
            cached(w, x)  # Until the size has earned its own executable.
    times = race({"jax": lambda: plain(w, x), "jit": lambda: cached(w, x)})
    yield Row(f"{name}, a size that became hot", "jax.jit", times["jit"], times["jax"], "<= 1.1")
    rivals = {"jax": plain, "jit": cached}
    times = race({n: lambda f=f: [f(w, x) for x in batches] for n, f in rivals.items()})
    yield Row(f"{name}, three hot sizes in turn", "jax.jit", times["jit"], times["jax"])


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
