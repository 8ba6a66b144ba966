"""Each feature on each kind of real program."""

import functools

import diffrax
import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import normal, rule
from jax import lax
from poison import assert_close

import mixedprec as mp

KEY = jax.random.key(0)


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        norm = functools.partial(linen.BatchNorm, use_running_average=False)
        x = linen.relu(norm()(linen.Conv(8, (3, 3), 2)(x)))
        x = linen.relu(x + norm()(linen.Conv(8, (3, 3))(x)))
        return linen.Dense(4)(x.mean((1, 2)))


def resnet_step():
    model, optimizer = ResNet(), optax.sgd(0.1, 0.9)
    variables = jax.jit(model.init)(KEY, normal(2, 8, 8, 3))

    def step(variables, state, images, labels):
        def loss(params):
            logits, new = model.apply(
                {**variables, "params": params}, images, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(grads, state)
        return value, {**new, "params": optax.apply_updates(variables["params"], updates)}, state

    state = optimizer.init(variables["params"])
    return step, lambda n: (variables, state, normal(n, 8, 8, 3), np.arange(n) % 4)


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    attn: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        h = jax.vmap(self.norm)(x)
        x += self.attn(h, h, h, jnp.tri(len(x), dtype=bool))
        return jax.vmap(self.mlp)(x)


def equinox_transformer():
    keys = jax.random.split(KEY, 3)
    model = Transformer(
        eqx.nn.Embedding(32, 16, key=keys[0]),
        eqx.nn.LayerNorm(16),
        eqx.nn.MultiheadAttention(2, 16, key=keys[1]),
        eqx.nn.MLP(16, 32, 32, 1, jax.nn.gelu, key=keys[2]),
    )
    return lambda model, tokens: model(tokens), lambda n: (model, np.arange(n) * 7 % 32)


def diffrax_gradient():
    def loss(w, y0):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
        end = diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.25, y0, w, max_steps=8).ys
        return (end**2).mean()

    return jax.value_and_grad(loss), lambda n: (normal(4, 4) / 2, normal(n, 4, seed=1))


def conjugate_gradients():
    def solve(a, b):
        return jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, tol=1e-12, maxiter=30)[0]

    def system(n):
        m = normal(n, n).astype(np.float64)
        return m @ m.T / n + 4 * np.eye(n), np.ones(n)

    return solve, system


def sampling_with_a_cache():
    params = {
        name: normal(16, 16, seed=i) / 4 for i, name in enumerate(["embed", "k", "v", "head"])
    }

    def sample(params, first):
        def step(state, position):
            token, keys, values = state
            x = params["embed"][token]
            keys = lax.dynamic_update_index_in_dim(keys, x @ params["k"], position, 1)
            values = values.at[:, position].set(x @ params["v"])
            scores = jnp.where(
                jnp.arange(4) <= position, jnp.einsum("bd,btd->bt", x, keys), -jnp.inf
            )
            logits = jnp.einsum("bt,btd->bd", jax.nn.softmax(scores), values) @ params["head"]
            # The noise outweighs the logits, so that rounding them changes no token.
            token = jax.random.categorical(jax.random.fold_in(KEY, position), logits / 1e3)
            return (token, keys, values), logits

        cache = jnp.zeros((len(first), 4, 16))
        return lax.scan(step, (first, cache, cache), jnp.arange(4))[1]

    return sample, lambda n: (params, np.arange(n, dtype=np.int32))


PROGRAMS = [
    resnet_step,
    equinox_transformer,
    diffrax_gradient,
    conjugate_gradients,
    sampling_with_a_cache,
]


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda program: program.__name__)
def program(request):
    with jax.enable_x64(request.param is conjugate_gradients):
        fun, make_args = request.param()
        reference = eqx.filter_jit(fun)
        yield fun, make_args, reference, request.param


def distance(actual, expected):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_a_lossless_rule_on_every_op_changes_nothing(program):
    fun, make_args, reference, _ = program
    args = make_args(6)
    assert_close(mp.jit(fun, config="OP_OUTPUTS=11,52:all")(*args), reference(*args))


@pytest.mark.parametrize(
    "fields",
    [{"format": "bfloat16"}, {"format": "mxint8", "rounding": "STOCHASTIC"}],
    ids=["bfloat16", "stochastic blocks"],
)
def test_rounded_matmuls_change_a_little(program, fields):
    fun, make_args, reference, _ = program
    args, config = make_args(6), rule("OP_INPUTS", "dot convolution", **fields)
    rounded = mp.jit(fun, config=config)(*args, rounding_key=KEY)
    assert 1e-5 < distance(rounded, reference(*args)) < 0.1


def test_autocast_changes_a_little_and_leaves_float64_alone(program):
    fun, make_args, reference, source = program
    args = make_args(6)
    error = distance(mp.jit(mp.autocast(fun, dtype="bf16"))(*args), reference(*args))
    assert error < 1e-14 if source is conjugate_gradients else 1e-5 < error < 0.1


def test_the_shortcut_gives_the_same_results(program):
    fun, make_args, reference, source = program
    ours = mp.jit(fun)
    ours(*make_args(5))
    assert_close(ours(*make_args(6)), reference(*make_args(6)))
    info = ours.cache_info()
    if source is diffrax_gradient:  # Diffrax reports its errors through a callback.
        assert "calls Python" in info.fallbacks[0]
    else:
        assert (info.padded_calls, info.fallbacks) == (1, ())


def test_profile_runs_the_program_as_it_is(program):
    fun, make_args, reference, _ = program

    def observed(*args):
        return jax.named_call(jnp.negative, name="result")(jax.tree.leaves(fun(*args))[0])

    args = make_args(6)
    report = mp.profile(observed, args, "float32")
    rows = {row.name: row for row in report.rows}
    assert any(row.opcode == "dot" for row in report.rows) and report.first_overflow is None
    expected = jax.tree.leaves(reference(*args))[0]
    assert -rows["result/neg"].min == pytest.approx(float(expected.max()), rel=1e-5)


def test_a_tuned_config_has_the_error_that_it_reports(program):
    fun, make_args, reference, _ = program
    args = make_args(6)
    found = mp.tune(fun, args, ["bfloat16"], max_error=0.05)
    error = distance(mp.jit(fun, config=found.config)(*args), reference(*args))
    assert found.mean_bits == 16 and found.error == pytest.approx(error, rel=0.01)
