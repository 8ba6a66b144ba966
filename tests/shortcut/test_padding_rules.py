"""Each padding rule against jax.jit, with NaN planted in the padding of every intermediate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import equations, normal
from jax import lax
from poison import check, padded_results

from mixedprec.passes.padding import UnprovableError
from mixedprec.passes.padding.step import RULES

SIZES, BUCKET = [(5, 9), (8, 6), (12, 10)], (12, 10)
INDICES = np.array([-13, -6, -1, 0, 2, 4, 4, 5, 7, 8, 11, 12, 40], np.int32)
TABLE = normal(7, 3, seed=5)
KEY = jax.random.key(3)


def arguments(n, m):
    return normal(n, m, seed=n), (np.arange(n, dtype=np.int32) * 5) % 7


def with_gradient(f):
    return lambda x, i: (f(x, i), jax.grad(lambda x: jnp.sin(f(x, i)).sum())(x))


def conv(x, strides, padding, **options):
    kernel = normal(2, 1, 3, 2)
    return lax.conv_general_dilated(x[None, None], kernel, strides, padding, **options)


def kernel_gradient(x, groups):
    images = jnp.stack([x, -x], 1)[:, :, None]  # Padded batch and width.

    def loss(kernel):
        return (
            lax.conv_general_dilated(images, kernel, (1, 2), "SAME", feature_group_count=groups)
            ** 2
        ).sum()

    return jax.grad(loss)(normal(2, 2 // groups, 1, 3))


def matrices(x):
    return x[:, :4].reshape(-1, 2, 2) / 8 + jnp.eye(2)


def collatz_steps(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    # The garbage in a padded lane is 1, and from 1 - 2 this loop would never end.
    return lax.while_loop(lambda state: state[0] != 1, step, (jnp.where(n == 1, 6, n + 1), 0))[1]


DIFFERENTIABLE = {
    "elementwise": lambda x, i: jnp.where(x > 0, jnp.exp(x), x * i[:, None]) / len(x),
    "sum and mean": lambda x, i: x.sum(0) + x.mean(0) + x.var(0) + x.mean(),
    "max, min and product": lambda x, i: (-x * x).max(1) + (x * x).min(1) + x[:, :2].prod(1),
    "softmax attention": lambda x, i: jax.nn.softmax(x @ x.T) @ x,
    "logsumexp": lambda x, i: jax.nn.logsumexp(x, 0),
    "cumsum": lambda x, i: jnp.cumsum(x, 0) + lax.cumsum(x, 1, reverse=True),
    "sort": lambda x, i: jnp.sort(x, 0),
    "top_k": lambda x, i: lax.top_k(-jnp.abs(x), 3)[0],
    "flatten": lambda x, i: x.reshape(-1),
    "swap axes by reshape": lambda x, i: x.reshape(x.shape[::-1]),
    "fold into the fast axis": lambda x, i: jnp.stack([x, 2 * x]).reshape(2 * len(x), -1),
    "reshape with order": lambda x, i: lax.reshape(x, (x.size,), (1, 0)),
    "reverse": lambda x, i: x[::-1, ::-1],
    "slices": lambda x, i: x[1:-1, ::2] + x[-1, ::2] + x[-3:, ::2].sum(0),
    "half": lambda x, i: x[len(x) // 2 :],
    "concatenate": lambda x, i: jnp.concatenate([x, jnp.ones((2, x.shape[1])), x * 2]),
    "split": lambda x, i: jnp.split(x, [2, len(x) - 1])[2],
    "roll": lambda x, i: jnp.roll(x, 2, 0),
    "tile": lambda x, i: jnp.tile(x, (2, 3)),
    "pad": lambda x, i: lax.pad(x, 7.0, [(2, 1, 1), (-1, -2, 0)]),
    "pad by the size": lambda x, i: lax.pad(x, 7.0, [(len(x) - 6, 1, 0), (x.shape[1], 0, 2)]),
    "pad to a fixed length": lambda x, i: jnp.pad(x[:, :3], [(16 - len(x), 0), (0, 0)]),
    "dynamic_slice": lambda x, i: lax.dynamic_slice(x, (i[1], i[1] - 7), (3, x.shape[1] - 2)),
    "dynamic_update_slice": lambda x, i: lax.dynamic_update_slice(x, x[:2, 2:] * 2, (i[1], i[1])),
    "update a fixed buffer": lambda x, i: lax.dynamic_update_slice(
        jnp.ones((13, 13)), x, (i[1], 1)
    ),
    "gather, clipped": lambda x, i: x.at[INDICES].get(mode="clip"),
    "gather, promised": lambda x, i: x[INDICES[3:]],
    "gather, filled": lambda x, i: x.at[INDICES].get(mode="fill", fill_value=3.0),
    "gather windows": lambda x, i: jax.vmap(
        lambda s: lax.dynamic_slice_in_dim(x[0], s, x.shape[1] - 2)
    )(i),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, i[:, None] % 6, 1),
    "embedding": lambda x, i: (TABLE * x[0, 0])[i],
    "segment_sum": lambda x, i: jax.ops.segment_sum(x, i, 6),
    "segment_sum into the padded axis": lambda x, i: jax.ops.segment_sum(x, i, len(x)),
    "scatter, clipped": lambda x, i: x.at[INDICES].add(x[0], mode="clip"),
    "scatter windows": lambda x, i: x.at[1:].set(x[:-1]).at[:, 2:].add(x[:, :-2]),
    "set part of a fixed buffer": lambda x, i: jnp.ones((13, 13)).at[: len(x), 0].set(x[:, 0]),
    "convolution": lambda x, i: conv(x, (1, 1), "SAME"),
    "strided convolution": lambda x, i: conv(x, (2, 3), "SAME"),
    "dilated convolution": lambda x, i: conv(
        x, (1, 2), [(2, 1), (0, 3)], lhs_dilation=(2, 1), rhs_dilation=(1, 2)
    ),
    "average pool": lambda x, i: lax.reduce_window(x, 0.0, lax.add, (3, 3), (2, 2), "SAME"),
    "max pool": lambda x, i: lax.reduce_window(x - 9, -jnp.inf, lax.max, (2, 3), (2, 1), "SAME"),
    "max pool whose windows shift": lambda x, i: lax.reduce_window(
        x - 9, -jnp.inf, lax.max, (3, 5), (2, 3), "SAME"
    ),
    "a kernel for each row": lambda x, i: jax.vmap(jnp.convolve)(x[:, :5], x[:, 2:5]),
    "solve for each row": lambda x, i: jnp.linalg.solve(TABLE[:3] + 4 * np.eye(3), x[:, :3].T),
    "scan along the padded axis": lambda x, i: lax.scan(lambda c, r: (jnp.tanh(c + r), c), x[0], x)[
        1
    ],
    "reversed scan": lambda x, i: lax.scan(lambda c, r: (c / 2 + r, None), x[0], x, reverse=True)[
        0
    ],
    "loop of len(x) steps": lambda x, i: lax.fori_loop(0, len(x), lambda k, s: s + x[k], x[0]),
    "cond": lambda x, i: lax.cond(x.mean() > 0, lambda: x.mean(0), lambda: x.max(0)),
    "remat and jit": lambda x, i: jax.checkpoint(jax.jit(lambda x: jax.nn.relu(x - x.mean(0))))(x),
    "batched solve": lambda x, i: jnp.linalg.solve(matrices(x), x[:, :2, None]),
    "constants": lambda x, i: x * np.arange(len(x))[:, None] + np.linspace(0, 1, x.shape[1]),
    "causal mask": lambda x, i: jnp.where(np.tri(len(x), dtype=bool), x @ x.T, 0),
    "norm": lambda x, i: jnp.linalg.norm(x, axis=1),
    "dropout": lambda x, i: x * jax.random.bernoulli(KEY, 0.5, x.shape),
}
OTHERS = {
    "arg-reductions": lambda x, i: (
        jnp.argmax(-x * x, 0),
        jnp.argmin(i * 0),
        jnp.argmax(x * -jnp.inf),
    ),
    "logical reductions": lambda x, i: (
        (x < 9).all(0),
        (x > 9).any(1),
        lax.reduce_xor(i, [0]),
        lax.reduce_and(i | 6, [0]),
    ),
    "products": lambda x, i: (x.prod(0), lax.cumprod(x, 0, reverse=True)),
    "cumulative extremes": lambda x, i: [
        f(x, 0, reverse=True) for f in (lax.cummax, lax.cummin, lax.cumlogsumexp)
    ],
    "own reduction of a fixed axis": lambda x, i: lax.reduce(x[:, :3], 1.0, lax.atan2, [1]),
    "argsort with NaN": lambda x, i: jnp.argsort(jnp.where(x > 1, jnp.nan, x), 0),
    "top_k with ties and NaN": lambda x, i: lax.top_k(jnp.where(x > 0, -jnp.inf, -jnp.nan), 6)[1],
    "min pool": lambda x, i: lax.reduce_window(x + 9, jnp.inf, lax.min, (3, 3), (2, 2), "SAME"),
    "scatter extremes": lambda x, i: [
        f(x, i, 7) for f in (jax.ops.segment_max, jax.ops.segment_min, jax.ops.segment_prod)
    ],
    "scatter-sub": lambda x, i: x.at[1:].subtract(x[:-1]),
    "narrow indices": lambda x, i: lax.dynamic_index_in_dim(x, (i[1] + 3).astype(np.uint8)),
    "kernel gradients": lambda x, i: [kernel_gradient(x, groups) for groups in (1, 2)],
    "kernel gradients of each row": lambda x, i: jax.vmap(
        jax.grad(lambda kernel, row: jnp.convolve(row, kernel).std()), (None, 0)
    )(TABLE[0], x),
    "a padded kernel over inf and NaN": lambda x, i: [
        lax.conv(x[None, None, :, :5].at[0, 0, -1, :2].set(pair), kernel, (1, 1), "VALID")
        for pair in np.float32([[np.nan, 1], [np.inf, np.inf], [np.inf, -np.inf], [-np.inf, 1]])
        for kernel in [jnp.stack([abs(x), x, 0 * x])[:, None, :-3, :2]]
    ],
    "bits": lambda x, i: [jax.random.bits(KEY, (2, *x.shape), t) for t in ("uint8", "uint32")],
    "a key for each row": lambda x, i: jax.vmap(lambda k: jax.random.normal(k, x.shape[1:]))(
        jax.random.split(KEY, len(x))
    ),
    "folded keys": lambda x, i: jax.random.key_data(
        jax.vmap(lambda k: jax.random.fold_in(KEY, k))(i)
    ),
    "bitcast": lambda x, i: lax.bitcast_convert_type(x, np.uint8),
    "vmapped while": lambda x, i: jax.vmap(collatz_steps)(i),
    "while on a reduction": lambda x, i: lax.while_loop(
        lambda y: jnp.abs(y).sum() > 1, lambda y: y / 2, x
    ),
    "factorisations": lambda x, i: (
        jnp.linalg.cholesky(matrices(x) + 2 * jnp.eye(2)),
        jnp.linalg.eigvalsh(matrices(x)),
        jnp.linalg.svdvals(matrices(x)),
        jnp.linalg.qr(matrices(x))[1],
        jnp.fft.rfft(x[:, :4]),
    ),
    "odds and ends": lambda x, i: (
        jnp.unstack(x[:, :2], axis=1),
        lax.optimization_barrier(jax.device_put(x)),
        jnp.eye(len(x)),
        len(x),
    ),
}
CASES = {**{name: with_gradient(f) for name, f in DIFFERENTIABLE.items()}, **OTHERS}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    check(CASES[name], arguments, SIZES, BUCKET)


def test_every_rule_has_a_case():
    used = {
        RULES.get(eqn.primitive.name)
        for fun in CASES.values()
        for eqn in equations(jax.make_jaxpr(fun)(*arguments(*BUCKET)))
    }
    assert used >= set(RULES.values())


UNKNOWN = jax.extend.core.Primitive("unknown")
UNKNOWN.def_abstract_eval(lambda x: x)

REFUSED = {
    "no padding rule": lambda x, i: UNKNOWN.bind(x),
    "traced differently": lambda x, i: x * 2 if len(x) == 5 else x + 2,
    "works along a padded axis": lambda x, i: jnp.linalg.cholesky(x @ x.T),
    "a function of its own": lambda x, i: lax.reduce(x, 1.0, lax.atan2, [0]),
    "would see the padding": lambda x, i: jax.debug.print("{}", x),
    "calls Python": lambda x, i: jax.debug.callback(lambda: len(x)),
    "depend on the array's shape": lambda x, i: jax.random.bits(
        jax.random.key(0, impl="rbg"), x.shape
    ),
    "groups a padded axis": lambda x, i: lax.conv_general_dilated(
        jnp.concatenate([x, x])[None], jnp.ones((2, len(x), 3)), (1,), "SAME", feature_group_count=2
    ),
    "is unstable": lambda x, i: jnp.argsort(i, stable=False),
    "padding shortens": lambda x, i: jnp.ones(20 - len(x)).sum(),
    "is empty": lambda x, i: x[5:].sum(),
    "because its length is 1": lambda x, i: lax.add(lax.iota("i4", len(i) ** (len(i) > 5)), i),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_proved_is_refused_with_its_line(reason):
    with pytest.raises(UnprovableError, match=f"test_padding_rules.py:.*{reason}"):
        list(padded_results(REFUSED[reason], arguments, SIZES, BUCKET))
