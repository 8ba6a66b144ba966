"""Unscaled rounding against ml_dtypes, gfloat and exact rational arithmetic."""

import math
import random
from fractions import Fraction

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from mixedprec.formats import Format, Rounder, round_selected, round_to

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = [n for n in dir(ml_dtypes) if n.startswith("float") and not n.endswith("fnu")]
CASTS = ["float16", "bfloat16", *SMALL]
MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd"]
SPECIALS = [0.0, np.inf, np.nan]


def assert_same(actual, expected, inputs):
    actual, expected = (np.asarray(a).astype(np.float64) for a in (actual, expected))
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    wrong = ~(same | np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (inputs[wrong][:5], actual[wrong][:5], expected[wrong][:5])


def every_code(name):
    bits = ml_dtypes.finfo(name).bits
    return np.arange(2**bits).astype(f"uint{max(bits, 8)}").view(name)


def around(points, dtype):
    """The points and their neighbours in `dtype`, with both signs."""
    info = np.finfo(dtype)
    extremes = [info.max, info.smallest_normal, info.smallest_subnormal, *SPECIALS]
    points = np.concatenate([points, extremes]).astype(dtype)
    near = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0)])
    return np.concatenate([near, -near])


def ties_and_boundaries(name, dtype):
    values = np.unique(np.abs(every_code(name).astype(np.float64)))
    values = values[np.isfinite(values)]
    values = np.append(values, [2 * values[-1] - values[-2], 4 * values[-1]])
    return around(np.concatenate([values, (values[1:] + values[:-1]) / 2]), dtype)


def cast_once(x, name):
    """ml_dtypes casts float64 through float32. Rounding to odd first makes that harmless."""
    if x.dtype == np.float64:
        near = x.astype(np.float32)
        other = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(np.float32))
        x = np.where((near != x) & (near.view(np.uint32) % 2 == 0) & np.isfinite(x), other, near)
    return x.astype(np.float32).astype(name)


@pytest.mark.parametrize("name", CASTS)
def test_every_tie_and_boundary_matches_the_cast(name):
    for dtype in (np.float32, np.float64):
        x = ties_and_boundaries(name, dtype)
        with jax.enable_x64(dtype == np.float64):
            result = round_to(x, name)
            assert result.dtype == dtype
            assert_same(result, cast_once(x, name), x)
            assert_same(jax.jit(lambda x: round_to(x, name))(x), result, x)


@pytest.mark.parametrize(
    "source", ["float16", "bfloat16", *(n for n in SMALL if "float6" not in n)]
)
def test_every_value_of_a_narrow_type_matches_the_cast(source):
    x = every_code(source)
    results = jax.jit(lambda x: [round_to(x, name) for name in CASTS])(x)
    for name, result in zip(CASTS, results, strict=True):
        cast = cast_once(x, name).astype(np.float32)
        expected = cast.astype(source)
        # Where `source` lacks the format's largest value, the result is the next that both hold.
        shared = np.intersect1d(x.astype(np.float32), every_code(name).astype(np.float32))
        ceiling = shared[np.isfinite(shared)].max()
        if not Format(name).nan:
            expected = np.clip(cast, -ceiling, ceiling).astype(source)
        assert result.dtype == x.dtype
        assert_same(result, expected, x)


GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
GFLOAT_FORMATS = {
    "float16": gfloat.formats.format_info_binary16,
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}


@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_every_mode_matches_gfloat(name):
    x, info = ties_and_boundaries(name, np.float32), GFLOAT_FORMATS[name]
    x = x if info.num_nans else x[~np.isnan(x)]
    cases = [(mode, overflow) for mode in GFLOAT_MODES for overflow in (None, "saturate")]
    results = jax.jit(lambda x: [round_to(x, name, rounding=m, overflow=o) for m, o in cases])(x)
    for (mode, overflow), result in zip(cases, results, strict=True):
        saturate = bool(overflow) or not info.num_nans
        expected = gfloat.round_ndarray(info, x.astype(float), GFLOAT_MODES[mode], saturate)
        assert_same(result, expected, x)


def value_of_code(format, code):
    exponent, mantissa = divmod(code, 2**format.mantissa_bits)
    significand = Fraction(mantissa, 2**format.mantissa_bits) + (exponent > 0)
    return significand * Fraction(2) ** (max(exponent, 1) - format.bias)


def last_code(format):
    codes = 2 ** (format.exponent_bits + format.mantissa_bits)
    if format.inf:
        return codes - 2**format.mantissa_bits - 1
    return codes - 2 if format.nan and format.negative_zero else codes - 1


def round_exactly(x, format, mode, saturate):
    """Searches the format's codes for the two neighbours of `x`."""
    last, inward = last_code(format), mode in ("toward_zero", "odd", "up" if x < 0 else "down")
    low, high = 0, last + 1
    if math.isinf(x) or abs(x) >= value_of_code(format, high):
        code, inward = high, inward and not math.isinf(x)
    else:
        magnitude = Fraction(abs(x))
        while high - low > 1:
            middle = (low + high) // 2
            fits = value_of_code(format, middle) <= magnitude
            low, high = (middle, high) if fits else (low, middle)
        if not format.subnormals and low < 2**format.mantissa_bits:
            low, high = 0, 2**format.mantissa_bits
        below, above = (abs(value_of_code(format, code) - magnitude) for code in (low, high))
        rises = {
            "nearest_even": above < below or (above == below and low % 2 == 1),
            "nearest_away": above <= below,
            "odd": low % 2 == 0,
        }.get(mode, not inward)
        code = high if below and rises else low
    if code > last and format.nan and not (saturate or inward):
        return math.copysign(math.inf if format.inf else math.nan, x)
    value = float(value_of_code(format, min(code, last)))
    return math.copysign(value, x) if value or format.negative_zero else 0.0


