"""The shortcut as users meet it, through mp.jit."""

import gc
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import workloads
from helpers import assert_same, normal, rule
from poison import assert_close

import mixedprec as mp
from mixedprec.compiler import resize


@pytest.fixture(autouse=True)
def nan_in_the_padding(monkeypatch):
    def pad(array, shape):
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        padded = np.full(shape, np.nan if is_float else 1, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    monkeypatch.setattr(resize, "pad_on_host", pad)


def compare(fun, calls, tolerance=1e-5, **options):
    ours, theirs = mp.jit(fun, **options), mp.jit(fun, use_shortcut=False, **options)
    theirs = theirs if options else jax.jit(fun)
    for args in calls:
        actual, expected = ours(*args), theirs(*args)
        assert_close(actual, expected, tolerance)
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    return ours.cache_info()


def rows(*sizes):
    return [(normal(size, 3, seed=size),) for size in sizes]


def assert_shared(info, calls):
    assert (info.misses, info.padded_calls, info.fallbacks) == (2, calls - 1, ())


@pytest.mark.parametrize("seed", range(4))
def test_sizes_1_to_32_take_at_most_6_compiles_of_any_kind(seed, compiles):
    w, sizes = normal(3, 5), list(range(1, 33))
    if seed:
        random.Random(seed).shuffle(sizes)
    inputs = [jax.device_put(x) for (x,) in rows(*sizes)]
    f = mp.jit(lambda x: jax.nn.softmax(jnp.tanh(x @ w), 0))
    results = [f(x) for x in inputs]
    assert len(compiles) <= 6
    for x, result in zip(inputs, results, strict=True):
        exp = np.exp(np.tanh(np.asarray(x) @ w))
        assert_close(result, exp / exp.sum(0))
        assert isinstance(result, jax.Array) and not result.committed


def test_one_fixed_size_is_never_padded():
    info = compare(jnp.sin, rows(5, 5, 5))
    assert (info.hits, info.misses, info.padded_calls) == (2, 1, 0)


def test_mean_and_variance():
    f = mp.jit(lambda x: (x.mean(), x.var()))
    f(np.ones(5, np.float32))
    np.testing.assert_allclose(f(np.float32([2, 4, 6])), (4, 8 / 3), rtol=1e-6)
    assert f.cache_info().padded_calls == 1


def test_the_gradient_of_row_norms_has_no_nan():
    f = mp.jit(jax.grad(lambda s, x: jnp.linalg.norm(s * x, axis=1).sum()))
    f(1.0, np.ones((5, 2), np.float32))
    np.testing.assert_allclose(f(1.0, np.ones((3, 2), np.float32)), 3 * np.sqrt(2), rtol=1e-6)
    assert f.cache_info().padded_calls == 1


def test_division_by_the_size_rounds_as_jit_does():
    assert_shared(compare(lambda x: x / len(x), rows(4, 3, 7, 11), tolerance=0), 4)


def test_python_that_reads_the_size():
    def f(x):
        return x * np.arange(len(x))[:, None], len(x), jnp.full(len(x), 2.0), x.shape[0] / 3

    assert_shared(compare(f, rows(4, 3, 16, 11)), 4)


def test_a_branch_on_the_size_is_compiled_exactly_and_reported(caplog):
    def f(x):
        return jnp.sin(x) if len(x) == 5 else jnp.cos(x)

    with caplog.at_level(logging.INFO, "mixedprec"):
        info = compare(f, rows(3, 4, 5, 6))
    assert (info.misses, info.padded_calls) == (3, 2)
    (reason,) = info.fallbacks
    assert reason.startswith(f"sin at {__file__}:{f.__code__.co_firstlineno + 1} ")
    assert reason in caplog.text and "padded to (16, 3)" in caplog.text


def test_a_value_that_only_one_size_changes():
    info = compare(lambda x: x * (2.0 if len(x) == 5 else 3.0), rows(3, 4, 5, 6, 4, 5))
    assert info.padded_calls == 5


def test_a_result_whose_structure_depends_on_the_size():
    assert compare(lambda x: {len(x): x}, rows(3, 4)).padded_calls == 0
    assert compare(lambda x: list(x), rows(3, 4)).padded_calls == 0


def test_a_function_that_refuses_large_sizes_gets_a_smaller_bucket():
    table = normal(40, 3)
    assert_shared(compare(lambda x: x + table[: len(x)], rows(20, 21, 30)), 3)


def test_an_axis_of_length_1_that_broadcasts():
    sizes = [(4, 4), (5, 5), (1, 5), (6, 6), (6, 1), (1, 1)]
    compare(jax.lax.add, [(normal(n), normal(m, seed=1)) for n, m in sizes])


def test_several_axes_at_once():
    def messages(nodes, senders, receivers):
        return jax.ops.segment_sum(nodes[senders], receivers, len(nodes)) / len(senders)

    def graph(nodes, edges):
        return normal(nodes, 2), *np.random.default_rng(0).integers(nodes, size=(2, edges))

    sizes = [(3, 9), (5, 5), (7, 12), (16, 2), (4, 16)]
    assert_shared(compare(messages, [graph(*size) for size in sizes]), 5)


def test_a_transformer_training_step():
    params, optimizer = (
        workloads.transformer_params(layers=1, width=16),
        optax.adamw(1e-2, eps=1e-3),
    )
    step = workloads.training_step(workloads.transformer_loss, optimizer)
    sizes = [(4, 8), (7, 5), (3, 11)]
    calls = [(params, optimizer.init(params), workloads.random_tokens(*size)) for size in sizes]
    assert_shared(compare(step, calls), 3)


def test_a_resnet_training_step():
    params, optimizer = workloads.resnet_params(blocks=1), optax.sgd(0.1, 0.9)
    step = workloads.training_step(workloads.resnet_loss, optimizer)
    calls = [(params, optimizer.init(params), normal(n, 8, 8, 3), np.arange(n)) for n in (4, 7, 3)]
    assert_shared(compare(step, calls), 3)


def test_a_contrastive_loss():
    def loss(x):
        logits = x @ jnp.tanh(x).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(x))).mean()

    assert_shared(compare(jax.value_and_grad(loss), rows(4, 7, 3)), 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "int8", "scaling": "TENSOR"},
        {"format": "int4", "scaling": "CHANNEL"},
        {"format": "mxfp4"},
        {"format": "nvfp4"},
        {"format": "float8_e5m2", "rounding": "STOCHASTIC"},
        {"format": "mxfp4", "rounding": "STOCHASTIC"},
    ],
    ids=str,
)
@pytest.mark.parametrize("axis", [0, 1])
def test_padding_changes_no_scale_and_no_noise(fields, axis):
    config = rule("OP_OUTPUTS", "negate", **fields)
    ours, exact = (mp.jit(jnp.negative, config=config, use_shortcut=on) for on in (True, False))
    for size in (3, 50, 5, 32, 33):
        x, key = np.moveaxis(normal(size, 40), 0, axis), jax.random.key(0)
        assert_same(ours(x, rounding_key=key), exact(x, rounding_key=key))
    assert ours.cache_info().padded_calls == 4, ours.cache_info().fallbacks


