"""The float32 models that the autocast benchmarks share, with data that needs no download."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

Params = dict[str, Any]
Loss = Callable[[Params, Any], jax.Array]


class Shape(NamedTuple):
    """The size of a transformer, and of its batches."""

    layers: int
    width: int
    heads: int
    vocabulary: int
    batch: int
    length: int


SMALL = Shape(layers=2, width=64, heads=4, vocabulary=32, batch=16, length=32)
GPT2 = Shape(layers=12, width=768, heads=12, vocabulary=50304, batch=8, length=1024)
WIDE = Shape(layers=4, width=4096, heads=32, vocabulary=50304, batch=8, length=1024)


def _normal(rng: np.random.Generator, scale: float, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def transformer_params(shape: Shape) -> Params:
    rng, width = np.random.default_rng(0), shape.width

    def dense(inputs: int, outputs: int) -> Params:
        return {"w": _normal(rng, 0.02, inputs, outputs), "b": np.zeros(outputs, np.float32)}

    def norm() -> Params:
        return {"w": np.ones(width, np.float32), "b": np.zeros(width, np.float32)}

    def block() -> Params:
        attention = {"norm1": norm(), "qkv": dense(width, 3 * width), "mix": dense(width, width)}
        mlp = {"norm2": norm(), "up": dense(width, 4 * width), "down": dense(4 * width, width)}
        return attention | mlp

    return {
        "tokens": _normal(rng, 0.02, shape.vocabulary, width),
        "positions": _normal(rng, 0.02, shape.length, width),
        "blocks": [block() for _ in range(shape.layers)],
        "norm": norm(),
    }


def _norm(p: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    unit = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return unit.astype(x.dtype) * p["w"] + p["b"]


def _dense(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["w"] + p["b"]


def transformer_loss(params: Params, tokens: jax.Array, heads: int = SMALL.heads) -> jax.Array:
    """GPT-2's loss. Given bfloat16 parameters, it is the usual hand-cast model."""
    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for p in params["blocks"]:
        qkv = jnp.split(_dense(p["qkv"], _norm(p["norm1"], x)), 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(x.dtype), v)
        x += _dense(p["mix"], mixed.reshape(x.shape))
        x += _dense(p["down"], jax.nn.gelu(_dense(p["up"], _norm(p["norm2"], x))))
    logits = _norm(params["norm"], x) @ params["tokens"].T
    return _cross_entropy(logits.astype(jnp.float32), tokens[:, 1:])


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def text(rng: np.random.Generator, shape: Shape = SMALL) -> np.ndarray:
    """Each token is the last but one plus 1, 2 or 3: it takes attention to reach a loss of ln 3."""
    tokens = rng.integers(shape.vocabulary, size=(shape.batch, shape.length + 1), dtype=np.int32)
    for i in range(2, shape.length + 1):
        tokens[:, i] = (tokens[:, i - 2] + rng.integers(1, 4, shape.batch)) % shape.vocabulary
    return tokens


def convnet_params() -> Params:
    rng = np.random.default_rng(0)
    kernels = [_normal(rng, (2 / 9 / i) ** 0.5, 3, 3, i, o) for i, o in ((3, 16), (16, 32))]
    return {
        "convs": [{"w": w, "b": np.zeros(w.shape[-1], np.float32)} for w in kernels],
        "head": {"w": _normal(rng, 0.02, 3 * 3 * 32, 10), "b": np.zeros(10, np.float32)},
    }


def convnet_loss(params: Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    x, labels = batch
    for p in params["convs"]:
        numbers = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, p["w"], (1, 1), "SAME", dimension_numbers=numbers)
        x = jax.nn.relu(x + p["b"])
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return _cross_entropy(_dense(params["head"], x.reshape(len(x), -1)), labels)


def images(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Ten patterns under heavy noise. A tenth of the labels are random."""
    patterns = _normal(np.random.default_rng(1), 0.4, 10, 12, 12, 3)
    shown, other = rng.integers(10, size=(2, 64), dtype=np.int32)
    labels = np.where(rng.random(64) < 0.1, other, shown)
    return patterns[shown] + _normal(rng, 1, 64, 12, 12, 3), labels


def training_step(loss: Loss, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def step(params: Params, state: Any, batch: Any) -> tuple[Params, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def saved_bytes(loss: Loss, params: Params, batch: Any) -> int:
    """The size of all that the forward pass keeps for the backward pass, weights included."""
    pullback = jax.eval_shape(lambda p, b: jax.vjp(lambda p: loss(p, b), p)[1], params, batch)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


MODELS = {
    "transformer": (transformer_loss, lambda: transformer_params(SMALL), text),
    "convnet": (convnet_loss, convnet_params, images),
}
