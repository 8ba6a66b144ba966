"""What the rounding pass costs: its rewrite beside the compile, and its result beside hand work."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, gpt2, parse_options, race, show
from jax import lax

import mixedprec as mp

CONFIGS = {"bit counts": "OP_OUTPUTS=5,10:dot,tanh", "a format": "OP_OUTPUTS=float16:dot,tanh"}
LONGEST_COMPILED = 1_000  # A compile grows faster than linearly, so this is the worst ratio.


def chain(equations):
    """A deep network of four equations a layer, half of which the rules round."""

    def network(w, x):
        for _ in range(equations // 4):
            x = lax.add(x, lax.tanh(lax.mul(lax.dot(x, w), x)))
        return x

    return network


def seconds(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def rewrite_rows(name, config):
    x = jnp.ones((8, 8))
    mp.reduce_precision(chain(4), config)(x, x)
    per_equation = None
    for equations in (1_000, 10_000, 100_000):
        jitted = jax.jit(chain(equations))
        jitted.trace(x, x)  # jax.jit pays for this trace too; the rewrite finds it cached.
        rounded = jax.jit(mp.reduce_precision(jitted, config))
        traced, rewrite = seconds(lambda f=rounded: f.trace(x, x))
        per_equation = per_equation or rewrite / equations
        case = f"rewrite {equations:,} equations, {name}"
        yield Row(case, "1,000 equations, scaled", rewrite, per_equation * equations, "about 1")
        if equations <= LONGEST_COMPILED:
            _, compile_time = seconds(lambda t=traced: t.lower().compile())
            yield Row(case, "its compile", rewrite, compile_time, "<= 0.2")


def gpt2_by_hand(round_operand):
    """DistilGPT-2 with the operands of its linear layers rounded in the source."""

    def dense(params, name, x):
        return round_operand(x) @ round_operand(params[name]["weight"]) + params[name]["bias"]

    def logits(params, tokens):
        original, gpt2.dense = gpt2.dense, dense
        try:
            return gpt2.logits(params, tokens)
        finally:
            gpt2.dense = original

    return jax.jit(logits)


def gpt2_rows(options):
    params, tokens = jax.device_put(gpt2.load_model()), gpt2.tokenize(gpt2.english_text(), 128, 1)
    by_hand = {
        "8,7": lambda x: lax.reduce_precision(x, 8, 7),
        "float8_e4m3fn": lambda x: mp.round_to(x, "float8_e4m3fn"),
    }
    for format, round_operand in by_hand.items():
        ours = mp.jit(gpt2.logits, config=[f"OP_INPUTS={format}:dot;qkv,out,fc", options])
        theirs = gpt2_by_hand(round_operand)
        np.testing.assert_array_equal(ours(params, tokens), theirs(params, tokens))
        rivals = {"ours": ours, "theirs": theirs}
        times = race({n: lambda f=f: f(params, tokens) for n, f in rivals.items()}, seconds=5)
        yield Row(f"DistilGPT-2 under {format}", "rounded by hand", *times.values(), "<= 1.05")


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    for name, config in CONFIGS.items():
        yield from rewrite_rows(name, config)
    yield from gpt2_rows(options)


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
