"""What rules select, and how the wrapped function behaves."""

import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, cast, equations, normal, rule
from jax import lax

import mixedprec as mp

X = normal(8)
C = np.float32(1.7)


def scoped(*names):
    def f(x):
        return {name: jax.named_scope(name)(lambda: x * 1.7)() for name in names}

    return f


def rounded_scopes(config, *names):
    results = mp.reduce_precision(scoped(*names), config)(X)
    return {name for name in names if np.array_equal(results[name], cast(X * C))}


def test_xla_cannot_remove_a_rounding():
    assert mp.jit(lambda x: (x + 2.0**-9) - 1, config=rule(opcodes="add"))(1.0) == 0


def test_bit_counts_give_a_real_reduce_precision_op():
    lowered = mp.jit(lambda x: x * x, config="OP_OUTPUTS=5,10:multiply").lower(X)
    assert "reduce_precision" in lowered.as_text()


@pytest.mark.parametrize("config", [rule(opcodes="all", format="float16"), "OP_OUTPUTS=5,10:all"])
@pytest.mark.parametrize("gradient", [1e-6, 1e5])
def test_gradients_pass_a_rounding_unchanged(config, gradient):
    _, pullback = jax.vjp(mp.reduce_precision(jnp.negative, config), 1.0)
    assert pullback(jnp.float32(gradient))[0] == -np.float32(gradient)


def test_gradient_format_rounds_the_cotangent():
    config = rule(opcodes="negate", gradient_format="float8_e5m2")
    _, pullback = jax.vjp(mp.reduce_precision(jnp.negative, config), X)
    assert_same(pullback(X)[0], -cast(X, ml_dtypes.float8_e5m2))


def test_name_selectors():
    names = "gate", "gate_proj", "up"
    assert rounded_scopes(rule(opcodes="mul", names="gate"), *names) == {"gate", "gate_proj"}
    assert rounded_scopes(rule(opcodes="mul", names="gate/"), *names) == {"gate"}
    assert rounded_scopes(rule(opcodes="mul", opname_regex=r"\bgate\b"), *names) == {"gate"}
    but_proj = rule(opcodes="mul", exclude_opname_substrings=["proj"])
    assert rounded_scopes(but_proj, *names) == {"gate", "up"}


def test_a_shared_helper_is_rounded_only_where_it_is_selected():
    helper = jax.jit(lambda x: x * 1.7)

    def f(x):
        return jax.named_scope("a")(helper)(x), jax.named_scope("b")(helper)(x)

    assert_same(mp.reduce_precision(f, rule(opcodes="mul", names="a/"))(X), (cast(X * C), X * C))
    assert_same(f(X), (X * C, X * C))


