"""Trains a small classifier, shows its accuracy in each format, and tunes a config for it."""

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import mixedprec as mp

CLASSES = 8
WIDTHS = {"input": 64, "hidden1": 64, "hidden2": 64, "head": CLASSES}
FORMATS = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "mxfp6_e2m3", "mxfp4"]


def spirals(count, seed):
    """Points on interleaved spiral arms, and the arm of each."""
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.2, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 5 * radius + rng.normal(0, 0.1, count)
    points = 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return points.astype(np.float32), labels


def model(params, x):
    for name in WIDTHS:
        with jax.named_scope(name):
            x = x @ params[name]["weight"] + params[name]["bias"]
            x = x if name == "head" else jax.nn.relu(x)
    return x


def loss(params, x, labels):
    return -jax.nn.log_softmax(model(params, x))[jnp.arange(len(x)), labels].mean()


@jax.jit
def train(key, x, labels):
    sizes = zip(WIDTHS.items(), (2, *WIDTHS.values()), jax.random.split(key, 4), strict=False)
    params = {
        name: {"weight": jax.random.normal(k, (rows, width)) / rows**0.5, "bias": jnp.zeros(width)}
        for (name, width), rows, k in sizes
    }

    def step(_, state):
        params, speed = state
        speed = jax.tree.map(lambda v, g: 0.9 * v + g, speed, jax.grad(loss)(params, x, labels))
        return jax.tree.map(lambda p, v: p - 0.05 * v, params, speed), speed

    return jax.lax.fori_loop(0, 800, step, (params, jax.tree.map(jnp.zeros_like, params)))[0]


def main():
    params = train(jax.random.key(0), *spirals(1024, seed=0))
    x, labels = spirals(4096, seed=1)
    exact = model(params, x)

    def score(name, config):
        logits = mp.jit(model, config=config)(params, x)
        error = jnp.linalg.norm(logits - exact) / jnp.linalg.norm(exact)
        return name, f"{(logits.argmax(1) == labels).mean():.1%}", f"{error:.1e}"

    print(mp.explain(model, (params, x), "OP_INPUTS=float8_e4m3fn:dot;hidden"), end="\n\n")
    rows = [score("float32", None), *(score(f, f"OP_INPUTS={f}:dot") for f in FORMATS)]
    headers = "matmul operands", "accuracy", "error in the logits"
    print(tabulate(rows, headers, disable_numparse=True), end="\n\n")

    tuned = mp.tune(model, (params, x), FORMATS, max_error=0.05)
    print(tuned, end="\n\n")
    print("{}: accuracy {}, error in the logits {}\n".format(*score("This config", tuned.config)))
    print(tuned.config, end="")


if __name__ == "__main__":
    main()
