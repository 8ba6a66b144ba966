"""Every public function, small and at ten times the size, at its first call and in steady state.

The program, a gated recurrent network under `scan`, is one that nothing was tuned to.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from google.protobuf import text_format
from harness import Row, in_new_process, parse_options, race, show, timed

import mixedprec as mp

RULE, FORMATS = "OP_INPUTS=float8_e4m3fn:dot", ["bfloat16", "float8_e4m3fn", "mxfp4"]
WIDTH, STEPS = 128, 32


def loss(params, xs):
    def cell(state, x):
        for name in ("lower", "upper"):
            with jax.named_scope(name):
                gate, new = jnp.split(jnp.concatenate([x, state], -1) @ params[name], 2, -1)
                x = state = jax.nn.sigmoid(gate) * state + jnp.tanh(new)
        return state, state

    _, states = jax.lax.scan(cell, jnp.zeros_like(xs[0]), xs)
    with jax.named_scope("head"):
        return jax.nn.logsumexp(states @ params["head"], -1).mean()


def program_rivals(scale):
    """For each function: how to call it, its peer's name, and how to call that."""
    rng = np.random.default_rng(0)
    shapes = {"lower": (2 * WIDTH,) * 2, "upper": (2 * WIDTH,) * 2, "head": (WIDTH, 10)}
    params = {name: rng.standard_normal(shape, np.float32) / 32 for name, shape in shapes.items()}
    xs = rng.standard_normal((STEPS, 16 * scale, WIDTH), np.float32)
    args, step, scaler = jax.device_put((params, xs)), jax.value_and_grad(loss), mp.LossScale()
    plain = "jax.jit", functools.partial(jax.jit(step), *args)
    runs = {
        "jit": mp.jit(step),
        "jit with a rule": mp.jit(step, config=RULE),
        "jit with a post-fusion rule": mp.jit(step, config="UNFUSED_OP_OUTPUTS=8,7:dot"),
        "reduce_precision": mp.reduce_precision(jax.jit(step), RULE),
        "autocast to bf16": mp.autocast(jax.jit(step), dtype="bf16"),
        "LossScale": functools.partial(jax.jit(lambda s, *a: s.value_and_grad(loss)(*a)), scaler),
    }
    eager = mp.reduce_precision(step, RULE)
    x, add_one = args[1], jax.jit(lambda x: x + 1)
    return {
        **{name: (functools.partial(run, *args), *plain) for name, run in runs.items()},
        "reduce_precision, eager": (lambda: eager(*args), "eager JAX", lambda: step(*args)),
        "round_to": (lambda: mp.round_to(x, "float6_e3m2fn"), "x + 1", lambda: add_one(x)),
        "Device.zeros": (
            lambda: mp.Device.cpu.zeros(x.shape),
            "jnp.zeros",
            lambda: jnp.zeros(x.shape),
        ),
        "explain": (
            lambda: str(mp.explain(step, args, RULE)),
            "printing the jaxpr",
            lambda: str(jax.make_jaxpr(lambda *a: step(*a))(*args)),
        ),
        "profile": (lambda: str(mp.profile(step, args)), *plain),
        "sweep": (lambda: str(mp.sweep(step, args, FORMATS)), *plain),
        "tune": (lambda: str(mp.tune(step, args, FORMATS, 0.05)), *plain),
    }


def first_calls(scale):
    times = {}
    for name, (ours, _, theirs) in program_rivals(scale).items():
        times[name] = []
        for call in (ours, theirs):
            jax.clear_caches()
            times[name].append(timed(call))
    return times


def config_rows(count):
    config = mp.load_config([f"OP_INPUTS=bfloat16:dot;layer{i}/" for i in range(count)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.txtpb")
        times = race(
            {
                "write": lambda: path.write_text(str(config)),
                "save": lambda: mp.save_config(config, path),
                "parse": lambda: text_format.Parse(path.read_text(), mp.Config()),
                "load": lambda: mp.load_config(path),
            }
        )
    yield Row(f"save_config, {count} rules", "unchecked write", times["save"], times["write"])
    yield Row(f"load_config, {count} rules", "unchecked parse", times["load"], times["parse"])


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    """No cache option bears on these."""
    imports = {
        name: functools.partial(subprocess.check_call, [sys.executable, "-c", f"import {name}"])
        for name in ("mixedprec", "jax")
    }
    yield Row("import mixedprec", "import jax", *race(imports, seconds=5).values(), "<= 1.2")
    for scale in (1, 10):
        first = in_new_process(first_calls, scale)
        for name, (ours, peer, theirs) in program_rivals(scale).items():
            yield Row(f"{name}, {scale}x, first call", peer, *first[name])
            if name not in ("sweep", "tune"):  # Each call of these is a first one.
                yield Row(f"{name}, {scale}x", peer, *race({"ours": ours, peer: theirs}).values())
        yield from config_rows(10 * scale)


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
