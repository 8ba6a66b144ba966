"""What a function does to NNX objects reaches the caller's own."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import import_nnx, normal
from poison import assert_close

import mixedprec as mp

nnx = import_nnx()

LOSSLESS = "OP_OUTPUTS=8,23:dot"
WRAPPERS = {
    "jit": mp.jit,
    "jit with rules": lambda f: mp.jit(f, config=LOSSLESS),
    "reduce_precision": lambda f: mp.reduce_precision(f, LOSSLESS),
    "over nnx.jit": lambda f: mp.reduce_precision(nnx.jit(f), LOSSLESS),
    "under nnx.jit": lambda f: nnx.jit(mp.reduce_precision(f, LOSSLESS)),
    "post-fusion": lambda f: mp.jit(f, config="UNFUSED_OP_OUTPUTS=8,23:all"),
    "donated": lambda f: mp.jit(f, donate_argnums=(0, 1)),
}


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.tied = self.linear
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.tied(self.dropout(self.norm(self.linear(x))))


def arrays(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in leaves
    ]


def step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.sin(model(x)).mean())(model)
    optimizer.update(model, grads)
    return loss


def train(step):
    model = Model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, normal(size, 4)) for size in (8, 8, 5)]
    return losses, arrays(model, optimizer)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_training_step(name):
    assert_close(train(WRAPPERS[name](step)), train(nnx.jit(step)))


@pytest.mark.parametrize("wrap", [mp.jit, WRAPPERS["reduce_precision"], mp.autocast])
def test_the_model_itself(wrap):
    model, reference = Model(), Model()
    wrapped = wrap(model)
    for seed in range(3):
        assert_close(wrapped(normal(8, 4, seed=seed)), reference(normal(8, 4, seed=seed)))
        for each in (model, reference):
            each.linear.kernel[...] *= 2
    assert_close(arrays(model), arrays(reference))


def test_a_sown_value_comes_out():
    model = Model()
    mp.jit(lambda model, x: model.sow(nnx.Intermediate, "seen", 2 * x))(model, 1.5)
    assert jax.tree.leaves(model.seen) == [3.0]


def test_a_change_that_cannot_come_out_is_an_error():
    with pytest.raises(ValueError, match="static attribute"):
        mp.jit(lambda model: model.eval())(Model())


def test_a_report_leaves_the_model_as_it_was():
    model = Model()
    mp.explain(model, (normal(8, 4),), LOSSLESS)
    assert_close(arrays(model), arrays(Model()))


def exact(fun):
    return mp.reduce_precision(fun, LOSSLESS)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: mp.jit(mp.autocast(model, dtype="fp32")),
        lambda model: mp.jit(exact(model)),
        lambda model: exact(mp.jit(model)),
        lambda model: exact(exact(model.__call__)),
        lambda model: mp.jit(functools.partial(lambda model, x, k: k * model(x), model, k=1)),
    ],
)
def test_the_model_under_stacked_transforms(wrap):
    model, reference = Model(), Model()
    wrapped = wrap(model)
    assert mp.explain(wrapped, (normal(8, 4),), LOSSLESS).rows[0].name == "linear/dot_general"
    for size in (8, 8, 5):
        assert_close(wrapped(normal(size, 4)), reference(normal(size, 4)))
        for each in (model, reference):
            each.linear.kernel[...] *= 2
    assert_close(arrays(model), arrays(reference))


@pytest.mark.parametrize("wrap", [mp.jit, exact, lambda f: mp.jit(f, config=LOSSLESS)])
def test_a_returned_model_is_the_callers_own(wrap):
    model, call = Model(), wrap(lambda model, x: (model(x), model))
    for size in (8, 5, 6):
        assert call(model, normal(size, 4))[1] is model


def test_a_sown_value_does_not_hide_a_static_change():
    def sow_and_eval(model):
        model.sow(nnx.Intermediate, "seen", 1.0)
        model.eval()

    with pytest.raises(ValueError, match="static attribute"):
        mp.jit(sow_and_eval)(Model())


def test_explain_compiles_a_stateful_model_as_far_as_fusion():
    report = mp.explain(Model(), (normal(8, 4),), "UNFUSED_OP_OUTPUTS=8,7:all")
    assert any(row.name.startswith("norm/") for row in report.rows)
