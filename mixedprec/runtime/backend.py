"""Backends, and the JAX device that each one stands for."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import jax

from mixedprec.runtime.choice import Choice


class Backend(Choice):
    """Where `mixedprec.jit` runs uncommitted inputs. AUTO is wherever JAX would.

    Example:
        >>> Backend("cuda").platform
        'cuda'
    """

    AUTO = "AUTO"
    CPU = "CPU"
    CUDA = "CUDA"
    TPU = "TPU"

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        return cls.CUDA if str(value).upper() == "GPU" else super()._missing_(value)

    @property
    def platform(self) -> str:
        """The name that `jax.devices` knows the backend by."""
        backend = backend_of(device_for(self)) if self is Backend.AUTO else self
        return backend.lower()


_INSTALL = {
    Backend.CPU: "Add cpu to JAX_PLATFORMS",
    Backend.CUDA: "Install JAX with CUDA support on a machine with an NVIDIA GPU",
    Backend.TPU: "Install jax[tpu] on a machine with a TPU",
}


def device_for(backend: Backend | None) -> jax.Device:
    """The thread's default JAX device if it is on `backend`, else that backend's first device.

    Raises:
        RuntimeError: If the backend is missing.
    """
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    if backend is None or backend is Backend.AUTO or chosen in _devices(backend):
        return chosen
    if not _devices(backend):
        available = ", ".join(other for other in _INSTALL if _devices(other))
        raise RuntimeError(
            f"The {backend} backend is not available; JAX found: {available}. "
            f"{_INSTALL[backend]}, or set the backend to AUTO."
        )
    return _devices(backend)[0]


def placement(backend: Backend | None) -> AbstractContextManager[Any]:
    """A context in which uncommitted arrays are computed on `backend`."""
    if backend is None or backend is Backend.AUTO:
        return nullcontext()
    context: AbstractContextManager[Any] = jax.default_device(device_for(backend))
    return context


def backend_of(device: jax.Device) -> Backend:
    """The backend that a JAX device belongs to."""
    # NVIDIA's and AMD's devices both call their platform "gpu".
    if device.platform in ("cpu", "tpu") or device in _devices(Backend.CUDA):
        return Backend(device.platform)
    raise RuntimeError(
        f"{device!r} is not a CPU, a CUDA GPU or a TPU, so no policy is defined for it. "
        "Set the backend to one of those."
    )


@cache
def _devices(backend: Backend) -> tuple[jax.Device, ...]:
    try:
        return tuple(jax.local_devices(backend=backend.platform))
    except RuntimeError:
        return ()
