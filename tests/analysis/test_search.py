import itertools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import cast, normal, rule
from jax import lax

import mixedprec as mp

DTYPES = {name: getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float4_e2m1fn")}
INT8 = mp.HloReducePrecisionOptions(format="int8", scaling="CHANNEL")


def mlp(weights, x):
    for name, w in weights.items():
        with jax.named_scope(name):
            x = jnp.tanh(x @ w)
    return x


def mlp_args(widths=(32, 64, 32, 8), seed=0, names=None):
    shapes = list(itertools.pairwise(widths))
    names = names or [f"layer{i}" for i in range(len(shapes))]
    weights = {
        name: normal(*shape, seed=seed + i) / np.float32(shape[0] ** 0.5)
        for i, (name, shape) in enumerate(zip(names, shapes, strict=True))
    }
    return weights, normal(16, widths[0], seed=seed + 99)


def numpy_mlp(weights, x, formats=()):
    for w, dtype in itertools.zip_longest(weights.values(), formats, fillvalue=np.float32):
        x = np.tanh(cast(x, dtype) @ cast(w, dtype))
    return x


def distance(rounded, exact):
    rounded, exact = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (rounded, exact)
    )
    return np.linalg.norm(np.float64(rounded) - exact) / np.linalg.norm(np.float64(exact))


def test_sweep_rows_equal_each_rule_compiled_alone_and_share_one_compile(compiles):
    args = mlp_args()
    options = {"bfloat16": {}, "float8_e5m2": {}, "mxfp4": {}, "nvfp4": {}}
    report = mp.sweep(mlp, args, [*options, INT8])
    assert compiles.count("jit(trial)") == 1 and len(report.rows) == 15
    assert [row.error for row in report.rows] == sorted(
        (r.error for r in report.rows), reverse=True
    )
    for row in report.rows:
        how = (
            {"format": row.format}
            if row.format in options
            else {"format": "int8", "scaling": "CHANNEL"}
        )
        alone = mp.jit(mlp, config=rule("OP_INPUTS", "dot", row.layer, **how))
        assert row.error == pytest.approx(distance(alone(*args), mlp(*args)), rel=1e-4)
    assert {row.bits for row in report.rows if row.format == "mxfp4"} == {4.25}


def test_sweep_reaches_loops_and_the_backward_pass():
    def loss(w, x):
        with jax.named_scope("stack"):
            return lax.scan(lambda x, w: (jax.nn.relu(x @ w), None), x, w)[0].sum()

    step, args = jax.grad(loss), (normal(3, 8, 8), normal(4, 8, seed=1))
    (row,) = mp.sweep(step, args, "float8_e5m2").rows
    alone = mp.jit(step, config="OP_INPUTS=float8_e5m2:dot")
    assert row.error == pytest.approx(distance(alone(*args), step(*args)), rel=1e-4)
    assert row.size == 3 * (96 + 96 + 64)


def test_groups_opcodes_and_a_location():
    args = mlp_args()
    groups = {"early": ["layer0", "layer1"], "all": "layer"}
    report = mp.sweep(mlp, args, ["bfloat16"], groups=groups, opcodes="tanh", location="op_outputs")
    for row, names in zip(report.rows, ("layer", "layer0 layer1"), strict=True):
        alone = mp.jit(mlp, config=rule("OP_OUTPUTS", "tanh", names))
        assert row.error == pytest.approx(distance(alone(*args), mlp(*args)), rel=1e-4)


def test_weights_name_the_layers_of_a_function_without_scopes():
    params = {"a": normal(4, 4), "b": normal(4, 4, seed=1)}
    report = mp.sweep(lambda p, x: x @ p["a"] @ p["b"], (params, normal(2, 4)), ["bfloat16"])
    assert report.layers == ("p/a", "p/b")


