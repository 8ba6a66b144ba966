"""Small models in plain JAX that need no download. The benchmarks and the tests share them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY = 256


def transformer_params(layers=4, width=64, max_tokens=64, seed=0):
    rng = np.random.default_rng(seed)

    def weight(rows, columns):
        return jnp.asarray(rng.standard_normal((rows, columns), np.float32) / np.sqrt(rows), "f4")

    def block():
        return {
            "qkv": weight(width, 3 * width),
            "out": weight(width, width),
            "up": weight(width, 4 * width),
            "down": weight(4 * width, width),
        }

    return {
        "embed": weight(VOCABULARY, width),
        "position": weight(max_tokens, width),
        "blocks": [block() for _ in range(layers)],
        "head": weight(width, VOCABULARY),
    }


def _layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def _attention(block, x, heads=4):
    batch, length, width = x.shape
    q, k, v = (t.reshape(batch, length, heads, -1) for t in jnp.split(x @ block["qkv"], 3, -1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.float32(np.sqrt(width // heads))
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ block["out"]


def transformer(params, tokens):
    x = params["embed"][tokens] + params["position"][: tokens.shape[1]]
    for index, block in enumerate(params["blocks"]):
        with jax.named_scope(f"layer{index}/attn"):
            x = x + _attention(block, _layer_norm(x))
        with jax.named_scope(f"layer{index}/mlp"):
            x = x + jax.nn.gelu(_layer_norm(x) @ block["up"]) @ block["down"]
    with jax.named_scope("head"):
        return _layer_norm(x) @ params["head"]


def token_losses(params, tokens):
    logits = transformer(params, tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def transformer_loss(params, tokens):
    return token_losses(params, tokens).mean()


def random_tokens(batch, length=16, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(batch, length), dtype=np.int32)


def training_step(loss, optimizer):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def resnet_params(blocks=2, channels=8, classes=10, seed=0):
    rng = np.random.default_rng(seed)

    def layer(inputs):
        kernel = rng.standard_normal((3, 3, inputs, channels)) / np.sqrt(9 * inputs)
        return {"kernel": jnp.asarray(kernel, "f4"), "gain": jnp.ones(channels)}

    return {
        "stem": layer(3),
        "blocks": [[layer(channels), layer(channels)] for _ in range(blocks)],
        "head": jnp.asarray(rng.standard_normal((channels, classes)), "f4"),
    }


def _conv_batch_norm(layer, x, stride=1):
    x = jax.lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * layer["gain"]


def resnet_loss(params, images, labels):
    x = jax.nn.relu(_conv_batch_norm(params["stem"], images, stride=2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    for first, second in params["blocks"]:
        x = jax.nn.relu(x + _conv_batch_norm(second, jax.nn.relu(_conv_batch_norm(first, x))))
    logits = x.mean((1, 2)) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
