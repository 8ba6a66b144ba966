"""Times the compile of DistilGPT-2 with post-fusion rules, beside plain `jax.jit`.

Both sides trace, lower and compile from nothing. The first run downloads the weights (350 MB).
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from harness import Row, gpt2, parse_options, race, show

import mixedprec as mp

RULES = (
    "UNFUSED_OP_OUTPUTS=8,7:dot",
    "FUSION_INPUTS_BY_CONTENT=8,7:tanh",
    "FUSION_OUTPUTS_BY_CONTENT=8,7:tanh",
    "UNFUSED_OP_OUTPUTS=8,7:all",
    "FUSION_INPUTS_BY_CONTENT=8,7:all",
    "FUSION_OUTPUTS_BY_CONTENT=8,7:all",
)


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    """For each location, a row for one opcode and one for all. No cache option bears on them."""
    args = gpt2.load_model(), np.zeros((1, 128), np.int32)

    def compile_afresh(jit: Callable[..., Any]) -> None:
        jax.clear_caches()
        jit(gpt2.loss).lower(*args).compile()

    jits = {rule: functools.partial(mp.jit, config=rule) for rule in RULES} | {"jax.jit": jax.jit}
    times = race({name: functools.partial(compile_afresh, jit) for name, jit in jits.items()})
    for rule in RULES:
        case = f"compile DistilGPT-2's loss, {rule}"
        yield Row(case, "jax.jit", times[rule], times["jax.jit"], "<= 1.2")


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
