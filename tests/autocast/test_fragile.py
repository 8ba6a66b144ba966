"""What must stay in float32 without the user asking."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autocast_helpers import error, operand_types
from helpers import assert_same, cast, normal
from jax import lax

import mixedprec as mp

EYE = np.eye(4, dtype=np.float32)
WIDE = ("float32", "float32")


@pytest.fixture(params=["bfloat16", "float16"])
def dtype(request):
    return request.param


def run(fun, dtype, *args):
    return jax.jit(mp.autocast(fun, dtype=dtype))(*args)


@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min])
def test_a_fully_masked_softmax_is_uniform(dtype, mask):
    def attend(q, visible):
        added = jax.nn.softmax(q @ EYE + jnp.where(visible, 0, mask))
        return added @ EYE, jax.nn.softmax(jnp.where(visible, q @ EYE, mask)) @ EYE

    for weights in run(attend, dtype, normal(2, 4), np.zeros(4, bool)):
        np.testing.assert_array_equal(weights, np.full((2, 4), 0.25))


POSITIONS = np.arange(4096, dtype=np.float32)
PAIRS = np.stack([POSITIONS, 0 * POSITIONS], 1)
ANGLES = {
    "iota": lambda f, ints, floats: jnp.arange(4096.0)[:, None] @ f[:1],
    "float input": lambda f, ints, floats: jnp.einsum("i,j->ij", floats, f[0]),
    "integer input": lambda f, ints, floats: (ints / 2 * 2) @ f,
    "integer operand": lambda f, ints, floats: ints @ f,
    "constant": lambda f, ints, floats: PAIRS @ f,
    "through a jit": lambda f, ints, floats: jax.jit(jnp.matmul)(ints.astype(f.dtype), f),
    "in a scan": lambda f, ints, floats: lax.map(lambda p: p @ f, ints.astype(f.dtype)),
}


@pytest.mark.parametrize("name", ANGLES)
def test_rotary_angles_are_distinct(dtype, name):
    angles = run(ANGLES[name], dtype, np.ones((2, 3), "f"), PAIRS.astype(np.int32), POSITIONS)
    np.testing.assert_array_equal(angles[:, 0], POSITIONS)


@pytest.mark.parametrize(
    "source",
    [
        lambda x: jax.nn.one_hot(x, 4),
        lambda x: x.astype(jnp.uint8)[:, None] * jnp.ones(4) / 255,
        lambda x: jnp.asarray(EYE)[x],
        lambda x: jnp.sin(x[:, None] * jnp.arange(4.0)),
        lambda x: jax.random.normal(jax.random.key(x[0]), (4, 4)),
    ],
)
def test_other_things_made_from_integers_are_narrow(dtype, source):
    fun = mp.autocast(lambda x, w: source(x) @ w, dtype=dtype)
    assert operand_types(fun, np.arange(4), EYE) == [(dtype, dtype)]


SUMS = {
    "scan": lambda ones: lax.scan(lambda c, x: (c + x @ EYE, None), ones[0] * 0, ones)[0],
    "while": lambda ones: lax.while_loop(lambda c: c[0] < 4096, lambda c: c + ones[0], ones[0]),
    "segment_sum": lambda ones: jax.ops.segment_sum(ones, jnp.zeros(4096, int), 1),
    "scatter": lambda ones: (ones[:1] * 0).at[jnp.zeros(4096, int)].add(ones),
    "cumsum": lambda ones: jnp.cumsum(ones, 0)[-1],
    "sum": lambda ones: ones.sum(0),
}


@pytest.mark.parametrize("name", SUMS)
def test_ones_add_up(dtype, name):
    total = run(lambda x: SUMS[name](x @ EYE) @ EYE, dtype, np.ones((4096, 4), "f"))
    np.testing.assert_array_equal(total.ravel(), [4096] * 4)


@pytest.mark.parametrize(
    "spread",
    [lambda h: jnp.broadcast_to(h, (4096, 4)), lambda h: h[jnp.zeros(4096, int)]],
)
def test_gradients_add_up(dtype, spread):
    fun = mp.autocast(lambda x, b: ((spread(x @ EYE) + b) @ EYE).sum(), dtype=dtype)
    for gradient in jax.jit(jax.grad(fun, (0, 1)))(np.ones((1, 4), "f"), np.ones(4, "f")):
        np.testing.assert_array_equal(gradient.ravel(), [4096] * 4)


def test_a_residual_stream_keeps_small_updates(dtype):
    def stream(x, small):
        x = x @ EYE
        for _ in range(16):
            x = jax.nn.relu(x + (x * 0 + small) @ EYE)
        return x @ EYE

    result = run(stream, dtype, np.ones((1, 4), "f"), np.float32(2**-11))
    np.testing.assert_array_equal(result, np.full((1, 4), 1 + 2**-7))


def test_normalising_large_values(dtype):
    def rms(x):
        h = x @ EYE
        return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True))) @ EYE

    np.testing.assert_allclose(run(rms, dtype, np.full((1, 4), 300, "f")), 1, rtol=1e-6)


def test_operands_and_results_beyond_float16(dtype):
    x = np.full((2, 128), 32, "f")
    fun = lambda x: (x @ x.T) @ jnp.eye(2)  # noqa: E731
    np.testing.assert_array_equal(run(fun, dtype, x), np.full((2, 2), 131072))
    np.testing.assert_array_equal(run(fun, dtype, x * 2.0**-40), np.full((2, 2), 2.0**-63))


def test_logits_are_not_rounded(dtype):
    x, w = cast(normal(3, 8)), cast(normal(8, 5, seed=1) * 30)
    fun = lambda x, w: jax.nn.log_softmax(x @ w)  # noqa: E731
    assert error(run(fun, dtype, x, w), fun(x, w)) < 1e-6


@pytest.mark.parametrize(
    "after",
    [
        lambda a: jnp.linalg.qr(a)[1],
        jnp.linalg.cholesky,
        jnp.fft.rfft,
        jnp.linalg.inv,
        jnp.linalg.pinv,
        lambda a: jnp.linalg.matrix_power(a / 7, 3),
        lambda a: jax.scipy.sparse.linalg.cg(a, jnp.ones(4))[0],
    ],
)
def test_linear_algebra_after_a_matmul(dtype, after):
    x = np.round(normal(4, 16) * 8) / 8
    fun = lambda x: after(x @ x.T)  # noqa: E731
    assert error(run(fun, dtype, x), jax.jit(fun)(x)) < 1e-5


def test_a_spectrum_between_matmuls(dtype):
    fun = lambda x: abs(jnp.fft.fft(x @ EYE)) @ EYE  # noqa: E731
    assert error(run(fun, dtype, normal(8, 4)), fun(normal(8, 4))) < 1e-2


def test_numpy_scalars_do_not_widen(dtype):
    fun = mp.autocast(lambda x: ((x @ x) * np.float32(2) * np.sqrt(2.0)) @ x, dtype=dtype)
    assert operand_types(fun, EYE) == [(dtype, dtype)] * 2


def test_weak_types_are_kept(dtype):
    fun = lambda s: lax.dot(jnp.full((2, 2), s), jnp.full((2, 2), s)) * s  # noqa: E731
    assert jax.typeof(run(fun, dtype, 2.0)) == jax.typeof(jax.jit(fun)(2.0))


@pytest.mark.parametrize("precision", ["highest", "high", "F32_F32_F32"])
def test_a_requested_precision_is_honoured(dtype, precision):
    fun = mp.autocast(lambda x: jnp.dot(x @ x, x, precision=precision), dtype=dtype)
    assert operand_types(fun, EYE) == [(dtype, dtype), WIDE]


@pytest.mark.parametrize("other", ["float64", "complex64", "int32", "bfloat16", "float16"])
def test_other_types_are_left_alone(dtype, other):
    with jax.enable_x64():
        x = jnp.asarray(normal(4, 4) * 3).astype(other)
        fun = lambda x: abs(x @ x).astype(other) @ x  # noqa: E731
        assert operand_types(mp.autocast(fun, dtype=dtype), x) == [(other, other)] * 2
        assert_same(run(fun, dtype, x), jax.jit(fun)(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "fp8"])
def test_a_masked_cross_entropy_written_as_an_inner_product(dtype):
    def loss(x):
        logits = jnp.where(jnp.arange(4) < 3, x @ EYE, np.finfo(np.float32).min)
        return -jnp.einsum("bv,bv->", jax.nn.one_hot(jnp.arange(3), 4), jax.nn.log_softmax(logits))

    x = np.ones((3, 4), "f")
    step = jax.value_and_grad
    for fun in step(mp.autocast(loss, dtype=dtype)), mp.autocast(step(loss), dtype=dtype):
        value, gradient = fun(x)
        np.testing.assert_allclose(value, 3 * np.log(3), rtol=1e-6)
        assert operand_types(fun, x).count(WIDE) == 2
        assert (np.sign(gradient[:, :3]) == 1 - 2 * np.eye(3)).all()


def test_a_sum_of_squares_written_as_an_inner_product(dtype):
    x = np.full((2, 4), 2049, "f")
    squares = run(lambda x: jnp.einsum("bd,bd->b", x, x), dtype, x)
    np.testing.assert_array_equal(squares, [4 * 2049**2] * 2)
