"""Trains one small network in float32, bfloat16, fp8 and mxfp4, and plots the losses.

    pip install ".[plot]"
    python examples/train_low_precision.py losses.png

A student network learns to copy a random teacher by plain SGD. Each recipe wraps the whole training
step, so the backward pass is rounded too, and in pure bfloat16 also the weights and their update.
Every run sees the same batches, and is scored in float32 on the same held-out inputs.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import mixedprec as mp

RECIPES = {
    "float32": None,
    "pure bf16, nearest": "bf16_pure",
    "pure bf16, stochastic": "bf16_pure_stochastic",
    "fp8": "fp8",
    "mxfp4": "mxfp4",
}
TEACHER, STUDENT = (32, 32, 32), (32, 128, 32)
BATCH, LEARNING_RATE, SCORES = 64, 0.02, 60

Params = list[jax.Array]


def initial_params(widths: tuple[int, ...], seed: int, gain: float = 1.0) -> Params:
    rng = np.random.default_rng(seed)
    weights = (rng.normal(0, gain / np.sqrt(m), (m, n)) for m, n in pairwise(widths))
    return [jnp.asarray(weight, jnp.float32) for weight in weights]


def predict(params: Params, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params[0]) @ params[1]


def loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(predict(params, x) - y).sum(-1).mean()


def step(params: Params, x: jax.Array, y: jax.Array) -> Params:
    gradients = jax.grad(loss)(params, x, y)
    return [w - LEARNING_RATE * gradient for w, gradient in zip(params, gradients, strict=True)]


def train(recipe: str | None, steps_per_score: int) -> list[float]:
    """Returns the held-out loss after every `steps_per_score` steps."""
    teacher = initial_params(TEACHER, seed=0, gain=0.5)
    rounded_step = mp.reduce_precision(step, recipe) if recipe else None

    def batch(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        x = jax.random.normal(key, (size, TEACHER[0]))
        return x, predict(teacher, x)

    def advance(params: Params, key: jax.Array) -> tuple[Params, None]:
        data_key, rounding_key = jax.random.split(key)
        x, y = batch(data_key, BATCH)
        if rounded_step is None:
            return step(params, x, y), None
        return rounded_step(params, x, y, rounding_key=rounding_key), None  # type: ignore[call-arg]

    run = jax.jit(lambda params, keys: jax.lax.scan(advance, params, keys)[0])
    params, held_out = initial_params(STUDENT, seed=1, gain=0.5), batch(jax.random.key(0), 2048)
    losses = []
    for keys in jax.random.split(jax.random.key(1), (SCORES, steps_per_score)):
        params = run(params, keys)
        losses.append(float(loss(params, *held_out)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("plot", type=Path, help="where to save the plot, such as losses.png")
    parser.add_argument("--steps", type=int, default=12_000, help="steps a run (default: 12000)")
    args = parser.parse_args()
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    if args.steps < SCORES:
        parser.error(f"--steps must be at least {SCORES}.")
    if args.plot.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        parser.error(f"{args.plot} must end in the name of an image format, such as .png.")
    if not args.plot.parent.is_dir():
        parser.error(f"There is no folder {args.plot.parent}.")

    # On a GPU or TPU, JAX's default would already round the baseline's matmuls.
    jax.config.update("jax_default_matmul_precision", "highest")
    axes = figure.subplots()
    steps_per_score = args.steps // SCORES
    steps = np.arange(1, SCORES + 1) * steps_per_score
    print(f"{'run':22}  final loss")
    for name, recipe in RECIPES.items():
        losses = train(recipe, steps_per_score)
        print(f"{name:22}  {losses[-1]:10.5f}", flush=True)
        style = {} if recipe else {"color": "black", "linestyle": "--", "zorder": 3}
        axes.plot(steps, losses, label=name, **style)
    axes.set(xlabel="step", ylabel="held-out squared error", title="One network, five precisions")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
