import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mixedprec.runtime import LossScale


def after(loss_scale, finites):
    return jax.lax.scan(lambda state, ok: (state.update(ok), None), loss_scale, np.array(finites))[
        0
    ]


def test_the_default_schedule():
    almost = after(LossScale(), [True] * 1999)
    assert almost.scale == 65536
    assert almost.update(True).scale == 131072
    assert almost.update(False).scale == 32768
    assert almost.update(False).update(True).scale == 32768


def test_it_doubles_past_the_largest_float16():
    assert LossScale(jnp.float16(32768), growth_interval=1).update(True).scale == 65536


@pytest.mark.parametrize("ceiling", [2.0**24, 2.0**126])
def test_400_growths_stay_finite_and_can_shrink(ceiling):
    grown = after(LossScale(growth_interval=1, max_scale=ceiling), [True] * 400)
    assert (grown.scale, grown.update(False).scale) == (ceiling, ceiling / 2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_tiny_float16_gradients_survive(dtype):
    def loss(w):
        return w.astype(jnp.float16).astype(jnp.float32) * 1e-8, "aux"

    w = jnp.ones((), dtype)
    assert jax.grad(loss, has_aux=True)(w)[0] == 0
    (value, aux), grad, finite = LossScale().value_and_grad(loss, has_aux=True)(w)
    assert (value, aux, finite) == (np.float32(1e-8), "aux", True)
    np.testing.assert_allclose(grad, 1e-8, rtol=2**-11)


def test_an_overflow_or_an_infinite_loss_is_reported():
    scale = LossScale()
    assert not scale.value_and_grad(lambda w: w.astype(jnp.float16) * 2)(1.0 * jnp.ones(()))[2]
    assert not scale.value_and_grad(lambda w: w + jnp.inf)(1.0)[2]
    assert scale.value_and_grad(lambda a, b: a * b, (0, 1))(2.0, 3.0) == (6, (3, 2), True)


def test_the_optax_recipe_skips_bad_steps_and_shows_when_it_is_stuck():
    optimizer = optax.adam(0.1)

    @jax.jit
    def step(params, state, scale, x):
        _, grads, finite = scale.value_and_grad(lambda p: (p * x).sum())(params)
        updates, new_state = optimizer.update(grads, state, params)
        new = optax.apply_updates(params, updates), new_state
        return *scale.select(finite, new, (params, state)), scale.update(finite)

    params = jnp.ones(2)
    carry = params, optimizer.init(params), LossScale()
    for count in range(1, 41):
        carry = step(*carry, jnp.nan)
        assert carry[2].is_stuck == (count > 16)
    assert (carry[2].scale, carry[2].skipped_steps) == (1, 40)
    assert carry[0].tolist() == [1, 1]
    assert carry[1][0].count == 0
    params, _, scale = step(*carry, 1.0)
    np.testing.assert_allclose(params, 0.9, rtol=1e-5)
    assert not scale.is_stuck


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.0},
        {"scale": np.nan},
        {"scale": np.ones(2)},
        {"growth_interval": 0},
        {"min_scale": 0},
        {"max_scale": np.inf},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LossScale(**options)


@pytest.mark.parametrize("finite", [float("nan"), [True, False]])
def test_finite_is_one_boolean(finite):
    with pytest.raises(TypeError, match="one boolean"):
        LossScale().update(finite)
    with pytest.raises(TypeError, match="one boolean"):
        LossScale.select(finite, 1.0, 2.0)


@pytest.mark.parametrize(("fun", "has_aux"), [(jnp.square, True), (lambda w: (w[0], w), False)])
def test_has_aux_must_fit_the_function(fun, has_aux):
    with pytest.raises(TypeError, match="has_aux"):
        LossScale().value_and_grad(fun, has_aux=has_aux)(jnp.ones(3))