def test_batches_are_pooled_and_a_metric_is_averaged():
    weights, x = mlp_args((8, 8))
    xs = [x, 0.1 * x[:3]]
    rounded = [numpy_mlp(weights, x, [ml_dtypes.float8_e5m2]) for x in xs]
    exact = [numpy_mlp(weights, x) for x in xs]
    call = mlp, (weights, x), ["float8_e5m2"]
    (pooled,) = mp.sweep(*call, batches=[(weights, xs[1])]).rows
    assert pooled.error == pytest.approx(distance(rounded, exact), rel=1e-4)
    (mean,) = mp.sweep(*call, batches=[(weights, xs[1])], metric=lambda a, b: (a - b).max()).rows
    assert mean.error == pytest.approx(
        np.mean([(a - b).max() for a, b in zip(rounded, exact, strict=True)]), rel=1e-4
    )


@pytest.mark.parametrize("metric", [None, lambda a, b: (a.argmax() != b.argmax()).mean()])
def test_nan_is_failure(metric):
    args = {"big": np.full((2, 2), 1000, "f4")}, np.ones((1, 2), "f4")
    worst, _ = mp.sweep(mlp, args, ["bfloat16", "float8_e4m3fn"], metric=metric).rows
    assert (worst.format, worst.error) == ("float8_e4m3fn", math.inf)
    assert mp.tune(mlp, args, ["bfloat16", "float8_e4m3fn"], 0.5, metric=metric).mean_bits == 16


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_error_holds_at_any_scale_and_beside_masks(scale):
    def f(w, x):
        return jnp.where(jnp.arange(4) < 3, x @ w * scale, -jnp.inf)

    w, x = normal(4, 4), normal(4, 4, seed=1)
    (row,) = mp.sweep(f, (w, x), ["bfloat16"]).rows
    assert row.error == pytest.approx(
        distance((cast(x) @ cast(w))[:, :3], (x @ w)[:, :3]), rel=1e-3
    )


@pytest.mark.parametrize("mask", [-1e9, np.finfo("f4").min])
def test_a_finite_mask_does_not_hide_the_error(mask):
    w, x = normal(4, 4), normal(4, 4, seed=1)
    bias = np.float32([0, 0, 0, mask])
    (row,) = mp.sweep(lambda w, x: 50 * (x @ w) + bias, (w, x), ["bfloat16"]).rows
    expected = distance((cast(x) @ cast(w))[:, :3], (x @ w)[:, :3])
    assert row.error == pytest.approx(expected, rel=1e-3)


def test_a_format_that_saves_nothing_is_not_chosen():
    args = jax.tree.map(jnp.bfloat16, mlp_args((4, 4)))
    with pytest.raises(ValueError, match="No assignment"):
        mp.tune(mlp, args, ["bfloat16", "float32", "float4_e2m1fn"], 1e-4)


def test_every_format_is_checked_against_scaled_matmuls():
    with pytest.raises(mp.ConfigError, match="scaled"):
        mp.sweep(mp.autocast(mlp, dtype="fp16"), mlp_args((4, 4)), ["bfloat16", "float8_e4m3fn"])


def test_a_config_names_only_the_opcodes_that_the_function_has():
    def conv(w, x):
        return lax.conv(x, w, (1,), "SAME")

    for f, args, opcode in (
        (mlp, mlp_args((4, 4)), "dot"),
        (conv, (normal(2, 2, 2), normal(1, 2, 4)), "convolution"),
    ):
        (found,) = mp.tune(f, args, ["bfloat16"], 0.1).config.hlo_reduce_precision_options
        assert list(found.opcodes) == [opcode]


@pytest.mark.parametrize("seed", range(3))
def test_tune_is_within_five_percent_of_the_best_assignment(seed):
    widths = np.random.default_rng(seed).choice([8, 16, 48], 6)
    weights, x = args = mlp_args(widths, seed)
    sizes = [w.size + len(x) * len(w) for w in weights.values()]
    exact, options = (
        numpy_mlp(*args),
        dict(zip([32, 16, 8, 4], [np.float32, *DTYPES.values()], strict=True)),
    )
    every = [
        (np.average(bits, weights=sizes), distance(numpy_mlp(*args, map(options.get, bits)), exact))
        for bits in itertools.product(options, repeat=len(sizes))
    ]
    for budget in (0.004, 0.06, 0.6):
        found = mp.tune(mlp, args, list(DTYPES), max_error=budget)
        assert found.error <= budget
        assert found.mean_bits <= 1.05 * min(bits for bits, error in every if error <= budget)