def test_effects_never_see_padding(capfd):
    def f(x):
        jax.lax.scan(
            lambda c, row: (jax.debug.print("row {}", row[0], ordered=True), None), None, x
        )
        jax.debug.print("total {}", x.sum(), ordered=True)

    shared, seen = mp.jit(f), []
    unshared = mp.jit(lambda x: jax.debug.callback(lambda x: seen.append(x.shape), x))
    for size in (1, 2, 3):
        shared(np.ones((size + 1, 1), np.float32))
        unshared(np.ones(size, np.float32))
    jax.effects_barrier()
    assert capfd.readouterr().out == "".join("row 1.0\n" * n + f"total {n}.0\n" for n in (2, 3, 4))
    assert shared.cache_info().padded_calls == 2 and seen == [(1,), (2,), (3,)]


def test_donation():
    f = mp.jit(lambda state, x: (state + x.sum(), -x), donate_argnums=(0, 1))
    state = jnp.zeros(2)
    for size in (3, 4, 5):
        old, x = state, jnp.ones(size)
        state, y = f(old, x)
        assert old.is_deleted() and x.is_deleted() and y.tolist() == [-1] * size
    assert state.tolist() == [12, 12] and f.cache_info().padded_calls == 2


def test_debug_nans_is_raised_by_real_values_alone():
    f = mp.jit(lambda x: x / x)
    with jax.debug_nans(True):
        for size in (3, 4, 5):
            assert f(np.ones(size, np.float32)).tolist() == [1] * size
        assert f.cache_info().padded_calls == 2
        with pytest.raises(FloatingPointError, match="div"):
            f(jnp.zeros(6))


def test_devices_and_shardings_are_kept():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    for place in (jax.devices()[2], jax.NamedSharding(mesh, jax.P("i"))):
        f = mp.jit(lambda x: x - x.mean())
        for (x,) in rows(4, 8, 12):
            placed = jax.device_put(x, place)
            assert f(placed).sharding.is_equivalent_to(placed.sharding, 2) and f(placed).committed
            assert_close(f(placed), x - x.mean())


