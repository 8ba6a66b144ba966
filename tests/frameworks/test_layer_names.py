"""A layer of an unmodified model is selectable by its path, forward and backward."""

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, cast, import_nnx, normal, rule

import mixedprec as mp

X, KEY = normal(5, 4), jax.random.key(0)


def names(fun, *args, config=None):
    rows = mp.explain(fun, args, config or rule("OP_OUTPUTS", "dot")).rows
    return sorted((row.name.removesuffix("/dot_general"), row.phase) for row in rows)


class EquinoxBlock(eqx.Module):
    attn: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.attn(x)))


class EquinoxModel(eqx.Module):
    layers: list
    activation: object = jax.nn.relu

    def __call__(self, x):
        x = eqx.filter_jit(self.layers[0])(x)
        return eqx.filter_checkpoint(self.layers[1])(self.activation(x))

    def first_projection(self, x):
        return self.layers[0].attn(x)


def equinox_model():
    blocks = [
        EquinoxBlock(eqx.nn.Linear(4, 4, key=key), eqx.nn.Dropout(0.1, inference=True))
        for key in jax.random.split(KEY)
    ]
    return EquinoxModel(blocks)


def equinox_loss(model, x):
    return jax.vmap(model)(x).sum()


def test_equinox_paths():
    model = equinox_model()
    first, second = (f"layers/{i}/attn/eqx.nn.Linear" for i in (0, 1))
    assert (
        names(model, X[0])
        == names(equinox_loss, model, X)
        == [(first, "forward"), (second, "forward")]
    )
    assert names(model.first_projection, X[0]) == [(first, "forward")]
    assert set(names(eqx.filter_grad(equinox_loss), model, X)) == {
        (name, phase) for name in (first, second) for phase in ("forward", "backward")
    }


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit])
def test_equinox_values(wrap):
    model = equinox_model()
    config = rule(opcodes="tanh", names="layers/1")
    expected = cast(eqx.filter_jit(model)(X[0]))
    assert_same(wrap(model, config=config)(X[0]), expected)
    assert_same(wrap(lambda m, x: m(x), config=config)(model, X[0]), expected)


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit])
def test_an_equinox_training_step_returns_the_users_own_classes(wrap):
    model, optimizer = equinox_model(), optax.adam(0.1)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    def step(model, state, x):
        updates, state = optimizer.update(eqx.filter_grad(equinox_loss)(model, x), state)
        return eqx.apply_updates(model, updates), state

    result = wrap(step, config="OP_OUTPUTS=8,23:dot;layers/1")(model, state, X)
    assert jax.tree.structure(result) == jax.tree.structure((model, state))
    assert result[0].layers[0].dropout == model.layers[0].dropout
    assert eqx.tree_equal(result, eqx.filter_jit(step)(model, state, X), atol=1e-5, rtol=1e-5)


def test_half_of_an_equinox_model_is_known_by_its_weights():
    params, static = eqx.partition(equinox_model(), eqx.is_array)
    found = names(lambda params, x: eqx.combine(params, static)(x), params, X[0])
    assert [name for name, _ in found] == [
        f"params/layers/{i}/attn/weight/eqx.nn.Linear" for i in (0, 1)
    ]


def test_an_equinox_call_is_cached():
    model, f = equinox_model(), mp.jit(equinox_loss, config=rule(names="layers/0"))
    for size in (5, 5, 3, 4):
        f(model, X[:size])
    assert f.cache_info()[:2] == (2, 2)


def test_nnx_paths():
    nnx = import_nnx()

    class Encoder(nnx.Module):
        def __init__(self, rngs):
            self.attn = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x):
            return nnx.remat(lambda layer, x: jnp.tanh(layer(x)))(self.attn, x)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.encoder = Encoder(rngs)
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])

        def __call__(self, x):
            return nnx.jit(lambda m, x: m(x))(self.layers[1], self.layers[0](self.encoder(x)))

    model, paths = Model(nnx.Rngs(0)), ("encoder/attn", "layers/0", "layers/1")
    assert names(model, X) == [(path, "forward") for path in paths]
    assert set(names(nnx.grad(lambda m, x: m(x).sum()), model, X)) == {
        (path, phase) for path in paths for phase in ("forward", "backward")
    }
    rounded = mp.jit(model, config=rule(opcodes="add", names="layers/1"))
    assert_same(rounded(X), cast(model(X)))
    assert type(model.encoder) is Encoder


def test_linen_paths():
    class Encoder(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.remat(linen.Dense)(4, name="attn")(x)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(4, name="head")(Encoder(name="encoder")(x))

    model = Model()
    gradient = jax.grad(lambda params, model, x: model.apply(params, x).sum())
    found = names(
        gradient, model.init(KEY, X), model, X, config=rule(opcodes="dot", names="encoder/attn")
    )
    assert set(found) == {("Model/encoder/attn", "forward"), ("Model/encoder/attn", "backward")}


def test_haiku_paths():
    class Encoder(hk.Module):
        def __call__(self, x):
            return hk.Linear(4, name="attn")(x)

    model = hk.transform(lambda x: hk.Linear(4, name="head")(Encoder()(x)))
    gradient = jax.grad(lambda params, x: model.apply(params, None, x).sum())
    found = names(gradient, model.init(KEY, X), X, config=rule(opcodes="dot", names="encoder/attn"))
    assert set(found) == {("encoder/attn", "forward"), ("encoder/attn", "backward")}


PARAMS = {"q": normal(4, 4), "k": normal(4, 4, seed=1), "stack": normal(2, 4, 4, seed=2)}


def plain(params, x):
    x = jnp.einsum("bi,ij->bj", x, params["q"]) + x @ params["k"].T
    return jax.lax.scan(lambda x, w: (jax.jit(jnp.matmul)(x, w), None), x, params["stack"])[0]


def test_a_plain_function_is_known_by_its_weights():
    assert names(plain, PARAMS, X) == [(f"params/{w}", "forward") for w in ("k", "q", "stack")]
    backward = names(jax.grad(lambda params, x: plain(params, x).sum()), PARAMS, X)
    assert [name for name, phase in backward if phase == "backward"] == [
        f"params/{w}" for w in ("k", "q", "stack", "stack")
    ]


def test_one_jitted_helper_is_rounded_for_one_weight_alone():
    helper = jax.jit(jnp.matmul)

    def f(params, x):
        return helper(x, params["q"]), helper(x, params["k"])

    q, k = mp.reduce_precision(f, rule(opcodes="dot", names="params/q"))(PARAMS, X)
    assert_same((q, k), (cast(helper(X, PARAMS["q"])), helper(X, PARAMS["k"])))


def test_weight_names_outlast_autocast():
    config = [mp.Config(training_type="FP8"), rule("OP_INPUTS", "dot", "params/k")]
    rows = mp.explain(plain, (PARAMS, X), config).rows
    assert {row.name for row in rows if hasattr(row, "rule")} == {"params/k/dot_general"}
    assert np.isfinite(mp.autocast(plain, dtype="bf16", keep="params/k")(PARAMS, X)).all()
