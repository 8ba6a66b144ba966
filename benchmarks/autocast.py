"""A training step under each policy, beside plain `jax.jit`. On the CPU none may be slower."""

import functools
from collections.abc import Iterator

import autocast_models as models
import jax
import numpy as np
import optax
from harness import Row, parse_options, race, show

import mixedprec as mp


def rows(options: mp.CachingCompilerOptions) -> Iterator[Row]:
    optimizer = optax.adam(1e-3)
    for name, (loss, make_params, sample) in models.MODELS.items():
        params, batch = jax.device_put((make_params(), sample(np.random.default_rng(0))))
        step = models.training_step(loss, optimizer)
        config = mp.Config(caching_compiler_options=options)
        steps = {policy.name: mp.jit(step, config=config, policy=policy) for policy in mp.Policy}
        steps["jax.jit"] = jax.jit(step)
        args = params, optimizer.init(params), batch
        times = race({key: functools.partial(f, *args) for key, f in steps.items()}, seconds=3)
        for policy in mp.Policy:
            case = f"{name} training step, {policy.name}"
            yield Row(case, "jax.jit", times[policy.name], times["jax.jit"], "no slower")


if __name__ == "__main__":
    show(rows(parse_options(__doc__)))