def test_empty_batches():
    info = compare(lambda x: (x.sum(0), x.mean(0), x * 2), rows(0, 3, 0, 4))
    assert info.padded_calls == 2
    compare(lambda x: (x.sum(0), x * 2), rows(3, 4, 0))


def test_keys_and_weak_types_as_padded_arguments_and_results():
    def f(keys, weak):
        return jax.vmap(jax.random.split)(keys), weak * 2

    ours = mp.jit(f)
    for size in (3, 4, 5):
        args = jax.random.split(jax.random.key(0), size), jnp.full(size, 2.0)
        (keys, weak), (expected, _) = ours(*args), f(*args)
        assert (keys == expected).all() and weak.weak_type and weak.tolist() == [4] * size
    assert ours.cache_info().padded_calls == 2


def test_a_size_that_keeps_coming_gets_its_own_executable_at_the_same_call_in_every_run():
    def padded_calls():
        f = mp.jit(lambda x: jnp.tanh(x @ x.T).sum())
        for size in (3, *[130] * 2000):
            f(np.ones((size, 64), np.float32))
        assert f.cache_info().misses == 3
        return f.cache_info().padded_calls

    assert 10 < padded_calls() == padded_calls() < 2000


def test_a_large_batch_is_padded_by_at_most_a_quarter():
    traced = []

    def f(x):
        traced.append(len(x))
        return jnp.tanh(x * jnp.ones(2**17)).sum()

    jitted = mp.jit(f)
    for size in (2, 260):
        jitted(np.ones((size, 1), np.float32))
    assert jitted.cache_info().padded_calls == 1 and 260 <= traced[-1] <= 325


def test_capacity_bounds_the_records_of_sizes():
    def records():
        gc.collect()
        return sum(type(item).__name__ == "SizeRecord" for item in gc.get_objects())

    before, f = records(), mp.jit(jnp.negative, cache_capacity=2)
    for size in range(100, 200):
        f(np.ones(size, np.float32))
    assert records() - before == 32 and f.cache_info().misses == 2


def test_a_setting_that_changes_the_trace_reaches_padded_sizes():
    gain = jax.make_user_context(1.0)
    f = mp.jit(lambda x: x * gain.value)
    for value in (1.0, 2.0, 1.0, 2.0):
        with gain(value):
            for size in (3, 4, 5):
                assert f(np.ones(size, np.float32)).tolist() == [value] * size
    assert f.cache_info().misses == 4


def test_a_proved_size_still_composes_with_outer_transforms():
    f = mp.jit(lambda x: (x * x).sum())
    for (x,) in rows(3, 4):
        f(x)
    assert_close(jax.grad(f)(x), 2 * x)
    assert_close(jax.jit(lambda: f(x))(), (x * x).sum())


def test_threads_compile_a_bucket_once(compiles):
    f, barrier = mp.jit(jnp.sum), threading.Barrier(8)
    f(np.ones(2, np.float32))

    def work(size):
        barrier.wait()
        return float(f(np.ones(size, np.float32)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(3, 11))) == list(range(3, 11))
    assert len(compiles) == 2


def test_a_ref_argument_is_updated_by_real_rows_alone():
    @mp.jit
    def count(total, x):
        total[...] += (x + 1).sum(0)

    total = jax.new_ref(jnp.zeros(3))
    for size in (3, 5, 6):
        count(total, np.ones((size, 3), np.float32))
    assert_same(total[...], np.full(3, 28))
    assert_shared(count.cache_info(), 3)


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
def test_padding_does_not_trip_the_transfer_guard(level):
    f, inputs = mp.jit(lambda x: x - x.mean(0)), [jnp.asarray(x) for (x,) in rows(3, 5, 6)]
    with jax.transfer_guard(level):
        results = [f(x) for x in inputs]
    assert_close(results, [x - np.mean(x, 0) for x in inputs])
    assert_shared(f.cache_info(), 3)


def test_a_closed_over_sharded_array_makes_the_call_sharded():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    table = jax.device_put(normal(16, 3), jax.NamedSharding(mesh, jax.P("i")))
    (reason,) = compare(lambda x: x + table[: len(x)], rows(4, 5, 6)).fallbacks
    assert "sharded" in reason


def test_use_shortcut_must_be_a_boolean():
    with pytest.raises(TypeError, match="True or False"):
        mp.jit(jnp.sin, use_shortcut="false")
