"""What each policy means on each kind of hardware."""

from dataclasses import dataclass

import jax

from mixedprec.runtime.backend import Backend, backend_of
from mixedprec.runtime.policy import Policy
from mixedprec.runtime.types import Type

_FIRST_WITH_BF16 = (8, 0)
_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Hardware:
    """All that the choice of a type depends on.

    Attributes:
        backend: CPU, CUDA or TPU.
        compute_capability: For CUDA, (major, minor).
    """

    backend: Backend
    compute_capability: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, device: jax.Device) -> "Hardware":
        """Describes a JAX device."""
        backend = backend_of(device)
        if backend is not Backend.CUDA:
            return cls(backend)
        major, minor = map(int, device.compute_capability.split("."))
        return cls(backend, (major, minor))


@dataclass(frozen=True)
class Plan:
    """How to run matmuls, convolutions and attention.

    Attributes:
        type: The type of their operands; never AUTO. FP32 means that nothing changes.
        fp32_results: Whether their results, and so all activations, stay float32.
        small_matmul_type: If set, `type` is for large matmuls only, and this is for the rest.
    """

    type: Type
    fp32_results: bool = False
    small_matmul_type: Type | None = None


def choose_plan(policy: Policy, hardware: Hardware, type: Type = Type.AUTO) -> Plan:
    """The table of policies, as a pure function.

    Args:
        policy: The policy. DISABLED switches off an explicit type too.
        hardware: The device's description.
        type: Unless AUTO, the type to use whatever the hardware.

    Returns:
        The plan.

    Example:
        >>> choose_plan(Policy.PERFORMANCE, Hardware(Backend.CUDA, (7, 5))).type
        Type.FP16
    """
    if policy is Policy.DISABLED:
        return Plan(Type.FP32)
    fp32_results = policy is Policy.ACCURACY
    if type is not Type.AUTO:
        return Plan(type, fp32_results and type is not Type.FP32)
    if hardware.backend is Backend.CPU:
        return Plan(Type.FP32)
    if hardware.backend is Backend.CUDA:
        if hardware.compute_capability < _FIRST_WITH_BF16:
            return Plan(Type.FP16 if policy is Policy.PERFORMANCE else Type.FP32)
        if hardware.compute_capability >= _FIRST_WITH_FP8 and policy is Policy.PERFORMANCE:
            return Plan(Type.FP8, small_matmul_type=Type.BF16)
    return Plan(Type.BF16, fp32_results)
