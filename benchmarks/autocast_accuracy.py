"""What autocast does to training losses, saved bytes and DistilGPT-2's perplexity.

python benchmarks/autocast_accuracy.py [training] [saved] [perplexity]
"""

import argparse
import functools
import runpy
from collections.abc import Iterator
from pathlib import Path

import autocast_models as models
import jax
import numpy as np
import optax
from tabulate import tabulate

import mixedprec as mp

STEPS = 500
Cells = tuple[str, ...]


def trained_loss(name: str, dtype: str, inside: bool) -> float:
    """The float32 loss on fresh data, after training in `dtype` with the gradient in or outside."""
    loss, make_params, sample = models.MODELS[name]
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, 20, STEPS)
    optimizer = optax.adam(schedule)
    cast = functools.partial(mp.autocast, dtype=dtype)
    step = models.training_step(loss if inside else cast(loss), optimizer)
    step = jax.jit(cast(step) if inside else step)
    params, rng = make_params(), np.random.default_rng(2)
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state, _ = step(params, state, sample(rng))
    evaluate = jax.jit(loss)
    return float(np.mean([evaluate(params, sample(rng)) for _ in range(32)]))


def training() -> Iterator[Cells]:
    for name in models.MODELS:
        baseline = trained_loss(name, "fp32", False)
        yield f"{name} loss", "fp32", f"{baseline:.4f}", "", ""
        for dtype, target in ("bf16", "1%"), ("fp16", "1%"), ("fp8", "3%"):
            for inside in False, True:
                value = trained_loss(name, dtype, inside)
                case = f"{name} loss, grad {'inside' if inside else 'outside'}"
                yield case, dtype, f"{value:.4f}", f"{value / baseline - 1:+.2%}", target


def saved() -> Iterator[Cells]:
    rng = np.random.default_rng(0)
    cases = {name: (f, params(), batch(rng)) for name, (f, params, batch) in models.MODELS.items()}
    loss = functools.partial(models.transformer_loss, heads=models.GPT2.heads)
    cases["GPT-2"] = loss, models.transformer_params(models.GPT2), models.text(rng, models.GPT2)
    for name, (loss, *args) in cases.items():
        baseline = models.saved_bytes(loss, *args)
        for dtype, target in ("fp32", ""), ("bf16", "0.6x"), ("fp16", ""), ("fp8", ""):
            size = models.saved_bytes(mp.autocast(loss, dtype=dtype), *args)
            yield f"{name} saved bytes", dtype, f"{size:,}", f"{size / baseline:.3f}x", target


def perplexity() -> Iterator[Cells]:
    gpt2 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt2.py"))
    params, rows = gpt2["load_model"](), gpt2["tokenize"](gpt2["english_text"](), rows=4)
    baseline = gpt2["perplexity"](jax.jit(gpt2["loss"]), params, rows)
    yield "DistilGPT-2 perplexity", "fp32", f"{baseline:.2f}", "", ""
    cases = [(dtype, ()) for dtype in ("bf16", "fp16", "int8", "fp8")]
    for dtype, keep in [*cases, ("int8", "head"), ("fp8", "head")]:
        loss = jax.jit(mp.autocast(gpt2["loss"], dtype=dtype, mode="inference", keep=keep))
        value = gpt2["perplexity"](loss, params, rows)
        case = "DistilGPT-2 perplexity" + (f", keep={keep!r}" if keep else "")
        target = "0.5%" if dtype == "bf16" else ""
        yield case, dtype, f"{value:.2f}", f"{value / baseline - 1:+.2%}", target


def main() -> None:
    parts = {part.__name__: part for part in (training, saved, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"No part is named {', '.join(sorted(unknown))}.")
    headers = "case", "type", "value", "against fp32", "target"
    for name in chosen:
        print(tabulate(list(parts[name]()), headers, disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
