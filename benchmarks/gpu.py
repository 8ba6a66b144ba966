"""Time and peak memory of a transformer on a GPU, under each policy and beside its peers.

    python benchmarks/gpu.py [--smoke]

It downloads nothing. Each case runs in a process of its own, so that its peak is its own. The
peers are JAX's default float32 (TF32 where the GPU has it), hand-cast bfloat16 with float32 master
weights, and eager `torch.autocast` with PyTorch's fused attention, if PyTorch is installed.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import autocast_models as models
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import duration
from tabulate import tabulate

import mixedprec as mp

DEFAULT, HAND_CAST, TORCH = "JAX default", "hand-cast bf16", "torch.autocast"
SHAPES = {"GPT-2": models.GPT2, "width 4096": models.WIDE}
SMOKE = {"smoke": models.Shape(layers=1, width=16, heads=2, vocabulary=32, batch=2, length=8)}
TASKS = ("training step", "forward")
TARGETS = {
    ("GPT-2", "AUTO"): "H100: at most 1.05x hand-cast",
    ("width 4096", "AUTO"): "H100: at most 1.05x hand-cast",
    ("width 4096", "PERFORMANCE"): "H100: at most 0.5x the default",
}
LEARNING_RATE = 1e-4
Result = tuple[float, int | None, float]  # Seconds, peak bytes and the first loss.


def timed(run: Callable[[], float]) -> tuple[float, float]:
    """The median seconds of a call that waits for its work, and the result of the first call."""
    first, times = run(), []
    for _ in range(21):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), first


def measure_jax(variant: str, task: str, shape: models.Shape) -> Result:
    def loss(params: models.Params, tokens: jax.Array) -> jax.Array:
        if variant == HAND_CAST:
            params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
        return models.transformer_loss(params, tokens, shape.heads)

    if variant not in (DEFAULT, HAND_CAST):
        mode = "inference" if task == "forward" else "training"
        loss = mp.autocast(loss, policy=variant, mode=mode)
    params = jax.device_put(models.transformer_params(shape))
    tokens = jax.device_put(models.text(np.random.default_rng(0), shape))
    if task == "forward":
        forward = jax.jit(loss)
        seconds, first = timed(lambda: float(forward(params, tokens)))
    else:
        optimizer = optax.adam(LEARNING_RATE)
        step = jax.jit(models.training_step(loss, optimizer), donate_argnums=(0, 1))
        state = optimizer.init(params)

        def train() -> float:
            nonlocal params, state
            params, state, value = jax.block_until_ready(step(params, state, tokens))
            return float(value)

        seconds, first = timed(train)
    return seconds, (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"), first


def torch_loss(params: models.Params, tokens: Any, heads: int) -> Any:
    from torch.nn import functional

    def norm(p: models.Params, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], p["w"], p["b"])

    def dense(p: models.Params, x: Any) -> Any:
        return functional.linear(x, p["w"].T, p["b"])

    x = functional.embedding(tokens[:, :-1], params["tokens"]) + params["positions"]
    for p in params["blocks"]:
        qkv = dense(p["qkv"], norm(p["norm1"], x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in qkv)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(p["mix"], mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(dense(p["up"], norm(p["norm2"], x)), approximate="tanh")
        x = x + dense(p["down"], hidden)
    logits = functional.linear(norm(params["norm"], x), params["tokens"])
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def measure_torch(task: str, shape: models.Shape, device: str) -> Result | None:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None
    trains = task != "forward"
    place = functools.partial(torch.tensor, device=device, requires_grad=trains)
    params = jax.tree.map(place, models.transformer_params(shape))
    tokens = torch.tensor(models.text(np.random.default_rng(0), shape), device=device).long()
    optimizer = torch.optim.Adam(jax.tree.leaves(params), LEARNING_RATE, fused=device == "cuda")

    def run() -> float:
        with torch.autocast(device, torch.bfloat16):
            value = torch_loss(params, tokens, shape.heads)
        if trains:
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        return value.item()  # Waits for all that was queued before it.

    seconds, first = timed(run)
    return seconds, torch.cuda.max_memory_allocated() if device == "cuda" else None, first


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def describe_device() -> tuple[bool, str]:
    return mp.is_gpu(), jax.devices()[0].device_kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--smoke", action="store_true", help="a tiny model, to check the script")
    smoke = parser.parse_args().smoke
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    on_gpu, kind = isolated(describe_device)
    if not (on_gpu or smoke):
        parser.error("JAX finds no CUDA device. --smoke runs a tiny model anywhere.")
    print(f"{kind}, jax {jax.__version__}")

    headers = "variant", "time", "/ default", "/ hand-cast", "peak GiB", "first loss", "target"
    for size, shape in (SMOKE if smoke else SHAPES).items():
        for task in TASKS:
            variants = DEFAULT, HAND_CAST, *(policy.name for policy in mp.Policy)
            results = {variant: isolated(measure_jax, variant, task, shape) for variant in variants}
            results[TORCH] = importlib.util.find_spec("torch") and isolated(
                measure_torch, task, shape, "cuda" if on_gpu else "cpu"
            )
            cells = []
            for variant, result in results.items():
                if result is None:
                    cells.append((variant, "not installed for this device"))
                    continue
                seconds, peak, loss = result
                ratios = (f"{seconds / results[peer][0]:.2f}" for peer in (DEFAULT, HAND_CAST))
                memory = "unknown" if peak is None else f"{peak / 2**30:.2f}"
                target = TARGETS.get((size, variant), "")
                cells.append((variant, duration(seconds), *ratios, memory, f"{loss:.4f}", target))
            table = tabulate(cells, headers, disable_numparse=True)
            print(f"\n{size}, {task}\n{table}", flush=True)


if __name__ == "__main__":
    main()
