"""Finds the fewest bits for DistilGPT-2's matmuls that raise its perplexity by at most 2%.

    pip install ".[examples]"
    python examples/gpt2_tune.py [--save tuned.txtpb] [--plot tuned.png]

The measured rise in loss on a few hundred tokens is so noisy that a search would fit the noise.
So the search measures the rise to be expected, the KL divergence from the exact predictions, and
the perplexity itself is then checked on much more text.
"""

import argparse
import math
import time

import gpt2
import jax
import jax.numpy as jnp

import mixedprec as mp

BUDGET = 0.02
FORMATS = [
    mp.HloReducePrecisionOptions(format="bfloat16"),
    mp.HloReducePrecisionOptions(format="float8_e4m3fn"),
    mp.HloReducePrecisionOptions(format="int8", scaling="CHANNEL"),
    mp.HloReducePrecisionOptions(format="mxfp6_e2m3"),
    mp.HloReducePrecisionOptions(format="nvfp4"),
]


@jax.jit
def expected_rise_in_loss(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    rounded, exact = jax.nn.log_softmax(rounded), jax.nn.log_softmax(exact)
    return (jnp.exp(exact) * (exact - rounded)).sum(-1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--save", help="where to write the config")
    parser.add_argument("--plot", help="where to write a picture of the search")
    args = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    params = gpt2.load_model()
    calibration = gpt2.tokenize(gpt2.english_text("calibration"), 256)[::20][:2]
    other_text = gpt2.tokenize(gpt2.english_text("held_out"), 256, rows=16)

    start = time.perf_counter()
    tuned = mp.tune(
        gpt2.logits,
        (params, calibration),
        FORMATS,
        max_error=math.log1p(BUDGET),
        metric=expected_rise_in_loss,
    )
    print(f"{tuned}\n\n{len(tuned.tried)} runs in {time.perf_counter() - start:.0f} s.\n")
    if args.save:
        mp.save_config(tuned.config, args.save)
    if args.plot:
        tuned.plot().savefig(args.plot)

    exact = gpt2.perplexity(jax.jit(gpt2.loss), params, other_text)
    print(f"Perplexity on {other_text.size:,} other tokens, against {exact:.2f} in float32:")
    rivals = {"tuned": (tuned.mean_bits, tuned.config)}
    for (name, point), rule in zip(tuned.uniform.items(), FORMATS, strict=True):
        on_matmuls = mp.HloReducePrecisionOptions(opcodes=["dot"])
        on_matmuls.MergeFrom(rule)
        rivals[name] = point.bits, on_matmuls
    for name, (bits, config) in rivals.items():
        rounded = gpt2.perplexity(mp.jit(gpt2.loss, config=config), params, other_text)
        print(f"{name:18} {bits:6.2f} bits {rounded / exact - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
