import functools
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cast, normal, rule

import mixedprec as mp

exact_jit = functools.partial(mp.jit, use_shortcut=False)


def ones(size, dtype=np.float32):
    return np.ones(size, dtype)


def live_executables():
    return len(jax.devices()[0].client.live_executables())


def counts(f):
    return tuple(f.cache_info()[:4])


@pytest.mark.parametrize("use_shortcut", [False, True])
@pytest.mark.parametrize("config", [None, rule(opcodes="sine")])
def test_eviction_frees_executables(config, use_shortcut):
    gc.collect()
    before = live_executables()
    f = mp.jit(jax.jit(jnp.sin), config=config, cache_capacity=4, use_shortcut=use_shortcut)
    for size in range(1, 41):
        f(ones((1,) * (size % 8) + (size**2,)))
    assert live_executables() - before == f.cache_info().size == 4
    assert f.cache_info().evictions == f.cache_info().misses - 4
    f.cache_clear()
    assert live_executables() == before and counts(f) == (0, 0, 0, 0)


def test_the_least_recently_used_goes_first():
    f = exact_jit(jnp.sin, cache_capacity=2)
    for size in (1, 2, *[1] * 50, 3, 1):
        f(ones(size))
    assert counts(f) == (51, 3, 1, 2)
    f(ones(2))
    assert counts(f) == (51, 4, 2, 2) and f.cache_info().compile_seconds > 0


def test_capacity_comes_from_the_keyword_then_the_config_then_the_default():
    options = mp.CachingCompilerOptions(cache_capacity=7)
    assert mp.jit(jnp.sin).cache_info().capacity == 64
    assert mp.jit(config=options)(jnp.sin).cache_info().capacity == 7
    assert mp.jit(jnp.sin, config=options, cache_capacity=3).cache_info().capacity == 3
    with pytest.raises(ValueError, match="at least 1"):
        mp.jit(jnp.sin, cache_capacity=0)


def test_each_device_counts_as_an_executable(compiles):
    f, inputs = exact_jit(jnp.negative), [jax.device_put(ones(2), d) for d in jax.devices()]
    for x in inputs:
        for _ in range(40):
            assert f(x).devices() == x.devices()
    assert counts(f) == (156, 4, 0, 4) and len(compiles) == 4


def test_a_miss_is_logged_with_its_cause(caplog):
    @exact_jit(static_argnames="mode")
    def f(params, x, mode="a"):
        return params["w"] * x

    def cause(*args, **kwargs):
        caplog.clear()
        with caplog.at_level(logging.INFO, "mixedprec"):
            f(*args, **kwargs)
        return caplog.text

    x = ones(2)
    assert "nothing is cached" in cause({"w": x}, x)
    assert cause({"w": x}, x) == ""
    assert "params['w'] changed dtype from float32 to float16" in cause({"w": ones(2, "f2")}, x)
    assert "x changed shape from (2,) to (1,)" in cause({"w": x}, ones(1))
    assert "params changed its pytree structure" in cause({"w": x, "b": x}, x)
    assert "mode is now given" in cause({"w": x}, x, mode="a")
    assert "mode changed from 'a' to 'b'" in cause({"w": x}, x, mode="b")
    with jax.default_matmul_precision("highest"):
        assert "jax_default_matmul_precision" in cause({"w": x}, x)


def test_a_changed_setting_is_never_served_stale():
    f = exact_jit(lambda x: x + jnp.arange(2.0))
    for _ in range(3):
        assert f(ones(2)).dtype == np.float32
        with jax.enable_x64(True):
            assert f(ones(2)).dtype == jax.jit(f.__wrapped__)(ones(2)).dtype
    assert counts(f) == (4, 2, 0, 2)

    gain = jax.make_user_context(1.0)
    g = exact_jit(lambda x: x * gain.value)
    assert g(1.0) == 1
    with gain(2.0):
        assert g(1.0) == 2
    jax.clear_caches()
    assert g(1.0) == 1


def test_equal_static_values_of_different_types_differ():
    f = exact_jit(lambda n: jnp.asarray(n), static_argnums=0)
    assert [f(n).dtype.kind for n in (1, 1.0, True, 1)] == ["i", "f", "b", "i"]
    with pytest.raises(ValueError, match="hashable"):
        f([1])


def test_threads_compile_a_signature_once(compiles):
    f, barrier = exact_jit(jnp.cumsum), threading.Barrier(8)

    def work(worker):
        barrier.wait()
        return [f(ones(size)).tolist()[-1] for size in (3, 4, 5) * 20]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[3, 4, 5] * 20] * 8
    assert len(compiles) == 3 and counts(f) == (477, 3, 0, 3)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_compile_leaves_the_cache_sound(error):
    failing = [True]

    @exact_jit
    def f(x):
        if x.size == 2 and failing:
            raise error
        return -x

    f(ones(1))
    with pytest.raises(error):
        f(ones(2))
    assert counts(f) == (0, 1, 0, 1)
    failing.clear()
    assert_same((f(ones(2)), f(ones(1))), (-ones(2), -ones(1)))


