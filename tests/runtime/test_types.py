import jax.numpy as jnp
import pytest

from mixedprec.runtime import (
    Backend,
    ComputePrecision,
    Policy,
    Type,
    to_cuda,
    to_cudnn,
    type_bytes,
    visit_type,
    visit_type_pair,
)


@pytest.mark.parametrize(
    ("name", "dtype", "size", "cudnn", "cuda"),
    [
        ("auto", jnp.float32, 4, 0, 0),
        ("fp32", jnp.float32, 4, 0, 0),
        ("Fp16", jnp.float16, 2, 2, 2),
        ("BF16", jnp.bfloat16, 2, 9, 14),
        ("int8", jnp.int8, 1, 3, 3),
        ("fp8", jnp.float8_e4m3fn, 1, 12, 28),
    ],
)
def test_types(name, dtype, size, cudnn, cuda):
    assert Type(name) is Type[name.upper()]
    for spelling in (name, Type(name), dtype, jnp.dtype(dtype).name.upper()):
        assert Type(spelling).dtype == dtype
        assert (type_bytes(spelling), to_cudnn(spelling), to_cuda(spelling)) == (size, cudnn, cuda)
    facts = visit_type(name, lambda info: (info.dtype, info.bytes, info.cudnn, info.cuda))
    assert facts == (dtype, size, cudnn, cuda)


def test_visitors_refuse_unsupported_types():
    supported = [Type.FP32, "bf16"]
    names = visit_type_pair("auto", "bf16", lambda a, b: (a.name, b.name), supported)
    assert names == ("FP32", "BF16")
    with pytest.raises(ValueError, match=r"FP8 is not supported.*BF16, FP32"):
        visit_type("fp8", pytest.fail, supported)
    for pair in (("fp32", "int8"), ("int8", "fp32")):
        with pytest.raises(ValueError, match="INT8 is not supported"):
            visit_type_pair(*pair, pytest.fail, supported)


@pytest.mark.parametrize(
    ("enum", "value", "message"),
    [
        (Policy, "perfomance", "Did you mean 'PERFORMANCE'"),
        (Backend, "cdua", "Did you mean 'CUDA'"),
        (Type, "bf61", "BF16"),
        (Type, jnp.float64, "The choices are AUTO, FP32"),
        (Type, None, "not a Type"),
    ],
)
def test_unknown_names(enum, value, message):
    with pytest.raises(ValueError, match=message):
        enum(value)


def test_compute_precision():
    precision = ComputePrecision()
    assert (str(precision), precision.is_enabled) == ("Precision Policy: Auto", True)
    for name in ("Disabled", "Performance", "Accuracy"):
        precision.policy = name.lower()
        assert Policy(precision) is precision.policy is Policy[name.upper()]
        assert str(precision) == f"Precision Policy: {name}"
        assert precision.is_enabled == (name != "Disabled")
    with pytest.raises(ValueError, match="not a Policy"):
        precision.policy = "fast"
    assert precision == ComputePrecision("accuracy")
