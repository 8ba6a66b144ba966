"""Rounding everything to the bits that it has already must change nothing, whatever the program.

XLA has shared out its buffers before the pass runs, so a misplaced rounding would corrupt values.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cast, normal, rule
from jax import lax

import mixedprec as mp

LOSSLESS = [
    mp.HloReducePrecisionOptions(
        location=location,
        exponent_bits=8,
        mantissa_bits=23,
        opcodes=["all"],
        optional=location != "UNFUSED_OP_OUTPUTS",
    )
    for location in ("UNFUSED_OP_OUTPUTS", "FUSION_INPUTS_BY_CONTENT", "FUSION_OUTPUTS_BY_CONTENT")
]


def swap(a, b):
    return b, a


def scatter_in_a_loop(a, b):
    def step(carry, i):
        x, y = carry
        return (y.at[jnp.stack([i, i + 3])].add(x[:2] - y[i]), x.at[i].set(y[i + 1] + x[0])), x[i]

    return lax.scan(step, (a, b), jnp.arange(4))


def gradient_of_a_scan(a, b):
    layer = jax.checkpoint(lambda x, row: (jax.nn.relu(x - row), None))
    return jax.grad(lambda a, b: lax.scan(layer, a, b[:3])[0].sum(), (0, 1))(a, b)


def ref(a, b):
    table = jax.new_ref(a)
    table[1] = b[2] + table[0]
    return jax.freeze(table), b.T


def tuples_and_callbacks(a, b):
    keys, values = lax.sort((a, b), num_keys=1)
    doubled = jax.pure_callback(lambda x: np.asarray(x) * 2, keys, keys)
    return doubled, values, lax.top_k(a, 2), a.argmax(0)


def collective(a, b):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
    total = jax.shard_map(
        lambda x: lax.psum(jnp.abs(x - 1), "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P()
    )
    return total(a + b)


def narrow_types(a, b):
    return jnp.abs(a.astype(jnp.bfloat16) - 1), jnp.abs(b.astype(jnp.float16) + 1), a > b


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(
    "fun",
    [
        swap,
        scatter_in_a_loop,
        gradient_of_a_scan,
        ref,
        tuples_and_callbacks,
        collective,
        narrow_types,
    ],
)
def test_lossless_rounding_changes_nothing(fun):
    a, b = (np.round(normal(128, 128, seed=seed) * 8) for seed in range(2))
    rounded = mp.jit(fun, config=LOSSLESS, donate_argnums=(0, 1))
    assert_same(rounded(jnp.array(a), jnp.array(b)), jax.jit(fun)(a, b))


def test_with_a_stochastic_rule():
    def f(a, b):
        return jnp.abs(a + b)

    a, b, key = normal(64), normal(64, seed=1), jax.random.key(0)
    early = rule("OP_OUTPUTS", "add", format="float16", rounding="STOCHASTIC")
    config = [early, "UNFUSED_OP_OUTPUTS=8,7:fusion"]
    expected = cast(mp.jit(f, config=early, use_shortcut=False)(a, b, rounding_key=key))
    assert_same(mp.jit(f, config=config)(a, b, rounding_key=key), expected)
    assert [row.rule for row in mp.explain(f, (a, b), config).rows] == [0, 1]


def test_empty_arrays():
    empty = np.zeros((0, 3), np.float32)
    assert mp.jit(lambda x: x + 1, config="UNFUSED_OP_OUTPUTS=8,7:all")(empty).shape == (0, 3)
