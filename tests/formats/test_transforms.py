"""A rounding is one equation that keeps its operand's type under every transform."""

import re
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mixedprec.formats import ROUNDING_NAME, Rounder, round_selected, round_to, seed_from_key

SEED = seed_from_key(jax.random.key(0))
X = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
E5M2 = Rounder.of("float8_e5m2")
KINDS = [
    Rounder.xla(5, 0),
    Rounder.of("float16"),
    Rounder.of("float8_e4m3fnuz", rounding="stochastic"),
    Rounder.of("int8", scaling="channel", rounding="up"),
    Rounder.of("mxint8", gradient=Rounder.of("nvfp4", rounding="stochastic")),
]


@pytest.mark.parametrize("rounder", KINDS, ids=str)
def test_one_equation_that_keeps_the_type(rounder):
    operands = [1.3, 1j, X, X.astype(jnp.bfloat16), X.astype(jnp.float8_e5m2), np.zeros((2, 0))]
    for x64 in (False, True):
        with (
            jax.enable_x64(x64),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            for x in operands:
                jaxpr = jax.make_jaxpr(lambda x, seed: rounder(x, seed=seed))(x, SEED)
                (equation,) = jaxpr.eqns
                assert equation.params["name"] == ROUNDING_NAME
                assert list(equation.invars) == jaxpr.jaxpr.invars[: 1 + rounder.needs_seed]
                assert jaxpr.out_avals[0] == jaxpr.in_avals[0]


def test_the_trace_is_shared():
    first, second = jax.make_jaxpr(lambda x: Rounder.of("e5m2")(E5M2(x)))(X).eqns
    assert first.params["jaxpr"] is second.params["jaxpr"]


@pytest.mark.parametrize("rounder", KINDS, ids=str)
def test_vmap_and_debug_nans(rounder):
    x = X * np.float32([[0], [1], [1e-40]])
    with jax.debug_nans(True):
        rows = [rounder(row, seed=SEED) for row in x]
    assert_array_equal(jax.vmap(lambda row: rounder(row, seed=SEED))(x), rows)


def test_complex_values_round_part_by_part():
    assert_array_equal(E5M2(X + 2j * X), E5M2(X) + 2j * E5M2(X))


def test_integer_arrays_are_refused():
    with pytest.raises(TypeError, match="not int32"):
        round_to(jnp.arange(3), "bf16")


@pytest.mark.parametrize("rounder", [Rounder.of("float16"), Rounder.xla(5, 10)], ids=str)
def test_derivatives_pass_straight_through(rounder):
    x, slopes = jnp.float32([1.3, 7e4]), jnp.float32([1e-6, 1e5])
    assert_array_equal(jax.grad(lambda x: rounder(x) @ slopes)(x), slopes)
    assert_array_equal(jax.jvp(rounder, (x,), (slopes,))[1], slopes)
    assert jax.grad(jax.grad(lambda x: rounder(x) ** 3))(1.3) == 6 * np.float32(np.float16(1.3))


def test_a_gradient_format_rounds_cotangents_and_not_tangents():
    rounder = Rounder.of("float8_e4m3fn", gradient=E5M2)
    expected = X.astype(jnp.float8_e5m2).astype(np.float32)
    gradient = jax.grad(lambda x, slopes: (rounder(x) * slopes).sum())
    assert_array_equal(gradient(X, X), expected)
    assert_array_equal(jax.jit(jax.vmap(gradient))(X, X), expected)
    assert_array_equal(jax.grad(lambda x: (jax.vmap(rounder)(x) * X).sum())(X), expected)
    assert_array_equal(jax.jvp(rounder, (X,), (X,))[1], X)
    assert jax.grad(rounder)(1.3) == 1
    names = [e.params.get("name") for e in jax.make_jaxpr(jax.vjp(rounder, X)[1])(X).eqns]
    assert names == [ROUNDING_NAME]


def test_a_stochastic_gradient_has_its_own_noise():
    stochastic = Rounder.of("int4", rounding="stochastic")
    rounder = Rounder.of("int4", rounding="stochastic", gradient=stochastic)
    halves = jnp.full(1000, 0.5)
    forward, pull_back = jax.vjp(lambda x: rounder(x, seed=SEED), halves)
    assert 0.42 < (forward == pull_back(halves)[0]).mean() < 0.58


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn])
def test_xla_rounding_is_a_real_op_that_keeps_nan(dtype):
    x, rounder = np.float32([np.nan, 1.25, 7, 256, 2.0**-6]).astype(dtype), Rounder.xla(3, 0)
    assert "reduce_precision" in jax.jit(rounder).lower(x).as_text()
    expected = np.float32([np.nan, 1, 8, np.inf, 0]).astype(dtype)
    assert_array_equal(np.asarray(rounder(x), np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_selection_at_run_time_is_bit_identical(dtype):
    rounders = (
        *(Rounder.of(name) for name in ("bf16", "mxfp4", "float4_e2m1fn", "int4", "mxint8")),
        *(Rounder.of(name, scaling="channel") for name in ("int8", "float8_e4m3fn")),
        Rounder.of("float16", overflow="saturate"),
        Rounder.xla(4, 3),
    )
    x = X * np.float32([[1e-38], [1], [1e5]])
    x[1, :4] = np.nan, np.inf, -0.0, -3.99
    x = x.astype(dtype)
    select = jax.jit(lambda x, index: round_selected(x, rounders, index))
    expected = jax.jit(lambda x: [x, *(rounder(x) for rounder in rounders)])(x)
    for index, result in enumerate(expected, -1):
        assert np.asarray(select(x, index)).tobytes() == np.asarray(result).tobytes()
    (equation,) = select.trace(x, 0).jaxpr.eqns
    assert equation.params["name"] == ROUNDING_NAME


def test_selection_is_straight_through_and_does_not_grow_with_formats():
    def program(count):
        rounders = tuple(Rounder.of(f"e{5 + n % 2}m{1 + n}") for n in range(count))
        return jax.jit(lambda x, index: round_selected(x, rounders, index))

    assert len({program(n).lower(X, 0).as_text().count("\n") for n in (4, 16)}) == 1
    assert_array_equal(jax.jvp(lambda x: program(4)(x, 1), (X,), (X,))[1], X)


@pytest.mark.parametrize("rounding", ["nearest_even", "odd", "stochastic"])
def test_it_compiles_to_one_pass_over_the_array(rounding):
    rounder = Rounder.of("float8_e4m3fn", rounding=rounding)
    lowered = jax.jit(lambda x, seed: rounder(x, seed=seed)).lower(jnp.ones((9, 7, 50)), SEED)
    entry = lowered.compile().as_text().partition("ENTRY")[2]
    assert re.findall(r"\[9,7,50\]\S* (\w+)\(", entry) == ["parameter", "fusion"]


def test_shardings_and_varying_axes_are_kept():
    script = """
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_enable_checks", True)
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from mixedprec.formats import Rounder, round_selected

        seed = np.uint32([1, 2])
        stochastic = Rounder.of("mxfp4", rounding="stochastic")
        rounders = stochastic, Rounder.of("e4m3fn", rounding="stochastic", gradient=stochastic)

        def everything(x):
            results = [rounder(x, seed=seed) for rounder in rounders]
            results.append(round_selected(x, rounders, 0, seed=seed))
            results += jax.vjp(lambda x: rounders[1](x, seed=seed), x)[1](x)
            assert all(jax.typeof(result) == jax.typeof(x) for result in results)
            return results

        x = np.random.default_rng(0).normal(size=(4, 42)).astype(np.float32)
        expected = jax.jit(everything)(x)
        mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
        sharded = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
        np.testing.assert_array_equal(jax.jit(everything)(sharded), expected)
        with jax.set_mesh(mesh):
            mapped = jax.shard_map(everything, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
            first_shard = np.asarray(jax.jit(mapped)(sharded))[:, :2]
            jax.eval_shape(jax.shard_map(everything, out_specs=P("a", "b")), sharded)
        np.testing.assert_array_equal(first_shard, np.asarray(expected)[:, :2])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_pytree_is_refused():
    with pytest.raises(TypeError, match=r"not dict.*jax\.tree\.map"):
        round_to({"w": 1.0}, "bf16")
