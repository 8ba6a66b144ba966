"""Only the executable that asked is changed, and no rule is ever dropped."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, cast, normal, rule
from jax.experimental.compilation_cache import compilation_cache

import mixedprec as mp
from mixedprec.passes.fusion import hook

A, B = normal(16), normal(16, seed=1)
BF16, FP16 = "FUSION_OUTPUTS_BY_CONTENT=8,7:add", "FUSION_OUTPUTS_BY_CONTENT=8,10:add"
EXACT = abs(A + B)
EXPECTED = {None: EXACT, BF16: cast(EXACT), FP16: cast(EXACT, np.float16)}


def f(a, b):
    return jnp.abs(a + b)


def run(config):
    return (mp.jit(f, config=config) if config else jax.jit(lambda a, b: f(a, b)))(A, B)


@pytest.fixture
def disk_hits(tmp_path):
    """Turns on the persistent cache. A list that grows at each hit."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before, hits = {name: getattr(jax.config, name) for name in settings}, []

    def listen(event, **_):
        if event.endswith("/cache_hits"):
            hits.append(event)

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    jax.monitoring.register_event_listener(listen)
    yield hits
    jax.monitoring.unregister_event_listener(listen)
    configure(before)


def test_functions_compiled_before_after_and_at_once():
    configs = [None, BF16, FP16] * 3
    with ThreadPoolExecutor(6) as pool:
        results = [*map(run, configs[:4]), *pool.map(run, configs)]
    assert_same(results, [EXPECTED[config] for config in configs[:4] + configs])
    assert_same(jax.jit(f)(A, B), EXACT)


def test_the_persistent_cache_keeps_rule_sets_apart(disk_hits):
    for expected_hits in (0, 3):
        for config, expected in EXPECTED.items():
            assert_same(run(config), expected)
        assert len(disk_hits) == expected_hits
        assert len(mp.explain(f, (A, B), BF16).rows) == 1
        with pytest.raises(mp.NoMatchError):
            run("FUSION_OUTPUTS_BY_CONTENT=8,7:multiply")


def test_the_persistent_cache_keeps_names_apart(disk_hits):
    def model(names, keep):
        def both(a, b):
            return [jax.named_scope(name)(f)(a, b) for name in names][keep]

        return mp.jit(both, config=BF16 + ";head")

    assert_same(model(["head", "body"], 0)(A, B), cast(EXACT))
    for other in (model(["body", "head"], 0), model(["head", "body"], 1)):
        with pytest.raises(mp.NoMatchError):
            other(A, B)


def test_lowered_programs_are_rounded_after_their_function_is_gone():
    lowered = mp.jit(f, config=BF16).lower(A, B)
    gc.collect()
    assert isinstance(lowered, jax.stages.Lowered) and "stablehlo.add" in lowered.as_text()
    assert_same(lowered.compile()(A, B), cast(EXACT))
    with pytest.raises(mp.NoMatchError, match="XLA fused the ops"):
        mp.jit(f, config="UNFUSED_OP_OUTPUTS=8,7:add").lower(A, B).compile()


@pytest.mark.parametrize(
    "outer", [jax.jit, jax.vmap, mp.jit, lambda g: jax.grad(lambda a, b: g(a, b).sum())]
)
def test_an_outer_transform_is_refused_even_after_a_call(outer):
    rounded = mp.jit(f, config=BF16)
    rounded(A, B)
    with pytest.raises(mp.ConfigError, match="outermost"):
        outer(rounded)(A, B)
    assert_same(rounded(A, B), cast(EXACT))


def test_disabled_jit_is_refused():
    with jax.disable_jit(), pytest.raises(mp.ConfigError, match="jax_disable_jit"):
        run(BF16)


def test_what_reduce_precision_cannot_express_is_refused():
    with pytest.raises(mp.ConfigError, match="exponent_bits and mantissa_bits alone"):
        mp.jit(f, config=rule("UNFUSED_OP_OUTPUTS", "add", format="float8_e4m3fn"))


def test_a_backend_that_never_calls_the_hook_is_refused(monkeypatch):
    run(BF16)
    monkeypatch.setattr(hook, "_is_called", lambda platform: False)
    with pytest.raises(mp.ConfigError, match="does not hand over its fused program"):
        run(BF16)


def test_an_optional_rule_may_select_nothing():
    optional = mp.HloReducePrecisionOptions(
        location="UNFUSED_OP_OUTPUTS", exponent_bits=8, mantissa_bits=7, opcodes=["dot"]
    )
    optional.optional = True
    assert_same(mp.jit(f, config=optional)(A, B), EXACT)


def test_each_size_is_compiled_exactly():
    rounded = mp.jit(f, config=BF16)
    for size in (9, 10, 11, 12, 9):
        assert_same(rounded(A[:size], B[:size]), cast(EXACT[:size]))
    info = rounded.cache_info()
    assert (info.misses, info.hits, info.padded_calls) == (4, 1, 0)


def test_static_arguments_methods_and_other_leaves():
    class Model:
        @mp.jit(config=BF16, static_argnames=("self", "sign"))
        def apply(self, a, extras, *, sign):
            return sign * f(a, extras["b"]), extras["label"]

    result, label = Model().apply(A, {"b": B, "label": "x"}, sign=-1)
    assert_same(result, -cast(EXACT))
    assert label == "x"
    jitted = jax.jit(lambda a, b, n: f(a, b)[:n], static_argnums=2)
    assert_same(mp.jit(jitted, config=BF16)(A, B, 3), cast(EXACT[:3]))


def test_importing_registers_nothing_and_starts_no_backend():
    # JAX refuses to change the device count once a backend runs, and registering starts one.
    code = "import mixedprec, jax; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)
