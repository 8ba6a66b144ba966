"""`sweep` beside a compile for each configuration, and `profile` beside a plain run."""

import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from harness import Row, gpt2, in_new_process, parse_options, race, show, timed

import mixedprec as mp

PLAIN = "bfloat16 float16 float8_e4m3fn float8_e5m2 float6_e3m2fn float4_e2m1fn".split()
WITH_MX = [*PLAIN[:4], "mxfp6_e2m3", "mxfp4"]
SAMPLE = 10


def transformer(batch):
    args = workloads.transformer_params(), workloads.random_tokens(batch)
    return workloads.transformer, jax.device_put(args)


def distilgpt2(length):
    return gpt2.logits, (gpt2.load_model(), gpt2.tokenize(gpt2.english_text(), length, 1))


def with_sweep(model, formats):
    fun, args = model()
    reports = []
    return timed(lambda: reports.append(mp.sweep(fun, args, formats))), reports[0].rows


def compiling_each(model, rows):
    fun, args = model()
    distance = jax.jit(lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b))

    def run():
        exact = jax.jit(fun)(*args)
        rules = (f"OP_INPUTS={row.format}:dot;{row.layer}/" for row in rows)
        errors = [float(distance(mp.jit(fun, config=rule)(*args), exact)) for rule in rules]
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        np.testing.assert_allclose(errors, [row.error for row in rows], rtol=0.02)

    return timed(run)


def first_call(model, how):
    fun, args = model()
    runs = {"profile": lambda *args: mp.profile(fun, args), "jit": jax.jit(fun), "eager": fun}
    return timed(lambda: runs[how](*args))


def profile_rows(name, model, batches):
    first = {how: in_new_process(first_call, model, how) for how in ("profile", "jit", "eager")}
    fun, args = model()
    jitted, starts = jax.jit(fun), []

    def clocked():
        for _ in range(batches):
            starts.append(time.perf_counter())
            yield args

    mp.profile(fun, args, batches=clocked())
    early, late = np.diff(starts)[:SAMPLE].min(), np.diff(starts)[-SAMPLE:].min()
    plain = race({"jit": lambda: jitted(*args), "eager": lambda: fun(*args)})
    for how in plain:
        yield Row(f"profile {name}, first call", f"{how} run", first["profile"], first[how], "<= 4")
        yield Row(f"profile {name}, an early batch", f"{how} run", early, plain[how], "<= 4")
    if batches > 2 * SAMPLE:
        yield Row(f"profile {name}, batch {batches}", "jit run", late, plain["jit"], "<= 4")


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    """No cache option bears on these."""
    small, large = (functools.partial(transformer, batch) for batch in (8, 256))
    yield from profile_rows("transformer, batch of 8", small, 400)
    yield from profile_rows("transformer, batch of 256", large, 120)
    yield from profile_rows("DistilGPT-2, 256 tokens", functools.partial(distilgpt2, 256), SAMPLE)
    for name, model, formats, target in (
        ("transformer, six plain formats", small, PLAIN, "<= 0.067"),
        ("transformer, two of six MX", small, WITH_MX, "<= 0.067"),
        ("DistilGPT-2, 32 tokens", functools.partial(distilgpt2, 32), PLAIN, ""),
    ):
        ours, found = in_new_process(with_sweep, model, formats)
        theirs = in_new_process(compiling_each, model, found)
        yield Row(f"sweep {name}, {len(found)} rows", "compiling each", ours, theirs, target)


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
