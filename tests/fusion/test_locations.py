"""Each location against hand-rounded NumPy, on programs whose fusions are read from the HLO."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, cast, normal, rule
from jax import lax

import mixedprec as mp

UNFUSED, INPUTS, OUTPUTS = (
    "UNFUSED_OP_OUTPUTS",
    "FUSION_INPUTS_BY_CONTENT",
    "FUSION_OUTPUTS_BY_CONTENT",
)
A, B, C = (normal(8, 8, seed=seed) for seed in range(3))
ARITHMETIC = {"add", "subtract", "multiply", "divide", "maximum", "dot", "reduce", "sort", "abs"}


def fusions(fun, *args):
    """The floating-point arithmetic in each fusion that plain `jax.jit` makes of several ops."""
    text = jax.jit(fun).lower(*args).compile().as_text()
    found = []
    for name in re.findall(r" fusion\(.*calls=(%[\w.-]+)", text):
        body = text.partition(f"\n{name} (")[2].partition("\n}")[0]
        ops = [op for op in re.findall(r"= \(?[fc]\d.*? ([a-z-]+)\(", body) if op in ARITHMETIC]
        if len(ops) > 1:
            found.append(sorted(ops))
    return sorted(found)


def flag(location, selection, bits="8,7"):
    return f"{location}={bits}:{selection}"


def chain(a, b, c):
    with jax.named_scope("first"):
        x = (a + b) * c
    x = lax.optimization_barrier(jnp.sort(x))
    with jax.named_scope("second"):
        return jnp.maximum(x - a, b)


def chain_by_hand(a, b, c, points):
    def at(point, x):
        return cast(x) if point in points.split() else x

    a, b, c = (at("parameter", x) for x in (a, b, c))
    x = at("out1", (at("in1", a) + at("in1", b)) * at("in1", c))
    x = at("sort", np.sort(x))
    return at("out2", np.maximum(at("in2", x) - at("in2", a), at("in2", b)))


def test_the_fusions_of_the_chain():
    assert fusions(chain, A, B, C) == [["add", "multiply"], ["maximum", "subtract"]]


@pytest.mark.parametrize(
    ("location", "selection", "points"),
    [
        (OUTPUTS, "add", "out1"),
        (OUTPUTS, "sub", "out2"),
        (OUTPUTS, "all;second/max", "out2"),
        (INPUTS, "multiply", "in1"),
        (INPUTS, "all;second", "in2"),
        (INPUTS, "all", "in1 in2"),
        (UNFUSED, "sort", "sort"),
        (UNFUSED, "parameter", "parameter"),
        (UNFUSED, "fusion", "out1 out2"),
        (UNFUSED, "fusion;first", "out1"),
        (UNFUSED, "all", "parameter out1 sort out2"),
    ],
)
def test_each_location(location, selection, points):
    rounded = mp.jit(chain, config=flag(location, selection))(A, B, C)
    assert_same(rounded, chain_by_hand(A, B, C, points))


@pytest.mark.parametrize("size", [4, 96])
def test_a_wrapped_or_library_op_counts_as_unfused(size):
    x = np.round(normal(size, size) * 64)  # Whole numbers sum exactly in any order.
    assert_same(mp.jit(jnp.matmul, config=flag(UNFUSED, "dot"))(x, x), cast(x @ x))
    assert_same(mp.jit(lambda x: x + 999, config=flag(UNFUSED, "add"))(x), cast(x + 999))
    total = mp.jit(lambda x: x.sum(0), config=flag(UNFUSED, "all", "8,20"))
    assert_same(total(x), x.sum(0))
    with pytest.raises(mp.NoMatchError, match="left the ops that it names unfused"):
        mp.jit(jnp.matmul, config=flag(OUTPUTS, "dot"))(x, x)


def test_all_covers_opcodes_newer_than_the_table():
    expected = cast(jax.jit(jnp.tan)(cast(A)))
    assert_same(mp.jit(lambda x: jnp.tan(x), config=flag(UNFUSED, "all"))(A), expected)


def test_several_outputs():
    def extremes(a, b):
        def combine(x, y):
            return jnp.maximum(x[0], y[0]), jnp.minimum(x[1], y[1])

        return lax.reduce((a + b, a * b), (-np.inf, np.inf), combine, [0])

    assert fusions(extremes, A, B) == [["add", "multiply", "reduce"]]
    expected = (A + B).max(0), (A * B).min(0)
    assert_same(mp.jit(extremes, config=flag(OUTPUTS, "add"))(A, B), tuple(map(cast, expected)))
    with pytest.raises(mp.NoMatchError):  # A combiner is left alone.
        mp.jit(extremes, config=flag(OUTPUTS, "maximum"))(A, B)


@pytest.mark.parametrize("location", [INPUTS, OUTPUTS])
@pytest.mark.parametrize("size", [4, 600])
def test_loops_with_swapped_and_donated_carries(location, size):
    def loop(a, b):
        def step(_, carry):
            x, y = carry
            with jax.named_scope("step"):
                return y, jnp.abs(x - y)

        return lax.fori_loop(0, 4, step, (a, b))

    x, y = a, b = normal(size, 8), normal(size, 8, seed=1)
    assert fusions(loop, a, b) == [["abs", "subtract"]]
    for _ in range(4):
        x, y = y, abs(cast(x) - cast(y)) if location == INPUTS else cast(abs(x - y))
    rounded = mp.jit(loop, config=flag(location, "subtract;step/sub"), donate_argnums=(0, 1))
    assert_same(rounded(jnp.array(a), jnp.array(b)), (x, y))


@pytest.mark.parametrize("location", [INPUTS, OUTPUTS])
def test_updates_in_place(location):
    def loop(table):
        def step(i, table):
            row = lax.optimization_barrier(jnp.sort(table[i]))
            return lax.dynamic_update_index_in_dim(table, jnp.abs(row - 0.3), i + 1, 0)

        return lax.fori_loop(0, 3, step, table)

    table = start = normal(5, 600)
    assert fusions(loop, start) == [["abs", "add"]]
    for i in range(3):
        row = np.sort(table[i])
        table, row = (cast(table), cast(row)) if location == INPUTS else (table.copy(), row)
        table[i + 1] = abs(row - np.float32(0.3))
        table = cast(table) if location == OUTPUTS else table
    assert_same(
        mp.jit(loop, config=flag(location, "abs"), donate_argnums=0)(jnp.array(start)), table
    )


def test_branches():
    def choose(which, a, b):
        return lax.cond(which, lambda: jnp.abs(a + b), lambda: jnp.abs(a * b))

    assert fusions(choose, True, A, B) == [["abs", "add"], ["abs", "multiply"]]
    rounded = mp.jit(choose, config=flag(OUTPUTS, "add"))
    assert_same(rounded(np.True_, A, B), cast(abs(A + B)))
    assert_same(rounded(np.False_, A, B), abs(A * B))


def test_with_the_other_locations_in_one_config():
    config = [rule("OP_OUTPUTS", "add", format="float16"), flag(OUTPUTS, "multiply")]
    rounded = mp.jit(lambda a, b, c: jnp.abs((a + b) * c), config=config)
    assert_same(rounded(A, B, C), cast(abs(cast(A + B, np.float16) * C)))


@pytest.mark.parametrize("location", [UNFUSED, OUTPUTS])
def test_our_own_roundings_are_never_selected(location):
    config = ["OP_OUTPUTS=5,10:add", flag(location, "reduce-precision")]
    with pytest.raises(mp.NoMatchError, match="Rule 2"):
        mp.jit(lambda a, b: jnp.abs(a + b), config=config)(A, B)


@pytest.mark.parametrize("location", [INPUTS, OUTPUTS])
def test_rules_stack(location):
    x = np.float32([1 + 2**-8 + 2**-12])  # Rounding to 10 bits first makes this a tie.
    config = [flag(location, "abs", "8,10"), flag(location, "abs")]
    for rules, twice in ((config, location == INPUTS), (config[::-1], location == OUTPUTS)):
        result = mp.jit(lambda x: -jnp.abs(x), config=rules)(x)
        assert_same(result, -np.float32([1 if twice else 1 + 2**-7]))


@pytest.mark.parametrize(
    "dtype",
    ["float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"],
)
def test_every_type(dtype):
    x, expected = np.array([1.25, 1.75, -3.5, 0.625]), np.array([1.0, 2.0, -4.0, 0.5])
    if dtype.startswith("complex"):
        x, expected = x + 1j * x[::-1], expected + 1j * expected[::-1]
    with jax.enable_x64():
        result = mp.jit(lambda x: x, config=flag(UNFUSED, "parameter", "5,1"))(x.astype(dtype))
    assert result.dtype == dtype
    assert_same(np.asarray(result).astype(x.dtype), expected)


def test_bfloat16_subnormals_survive_eight_exponent_bits():
    x = np.float32([2.0**-130, 1.5]).astype(ml_dtypes.bfloat16)
    result = mp.jit(lambda x: x, config=flag(UNFUSED, "parameter"))(x)
    assert_same(np.asarray(result).view(np.uint16), x.view(np.uint16))


@pytest.mark.parametrize("selection", ["parameter", "negate"])
def test_nan_stays_nan_without_mantissa_bits(selection):
    result = mp.jit(lambda x: -x, config=flag(UNFUSED, selection, "5,0"))(np.float32([np.nan, 5]))
    assert_same(result, np.float32([np.nan, -4]))


def test_sharded_arguments():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
    a = jax.device_put(A, jax.NamedSharding(mesh, jax.P("x")))
    rounded = mp.jit(lambda a, b: jnp.abs(a + b), config=flag(OUTPUTS, "add"))
    for argument in (A, a, A):
        assert_same(rounded(argument, B), cast(abs(A + B)))
