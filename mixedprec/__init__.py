"""A precision compiler for JAX: see a function in fewer bits, run it so, and compile it once."""

from mixedprec.analysis.explain import explain
from mixedprec.analysis.profiling.profile import profile
from mixedprec.analysis.search.sweep import sweep
from mixedprec.analysis.search.tune import tune
from mixedprec.compiler.cache import CacheInfo
from mixedprec.compiler.jit import jit
from mixedprec.config import (
    CachingCompilerOptions,
    Config,
    ConfigError,
    HloReducePrecisionOptions,
    NoMatchError,
    load_config,
    save_config,
)
from mixedprec.formats import Format, round_to
from mixedprec.passes.autocast import autocast
from mixedprec.passes.reduce_precision import reduce_precision
from mixedprec.runtime import (
    Backend,
    ComputePrecision,
    Device,
    LossScale,
    Policy,
    Type,
    configuration,
    current_device,
    is_bf16_inference,
    is_bf16_training,
    is_cpu,
    is_gpu,
    to_cuda,
    to_cudnn,
    type_bytes,
    visit_type,
    visit_type_pair,
)

__all__ = [
    "Backend",
    "CacheInfo",
    "CachingCompilerOptions",
    "ComputePrecision",
    "Config",
    "ConfigError",
    "Device",
    "Format",
    "HloReducePrecisionOptions",
    "LossScale",
    "NoMatchError",
    "Policy",
    "Type",
    "autocast",
    "configuration",
    "current_device",
    "explain",
    "is_bf16_inference",
    "is_bf16_training",
    "is_cpu",
    "is_gpu",
    "jit",
    "load_config",
    "profile",
    "reduce_precision",
    "round_to",
    "save_config",
    "sweep",
    "to_cuda",
    "to_cudnn",
    "tune",
    "type_bytes",
    "visit_type",
    "visit_type_pair",
]
