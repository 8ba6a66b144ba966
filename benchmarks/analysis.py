"""`sweep` beside a compile for each configuration, and `profile` beside a plain run."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from harness import Row, gpt2, in_new_process, parse_options, race, show, timed

import mixedprec as mp

FORMATS = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "mxfp6_e2m3", "mxfp4"]
MORE_BATCHES = 4


def transformer(batch):
    args = workloads.transformer_params(), workloads.random_tokens(batch)
    return workloads.transformer, jax.device_put(args)


def distilgpt2(length):
    return gpt2.logits, (gpt2.load_model(), gpt2.tokenize(gpt2.english_text(), length, 1))


def with_sweep(model):
    fun, args = model()
    reports = []
    return timed(lambda: reports.append(mp.sweep(fun, args, FORMATS))), reports[0].rows


def compiling_each(model, rows):
    fun, args = model()
    distance = jax.jit(lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b))

    def run():
        exact = jax.jit(fun)(*args)
        rules = (f"OP_INPUTS={row.format}:dot;{row.layer}/" for row in rows)
        errors = [float(distance(mp.jit(fun, config=rule)(*args), exact)) for rule in rules]
        np.testing.assert_allclose(errors, [row.error for row in rows], rtol=0.02)

    return timed(run)


def first_call(model, is_profiled):
    fun, args = model()
    return timed(lambda: mp.profile(fun, args).format if is_profiled else jax.jit(fun)(*args))


def profile_rows(name, model):
    ours, theirs = (in_new_process(first_call, model, flag) for flag in (True, False))
    yield Row(f"profile {name}, first call", "jax.jit, first call", ours, theirs, "<= 4")
    fun, args = model()
    plain = jax.jit(fun)
    times = race(
        {
            "one": lambda: mp.profile(fun, args).format,
            "more": lambda: mp.profile(fun, args, batches=[args] * MORE_BATCHES).format,
            "plain": lambda: plain(*args),
        }
    )
    further = (times["more"] - times["one"]) / MORE_BATCHES
    yield Row(f"profile {name}, again", "jax.jit, compiled", times["one"], times["plain"])
    yield Row(
        f"profile {name}, each more batch", "jax.jit, compiled", further, times["plain"], "<= 4"
    )


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    """No cache option bears on these."""
    for batch in (8, 256):
        yield from profile_rows(
            f"transformer, batch {batch}", functools.partial(transformer, batch)
        )
    yield from profile_rows("DistilGPT-2, 256 tokens", functools.partial(distilgpt2, 256))
    for name, model, target in (
        ("transformer", functools.partial(transformer, 8), "<= 0.067"),
        ("DistilGPT-2, 32 tokens", functools.partial(distilgpt2, 32), ""),
    ):
        ours, found = in_new_process(with_sweep, model)
        theirs = in_new_process(compiling_each, model, found)
        yield Row(f"sweep {name}, {len(found)} rows", "compiling each", ours, theirs, target)


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
