"""What the user asked for, and what that comes to on the hardware at hand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mixedprec.config import Config
from mixedprec.runtime.backend import Backend, device_for
from mixedprec.runtime.hardware import Hardware, Plan, choose_plan
from mixedprec.runtime.policy import ComputePrecision, Policy
from mixedprec.runtime.types import Type, TypeLike, as_type


class Settings(NamedTuple):
    """The settings from one source. A field is None where that source says nothing.

    A tuple, because JAX hashes and compares it on every call of a jitted function.
    """

    backend: Backend | None = None
    policy: Policy | None = None
    training_type: Type | None = None
    inference_type: Type | None = None

    @classmethod
    def of(
        cls,
        *,
        backend: Backend | str | None = None,
        policy: Policy | ComputePrecision | str | None = None,
        training_type: TypeLike | None = None,
        inference_type: TypeLike | None = None,
    ) -> "Settings":
        """Builds settings from members, names in any case, or dtypes."""
        return cls(
            None if backend is None else Backend(backend),
            None if policy is None else Policy(policy),  # type: ignore[arg-type]
            None if training_type is None else as_type(training_type),
            None if inference_type is None else as_type(inference_type),
        )

    @classmethod
    def from_config(cls, config: Config) -> "Settings":
        """The settings that a checked `Config` holds."""
        return cls.of(
            **{
                field.name: field.enum_type.values_by_number[value].name
                for field, value in config.ListFields()
                if field.name in cls._fields and field.enum_type is not None
            }
        )

    def over(self, other: "Settings") -> "Settings":
        """These settings, with `other`'s where they say nothing."""
        return Settings._make(b if a is None else a for a, b in zip(self, other, strict=True))

    @property
    def requests_autocast(self) -> bool:
        """Whether a policy or a type is set, and the policy is not DISABLED."""
        is_set = self.policy or self.training_type or self.inference_type
        return bool(is_set) and self.policy is not Policy.DISABLED


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """Settings made concrete: neither the backend nor a type is AUTO.

    Attributes:
        backend: CPU, CUDA or TPU.
        policy: The policy that the plans came from.
        training: How to run matmuls in training.
        inference: How to run matmuls in inference.
    """

    backend: Backend
    policy: Policy
    training: Plan
    inference: Plan

    @property
    def platform(self) -> str:
        """The JAX backend: "cpu", "cuda" or "tpu"."""
        return self.backend.platform

    @property
    def training_type(self) -> Type:
        """The type of matmul operands in training."""
        return self.training.type

    @property
    def inference_type(self) -> Type:
        """The type of matmul operands in inference."""
        return self.inference.type

    @property
    def training_dtype(self) -> np.dtype[Any]:
        """The JAX dtype of `training_type`."""
        return self.training.type.dtype

    @property
    def inference_dtype(self) -> np.dtype[Any]:
        """The JAX dtype of `inference_type`."""
        return self.inference.type.dtype


def resolve(settings: Settings, hardware: Hardware | None = None) -> Resolved:
    """Makes settings concrete.

    Args:
        settings: What the user asked for. What is unset counts as AUTO.
        hardware: The hardware to plan for. By default, the device that the settings select.

    Returns:
        The backend and the plans.

    Raises:
        RuntimeError: If the backend is missing.

    Example:
        >>> resolve(Settings(), Hardware(Backend.CUDA, (9, 0))).inference_type
        Type.BF16
    """
    hardware = hardware or Hardware.of(device_for(settings.backend))
    policy = settings.policy or Policy.AUTO
    training = inference = choose_plan(policy, hardware, settings.training_type or Type.AUTO)
    if settings.inference_type not in (None, Type.AUTO):
        inference = choose_plan(policy, hardware, settings.inference_type)
    return Resolved(backend=hardware.backend, policy=policy, training=training, inference=inference)
