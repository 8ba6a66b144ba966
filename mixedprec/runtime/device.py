"""`Device`: a JAX device with a default float type and array factories."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mixedprec.runtime.backend import Backend, backend_of, device_for
from mixedprec.runtime.singleton import configuration, float_type_of, set_float_type_of
from mixedprec.runtime.types import Type, TypeLike, as_type

Shape: TypeAlias = int | Sequence[int]
DeviceLike: TypeAlias = "Device | jax.Device | Backend | str"


class _Cpu:
    """Finds the CPU when it is first asked for, so that importing starts no backend."""

    def __get__(self, instance: object, owner: type["Device"]) -> "Device":
        return owner(jax.local_devices(backend="cpu")[0])


@dataclass(frozen=True, init=False)
class Device:
    """A place to make arrays. Two `Device`s over the same JAX device are interchangeable.

    Every factory commits its array to the device, in `default_float_type`. With
    `requires_grad=True` it uses the master-weight type, which is never narrower than float32.

    Args:
        device: A `jax.Device`, or a `Backend` or its name for that backend's default device.

    Example:
        >>> Device.cpu.ones((2, 3)).dtype.name
        'float32'
    """

    jax_device: jax.Device
    cpu = _Cpu()  # With an annotation, the dataclass would read it at import.

    def __init__(self, device: DeviceLike) -> None:
        if isinstance(device, Device):
            device = device.jax_device
        elif not isinstance(device, jax.Device):
            device = device_for(Backend(device))
        object.__setattr__(self, "jax_device", device)

    @property
    def backend(self) -> Backend:
        """CPU, CUDA or TPU."""
        return backend_of(self.jax_device)

    @staticmethod
    def get_default() -> "Device":
        """Returns this thread's device: `change_default`'s, else the configured backend's."""
        return Device(device_for(configuration.settings.backend))

    @staticmethod
    @contextmanager
    def change_default(device: DeviceLike) -> Iterator["Device"]:
        """Makes a device this thread's default inside a `with` block, for `jnp` and `jit` too.

        Example:
            >>> with Device.change_default(Device.cpu):
            ...     Device.get_default() == Device.cpu
            True
        """
        chosen = Device(device)
        with jax.default_device(chosen.jax_device), configuration.override(backend=chosen.backend):
            yield chosen

    @property
    def default_float_type(self) -> np.dtype[Any]:
        """The dtype that the factories use: float32 until it is set."""
        return float_type_of(self.jax_device)

    def set_default_float_type(self, type: TypeLike) -> None:
        """Sets the dtype that the factories use on this device, for every thread.

        Args:
            type: A floating `Type`, its name, or a floating dtype.
        """
        set_float_type_of(self.jax_device, _float_dtype(type))

    def empty(self, shape: Shape, requires_grad: bool = False) -> jax.Array:
        """Returns an array whose contents are unspecified."""
        return jnp.empty(shape, self._dtype(requires_grad), device=self.jax_device)

    def zeros(self, shape: Shape, requires_grad: bool = False) -> jax.Array:
        """Returns an array of zeros."""
        return jnp.zeros(shape, self._dtype(requires_grad), device=self.jax_device)

    def ones(self, shape: Shape, requires_grad: bool = False) -> jax.Array:
        """Returns an array of ones."""
        return jnp.ones(shape, self._dtype(requires_grad), device=self.jax_device)

    def rand(self, shape: Shape, key: jax.Array, requires_grad: bool = False) -> jax.Array:
        """Returns values drawn uniformly from [0, 1) with a `jax.random` key."""
        if not isinstance(key, jax.Array | np.ndarray):
            raise TypeError("rand takes a shape, then a key: rand((2, 3), jax.random.key(0)).")
        key = jax.device_put(key, self.jax_device)
        return jax.random.uniform(key, _as_tuple(shape), self._dtype(requires_grad))

    def constant(
        self,
        value: ArrayLike | Sequence[Any],
        shape: Shape | None = None,
        requires_grad: bool = False,
    ) -> jax.Array:
        """Returns a number or an array of numbers, broadcast to `shape` if that is given."""
        array = jax.device_put(jnp.array(value, self._dtype(requires_grad)), self.jax_device)
        result: jax.Array = array if shape is None else jnp.broadcast_to(array, shape)
        return result

    def from_bytes_fp32(
        self, buffer: bytes | bytearray | memoryview, shape: Shape, requires_grad: bool = False
    ) -> jax.Array:
        """Returns a copy of little-endian float32 data in row-major order.

        Raises:
            ValueError: If the buffer's length is not that of `shape`.
        """
        shape, data = _as_tuple(shape), memoryview(buffer).tobytes()
        if any(size < 0 for size in shape):
            raise ValueError(f"A shape can't have a negative size, got {shape}.")
        if len(data) != (expected := 4 * math.prod(shape)):
            raise ValueError(
                f"Shape {shape} takes {expected} bytes of float32, but the buffer has {len(data)}."
            )
        return self.constant(np.frombuffer(data, "<f4").reshape(shape), None, requires_grad)

    def _dtype(self, requires_grad: bool) -> np.dtype[Any]:
        dtype = self.default_float_type
        if dtype == np.float64 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError("The default float type is float64, which needs jax_enable_x64.")
        return np.dtype(np.float32) if requires_grad and dtype.itemsize < 4 else dtype

    def __repr__(self) -> str:
        return f"Device({self.jax_device!r})"


def current_device() -> Device:
    """Returns the device on which `mixedprec.jit` runs this thread's uncommitted inputs."""
    return Device.get_default()


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    return tuple(map(operator.index, np.atleast_1d(np.asarray(shape, object))))


def _float_dtype(type: TypeLike) -> np.dtype[Any]:
    # NumPy would read None as float64.
    is_name = type is None or (isinstance(type, str) and type.strip().upper() in Type.__members__)
    try:
        dtype = as_type(type).dtype if is_name else np.dtype(type)
    except TypeError:
        dtype = as_type(type).dtype  # Takes any letter case, or raises with the choices.
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"The default float type must be a floating type, not {dtype.name}.")
    return dtype
