import itertools
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from mixedprec.formats import Format, Rounder, is_float, nearest_names

SIGNED = [n for n in dir(ml_dtypes) if n.startswith("float") and not n.endswith("fnu")]


@pytest.mark.parametrize("name", [*SIGNED, "bfloat16", "float16", "float32", "float64"])
def test_limits_are_those_of_the_dtype(name):
    format, info = Format(name.upper()), ml_dtypes.finfo(name)
    assert format == Format(np.dtype(name)) == Format(np.dtype(name).type)
    assert str(format) == name
    assert (format.bits, format.max) == (info.bits, float(info.max))
    assert format.smallest_normal == float(info.smallest_normal)
    assert format.smallest_subnormal == float(info.smallest_subnormal)


def test_bit_counts_give_the_named_format():
    assert Format(5, 10) == Format("e5m10") == Format(jnp.float16) == Format("fp16")
    assert Format(exponent_bits=8, mantissa_bits=10) == Format("tf32")
    assert Format(4, 3, inf=False) == Format("float8_e4m3fn") == Format("e4m3fn")
    assert Format(4, 3, bias=11, inf=False, negative_zero=False) == Format("float8_e4m3b11fnuz")
    assert hash(Format(2, 1, inf=False, nan=False)) == hash(Format("float4_e2m1fn"))
    assert (Format("int4").bits, Format("int4").max, Format("mxint8").max) == (4, 7, 127 / 64)


def test_every_format_round_trips_through_its_string():
    specials = [{}, {"inf": False}, {"inf": False, "nan": False}]
    specials.append({"inf": False, "negative_zero": False})
    formats = [Format(name) for name in ("int2", "int8", "mxint8", "mxfp4", "nvfp4")]
    formats += [
        Format(e, m, bias=bias, subnormals=subnormals, **special)
        for e, m, bias, subnormals, special in itertools.product(
            (2, 3, 4, 8), (0, 1, 2, 3), (None, -3, 0, 8), (True, False), specials
        )
    ]
    for format in formats:
        assert Format(str(format)) == format == pickle.loads(pickle.dumps(format))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("E4M3", "ambiguous.*float8_e4m3fn.*float8_e4m3 "),
        ("e2m1", "ambiguous.*float4_e2m1fn.*e2m1_ieee"),
        ("e2m3", "ambiguous.*float6_e2m3fn"),
        ("e3m2", "ambiguous.*float6_e3m2fn"),
        ("fp8", "ambiguous.*float8_e5m2"),
        ("bflaot16", "Did you mean bfloat16"),
        ("", "Unknown format"),
        ("e0m3", "1 to 11 exponent bits"),
        ("e5m99", "0 to 52 mantissa bits"),
        ("e1m0", "no number but zero"),
        ("e5m2_bias999999", "outside float64"),
        ("e5m2_nonan", "inf=False"),
    ],
)
def test_bad_names_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        Format(name)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Format(5), "both"),
        (lambda: Format(), "name or bit counts"),
        (lambda: Format("float16", bias=3), "complete format"),
        (lambda: Rounder.of("bf16", rounding="stocastic"), "mean 'stochastic'"),
        (lambda: Rounder.of("bf16", overflow="clip"), "saturate"),
        (lambda: Rounder.of("int8", scaling="chanel"), "mean 'channel'"),
        (lambda: Rounder.of("int8", scaling=True), "Unknown scaling"),
        (lambda: Rounder.of("int8", scaling=0), "at least one"),
        (lambda: Rounder.of("mxfp4", scaling="tensor"), "its own scale"),
        (lambda: Rounder.xla(0, 3), "at least 1"),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_storage_bits_count_scales():
    shape = (4, 40)
    assert Rounder.xla(5, 10).storage_bits(shape) == 160 * 16
    assert Rounder.of("int8", scaling="tensor").storage_bits(shape) == 160 * 8 + 32
    assert Rounder.of("int4", scaling="channel").storage_bits(shape, (0,)) == 160 * 4 + 40 * 32
    assert Rounder.of("mxfp4").storage_bits(shape) == 160 * 4 + 4 * 2 * 8
    assert Rounder.of("nvfp4").storage_bits(shape) == 160 * 4 + 4 * 3 * 8 + 32


def test_rounders_read_well():
    gradient = Rounder.of("e5m2", rounding="stochastic")
    rounder = Rounder.of("e4m3fn", scaling=16, gradient=gradient)
    assert str(rounder) == "float8_e4m3fn per block of 16 (gradient: float8_e5m2 stochastic)"
    assert rounder.needs_seed and rounder.is_scaled


def test_is_float():
    assert all(map(is_float, [jnp.bfloat16, jnp.float8_e5m2, np.dtype("complex64"), np.float64]))
    others = [jnp.int4, np.uint32, np.bool_, jax.dtypes.float0, jax.random.key(0).dtype]
    assert not any(map(is_float, others))


def test_nearest_names_ignore_case_and_always_suggest():
    assert nearest_names("DOTT", ["add", "Dot"]) == ["Dot"]
    assert nearest_names("zzz", ["add"]) == ["add"]
    assert nearest_names("dot", []) == []
