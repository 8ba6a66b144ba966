"""Autocast inside calls, control flow and custom rules, and as users call it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autocast_helpers import error, operand_types
from helpers import assert_same, cast, normal
from jax import lax

import mixedprec as mp
from mixedprec.config import Selector
from mixedprec.runtime import Backend, Hardware

X, W = normal(4, 8), normal(8, 8, seed=1) / 3
BF16, FP16, WIDE = ("bfloat16",) * 2, ("float16",) * 2, ("float32",) * 2


def layer(x, w):
    return jax.nn.silu(x @ w)


@jax.custom_vjp
def doubled_vjp(x, w):
    return x @ w


doubled_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (2 * g @ s[1].T, 2 * s[0].T @ g))


@jax.custom_jvp
def doubled_jvp(x, w):
    return x @ w


doubled_jvp.defjvp(lambda p, t: (doubled_jvp(*p), 2 * (t[0] @ p[1] + p[0] @ t[1])))


def sharded(x, w):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))(
        x, w
    )


def attention(x, w):
    q = (x @ w).reshape(4, 2, 4)
    return jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(4, 8)


def pooled(x, w):
    h = jax.nn.relu(x @ w) + 0
    return lax.reduce_window(h, -np.inf, lax.max, (2, 1), (1, 1), "SAME")


CONSTRUCTS = {
    "jit": jax.jit(layer),
    "remat": jax.checkpoint(layer),
    "scan": lambda x, w: lax.scan(lambda h, w: (layer(h, w), None), x, jnp.stack([w, w.T]))[0],
    "fori": lambda x, w: lax.fori_loop(0, 2, lambda _, h: layer(h, w), x),
    "cond": lambda x, w: lax.cond(x[0, 0] < 99, layer, lambda x, w: x, x, w),
    "vmap": jax.vmap(layer, (0, None)),
    "shard_map": sharded,
    "custom_vjp": doubled_vjp,
    "custom_jvp": doubled_jvp,
    "attention": attention,
    "pool": pooled,
}


# float16 differs only where gradients cross a boundary.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "bfloat16") for name in CONSTRUCTS]
    + [(name, "float16") for name in ("scan", "shard_map", "custom_vjp", "custom_jvp")],
)
def test_constructs_are_narrow_in_both_orders(name, dtype, checks):
    def loss(x, w):
        return 1e-8 * jnp.sum((CONSTRUCTS[name](x @ w, w) @ w) ** 2)

    step = functools.partial(jax.value_and_grad, argnums=(0, 1))
    expected = jax.jit(step(loss))(X, W)
    for fun in step(mp.autocast(loss, dtype=dtype)), mp.autocast(step(loss), dtype=dtype):
        fun = jax.jit(fun)
        assert set(operand_types(fun, X, W)) == {(dtype, dtype)}
        assert error(fun(X, W), expected) < 8 * jnp.finfo(dtype).eps


def test_while_loop():
    def loop(x, w):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w), (0, x @ w))[1]

    fun = mp.autocast(loop, dtype="bf16")
    assert operand_types(fun, X, W) == [BF16] * 2
    assert error(fun(X, W), loop(X, W)) < 2e-2


def test_relu_stays_narrow_with_its_own_derivative():
    fun = mp.autocast(lambda x, w: jax.nn.relu(x @ w + 0.0) @ w, dtype="bf16")
    assert operand_types(fun, X, W, primitives=["max"]) == [BF16]
    assert not jax.grad(lambda x: fun(x, W).sum())(X * 0).any()  # max's own would give a half.


def model(x, w):
    with jax.named_scope("body"):
        x = layer(x, w)
    with jax.named_scope("head"):
        return x @ w


@pytest.mark.parametrize("keep", ["head", ["head"], Selector(regexes=("^he",))])
def test_keep(keep):
    assert operand_types(mp.autocast(model, dtype="bf16", keep=keep), X, W) == [BF16, WIDE]
    loss = lambda x, w: model(x, w).sum()  # noqa: E731
    expected = [BF16, WIDE, WIDE, BF16]
    assert operand_types(mp.autocast(jax.grad(loss), dtype="bf16", keep=keep), X, W) == expected
    assert operand_types(jax.grad(mp.autocast(loss, dtype="bf16", keep=keep)), X, W) == expected


@pytest.mark.parametrize("dtype", ["bf16", None])
def test_a_name_that_keeps_nothing_is_an_error(dtype):
    with pytest.raises(mp.NoMatchError, match=r"'haed'.*nearest names: head"):
        mp.autocast(model, dtype=dtype, keep=["body", "haed"])(X, W)


@pytest.mark.parametrize(
    "bad", [{"mode": "eval"}, {"dtype": "fp7"}, {"policy": "x"}, {"keep": ""}, {"keep": 3}]
)
def test_bad_keywords_fail_at_once(bad):
    with pytest.raises(ValueError, match=r"(?i)mode|type|policy|keep"):
        mp.autocast(model, **bad)


@pytest.mark.parametrize("policy", [None, *mp.Policy])
def test_no_policy_changes_a_program_on_the_cpu(policy):
    expected = str(jax.make_jaxpr(model)(X, W))
    assert str(jax.make_jaxpr(mp.autocast(model, policy=policy))(X, W)) == expected
    x = jnp.asarray(X)
    assert_same(mp.autocast(model, policy=policy, keep="head")(x, W), model(x, W))


def test_policies_on_an_h100(monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda device: Hardware(Backend.CUDA, (9, 0)))
    large = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert operand_types(mp.autocast(model), large, large) == [BF16] * 2
    fast = mp.autocast(model, policy="performance")
    assert operand_types(fast, large, large) == [("float8_e4m3fn",) * 2] * 2
    assert operand_types(fast, X, W) == [BF16] * 2
    assert operand_types(mp.autocast(model, policy="disabled"), X, W) == [WIDE] * 2


def test_accuracy_rounds_only_operands():
    result = mp.autocast(model, policy="accuracy", dtype="bf16")(X, W)
    expected = cast(jax.nn.silu(cast(X) @ cast(W))) @ cast(W)
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(
    "wrap", [mp.jit, lambda f: jax.jit(mp.autocast(f)), lambda f: mp.autocast(jax.jit(f))]
)
def test_a_change_of_settings_reaches_a_jitted_function(wrap):
    fun, x = wrap(jnp.dot), np.array([1 + 2**-9 + 2**-12, 0], "f")
    for dtype, expected in [("fp32", x[0]), ("bf16", 1), ("fp16", 1 + 2**-9), ("fp32", x[0])]:
        mp.configuration.set(training_type=dtype)
        assert fun(x, np.ones(2, "f")) == expected


def test_modes():
    mp.configuration.set(training_type="fp16", inference_type="int8")
    loss = lambda x, w: jnp.sum((x @ w) ** 2)  # noqa: E731
    int8 = [("int8", "int8")]
    assert operand_types(mp.autocast(loss), X, W) == [FP16]
    assert operand_types(mp.autocast(loss, mode="inference"), X, W) == int8
    assert operand_types(mp.autocast(loss, dtype="bf16"), X, W) == [BF16]
    assert operand_types(mp.jit(loss), X, W) == int8
    assert operand_types(mp.jit(jax.grad(loss)), X, W) == [FP16] * 2
    assert operand_types(jax.grad(mp.jit(loss)), X, W) == [FP16] * 2


def test_jit_takes_the_keyword_then_the_config_then_the_configuration():
    mp.configuration.set(training_type="fp16")
    config = mp.Config(training_type="BF16")
    assert operand_types(mp.jit(jnp.dot), X, W) == [FP16]
    assert operand_types(mp.jit(jnp.dot, config=config), X, W) == [BF16]
    assert operand_types(mp.jit(jnp.dot, config=config, policy="disabled"), X, W) == [WIDE]


def test_rules_apply_after_autocast():
    fun = mp.jit(jnp.dot, config=[mp.Config(training_type="BF16"), "OP_OUTPUTS=5,10:dot"])
    np.testing.assert_array_equal(fun(X, W), cast(cast(X) @ cast(W), np.float16))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "order",
    [
        mp.autocast,
        lambda f, dtype: jax.grad(mp.autocast(f, dtype=dtype)),
        lambda f, dtype: mp.autocast(jax.grad(f), dtype=dtype),
    ],
)
def test_eager_calls_do_not_recompile(order, dtype, compiles):
    def step(h, w):
        return layer(h, w), None

    def loss(x, w):
        h = CONSTRUCTS["jit"](jax.nn.relu(layer(x, w) @ w), w)
        return lax.scan(step, h, w[None])[0].sum()

    def second_call(fun):
        first = fun(X, W)
        compiles.clear()
        assert_same(fun(X, W), first)
        return list(compiles)

    # JAX itself compiles an eagerly differentiated scan at every call.
    assert second_call(order(loss, dtype=dtype)) == second_call(order(loss, dtype="fp32"))


def test_decorator_on_a_method_with_static_arguments():
    class Model:
        @mp.autocast(dtype="bf16", static_argnames="scale")
        def predict(self, x, name, scale):
            """Doc."""
            return {"name": name, "y": x @ W if scale > 1 else x}

    result = Model().predict(X, "a", scale=2.0)
    assert (result["name"], Model.predict.__doc__) == ("a", "Doc.")
    np.testing.assert_allclose(result["y"], cast(X) @ cast(W), atol=1e-6)


def test_explain_agrees_with_the_program():
    step = jax.grad(lambda x, w: jax.nn.logsumexp(model(x, w)), (0, 1))
    report = mp.explain(step, (X, W), dtype="fp8", keep="head")
    dots = [row for row in report.rows if row.opcode == "dot"]
    actual = operand_types(mp.autocast(step, dtype="fp8", keep="head"), X, W)
    assert [row.dtype for row in dots] == [" x ".join(dict.fromkeys(pair)) for pair in actual]
    assert [(row.name, row.reason) for row in dots[:2]] == [
        ("body/dot_general", "matmul"),
        ("head/dot_general", "named in keep"),
    ]
    assert ("float32", "exponential") in {(row.dtype, row.reason) for row in report.rows}
    assert "named in keep" in str(report)


def test_explain_reads_the_config_and_the_configuration():
    def first(*config):
        return mp.explain(model, (X, W), *config).rows[0]

    assert (first().dtype, first().reason) == ("float32", "the plan is float32")
    assert first(mp.Config(inference_type="INT8")).dtype == "int8"
    mp.configuration.set(training_type="bf16")
    assert first().dtype == first("fp16").dtype == "bfloat16"


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_checkpoint_policy_still_saves_dots(dtype):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    def loss(x, w):
        return layer(layer(x, w), w).sum()

    # Two forward, and two for each of those backward. None is run again.
    assert len(operand_types(jax.grad(mp.autocast(loss, dtype=dtype), (0, 1)), X, W)) == 6


@jax.custom_vjp
def first_rows(x, w):
    return w[:4]


first_rows.defvjp(lambda x, w: (w[:4], None), lambda _, g: (None, jnp.eye(8, 4) @ g))


@jax.custom_jvp
def squashed(x, w):
    return jnp.tanh(x @ w)


squashed.defjvp(
    lambda p, t: (squashed(*p), (t[0] @ p[1] + p[0] @ t[1]) / jnp.cosh(p[0] @ p[1]) ** 2)
)


@pytest.mark.parametrize("custom", [first_rows, squashed])
def test_matmuls_that_only_a_custom_rule_holds_are_narrow(custom):
    loss = lambda w: (custom(X, w) ** 2).sum()  # noqa: E731
    fun = jax.grad(mp.autocast(loss, dtype="bf16"))
    assert set(operand_types(fun, W)) == {BF16}
    assert error(fun(W), jax.grad(loss)(W)) < 1e-2


@pytest.mark.parametrize("inner", [model, jax.jit(model), lambda x, w: jax.jit(model)(x, w)])
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"keep": "head"}, [BF16, WIDE]),
        ({"policy": "disabled"}, [WIDE, WIDE]),
        ({"dtype": "fp32"}, [WIDE, WIDE]),
        ({"dtype": "fp16"}, [FP16, FP16]),
    ],
)
def test_the_keywords_of_an_inner_autocast_hold(inner, keywords, expected):
    def loss(x, w):
        return (mp.autocast(inner, **keywords)(x, w) @ w).sum()

    forward = [*expected, BF16]
    both = forward + forward[::-1]
    assert operand_types(mp.autocast(loss, dtype="bf16"), X, W) == forward
    assert operand_types(mp.autocast(jax.grad(loss), dtype="bf16"), X, W) == both
    assert operand_types(jax.grad(mp.autocast(loss, dtype="bf16")), X, W) == both
    mp.configuration.set(training_type="bf16")
    assert operand_types(mp.jit(jax.grad(loss)), X, W) == both
    dots = [row.dtype for row in mp.explain(loss, (X, W)).rows if row.opcode == "dot"]
    assert dots == [left for left, _ in forward]


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int8"])
def test_export_with_a_symbolic_batch(dtype):
    fun = jax.jit(mp.autocast(jax.grad(lambda w, x: layer(x, w).sum()), dtype=dtype))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), X.dtype)
    assert_same(jax.export.export(fun)(W, batch).call(W, X), fun(W, X))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: mp.autocast(f, dtype="bf16"), mp.reduce_precision(config="OP_OUTPUTS=8,7:multiply")],
)
def test_a_custom_vjp_with_an_unused_result(wrap):
    f = jax.custom_vjp(lambda x: (x * 2, x * 3))
    f.defvjp(lambda x: ((x * 2, x * 3), None), lambda _, g: (5 * g[0] + 7 * g[1],))
    assert jax.grad(wrap(lambda x: f(x)[0]))(1.0) == 5


@pytest.mark.parametrize("dtype", ["fp16", "fp8", "int8"])
def test_a_rule_never_rounds_scaled_values_as_if_they_were_real(dtype):
    narrow, x = mp.autocast(jnp.matmul, dtype=dtype, mode="inference"), jnp.ones((4, 4))
    with pytest.raises(mp.ConfigError, match="scaled"):
        mp.jit(narrow, config="OP_OUTPUTS=5,10:dot,multiply")(x, x)
    if dtype != "int8":
        assert (mp.jit(narrow, config="OP_OUTPUTS=8,0:dot")(x[:, :3], 1.5 * x[:3]) == 4).all()


def test_a_gradient_format_that_no_gradient_reaches_is_an_error():
    rule = mp.HloReducePrecisionOptions(opcodes=["dot"], format="bf16", gradient_format="e5m2")
    f = mp.jit(mp.autocast(lambda x: (x @ x).sum(), dtype="bf16"), config=rule)
    assert f(jnp.ones((4, 4))) == 64
    with pytest.raises(mp.NoMatchError, match="rounds no gradient"):
        jax.grad(f)(jnp.ones((4, 4)))
