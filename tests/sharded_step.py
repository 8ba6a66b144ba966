"""A sharded training step. As a script, one of two processes that run it together."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal, rule

import mixedprec as mp

WEIGHTS = {"up": normal(32, 64) / 6, "down": normal(64, 32, seed=1) / 8}
SCALED = rule("OP_INPUTS", "dot", format="float8_e4m3fn", scaling="TENSOR")


def loss(weights, x):
    def layer(x, _):
        with jax.named_scope("up"):
            hidden = jnp.tanh(x @ weights["up"])
        with jax.named_scope("down"):
            return x + hidden @ weights["down"], None

    return jnp.square(100 * jax.lax.scan(layer, x, length=2)[0]).mean()


def scaled_step(weights, x):
    return mp.LossScale().value_and_grad(loss)(weights, x)


def results(place):
    """What each feature gives for batches that `place` puts on devices."""
    found = {}
    for name, step in {
        "rules": mp.jit(jax.value_and_grad(loss), config=SCALED, cache_capacity=2),
        "autocast": mp.jit(mp.autocast(scaled_step, dtype="bf16"), cache_capacity=2),
    }.items():
        outputs = [step(WEIGHTS, place(normal(size, 32))) for size in (8, 16, 8, 24, 16)]
        found[name] = [float(jnp.linalg.norm(x.ravel())) for x in jax.tree.leaves(outputs)]
        found[f"{name} cache"] = step.cache_info()._replace(compile_seconds=0)
    first = mp.profile(loss, (WEIGHTS, place(normal(8, 32)))).first_overflow
    found["profile"] = [first.max, first.overflow]
    found["sweep"] = [
        r.error for r in mp.sweep(loss, (WEIGHTS, place(normal(8, 32))), "mxfp4").rows
    ]
    return found


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "data"), jax.P("data"))
    print(json.dumps(results(lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__))))