def random_format(rng, info):
    """Its largest value fits the carrier. Its smallest is often a carrier subnormal."""
    e, m = rng.randint(2, 8), rng.choice([0, 0, 1, 2, 3, 7, info.nmant - 1, info.nmant])
    deep = -info.minexp + rng.randint(-3, 12)
    lowest, highest = 2**e - info.maxexp, 1075 - m
    bias = min(max(rng.choice([2 ** (e - 1) + rng.randint(-9, 9), deep]), lowest), highest)
    special = rng.choice([{}, {}, {"nan": True}, {"nan": False}, {"negative_zero": False}])
    format = Format(e, m, bias=bias, subnormals=rng.random() < 0.6, inf=not special, **special)
    return format if float(info.dtype.type(format.max)) == format.max else random_format(rng, info)


def points_of(format, rng, dtype):
    last, binade = last_code(format), 2**format.mantissa_bits
    codes = [0, 1, 2, binade - 1, binade, last - 1, last, rng.randint(0, last), binade + 3]
    pairs = [(value_of_code(format, c), value_of_code(format, c + 1)) for c in codes]
    points = [float(p) for a, b in pairs for p in (a, (a + b) / 2)] + [format.smallest_normal / 2]
    x = around(points, dtype)
    return np.where(np.isnan(x), 1, x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_formats_match_rational_arithmetic(mode, dtype):
    rng = random.Random(f"{mode} {dtype}")
    rounders = tuple(
        Rounder.of(random_format(rng, np.finfo(dtype)), rounding=mode, overflow=overflow)
        for overflow in [None, None, "saturate"] * 6
    )
    inputs = [points_of(rounder.format, rng, dtype) for rounder in rounders]
    with jax.enable_x64(dtype == np.float64):
        static = jax.jit(lambda xs: [r(x) for r, x in zip(rounders, xs, strict=True)])(inputs)
        for index, (rounder, x) in enumerate(zip(rounders, inputs, strict=True)):
            expected = [round_exactly(float(v), rounder.format, mode, rounder.overflow) for v in x]
            expected = np.array(expected).astype(dtype)
            assert_same(static[index], expected, x)
            assert_same(round_selected(x, rounders, index), expected, x)


@pytest.mark.parametrize("name", ["tf32", "float32", "float64", "e11m4", "e9m0", "e5m30", "e1m3"])
def test_formats_wider_than_the_input(name):
    format, rng = Format(name), np.random.default_rng(0)
    x = (rng.integers(0, 0x7F80_0000, 100) >> rng.choice([0, 0, 9, 20], 100)).astype(np.int32)
    x = np.append(
        around(x.view(np.float32), np.float32), np.float32([3 * 2.0**-140, 3 * 2.0**-141])
    )
    x = x[~np.isnan(x)]
    for mode in ("nearest_even", "odd"):
        expected = np.float32([round_exactly(float(v), format, mode, False) for v in x])
        inside = np.abs(x) < min(format.max, 2.0**126)
        assert_same(round_to(x[inside], name, rounding=mode), expected[inside], x[inside])


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_unscaled_integers_round_and_saturate(bits):
    x = around(np.arange(0, 130, 0.5), np.float32)
    for mode, reference in {"nearest_even": np.rint, "down": np.floor, "up": np.ceil}.items():
        expected = np.clip(reference(np.nan_to_num(x)), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        assert_same(round_to(x, f"int{bits}", rounding=mode), expected + 0.0, x)


def test_nan_payloads_are_kept():
    x = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FC01234]).view(np.float32)
    for name in ("bfloat16", "float8_e4m3fn", "e5m0", "mxfp4"):
        assert np.asarray(round_to(x, name)).tobytes() == x.tobytes()


def test_saturation_stays_inside_both_the_format_and_the_dtype():
    assert round_to(jnp.bfloat16(1e6), "float16", overflow="saturate") == 65280
    assert round_to(jnp.float16(65504), "bfloat16", overflow="saturate") == 65280


def test_reported_cases():
    assert jax.jit(lambda x: round_to(x + 2.0**-9, "bfloat16") - 1)(1.0) == 0
    assert round_to(1e-5, "float16") == np.float16(1e-5) == pytest.approx(1.001358e-5)
    assert round_to([300, 448], "float8_e4m3fn").tolist() == [288, 448]
    assert np.isnan(round_to(1000.0, "float8_e4m3fn"))
    assert round_to(1000.0, "float8_e4m3fn", overflow="saturate") == 448


def test_float64_inputs_are_rounded_once_without_x64():
    just_over_a_tie = 1 + 2.0**-8 + 2.0**-40
    for x in (just_over_a_tie, np.float64(just_over_a_tie), np.full(2, just_over_a_tie)):
        for result in (round_to(x, "bf16"), jax.jit(lambda x=x: round_to(x, "bf16"))()):
            assert result.dtype == np.float32
            assert np.all(result == 1 + 2.0**-7)
    assert np.asarray(round_to(1e-40, "bf16")) == np.float32(1e-40).astype(jnp.bfloat16)
    assert round_to(1e300, "bf16", rounding="toward_zero") == jnp.finfo(jnp.bfloat16).max


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2"])
def test_excess_precision_does_not_reach_the_kernel(name):
    # Rounding up shows whether the kernel saw 1, as it should, or a little more.
    rounded = jax.jit(lambda x: round_to(x.astype(name), "e5m1", rounding="up").astype(x.dtype))
    assert rounded(jnp.float32(1 + 2.0**-15)) == 1
