import struct
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mixedprec.runtime import Backend, Device, Type, configuration, current_device, placement


@pytest.fixture
def devices():
    return [Device(device) for device in jax.devices("cpu")]


def test_change_default_nests_unwinds_and_stays_in_its_thread(devices):
    configuration.set(backend="cpu")
    with Device.change_default(devices[1]):
        with pytest.raises(KeyError), Device.change_default(devices[2].jax_device):
            assert current_device() == devices[2]
            assert jnp.ones(2).devices() == {devices[2].jax_device}
            raise KeyError
        assert Device.get_default() == devices[1]
        with placement(configuration.settings.backend):
            assert jax.jit(jnp.sin)(1.0).devices() == {devices[1].jax_device}
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(Device.get_default).result() == Device.cpu
    assert Device.get_default() == Device.cpu == Device("CPU") == devices[0]
    assert Device.cpu.backend is Backend.CPU


def test_a_worker_sees_the_process_backend_and_change_default_beats_it():
    configuration.set(backend="cuda" if jax.default_backend() == "tpu" else "tpu")
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="not available"):
        pool.submit(Device.get_default).result()
    with Device.change_default(Device.cpu):
        assert current_device() == Device.cpu


@pytest.mark.parametrize(
    ("type", "requires_grad", "dtype"),
    [
        (Type.FP32, False, jnp.float32),
        ("bf16", False, jnp.bfloat16),
        ("fp8", False, jnp.float8_e4m3fn),
        (jnp.float16, True, jnp.float32),
        ("float64", True, jnp.float64),
    ],
)
def test_factories(devices, type, requires_grad, dtype):
    device, grad = devices[1], {"requires_grad": requires_grad}
    device.set_default_float_type(type)
    with jax.enable_x64(dtype == jnp.float64):
        arrays = [
            device.zeros(2, **grad),
            device.ones((2,), **grad),
            device.constant(1.5, [2], **grad),
            device.constant([1, 2], **grad),
            device.from_bytes_fp32(struct.pack("<2f", 0.5, -3), (2,), **grad),
            device.rand(2, jax.random.key(0), **grad),
            device.empty(2, **grad),
        ]
    for array in arrays:
        assert (array.shape, array.dtype, array.devices()) == ((2,), dtype, {device.jax_device})
        assert array.committed
    values = [np.asarray(array).astype(float).tolist() for array in arrays]
    assert values[:5] == [[0, 0], [1, 1], [1.5, 1.5], [1, 2], [0.5, -3]]
    assert all(0 <= value < 1 for value in values[5])
    assert Device.cpu.default_float_type == jnp.float32


def test_the_float_type_reaches_a_jitted_function():
    ones = jax.jit(lambda: Device.cpu.ones(2))
    assert ones().dtype == jnp.float32
    Device.cpu.set_default_float_type("fp16")
    assert ones().dtype == jnp.float16
    configuration.reset()
    assert ones().dtype == jnp.float32


def test_from_bytes_copies():
    buffer = bytearray(struct.pack("<f", 2))
    array = Device.cpu.from_bytes_fp32(buffer, ())
    buffer[:] = bytes(4)
    assert array == 2


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"takes 24 bytes.* has 23"):
        Device.cpu.from_bytes_fp32(bytes(23), (2, 3))
    with pytest.raises(ValueError, match="floating type, not int8"):
        Device.cpu.set_default_float_type(Type.INT8)
    with pytest.raises(TypeError, match="a shape, then a key"):
        Device.cpu.rand(jax.random.key(0), (2,))
    Device.cpu.set_default_float_type(np.float64)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        Device.cpu.zeros(2)


@pytest.mark.parametrize(("shape", "expected"), [(np.array([2, 1]), (2, 1)), (2, (2,)), ((), ())])
def test_forms_of_a_shape(shape, expected):
    assert Device.cpu.rand(shape, jax.random.key(0)).shape == expected
    assert Device.cpu.from_bytes_fp32(np.zeros(expected, "f").tobytes(), shape).shape == expected


def test_none_is_no_float_type():
    with pytest.raises(ValueError, match="None is not a Type"):
        Device.cpu.set_default_float_type(None)
