"""Policies, types, backends, the configuration singleton, devices and loss scaling."""

from mixedprec.runtime.backend import Backend, placement
from mixedprec.runtime.device import Device, current_device
from mixedprec.runtime.hardware import Hardware, Plan, choose_plan
from mixedprec.runtime.loss_scale import LossScale
from mixedprec.runtime.policy import ComputePrecision, Policy
from mixedprec.runtime.settings import Resolved, Settings, resolve
from mixedprec.runtime.singleton import (
    Configuration,
    configuration,
    is_bf16_inference,
    is_bf16_training,
    is_cpu,
    is_gpu,
)
from mixedprec.runtime.types import (
    Type,
    TypeInfo,
    TypeLike,
    to_cuda,
    to_cudnn,
    type_bytes,
    visit_type,
    visit_type_pair,
)

__all__ = [
    "Backend",
    "ComputePrecision",
    "Configuration",
    "Device",
    "Hardware",
    "LossScale",
    "Plan",
    "Policy",
    "Resolved",
    "Settings",
    "Type",
    "TypeInfo",
    "TypeLike",
    "choose_plan",
    "configuration",
    "current_device",
    "is_bf16_inference",
    "is_bf16_training",
    "is_cpu",
    "is_gpu",
    "placement",
    "resolve",
    "to_cuda",
    "to_cudnn",
    "type_bytes",
    "visit_type",
    "visit_type_pair",
]
