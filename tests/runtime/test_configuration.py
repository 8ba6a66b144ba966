import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

from mixedprec.config import Config
from mixedprec.runtime import (
    Backend,
    Policy,
    Settings,
    Type,
    configuration,
    is_bf16_inference,
    is_bf16_training,
    is_cpu,
    is_gpu,
)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_resolving_on_the_cpu():
    assert configuration.settings == Settings()
    configuration.set(backend="cpu")
    resolved = configuration.resolve()
    assert (resolved.backend, resolved.platform) == (Backend.CPU, "cpu")
    assert resolved.training_dtype == resolved.inference_dtype == jnp.float32
    assert (is_cpu(), is_gpu(), is_bf16_training(), is_bf16_inference()) == (
        True,
        False,
        False,
        False,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved.backend = Backend.TPU


def test_set_keeps_other_fields_and_a_bad_value_changes_nothing():
    configuration.set(training_type="bf16")
    configuration.set(inference_type=jnp.int8)
    with pytest.raises(ValueError, match="not a Policy"):
        configuration.set(training_type="fp16", policy="fast")
    assert configuration.settings == Settings(training_type=Type.BF16, inference_type=Type.INT8)
    assert (is_bf16_training(), is_bf16_inference()) == (True, False)
    configuration.reset()
    assert configuration.settings == Settings()


def test_set_reaches_other_threads_and_override_does_not():
    configuration.set(backend="cpu")
    with configuration.override(policy="accuracy"):
        assert in_a_thread(lambda: configuration.settings) == Settings(backend=Backend.CPU)
        in_a_thread(lambda: configuration.set(training_type="fp16", policy="disabled"))
        assert configuration.settings == Settings(Backend.CPU, Policy.ACCURACY, Type.FP16)
    assert configuration.settings.policy is Policy.DISABLED


def test_overrides_nest_and_unwind():
    with configuration.override(policy="auto", training_type="fp16"):
        with pytest.raises(KeyError), configuration.override(training_type="bf16"):
            assert configuration.settings == Settings(None, Policy.AUTO, Type.BF16)
            raise KeyError
        assert configuration.settings.training_type is Type.FP16
    assert configuration.settings == Settings()


def test_a_change_reaches_a_jitted_function():
    traces = []

    @jax.jit
    def cast(x):
        traces.append(None)
        return x.astype(configuration.resolve().training_dtype)

    configuration.set(backend="cpu")
    assert cast(1.0).dtype == jnp.float32
    configuration.set(training_type="bf16")
    assert cast(1.0).dtype == jnp.bfloat16
    for _ in range(2):
        with configuration.override(training_type="fp16"):
            assert cast(1.0).dtype == jnp.float16
    assert cast(1.0).dtype == jnp.bfloat16
    assert len(traces) == 3


def test_loading_a_config():
    configuration.load(Config(policy=Policy.DISABLED, backend="AUTO"))
    assert configuration.settings == Settings(Backend.AUTO, Policy.DISABLED)
    with configuration.override(Config(policy="AUTO", inference_type="FP8"), policy="accuracy"):
        assert configuration.settings == Settings(Backend.AUTO, Policy.ACCURACY, None, Type.FP8)
    with pytest.raises(ValueError, match=r"jit\(config="):
        configuration.set("fp8")


@pytest.mark.parametrize(
    ("field", "enum"), [("policy", Policy), ("backend", Backend), ("training_type", Type)]
)
def test_the_enums_agree_with_the_messages(field, enum):
    assert set(Config.DESCRIPTOR.fields_by_name[field].enum_type.values_by_name) == set(enum)


def test_only_a_policy_or_a_type_requests_autocast():
    assert not Settings.of(backend="cpu").requests_autocast
    assert not Settings.of(policy="disabled", training_type="bf16").requests_autocast
    assert Settings.of(policy="auto").requests_autocast
    assert Settings.of(inference_type="int8").requests_autocast


def test_a_missing_backend_is_a_clear_error():
    configuration.set(backend="cuda" if jax.default_backend() == "tpu" else "tpu")
    with pytest.raises(RuntimeError, match=r"backend is not available; JAX found: CPU.*AUTO"):
        configuration.resolve()


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import jax
before = dict(jax.config.values)
import mixedprec, mixedprec.runtime
mixedprec.runtime.configuration.set(backend="cpu", policy="auto")
assert before.items() <= dict(jax.config.values).items()
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
print(len(jax.devices("cpu")))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "3\n", result.stderr


def test_assigning_a_setting_is_refused():
    with pytest.raises(AttributeError, match=r"set\(policy='performance'\)"):
        configuration.policy = "performance"