def test_only_the_fragile_layer_stays_wide_and_the_config_saves(tmp_path):
    def f(weights, x):
        x = mlp({name: weights[name] for name in ("layer0", "layer1", "layer2")}, x)
        with jax.named_scope("layer3"):
            x = (x * 1e4) @ weights["layer3"] / 1e4
        return mlp({name: weights[name] for name in ("layer4", "layer5")}, x)

    weights, _ = args = mlp_args((16,) * 7)
    others = [(weights, normal(5, 16, seed=5))]
    found = mp.tune(f, args, ["bfloat16", "float8_e4m3fn"], max_error=0.2, held_out=others)
    assert [row.layer for row in found.rows if row.bits > 8] == ["layer3"]
    assert found.mean_bits == pytest.approx((5 * 8 + 16) / 6)
    mp.save_config(found.config, tmp_path / "tuned.txtpb")
    assert (tmp_path / "tuned.txtpb").read_text().count("layer") == 2
    tuned = mp.jit(f, config=tmp_path / "tuned.txtpb")
    assert found.error == pytest.approx(distance(tuned(*args), f(*args)), rel=1e-4)
    assert found.held_out_error == pytest.approx(
        distance(tuned(*others[0]), f(*others[0])), rel=1e-4
    )


@pytest.mark.parametrize("fragile", range(5))
def test_the_config_selects_exactly_its_layers_when_names_hold_each_other(fragile):
    names = ["a", "a/a", "ba", "b(a", "a/dot_general"]

    def f(ws, x):
        for index, (name, w) in enumerate(zip(names, ws, strict=True)):
            scale = 1e4 if index == fragile else 1
            with jax.named_scope(name):
                x = jnp.tanh(x * scale @ w / scale)
        return x

    args = list(normal(5, 8, 8) / 3), normal(4, 8)
    found = mp.tune(f, args, ["bfloat16", "float8_e4m3fn"], max_error=0.5)
    rounded = [(row.name, row.format) for row in mp.explain(f, args, found.config).rows[::2]]
    expected = ["bfloat16" if index == fragile else "float8_e4m3fn" for index in range(5)]
    assert rounded == [(f"{n}/dot_general", e) for n, e in zip(names, expected, strict=True)]


def test_many_layers_beat_every_single_format():
    args = mlp_args((8, 32) * 7, names=list("abcdefghijklm"))
    budget = 0.7 * distance(numpy_mlp(*args, [ml_dtypes.float8_e4m3fn] * 13), numpy_mlp(*args))
    found = mp.tune(mlp, args, list(DTYPES), max_error=budget)
    assert found.error <= budget and found.mean_bits < 13
    assert found.config == mp.tune(mlp, args, list(DTYPES), max_error=budget).config


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_error": 1e-9}, ValueError, "No assignment .* least error is"),
        ({"max_error": math.nan}, ValueError, "finite"),
        ({"formats": []}, ValueError, "at least one format"),
        ({"formats": ["bfloat61"]}, ValueError, "Did you mean bfloat16"),
        ({"formats": [rule()]}, mp.ConfigError, "leave out its location"),
        ({"formats": [type(INT8)(format="bf16", rounding="STOCHASTIC")]}, mp.ConfigError, "random"),
        ({"groups": ["layer0", "laer1"]}, mp.NoMatchError, "layer1"),
        ({"groups": ["layer", "layer1"]}, ValueError, "both the groups"),
        ({"opcodes": "convolution"}, mp.NoMatchError, "rounds nothing"),
        ({"location": "UNFUSED_OP_OUTPUTS"}, mp.ConfigError, "mp.jit"),
        ({"metric": lambda a, b: a - b}, TypeError, "one number"),
        ({"batches": [mlp_args((32, 8))]}, ValueError, "same layers"),
        ({"batches": [(mlp_args()[0], np.full((16, 32), np.nan))]}, ValueError, "first_nan"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        mp.tune(mlp, mlp_args(), **{"formats": ["bfloat16"], "max_error": 0.1, **options})
