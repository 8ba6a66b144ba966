"""The pass reaches into every construct, and leaves each as it found it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cast, equations, normal, rule
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import mixedprec as mp

pytestmark = pytest.mark.usefixtures("checks")

X = normal(4)
MULTIPLY = rule(opcodes="multiply", names="inner")


def inner(x):
    with jax.named_scope("inner"):
        return x * 1.7


def mesh(axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((4,), ("i",), axis_types=(axis_type,))


def with_custom_jvp(x):
    f = jax.custom_jvp(inner)
    f.defjvp(lambda p, t: (f(*p), 1.7 * t[0]))
    return f(x)


def with_custom_jvp_that_recomputes(x):
    f = jax.custom_jvp(inner)
    f.defjvp(lambda p, t: (p[0] / np.float32(1 / 1.7), 1.7 * t[0]))
    return f(x)


def with_custom_vjp(x):
    f = jax.custom_vjp(lambda x, n: inner(x))
    f.defvjp(lambda x, n: (inner(x), None), lambda _, g: (1.7 * g, None))
    return f(x, jnp.int32(1))


def with_optimized_remat(x):
    f = jax.custom_vjp(inner)
    f.defvjp(lambda x: (inner(x), x), lambda _, g: (1.7 * g,), optimize_remat=True)
    return f(x)


def with_custom_vmap(x):
    f = jax.custom_batching.custom_vmap(inner)
    f.def_vmap(lambda size, batched, x: (inner(x), True))
    return f(x)


def with_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))

    def step(i, _):
        ref[i] = inner(x[i])

    lax.fori_loop(0, 4, step, None)
    return ref[...]


def sharded(check_vma):
    spec = jax.P("i")
    return lambda x: jax.shard_map(
        inner, mesh=mesh(), in_specs=spec, out_specs=spec, check_vma=check_vma
    )(x)


CONSTRUCTS = {
    "jit": jax.jit(jax.jit(inner)),
    "scan": lambda x: lax.scan(lambda c, a: (c, inner(a)), 0.0, x, reverse=True, unroll=2)[1],
    "scan carry": lambda x: lax.scan(lambda c, _: (inner(c), None), x, length=1)[0],
    "while": lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, inner(s[1])), (0, x))[1],
    "batched while": jax.vmap(
        lambda x: lax.while_loop(lambda y: y == x, inner, x),
    ),
    "cond": lambda x: lax.cond(x[0] < 99, inner, jnp.sin, x),
    "switch": lambda x: lax.switch((x[0] < 99) * 2, [jnp.sin, jnp.cos, inner], x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=inner),
    "remat": jax.checkpoint(inner),
    "custom_jvp": with_custom_jvp,
    "custom_jvp, own primal": with_custom_jvp_that_recomputes,
    "custom_vjp": with_custom_vjp,
    "custom_vjp, optimize_remat": with_optimized_remat,
    "custom_vmap": with_custom_vmap,
    "custom_root": lambda x: lax.custom_root(
        lambda y: y - 1.7 * x, x, lambda f, _: inner(x), lambda g, y: y
    ),
    "linear solve": lambda x: lax.custom_linear_solve(
        lambda y: y / 1.7, x, lambda _, b: inner(b), symmetric=True
    ),
    "linear_call": lambda x: jax.custom_derivatives.linear_call(
        lambda _, a: inner(a), lambda _, a: 1.7 * a, (), x
    ),
    "shard_map": sharded(True),
    "unchecked shard_map": sharded(False),
    "composite": lax.composite(inner, name="test.inner"),
    "ref": with_ref,
}
NO_GRAD = {"while", "batched while", "custom_vmap", "composite"}
NO_JVP = {"custom_vjp", "custom_vjp, optimize_remat", "composite"}
NO_VMAP = {"linear_call", "composite", "ref"}
EXPECTED = cast(X * np.float32(1.7))


def each(excluded=()):
    names = [name for name in CONSTRUCTS if name not in excluded]
    return pytest.mark.parametrize("fun", [CONSTRUCTS[name] for name in names], ids=names)


@each()
def test_values(fun):
    assert_same(mp.reduce_precision(fun, MULTIPLY)(X), EXPECTED)
    assert_same(mp.jit(fun, config=MULTIPLY)(X), EXPECTED)


@each(NO_GRAD)
def test_grad_outside_sees_rounded_values_and_is_straight_through(fun):
    rounded = mp.reduce_precision(fun, MULTIPLY)
    value, pullback = jax.vjp(jax.jit(rounded), X)
    assert_same(value, EXPECTED)
    assert_same(pullback(jnp.ones(4))[0], np.full(4, 1.7, np.float32))


@each(NO_JVP)
def test_jvp_outside(fun):
    result = jax.jvp(mp.reduce_precision(fun, MULTIPLY), (X,), (jnp.ones(4),))
    assert_same(result, (EXPECTED, np.full(4, 1.7, np.float32)))


@each(NO_GRAD | {"custom_jvp, own primal"})
def test_grad_inside(fun):
    forward = rule(opcodes="multiply", names="inner", phase="FORWARD")

    def step(x):
        value, pullback = jax.vjp(fun, x)
        return value, pullback(jnp.ones(4))[0]

    assert_same(mp.jit(step, config=forward)(X), (EXPECTED, np.full(4, 1.7, np.float32)))


@each(NO_VMAP)
def test_vmap_in_either_order(fun):
    batch, expected = np.stack([X, 2 * X]), np.stack([EXPECTED, 2 * EXPECTED])
    assert_same(jax.vmap(mp.reduce_precision(fun, MULTIPLY))(batch), expected)
    assert_same(mp.reduce_precision(jax.vmap(fun), MULTIPLY)(batch), expected)


@each()
def test_stochastic_rounding_lands_on_a_neighbour(fun):
    config = rule(opcodes="multiply", names="inner", rounding="STOCHASTIC")
    result = mp.jit(fun, config=config)(X, rounding_key=jax.random.key(0))
    assert_same(cast(result), np.asarray(result))
    np.testing.assert_allclose(result, X * 1.7, rtol=2**-7)


def test_grad_of_vmap_of_custom_vjp():
    rounded = jax.vmap(mp.reduce_precision(with_custom_vjp, MULTIPLY))
    assert_same(jax.grad(lambda x: rounded(x).sum())(X), np.full(4, 1.7, np.float32))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_derivative_is_kept_and_reads_the_rounded_result(kind):
    if kind == "jvp":
        f = jax.custom_jvp(inner)
        f.defjvp(lambda p, t: (y := inner(*p), y * t[0]))
    else:
        f = jax.custom_vjp(inner)
        f.defvjp(lambda x: (inner(x),) * 2, lambda y, g: (y * g,))
    rounded = mp.reduce_precision(f, MULTIPLY)
    assert_same(jax.grad(lambda x: rounded(x).sum())(X), EXPECTED)


def test_second_derivative_through_a_custom_rule():
    rounded = mp.reduce_precision(jax.nn.softplus, "OP_OUTPUTS=8,23:all")
    np.testing.assert_allclose(jax.grad(jax.grad(rounded))(0.0), 0.25, rtol=1e-6)


def test_a_batching_rule_with_other_ops_is_rounded():
    f = jax.custom_batching.custom_vmap(lambda x: x + 0)
    f.def_vmap(lambda size, batched, x: (inner(x), True))
    rounded = mp.reduce_precision(f, rule(opcodes="multiply", optional=True))
    assert_same(jax.vmap(rounded)(X), EXPECTED)


def test_a_while_condition_is_rounded():
    def count(limit):
        return lax.while_loop(lambda i: i + 2.0**-9 < limit, lambda i: i + 1, 0.0)

    assert count(1.001) == 1
    assert mp.reduce_precision(count, rule(opcodes="add"))(1.001) == 2


def test_an_accumulating_ref_is_rounded_where_it_was_written():
    def accumulate(x):
        ref = jax.new_ref(x)
        jax.ref.addupdate(ref, 1, jnp.float32(1.0))
        return ref[...]

    expected = X.copy()
    expected[1] = cast(X[1] + 1)
    assert_same(mp.reduce_precision(accumulate, rule(opcodes="add"))(X), expected)


def test_a_ref_argument_is_updated():
    def update(ref):
        ref[...] = inner(ref[...])

    for wrapped in (mp.reduce_precision(update, MULTIPLY), mp.jit(update, config=MULTIPLY)):
        ref = jax.new_ref(jnp.asarray(X))
        wrapped(ref)
        assert_same(ref[...], EXPECTED)


def test_remat_policy_is_kept():
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    f = jax.checkpoint(lambda x: jnp.sin(checkpoint_name(jnp.tan(inner(x)), "kept")), policy=policy)
    jaxpr = jax.make_jaxpr(mp.reduce_precision(jax.grad(lambda x: f(x).sum()), MULTIPLY))(X)
    (remat,) = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "remat2"]
    assert remat.params["policy"] is policy and remat.params["differentiated"]


def test_shardings_are_kept():
    sharding = jax.NamedSharding(mesh(), jax.P("i"))
    result = mp.reduce_precision(jax.jit(inner, out_shardings=sharding), MULTIPLY)(X)
    assert result.sharding.is_equivalent_to(sharding, 1)
    assert_same(result, EXPECTED)


def test_explicit_shardings_are_kept():
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        x = jax.device_put(X, jax.P("i"))
        for name in ("jit", "scan carry", "custom_jvp", "remat"):
            result = mp.jit(CONSTRUCTS[name], config=MULTIPLY)(x)
            assert result.sharding.spec == jax.P("i")
            assert_same(result, EXPECTED)


@pytest.mark.parametrize("wrap", [mp.reduce_precision, mp.jit])
def test_donation_and_static_arguments_of_a_jitted_function_are_kept(wrap):
    @jax.jit(static_argnames="scale", donate_argnums=1)
    def f(scale, x, steps):
        return inner(x) if scale > 1 else x + steps

    for call in (lambda g, x: g(1.5, x, 3), lambda g, x: g(x=x, steps=3, scale=1.5)):
        x = jnp.asarray(X) + 0
        assert_same(call(wrap(f, config=MULTIPLY), x), EXPECTED)
        assert x.is_deleted()


def test_effects_run_once_and_in_order():
    seen = []

    def f(x):
        def step(carry, a):
            jax.debug.callback(seen.append, inner(a), ordered=True)
            return carry, None

        lax.scan(step, 0, x)

    mp.reduce_precision(f, MULTIPLY)(X)
    jax.effects_barrier()
    assert_same(np.array(seen), EXPECTED)


def test_source_locations_and_scopes_are_kept():
    jaxpr = jax.make_jaxpr(mp.reduce_precision(CONSTRUCTS["scan"], MULTIPLY))(X)
    (mul,) = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "mul"]
    line = inner.__code__.co_firstlineno + 2
    assert f"test_constructs.py:{line}" in jax.extend.source_info_util.summarize(mul.source_info)
    assert str(mul.source_info.name_stack) == "inner"


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.ldexp(x, 2),
        lambda x: jnp.frexp(x)[0],
        lambda x: x[jnp.searchsorted(jnp.sort(x), x)],
        lambda x: jnp.linalg.solve(jnp.diag(x) + 1, x),
        lambda x: jax.scipy.sparse.linalg.cg(lambda v: (2 + x * x) * v, x)[0],
        lambda x: jax.nn.gelu(jax.nn.softmax(x)) + jax.nn.relu(x) + jnp.sinc(x),
    ],
)
def test_library_functions_keep_values_and_gradients_under_a_lossless_rule(fun):
    def total(x):
        return (fun(x) ** 2).sum()

    rounded = mp.reduce_precision(total, "OP_OUTPUTS=8,23:all")
    actual, expected = (jax.jit(jax.value_and_grad(f))(X) for f in (rounded, total))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_a_kernel_that_cannot_be_rewritten_is_refused():
    from jax.experimental import pallas

    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] * 2

    def f(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, shape, interpret=True)(x) * 1.7

    with pytest.raises(mp.NoMatchError, match="inside 'pallas_call'"):
        mp.reduce_precision(f, rule(opcodes="multiply"))(X)
    outside = rule(opcodes="multiply", exclude_opname_substrings=["pallas_call"])
    assert_same(mp.reduce_precision(f, outside)(X), 2 * EXPECTED)


def test_a_foreign_primitive_with_arithmetic_inside_is_refused():
    primitive = jax.extend.core.Primitive("solver")
    primitive.def_impl(lambda x: x * 2)
    primitive.def_abstract_eval(lambda x: x)

    def f(x):
        return primitive.bind(x) * 1.7 + 1

    with pytest.raises(mp.NoMatchError, match="inside 'solver'"):
        mp.reduce_precision(f, rule(opcodes="multiply"))(X)
    assert_same(mp.reduce_precision(f, rule(opcodes="add"))(X), cast(X * 2 * np.float32(1.7) + 1))


def test_a_custom_vjp_may_save_a_ref_for_its_backward_rule():
    def backward(stash, g):
        stash[...] = g
        return None, 1.7 * g

    tap = jax.custom_vjp(lambda stash, x: inner(x))
    tap.defvjp(lambda stash, x: (inner(x), stash), backward)
    stash = jax.new_ref(jnp.zeros(4))
    f = mp.reduce_precision(tap, MULTIPLY)
    gradient = jax.grad(lambda x: (f(stash, x) ** 2).sum())(X)
    assert_same([stash[...], gradient], [2 * EXPECTED, np.float32(1.7) * (2 * EXPECTED)])
    with_own_ref = mp.reduce_precision(lambda x: tap(jax.new_ref(jnp.zeros(4)), x), MULTIPLY)
    assert_same(jax.grad(lambda x: (with_own_ref(x) ** 2).sum())(X), gradient)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("helper", [jnp.log, lambda x: jnp.log(inner(x))])
def test_debug_nans_names_the_op_inside_a_jitted_helper(outer, helper):
    f = mp.reduce_precision(outer(lambda x: inner(jax.jit(helper)(x))), MULTIPLY)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        f(-jnp.ones(2))


def test_a_branch_on_a_float_names_the_argument_and_the_fix():
    def f(x, rate):
        return inner(x) if rate > 0 else x

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)argument rate.*static_"):
        mp.reduce_precision(f, MULTIPLY)(X, 0.5)
    assert_same(mp.reduce_precision(f, MULTIPLY, static_argnames="rate")(X, 0.5), EXPECTED)
    for wrong in ({"static_argnames": "rat"}, {"static_argnums": 2}):
        with pytest.raises(ValueError, match="which are x, rate"):
            mp.reduce_precision(f, MULTIPLY, **wrong)


@pytest.mark.parametrize("outer", [mp.reduce_precision, mp.jit])
def test_stacked_wrappers_keep_the_static_and_donated_arguments_of_a_jit(outer):
    def f(x, rate):
        return inner(x) if rate > 0 else x

    first = mp.reduce_precision(jax.jit(f, static_argnums=1, donate_argnums=0), MULTIPLY)
    x = jnp.array(X)
    second = outer(first, config=rule("OP_INPUTS", "multiply", format="float16"))
    half = np.float16
    assert_same(second(x, 0.5, rounding_key=None), cast(cast(X, half) * cast(1.7, half)))
    assert x.is_deleted()
