"""Many sizes, once each: mp.jit beside jax.jit, bucketing by hand and torch.compile.

Each contender runs in a process of its own, so that none finds another's traces or memory.
"""

import importlib.util
import os
import resource
import tempfile
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads
from harness import Row, duration, gpt2, in_new_process, parse_options, show

import mixedprec as mp

BATCHES = [workloads.random_tokens(n) for n in np.random.default_rng(0).permutation(128) + 1]
OPTIMIZER = optax.adamw(1e-3)


def bucketed(tokens, axis=0):
    padding = [(0, 0), (0, 0)]
    padding[axis] = (0, max(16, 1 << (tokens.shape[axis] - 1).bit_length()) - tokens.shape[axis])
    return np.pad(tokens, padding)


def forward(jit):
    params = workloads.transformer_params()
    run = (jit or jax.jit)(workloads.transformer)
    if jit:
        return BATCHES, lambda tokens: run(params, tokens)
    return BATCHES, lambda tokens: np.asarray(run(params, bucketed(tokens)))[: len(tokens)]


def training(jit):
    def masked_loss(params, tokens, count):
        losses = workloads.token_losses(params, tokens).mean(1)
        return jnp.where(jnp.arange(len(tokens)) < count, losses, 0).sum() / count

    loss = workloads.transformer_loss if jit else masked_loss
    step = (jit or jax.jit)(workloads.training_step(loss, OPTIMIZER))
    params = workloads.transformer_params()
    state = [params, OPTIMIZER.init(params)]

    def run(tokens):
        batch = (tokens,) if jit else (bucketed(tokens), len(tokens))
        *state[:], value = step(*state, *batch)
        return value

    return BATCHES, run


def sentences(jit):
    params, run = jax.device_put(gpt2.load_model()), (jit or jax.jit)(gpt2.logits)
    texts = gpt2.english_text().split(". ")[:64]
    inputs = [gpt2.tokenize(text + ".", 256, 1) for text in texts]
    if jit:
        return inputs, lambda tokens: run(params, tokens)
    return inputs, lambda tokens: np.asarray(run(params, bucketed(tokens, 1)))[:, : tokens.size]


def in_torch(workload):
    import torch
    from torch import nn

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()  # JAX has no warm cache either.

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = (64, 192), (64, 64), (64, 256), (256, 64)
            self.qkv, self.out, self.up, self.down = (nn.Linear(*s, bias=False) for s in sizes)
            self.norm = nn.LayerNorm(64, elementwise_affine=False)

        def forward(self, x):
            heads = (
                t.unflatten(-1, (4, 16)).transpose(1, 2)
                for t in self.qkv(self.norm(x)).chunk(3, -1)
            )
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.down(nn.functional.gelu(self.up(self.norm(x)), approximate="tanh"))

    layers = [nn.Embedding(256, 64), *(Block() for _ in range(4)), nn.Linear(64, 256, bias=False)]
    model = torch.compile(nn.Sequential(*layers), dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(tokens):
        logits = model(tokens)[:, :-1].flatten(0, 1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        optimizer.step()

    run = step if workload is training else torch.no_grad()(model)
    return [torch.from_numpy(tokens).long() for tokens in BATCHES], run


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(workload, contender, options):
    """The latency of each call, and the process's peak memory."""
    jits = {"mp.jit": mp.jit(config=options), "jax.jit": jax.jit, "bucketing by hand": None}
    inputs, run = workload(jits[contender]) if contender in jits else in_torch(workload)
    latencies = []
    for tokens in inputs:
        start = time.perf_counter()
        jax.block_until_ready(run(tokens))
        latencies.append(time.perf_counter() - start)
    return latencies, peak_megabytes()


def memory_over_shapes(options):
    """Peak memory after every 500 distinct shapes."""
    w = jnp.ones((16, 16))
    f, peaks = mp.jit(lambda x: jax.nn.softmax(jnp.tanh(x @ w), 0).mean(0), config=options), []
    for size in range(1, 6001):
        f(np.ones((size, 16), np.float32))
        if size % 500 == 0:
            peaks.append(round(peak_megabytes()))
    return peaks


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    config = mp.load_config(options)
    has_torch = importlib.util.find_spec("torch") is not None
    if not has_torch:
        print("torch is not installed, so torch.compile is left out.")
    cases = {
        "transformer, 128 batch sizes": (forward, "<= 0.2"),
        "training step, 128 batch sizes": (training, "<= 0.33"),
        "DistilGPT-2, 64 sentences": (sentences, ""),
    }
    for case, (workload, target) in cases.items():
        contenders = ["mp.jit", "jax.jit", "bucketing by hand"]
        contenders += ["torch.compile"] * (has_torch and workload is not sentences)
        totals = {}
        for contender in contenders:
            latencies, peak = in_new_process(measure, workload, contender, config)
            totals[contender] = sum(latencies)
            spread = ", ".join(
                f"p{p} {duration(np.percentile(latencies, p))}" for p in (50, 90, 99)
            )
            print(f"{case}, {contender}: {spread}, peak {peak:.0f} MB", flush=True)
        for peer in contenders[1:]:
            yield Row(case, peer, totals["mp.jit"], totals[peer], target * (peer == "jax.jit"))
    print("Peak MB after each 500 shapes:", in_new_process(memory_over_shapes, config))


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
