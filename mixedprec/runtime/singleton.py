"""`configuration`: the settings of the process, with overrides for one thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mixedprec.config import ConfigSource, load_config
from mixedprec.runtime.backend import Backend, backend_of, device_for
from mixedprec.runtime.policy import ComputePrecision, Policy
from mixedprec.runtime.settings import Resolved, Settings, resolve
from mixedprec.runtime.types import Type, TypeLike

_UNTOUCHED = Settings()

# User contexts are part of jit's cache key, so a change retraces what is already jitted.
# Overrides are kept apart from the process's values so that they hide only the fields they name.
_process = jax.make_user_context(_UNTOUCHED)
_thread = jax.make_user_context(_UNTOUCHED)
_float_types = jax.make_user_context(frozenset())  # Pairs of a JAX device and a dtype.
_lock = threading.Lock()


class Configuration:
    """The type of `mixedprec.configuration`. All instances share one state.

    Example:
        >>> with configuration.override(training_type="bf16"):
        ...     configuration.resolve().inference_dtype.name
        'bfloat16'
    """

    @property
    def settings(self) -> Settings:
        """What the user has set, as this thread sees it. Untouched fields are None."""
        thread: Settings = _thread.value
        process: Settings = _process.value
        return process if thread is _UNTOUCHED else thread.over(process)

    def set(
        self,
        config: ConfigSource | None = None,
        *,
        backend: Backend | str | None = None,
        policy: Policy | ComputePrecision | str | None = None,
        training_type: TypeLike | None = None,
        inference_type: TypeLike | None = None,
    ) -> None:
        """Changes settings for every thread. Those that are not given keep their values.

        Args:
            config: Anything that `load_config` takes. Its policy, backend and types are used,
                under the keywords; its rules and compiler options are for `mixedprec.jit`.
            backend: Where `mixedprec.jit` runs uncommitted inputs.
            policy: How types are chosen where none is given.
            training_type: The type of matmuls in training, whatever the hardware.
            inference_type: The same for inference. AUTO follows training.
        """
        given = _given(config, backend, policy, training_type, inference_type)
        with _lock:
            _process.set_global(given.over(_process.value))

    def load(self, config: ConfigSource) -> None:
        """Sets the policy, backend and types that a config holds. The same as `set(config)`."""
        self.set(config)

    @contextmanager
    def override(
        self,
        config: ConfigSource | None = None,
        *,
        backend: Backend | str | None = None,
        policy: Policy | ComputePrecision | str | None = None,
        training_type: TypeLike | None = None,
        inference_type: TypeLike | None = None,
    ) -> Iterator[None]:
        """Changes settings for this thread, inside a `with` block. Takes what `set` takes."""
        given = _given(config, backend, policy, training_type, inference_type)
        with _thread(given.over(_thread.value)):
            yield

    def reset(self) -> None:
        """Undoes `set` and `Device.set_default_float_type`. Open overrides stay in force."""
        with _lock:
            _process.set_global(_UNTOUCHED)
            _float_types.set_global(frozenset())

    def resolve(self) -> Resolved:
        """Returns the concrete backend and types, as a frozen value.

        Raises:
            RuntimeError: If the backend is missing.
        """
        return resolve(self.settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Settings._fields:
            raise AttributeError(f"Use mixedprec.configuration.set({name}={value!r}).")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        fields = (f"{k}={v!r}" for k, v in self.settings._asdict().items() if v is not None)
        return f"Configuration({', '.join(fields)})"


configuration = Configuration()


def _given(
    config: ConfigSource | None, backend: Any, policy: Any, training_type: Any, inference_type: Any
) -> Settings:
    keywords = Settings.of(
        backend=backend, policy=policy, training_type=training_type, inference_type=inference_type
    )
    if config is None:
        return keywords
    loaded = load_config(config)
    from_config = Settings.from_config(loaded)
    if from_config == _UNTOUCHED and loaded.ListFields():
        raise ValueError(
            "This config holds no policy, backend or type, so it would change nothing here. "
            "Rules and compiler options take effect through mixedprec.jit(config=...)."
        )
    return keywords.over(from_config)


def float_type_of(device: jax.Device) -> np.dtype[Any]:
    """The dtype that `Device`'s factories use on a device."""
    dtype: np.dtype[Any] = dict(_float_types.value).get(device, np.dtype(np.float32))
    return dtype


def set_float_type_of(device: jax.Device, dtype: np.dtype[Any]) -> None:
    """Sets the dtype that `Device`'s factories use on a device."""
    with _lock:
        _float_types.set_global(frozenset({**dict(_float_types.value), device: dtype}.items()))


def is_gpu() -> bool:
    """Returns whether this thread's settings select a CUDA device."""
    return backend_of(device_for(configuration.settings.backend)) is Backend.CUDA


def is_cpu() -> bool:
    """Returns whether this thread's settings select the CPU."""
    return backend_of(device_for(configuration.settings.backend)) is Backend.CPU


def is_bf16_training() -> bool:
    """Returns whether the training type resolves to BF16."""
    return configuration.resolve().training_type is Type.BF16


def is_bf16_inference() -> bool:
    """Returns whether the inference type resolves to BF16."""
    return configuration.resolve().inference_type is Type.BF16