def test_call_sites_still_share_one_jaxpr():
    helper = jax.jit(lambda x: x * 1.7)
    rounded = mp.reduce_precision(lambda x: helper(helper(x)), rule(opcodes="mul"))
    first, second = jax.make_jaxpr(rounded)(X).eqns
    assert first.params["jaxpr"] is second.params["jaxpr"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
@pytest.mark.parametrize("phase", ["FORWARD", "BACKWARD", "BOTH"])
def test_phases(phase, wrap):
    step = jax.grad(lambda x: wrap(lambda x: jnp.abs(x * 1.7 - C))(x))
    config = rule(opcodes="multiply", phase=phase)
    # 1.7 rounds up, so only a rounded forward pass makes the difference positive.
    x = np.float32(0.9999)
    sign = -1 if phase == "BACKWARD" else 1
    assert mp.reduce_precision(step, config)(x) == sign * (C if phase == "FORWARD" else cast(C))


def test_constants_take_the_name_of_their_reader_across_calls():
    table = jnp.asarray(X)

    def f(x):
        def step(carry, _):
            return carry, (jax.named_scope("a")(jnp.add)(x, table), x + table)

        return jax.jit(lambda: lax.scan(step, 0, length=1)[1])()

    a, b = mp.reduce_precision(f, rule(opcodes="constant", names="a/"))(jnp.zeros(8))
    assert_same((a[0], b[0]), (cast(X), X))


def test_constants_that_start_a_loop_or_are_returned_are_rounded():
    def f():
        return lax.scan(lambda c, _: (-c, None), 1.7, length=1)[0], X

    assert_same(mp.reduce_precision(f, rule(opcodes="constant"))(), (-cast(C), cast(X)))


def test_combiners_are_left_alone():
    def f(x):
        return lax.reduce(x, 0.0, lambda a, b: a + b, [0]), jnp.zeros(1).at[0].add(x[0])

    with pytest.raises(mp.NoMatchError):
        mp.reduce_precision(f, rule(opcodes="add"))(X)


def test_every_float_type_is_rounded_and_nothing_else():
    config = rule(opcodes="parameter", format="float8_e5m2")
    key = jax.random.key(1)
    with jax.enable_x64(True):
        for dtype in (np.float16, ml_dtypes.bfloat16, np.float64, np.complex64):
            x = np.array([1.1, 2.9], dtype) * (dtype(1 + 1j) if dtype is np.complex64 else dtype(1))
            y, i, k = mp.reduce_precision(lambda *xs: xs, config)(x, np.int32(1001), key)
            assert y.dtype == dtype and i == 1001 and k == key
            assert y.tolist() == ([1 + 1j, 3 + 3j] if dtype is np.complex64 else [1, 3])


def test_stacked_wrappers_do_not_select_each_others_roundings():
    once = mp.reduce_precision(jnp.negative, rule(opcodes="negate"))
    with pytest.raises(mp.NoMatchError):
        mp.reduce_precision(once, rule(opcodes="select convert bitcast-convert add"))(X)


def test_no_match_names_what_is_near():
    with pytest.raises(mp.NoMatchError, match=r"(?s)nearest to 'atn': attn.*multiply"):
        mp.reduce_precision(scoped("attn", "mlp"), rule(names="atn"))(X)
    with pytest.raises(mp.NoMatchError, match="Rule 2"):
        mp.jit(scoped("attn"), config=[rule(names="attn"), rule(opcodes="dot")])(X)
    with pytest.raises(mp.NoMatchError, match="no backward pass"):
        mp.reduce_precision(jnp.sin, rule(opcodes="all", phase="BACKWARD"))(X)
    with pytest.raises(mp.NoMatchError, match="no floating-point outputs"):
        mp.reduce_precision(lambda x: x > 0, rule(opcodes="compare"))(X)
    assert_same(mp.reduce_precision(jnp.negative, rule(opcodes="dot", optional=True))(X), -X)


def test_a_config_that_cannot_work_is_refused_at_once():
    with pytest.raises(mp.ConfigError, match=r"mp\.jit"):
        mp.reduce_precision(jnp.sin, "UNFUSED_OP_OUTPUTS=5,10:all")
    with pytest.raises(mp.ConfigError, match="no rounding rule"):
        mp.reduce_precision(jnp.sin, mp.Config(policy="AUTO"))
    with pytest.raises(TypeError, match="config="):
        mp.reduce_precision("OP_OUTPUTS=5,10:all")


def test_other_leaves_pass_through_and_static_floats_stay_as_they_are():
    @mp.reduce_precision(config=rule(opcodes="parameter"), static_argnames="exact")
    def f(x, exact, options):
        assert exact == 1.7 and options["n"] == 3 and options["on"] is True
        return options["act"](x), options["name"], options["n"]

    options = {"n": 3, "on": True, "act": jnp.negative, "name": "text"}
    assert f(1.7, 1.7, options) == (-cast(C), "text", 3)


@pytest.mark.parametrize("decorator", [mp.reduce_precision, mp.jit])
def test_decorators_keep_metadata_and_work_on_methods(decorator):
    class Model:
        @decorator(config=rule(opcodes="mul"))
        def plain(self, x: float, gain: float = 1.7) -> float:
            """Scales."""
            return x * gain

        @jax.jit(static_argnums=0)
        def jitted(self, x):
            return x * 1.7

        both = decorator(jitted, config=rule(opcodes="mul"))

    model = Model()
    assert (Model.plain.__name__, Model.plain.__doc__) == ("plain", "Scales.")
    assert str(inspect.signature(model.plain)) == "(x: float, gain: float = 1.7) -> float"
    for method in (model.plain, model.both, decorator(model.jitted, config=rule(opcodes="mul"))):
        assert_same(method(X), cast(X * C))


def test_an_eager_function_sees_its_current_closure():
    state = {"gain": 1.0}
    rounded = mp.reduce_precision(lambda x: x * state["gain"], rule(opcodes="mul"))
    rounded(X)
    state["gain"] = 1.7
    assert_same(rounded(X), cast(X * C))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jitted", "eager"])
def test_new_python_numbers_cause_no_recompile(jit, compiles):
    helper = jax.jit(lambda x, n: lax.fori_loop(0, n, lambda _, x: jax.nn.relu(x) * 1.7, x))
    rounded = mp.reduce_precision(jit(lambda x, a, n: helper(x * a, n)), rule(opcodes="all"))
    rounded(X, 1.0, 2)
    compiles.clear()
    rounded(X, 2.5, 3)
    assert compiles == []


def test_the_cache_of_rewrites_keeps_no_program_alive():
    weights = jnp.asarray(X) + 1
    alive = weakref.ref(weights)
    f = jax.jit(lambda x, w=weights: jax.nn.relu(x * w))
    mp.reduce_precision(lambda x, f=f: f(x), rule(opcodes="all"))(X)
    del f, weights
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_scaled_operands_share_scales_along_the_contracted_axis():
    a, b = normal(4, 6), normal(6, 5, seed=1)

    def by_channel(x, axis):
        scale = np.abs(x).max(axis, keepdims=True) / 127
        return np.round(x / scale) * scale

    config = rule("OP_INPUTS", "dot", format="int8", scaling="CHANNEL")
    expected = by_channel(a, 1) @ by_channel(b, 0)
    np.testing.assert_allclose(mp.jit(jnp.dot, config=config)(a, b), expected, atol=1e-5)


def test_only_selected_calls_are_rebuilt():
    untouched = jax.jit(jnp.sin)
    rounded = mp.reduce_precision(lambda x: untouched(x) * 2, rule(opcodes="mul"))
    sines = [e for e in equations(jax.make_jaxpr(rounded)(X)) if e.primitive.name == "sin"]
    assert sines[0] in list(equations(jax.make_jaxpr(untouched)(X)))
