"""Narrow matmuls and their derivatives, in every type."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from autocast_helpers import error, operand_types
from helpers import cast, normal
from jax import lax

import mixedprec as mp

# A few times each type's rounding error.
TOLERANCE = {"bf16": 1e-2, "fp16": 2e-3, "fp8": 0.15, "int8": 3e-2}
GRADIENT_OPERANDS = {
    "bf16": ("bfloat16", "bfloat16"),
    "fp16": ("float16", "float16"),
    "fp8": ("float8_e5m2", "float8_e4m3fn"),
    "int8": ("bfloat16", "bfloat16"),
}
ORDERS = {
    "outside": lambda f, **how: jax.grad(mp.autocast(f, **how), (0, 1)),
    "inside": lambda f, **how: mp.autocast(jax.grad(f, (0, 1)), **how),
}
X, W = normal(6, 16), normal(16, 16, seed=1) / 4


def loss(x, w):
    return jnp.sum(jnp.tanh(jax.nn.gelu(x @ w + 0.5) @ w) * np.linspace(1, 2, 16, dtype="f"))


def convolve(x, w):
    numbers = ("NHWC", "HWIO", "NCHW")
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, numbers, 2)


PRODUCTS = {
    "vectors": (jnp.dot, (64,), (64,)),
    "batched": (lambda a, b: jnp.einsum("icbk,kjbc->bcij", a, b), (3, 2, 4, 8), (8, 5, 4, 2)),
    "convolution": (convolve, (2, 6, 5, 4), (3, 3, 2, 6)),
    "ragged": (lambda a, b: lax.ragged_dot(a, b, jnp.array([2, 4])), (6, 8), (2, 8, 3)),
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_gradients(name, dtype):
    product, *shapes = PRODUCTS[name]
    a, b = (normal(*shape, seed=i) + 0.5 for i, shape in enumerate(shapes))

    def both(product):
        def run(a, b):
            result, pullback = jax.vjp(product, a, b)
            return result, pullback(result)

        return run

    expected = jax.jit(both(product))(a, b)
    for fun in both(mp.autocast(product, dtype=dtype)), mp.autocast(both(product), dtype=dtype):
        assert 0 < error(jax.jit(fun)(a, b), expected) < TOLERANCE[dtype]
        assert not any("float32" in types for types in operand_types(fun, a, b))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn])
def test_operands_are_rounded_and_sums_are_not(dtype):
    x, w = (np.sign(a) * (abs(a) + 0.1) for a in (X, W))  # Clear of the subnormals.
    result = mp.autocast(jnp.matmul, dtype=dtype)(x, w)
    np.testing.assert_allclose(result, cast(x, dtype) @ cast(w, dtype), atol=2e-6)


def test_int8_scales_each_channel():
    x, w = X * np.logspace(-6, 6, 6, dtype="f")[:, None], W * np.logspace(-3, 3, 16, dtype="f")
    rows, columns = abs(x).max(1, keepdims=True) / 127, abs(w).max(0) / 127
    expected = np.round(x / rows) @ np.round(w / columns) * rows * columns
    fun = mp.autocast(jnp.matmul, dtype="int8", mode="inference")
    np.testing.assert_allclose(fun(x, w), expected, rtol=1e-5)
    assert re.search(r"xi8>, .*xi8>\) -> tensor<6x16xi32>", jax.jit(fun).lower(x, w).as_text())


def test_int8_does_not_overflow_int32():
    ones = np.ones(140_000, "f")
    assert mp.autocast(jnp.dot, dtype="int8")(ones, ones) == 140_000


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_zeros_empty_arrays_and_nans(dtype):
    fun = jax.jit(mp.autocast(jnp.matmul, dtype=dtype))
    assert not fun(X * 0, W).any()
    assert fun(X[:0], W).shape == (0, 16)
    x = X.copy()
    x[0, 0], x[1, 0] = np.nan, np.inf
    result = fun(x, W)
    assert not np.isfinite(result[:2]).any()
    assert error(result[2:], X[2:] @ W) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("order", ORDERS)
def test_backward_matmuls_are_narrow_and_tiny_gradients_survive(order, dtype):
    tiny = lambda x, w: 1e-8 * loss(x, w)  # noqa: E731
    fun = ORDERS[order](tiny, dtype=dtype)
    assert error(jax.jit(fun)(X, W), jax.grad(tiny, (0, 1))(X, W)) < TOLERANCE[dtype]
    assert operand_types(fun, X, W)[2:] == [GRADIENT_OPERANDS[dtype]] * 4


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("order", ORDERS)
def test_weight_gradients_are_not_rounded(order, dtype):
    fun = ORDERS[order](lambda x, w: (x @ w.T.reshape(2, 2)).sum(), dtype=dtype)
    _, gradient = fun(np.ones((4099, 2), "f"), np.ones((2, 2), "f"))
    np.testing.assert_array_equal(gradient, np.full((2, 2), 4099))


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x * 1e-9, w * 1e-9)),
    "jacfwd": lambda f: jax.jacfwd(f),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(x, w).sum(), 1),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, 1), (0, None)),
    "hessian product": lambda f: lambda x, w: jax.jvp(jax.grad(f, 1), (x, w), (x, w)),
    "gradient penalty": lambda f: jax.grad(lambda x, w: 1e-8 * (jax.grad(f)(x, w) ** 2).sum(), 1),
    "grad of jvp": lambda f: jax.grad(lambda x, w: jax.jvp(f, (x, w), (x, w))[1], 1),
}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_compose(name, dtype, checks):
    transform = TRANSFORMS[name]
    actual = jax.jit(transform(mp.autocast(loss, dtype=dtype)))(X, W)
    assert 0 < error(actual, jax.jit(transform(loss))(X, W)) < 2 * TOLERANCE[dtype]


def test_fp8_quantises_a_bfloat16_model():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    fun = mp.autocast(jnp.matmul, dtype="fp8")
    assert operand_types(fun, x, w) == [("float8_e4m3fn",) * 2]
    assert error(fun(x, w), jnp.matmul(x, w)) < TOLERANCE["fp8"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("byte", ["uint8", "int8", "bool"])
def test_a_matmul_of_bytes_by_floats_is_narrow(byte, order):
    x = (abs(X) * 20).astype(np.int32).astype(byte)
    fun = ORDERS[order](lambda w, s: ((x @ w) * s).sum(), dtype="bf16")
    assert set(operand_types(fun, W, 1.0)) == {("bfloat16",) * 2}
    np.testing.assert_allclose(fun(W, 1.0)[1], (x @ cast(W).astype("d")).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "x_spec", "w_spec", "out_spec"),
    [
        ("int8", jax.P("d", "m"), jax.P("m"), jax.P(None, "m")),
        ("bf16", jax.P("d"), jax.P(reduced={"d"}), None),
        ("fp16", jax.P("d"), jax.P(reduced={"d"}), None),
        ("bf16", jax.P(None, "m"), jax.P("m"), jax.P(unreduced={"m"})),
        ("fp8", jax.P(None, "m"), jax.P("m"), jax.P(unreduced={"m"})),
    ],
)
def test_explicit_shardings(dtype, x_spec, w_spec, out_spec):
    def sharded(x, w):
        product = jnp.dot(jax.reshard(x, x_spec), jax.reshard(w, w_spec), out_sharding=out_spec)
        return jnp.sum(jax.reshard(product, jax.P()) ** 2)

    expected = 2 * X @ W @ W.T, 2 * X.T @ X @ W
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2)):
        args = jax.device_put((X, W), jax.P())
        for order in ORDERS.values():
            fun = jax.jit(order(sharded, dtype=dtype))
            assert not any("float32" in types for types in operand_types(fun, *args))
            assert error(fun(*args), expected) < TOLERANCE["int8" if dtype == "int8" else "bf16"]
