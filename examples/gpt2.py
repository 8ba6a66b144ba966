"""DistilGPT-2 in plain JAX, and its perplexity under each config file in examples/configs.

    pip install ".[examples]"
    python examples/gpt2.py [CONFIG ...] [--text FILE]

The first run downloads the weights (350 MB). The model knows nothing of mixedprec; it only names
its parts with `jax.named_scope`:

    embed, h0 ... h5, norm, head
    h0/attn/{norm,qkv,scores,softmax,values,out}, h0/mlp/{norm,fc,gelu,out}
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import mixedprec as mp

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, CONTEXT = 6, 12, 1024
CONFIGS = Path(__file__).with_name("configs")

Params = dict[str, Any]
Tokens = NDArray[np.int32] | jax.Array


def load_model() -> Params:
    """Returns the published weights, as a pytree of float32 arrays."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(name: str) -> Params:
        return {part: weights[f"transformer.{name}.{part}"] for part in ("weight", "bias")}

    def block(name: str) -> Params:
        return {
            "attn": {
                "norm": layer(f"{name}.ln_1"),
                "qkv": layer(f"{name}.attn.c_attn"),
                "out": layer(f"{name}.attn.c_proj"),
            },
            "mlp": {
                "norm": layer(f"{name}.ln_2"),
                "fc": layer(f"{name}.mlp.c_fc"),
                "out": layer(f"{name}.mlp.c_proj"),
            },
        }

    params = {
        "tokens": weights["transformer.wte.weight"],
        "positions": weights["transformer.wpe.weight"],
        "blocks": [block(f"h.{index}") for index in range(LAYERS)],
        "norm": layer("ln_f"),
    }
    return jax.tree.map(jnp.asarray, params)


@jax.named_scope("norm")
def layer_norm(params: Params, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * params["weight"] + params["bias"]


def dense(params: Params, name: str, x: jax.Array) -> jax.Array:
    with jax.named_scope(name):
        return x @ params[name]["weight"] + params[name]["bias"]


@jax.named_scope("attn")
def attention(params: Params, x: jax.Array) -> jax.Array:
    qkv = dense(params, "qkv", layer_norm(params["norm"], x))
    q, k, v = (part.reshape(*x.shape[:-1], HEADS, -1) for part in jnp.split(qkv, 3, axis=-1))
    with jax.named_scope("scores"):
        scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / math.sqrt(q.shape[-1])
    with jax.named_scope("softmax"):
        causal = jnp.tri(x.shape[-2], dtype=bool)
        weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
    with jax.named_scope("values"):
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, v)
    return x + dense(params, "out", mixed.reshape(x.shape))


@jax.named_scope("mlp")
def mlp(params: Params, x: jax.Array) -> jax.Array:
    hidden = dense(params, "fc", layer_norm(params["norm"], x))
    with jax.named_scope("gelu"):
        hidden = jax.nn.gelu(hidden, approximate=True)
    return x + dense(params, "out", hidden)


def logits(params: Params, tokens: Tokens) -> jax.Array:
    """Returns the next-token logits, [..., length, 50257], of tokens of shape [..., length]."""
    with jax.named_scope("embed"):
        x = params["tokens"][tokens] + params["positions"][: tokens.shape[-1]]
    for index, block in enumerate(params["blocks"]):
        with jax.named_scope(f"h{index}"):
            x = mlp(block["mlp"], attention(block["attn"], x))
    x = layer_norm(params["norm"], x)
    with jax.named_scope("head"):
        return jnp.einsum("...d,vd->...v", x, params["tokens"])


def loss(params: Params, tokens: Tokens) -> jax.Array:
    """Returns the mean cross-entropy of every token but the first, given those before it."""
    predictions = logits(params, tokens[..., :-1])
    with jax.named_scope("loss"):
        chosen = jnp.take_along_axis(predictions, tokens[..., 1:, None], axis=-1)[..., 0]
        return (jax.nn.logsumexp(predictions, axis=-1) - chosen).mean()


def perplexity(loss: Callable[[Params, Tokens], jax.Array], params: Params, rows: Tokens) -> float:
    """Returns the perplexity over rows of tokens, run one at a time to bound the memory."""
    return float(np.exp(np.mean([float(loss(params, row[None])) for row in rows])))


def english_text(part: Literal["calibration", "held_out"] = "held_out") -> str:
    """Returns one half of the prose of Python's language reference; the halves share nothing.

    The text ships with Python, so figures differ a little between Python versions.
    """
    paragraphs = dict.fromkeys(  # Topics repeat one another.
        " ".join(paragraph.split())
        for _, topic in sorted(topics.items())
        for paragraph in topic.split("\n\n")
        if paragraph[:1].isupper() and paragraph.endswith(".") and len(paragraph) > 200
    )
    prose, middle = list(paragraphs), len(paragraphs) // 2
    return "\n".join({"calibration": prose[:middle], "held_out": prose[middle:]}[part])


def tokenize(text: str, length: int = 256, rows: int | None = None) -> NDArray[np.int32]:
    """Cuts a text into at most `rows` rows of `length` tokens; a shorter text gives one row."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0; Transformers still needs an older one.
        tokenizer = tokenizer.compile()
    ids = tokenizer.encode(text).ids
    if not 2 <= length <= CONTEXT:
        raise ValueError(f"A row has from 2 to {CONTEXT} tokens, not {length}.")
    if len(ids) < 2:
        raise ValueError("The text must have at least two tokens.")
    length = min(length, len(ids))
    return np.array(ids[: len(ids) // length * length], np.int32).reshape(-1, length)[:rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("configs", nargs="*", help="files, recipes or flags (default: configs/*)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference)")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row (default: 256)")
    parser.add_argument("--rows", type=int, default=4, help="rows to score (default: 4)")
    args = parser.parse_args()
    if args.rows < 1:
        parser.error("--rows must be at least 1.")
    shipped = {path.name: path for path in sorted(CONFIGS.glob("*.txtpb"))}
    sources = {source: source for source in args.configs} or shipped
    try:
        configs = {name: mp.load_config(source) for name, source in sources.items()}
        text = args.text.read_text(encoding="utf-8-sig") if args.text else english_text()
        rows = tokenize(text, args.length, args.rows)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # On a GPU or TPU, JAX's default would already round the baseline's matmuls.
    jax.config.update("jax_default_matmul_precision", "highest")
    params = load_model()
    width = max(map(len, ["float32", *configs]))
    print(f"DistilGPT-2 on {rows.size:,} tokens\n\n{'config':{width}}  perplexity    change")
    baseline = perplexity(jax.jit(loss), params, rows)
    print(f"{'float32':{width}}  {baseline:10.2f}", flush=True)
    for name, config in configs.items():
        rounded = perplexity(mp.jit(loss, config=config), params, rows)
        print(f"{name:{width}}  {rounded:10.2f}  {rounded / baseline - 1:+8.2%}", flush=True)


if __name__ == "__main__":
    main()
