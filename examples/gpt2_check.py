"""Checks the float32 logits of gpt2.py against the Transformers implementation.

pip install ".[examples]" torch transformers
python examples/gpt2_check.py
"""

import gpt2
import jax
import numpy as np
import torch
from transformers import GPT2LMHeadModel


def main() -> None:
    tokens = gpt2.tokenize(gpt2.english_text(), length=256, rows=1)
    with torch.no_grad():
        ids = torch.from_numpy(tokens).long()
        reference = GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval()(ids, labels=ids)
    params = gpt2.load_model()
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(jax.jit(gpt2.logits)(params, tokens))
        loss = float(jax.jit(gpt2.loss)(params, tokens))

    expected = reference.logits.numpy()
    error, size = np.abs(logits - expected).max(), np.abs(expected).max()
    print(f"Largest difference: {error:.1e}, in logits of up to {size:.0f}")
    print(f"Same top token: {(logits.argmax(-1) == expected.argmax(-1)).mean():.1%}")
    print(f"Loss: {loss:.6f} here, {float(reference.loss):.6f} in Transformers")
    if not error <= 1e-5 * size:
        raise SystemExit("The logits differ by more than float32's rounding explains.")


if __name__ == "__main__":
    main()
