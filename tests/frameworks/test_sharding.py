"""Each feature on four devices, and on two processes, beside one device."""

import collections
import json
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded_step
from helpers import normal, rule
from jax import P, lax
from jax.sharding import AxisType
from sharded_step import SCALED, WEIGHTS, loss, scaled_step

import mixedprec as mp

X = normal(16, 32, seed=2)
STYLES = ["auto", "explicit", "shard_map"]


def sharded(style, fun):
    """A mesh, `fun` as a data-parallel program on it, and the sharded batch."""
    kind = AxisType.Auto if style == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    if style == "shard_map":
        local = fun
        fun = jax.shard_map(
            lambda w, x: lax.pmean(local(w, x), "data"), in_specs=(P(), P("data")), out_specs=P()
        )
    return mesh, fun, jax.device_put(X, jax.NamedSharding(mesh, P("data")))


def collectives(jitted, *args, **kwargs):
    """How many numbers each kind of collective returns."""
    text, found = jitted.lower(*args, **kwargs).compile().as_text(), collections.Counter()
    for types, kind in re.findall(r"= (.*?) (all-[a-z-]+|collective-\w+|reduce-scatter)\(", text):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            found[kind] += int(np.prod([int(n) for n in shape.split(",") if n]))
    return found


def assert_near(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


FEATURES = {
    "cache": lambda f: f,
    "rules": lambda f: mp.reduce_precision(f, "OP_INPUTS=float8_e4m3fn:dot"),
    "blocks": lambda f: mp.reduce_precision(f, "OP_INPUTS=mxfp6_e2m3:dot"),
    "autocast": lambda f: mp.autocast(f, dtype="bf16"),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("feature", FEATURES)
def test_results_equal_one_devices_and_no_collective_is_added(feature, style):
    def step(f):
        return mp.jit(jax.value_and_grad(FEATURES[feature](f)))

    expected = step(loss)(WEIGHTS, X)
    mesh, fun, x = sharded(style, loss)
    with jax.set_mesh(mesh):
        assert_near(step(fun)(WEIGHTS, x), expected, 1e-5)
        assert collectives(step(fun), WEIGHTS, x) == collectives(
            jax.jit(jax.value_and_grad(fun)), WEIGHTS, x
        )


@pytest.mark.parametrize("style", ["auto", "explicit"])
@pytest.mark.parametrize(
    "wrap", [lambda f: mp.reduce_precision(f, SCALED), lambda f: mp.autocast(f, dtype="fp8")]
)
def test_a_scale_adds_only_its_maximum(wrap, style):
    expected = mp.jit(wrap(loss))(WEIGHTS, X)
    mesh, fun, x = sharded(style, loss)
    with jax.set_mesh(mesh):
        assert_near(mp.jit(wrap(fun))(WEIGHTS, x), expected, 1e-5)
        assert collectives(mp.jit(wrap(fun)), WEIGHTS, x) == {"all-reduce": 1 + 2}


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_stochastic_rounding_draws_the_same_noise_on_any_number_of_devices(style):
    f = mp.jit(lambda x: x * 3, config=rule(opcodes="multiply", rounding="STOCHASTIC"))
    expected = f(X, rounding_key=jax.random.key(0))
    mesh, _, x = sharded(style, None)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(f(x, rounding_key=jax.random.key(0)), expected)
        assert not collectives(f, x, rounding_key=jax.random.key(0))


@pytest.mark.parametrize("style", STYLES)
def test_a_nan_on_one_shard_is_a_bad_step_on_all(style):
    mesh, fun, x = sharded(style, loss)
    step = mp.jit(lambda w, x: mp.LossScale().value_and_grad(fun)(w, x))
    expected = jax.jit(scaled_step)(WEIGHTS, X)
    with jax.set_mesh(mesh):
        assert_near(step(WEIGHTS, x), expected, 1e-5)
        _, _, finite = step(WEIGHTS, jax.device_put(np.where(X.max() == X, np.nan, X), x.sharding))
    assert not any(shard.data for shard in finite.addressable_shards)


def test_jit_takes_shardings_and_keeps_one_executable_for_each():
    rows = sharded("auto", None)[2].sharding
    f = mp.jit(jnp.exp, config="OP_OUTPUTS=8,7:exponential", out_shardings=rows)
    results = [f(x) for x in (X, jax.device_put(X, rows)) * 2]
    assert all(result.sharding == rows for result in results) and f.cache_info().misses == 2
    np.testing.assert_array_equal(results[0], results[1])


@pytest.mark.parametrize("style", STYLES)
def test_profile_equals_one_devices(style, checks):
    def summary(report):
        return {
            row.name: (row.min, row.max, row.overflow, row.underflow)
            for row in report.rows
            if row.opcode in ("dot", "tanh", "multiply")
        }

    expected = mp.profile(loss, (WEIGHTS, X))
    mesh, fun, x = sharded(style, loss)
    with jax.set_mesh(mesh):
        report = mp.profile(fun, (WEIGHTS, x))
    assert_near(summary(report), summary(expected), 1e-5)
    assert report.first_overflow.name == expected.first_overflow.name == "square"


@pytest.mark.parametrize("check_vma", [True, False])
def test_profile_of_shards_that_take_different_paths(check_vma):
    def local(x):
        grow = lambda x: lax.fori_loop(0, 4, lambda _, x: x * 100, x)  # noqa: E731
        return lax.cond(x[0] > 0, grow, jnp.negative, x)

    mesh = jax.make_mesh((4,), ("data",))
    f = jax.shard_map(local, mesh=mesh, out_specs=P("data"), check_vma=check_vma)
    x = jax.device_put(np.float32([1, -1, 100, -1]), jax.NamedSharding(mesh, P("data")))
    first = mp.profile(lambda x: lax.fori_loop(0, 1, lambda _, x: f(x), x), (x,)).first_overflow
    assert (first.name, first.iterations, first.overflow) == ("mul", (0, 1), 5 / 8)


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_a_statistic_moves_no_activation(style):
    from mixedprec.analysis.profiling.measure import HISTOGRAM_SAMPLE, measure

    x = jax.device_put(normal(512, 256), sharded(style, None)[2].sharding)
    np.testing.assert_array_equal(
        measure(x, mp.Format("bf16")), measure(np.asarray(x), mp.Format("bf16"))
    )
    assert sum(collectives(measure, x, mp.Format("bf16")).values()) < HISTOGRAM_SAMPLE + 64


def test_two_processes_agree_with_each_other_and_with_one_device():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # A proxy would carry the coordinator's traffic off this host.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, sharded_step.__file__, address, str(index)],
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )
        for index in range(2)
    ]
    try:
        first, second = (
            json.loads(p.communicate(timeout=240)[0].splitlines()[-1]) for p in processes
        )
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert first["rules cache"][:4] == [1, 4, 2, 2]
    for name, expected in sharded_step.results(jnp.asarray).items():
        if "cache" not in name:
            np.testing.assert_allclose(first[name], expected, rtol=1e-4)