def test_jit_options_are_honoured():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    f = mp.jit(lambda x: -x, in_shardings=sharding, out_shardings=sharding, donate_argnums=0)
    for size in (4, 8, 12):
        x = jax.device_put(ones(size), sharding)
        assert f(x).sharding == sharding and x.is_deleted()
    with pytest.raises(TypeError, match="no_such_option"):
        mp.jit(jnp.sin, no_such_option=1)


def test_outer_transforms():
    x = normal(4)
    f = mp.jit(lambda x: x * 1.7, config=rule(opcodes="multiply"))
    expected = cast(x * np.float32(1.7))
    for _ in range(2):
        for g in (f, jax.jit(f), jax.vmap(f), lambda x: jax.vjp(f, x)[0], mp.jit(f)):
            assert_same(g(x), expected)
        assert jax.grad(f)(2.0) == np.float32(1.7)
        assert jax.eval_shape(f, x).shape == (4,)
    assert_same(jax.jit(lambda: f(x[:3]))(), expected[:3])


def test_leaves_that_are_no_arrays_go_in_and_come_out():
    f = mp.jit(lambda layer, x: (layer["act"](x), layer["name"]))
    for _ in range(2):
        assert f({"act": jnp.negative, "name": "a"}, 2.0) == (-2, "a")
        assert f({"act": jnp.square, "name": "b"}, 2.0) == (4, "b")
    assert counts(f) == (2, 2, 0, 2)


def test_debugging_modes():
    f = mp.jit(jnp.log)
    f(ones(2))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        f(-ones(2))
    with jax.disable_jit():
        assert mp.jit(lambda x: 1 if x > 0 else 2)(1.0) == 1
    with jax.checking_leaks():
        assert [f(ones(1))[0], f(ones(1))[0]] == [0, 0]


def test_lower_takes_abstract_arguments_and_caches_nothing():
    f = mp.jit(jnp.sin, config=rule(opcodes="sine"))
    compiled = f.lower(jax.ShapeDtypeStruct((2,), np.float32)).compile()
    assert_same(compiled(ones(2)), cast(np.sin(ones(2))))
    assert counts(f) == (0, 0, 0, 0)


def test_a_static_argument_that_an_outer_transform_traces_is_named():
    f = mp.jit(lambda x, rate: x * rate, static_argnums=1)
    with pytest.raises(TypeError, match=r"Argument 1 .* static there too"):
        jax.jit(f)(1.0, 0.5)


def test_guesses_by_shape_stay_right_and_keep_the_order_of_use():
    f = mp.jit(lambda x, scale: x * scale["by"], cache_capacity=3, use_shortcut=False)

    def call(size, dtype="float32", by=2.0):
        result = f(jnp.ones(size, dtype), {"by": by})
        assert (result.shape, result.dtype, result[0]) == ((size,), dtype, by)

    for by in (2.0, 3.0, 4.0):
        for size in (1, 2, 3):
            call(size, by=by)
    call(1)
    call(3, "float16")  # The same shape as a known entry. It evicts size 2.
    for size, dtype in [(1, "float32"), (3, "float32"), (3, "float16")] * 3:
        call(size, dtype)
    assert f.cache_info()[:3] == (16, 4, 1)


def test_static_arguments_carry_through_outer_transforms():
    rule = "OP_OUTPUTS=8,7:add"
    inner = mp.jit(lambda x, k: x + k if k > 0 else x, static_argnums=1)
    assert [row.name for row in mp.explain(inner, (1.0, 0.5), rule).rows] == ["add"]
    rounded = mp.reduce_precision(inner, rule)
    for outer in (rounded, mp.jit(rounded), mp.jit(inner, config=rule)):
        assert outer(1.0, 0.5 + 2**-9) == outer(1.0, k=0.5 + 2**-9) == 1.5


def test_jax_keeps_no_trace_of_its_own_functions_for_every_size(monkeypatch, compiles):
    monkeypatch.setattr("mixedprec.compiler.library_traces._TRACES_BETWEEN_PURGES", 8)
    f, users = mp.jit(lambda x: jnp.tanh(x).sum()), jax.jit(lambda x: jnp.tanh(x))
    users(np.ones(3))

    def jaxprs_after(sizes):
        for size in sizes:
            assert float(f(np.full(size, np.inf))) == size
        gc.collect()
        return sum(isinstance(x, jax.extend.core.Jaxpr) for x in gc.get_objects())

    before = jaxprs_after(range(100, 116))
    compiles.clear()
    assert jaxprs_after(range(116, 196)) - before < 20
    users(np.ones(3))
    assert float(f(np.full(100, np.inf))) == 100 and not compiles
