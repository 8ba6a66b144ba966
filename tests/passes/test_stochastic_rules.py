"""Noise is independent wherever values are, and repeats wherever a computation does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal, rule
from jax import lax

import mixedprec as mp

KEY = jax.random.key(0)
ONES = np.ones(4096, np.float32)
ADD = rule(opcodes="add", rounding="STOCHASTIC")


def nudge(x):
    return x + 2.0**-8  # Halfway between two bfloat16 values, for x = 1.


def assert_independent(rows):
    correlations = np.corrcoef(np.asarray(rows)) - np.eye(len(rows))
    assert np.abs(correlations).max() < 5 / np.sqrt(len(rows[0]))


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit])
def test_a_key_is_required_and_decides_the_result(wrap):
    f = wrap(jax.jit(nudge), config=ADD)
    with pytest.raises(TypeError, match="rounding_key="):
        f(ONES)
    assert_same(f(ONES, rounding_key=KEY), f(ONES, rounding_key=jax.random.PRNGKey(0)))
    assert_independent([f(ONES, rounding_key=jax.random.key(seed)) for seed in range(4)])


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit])
def test_a_key_that_no_rule_needs_is_accepted(wrap):
    assert_same(wrap(nudge, config=rule(opcodes="add"))(ONES, rounding_key=KEY), ONES)


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_small_steps_add_up_inside_a_loop(loop):
    def f(x):
        steps = 1000 if loop == "scan" else jnp.int32(1000) * (x[0] > 0)
        return lax.fori_loop(0, steps, lambda _, x: x + jnp.bfloat16(2.0**-10).astype(x.dtype), x)

    result = mp.jit(f, config=ADD)(ONES, rounding_key=KEY)
    assert abs(result.mean() - (1 + 1000 * 2.0**-10)) < 0.01
    assert result.std() > 0.05


def test_ops_calls_and_iterations_draw_independent_noise():
    helper, activation = jax.jit(nudge), jax.custom_jvp(nudge)
    activation.defjvp(lambda primals, tangents: (nudge(*primals), *tangents))

    def f(x):
        inner = lambda c, _: (c, helper(x))  # noqa: E731
        nested = lax.scan(lambda c, _: lax.scan(inner, c, length=2), 0, length=2)[1]
        singles = [g(x) for g in (nudge, helper, activation, jax.checkpoint(nudge)) for _ in "ab"]
        return [*singles, *nested.reshape(4, -1)]

    assert_independent(mp.jit(f, config=ADD)(ONES, rounding_key=KEY))


def test_stacked_wrappers_draw_independent_noise():
    inner = mp.reduce_precision(lambda x: (nudge(x), x - -(2.0**-8)), ADD)
    outer = mp.jit(inner, config=rule(opcodes="subtract", rounding="STOCHASTIC"))
    assert_independent(outer(ONES, rounding_key=KEY))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_draw_independent_noise_and_replicas_the_same(check_vma):
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    f = jax.shard_map(
        lambda x: (nudge(x), nudge(lax.pmax(x, "i"))),
        mesh=mesh,
        in_specs=jax.P("i"),
        out_specs=(jax.P("i"), jax.P()),
        check_vma=check_vma,
    )
    split, replicated = mp.jit(f, config=ADD)(ONES, rounding_key=KEY)
    assert_independent(np.asarray(split).reshape(4, -1))
    for shard in replicated.addressable_shards:
        assert_same(shard.data, np.asarray(replicated))


def layer(x):
    return jnp.exp(nudge(x))


def chain(x):
    first = jax.checkpoint(layer)(x)
    last = jax.checkpoint(layer)(first / 4)
    return last, first * last / 4


def loop(step):
    def run(x):
        last, values = lax.scan(lambda c, _: (step(c / 4),) * 2, x, length=3)
        return last, jnp.prod(values / 4, axis=0)

    return run


# Each gives its result, and the derivative worked out from the values of its forward pass.
MODELS = {
    "chain": chain,
    "jit": lambda x: (jax.checkpoint(jax.jit(layer))(x),) * 2,
    "custom_jvp": lambda x: (jax.checkpoint(lambda x: layer(jax.nn.relu(nudge(x))))(x),) * 2,
    "scan of remat": loop(jax.checkpoint(layer)),
    "remat of scan": jax.checkpoint(loop(layer)),
}


@pytest.mark.parametrize("name", MODELS)
def test_remat_recomputes_with_the_same_noise(name):
    def both(model, x):
        _, pullback, by_hand = jax.vjp(model, x, has_aux=True)
        return pullback(jnp.ones_like(x))[0], by_hand

    model, x = MODELS[name], np.abs(normal(512)) / 4
    forward = rule(opcodes="add", rounding="STOCHASTIC", phase="FORWARD")
    grad_inside = mp.jit(lambda x: both(model, x), config=forward)
    np.testing.assert_allclose(*grad_inside(x, rounding_key=KEY), rtol=1e-5)
    rounded = mp.reduce_precision(model, forward)
    np.testing.assert_allclose(*both(lambda x: rounded(x, rounding_key=KEY), x), rtol=1e-5)
