import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mixedprec.formats import Format, Rounder, round_to, seed_from_key

MX = {
    "mxfp8_e4m3": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxfp6_e2m3": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxint8": gfloat.formats.format_info_mxint8,
}
MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
SCALED = [
    Rounder.of("int8", scaling="tensor"),
    Rounder.of("float8_e4m3fn", scaling="channel"),
    Rounder.of("int4", scaling=8, rounding="stochastic"),
    Rounder.of("mxfp4"),
    Rounder.of("nvfp4"),
]
SEED = seed_from_key(jax.random.key(0))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", MX)
def test_microscaling_matches_gfloat_from_subnormals_to_the_largest_values(name):
    rng = np.random.default_rng(1)
    powers = np.array([-160, -140, -128, -127, -126, -125, -119, -112, -3, 0, 9, 126])[:, None]
    x = rng.integers(-511, 512, (len(powers), 32)) / 256 * 2.0 ** -rng.integers(0, 12, 32)
    x[:, :3] = [-511 / 256, 511 / 256, 0]
    x = (x * 2.0**powers).astype(np.float32)
    results = jax.jit(lambda x: {mode: round_to(x, name, rounding=mode) for mode in MODES})(x)
    for mode, result in results.items():
        expected = [
            gfloat.quantize_block(MX[name], row, gfloat.compute_scale_amax, MODES[mode])
            for row in x.astype(float)
        ]
        assert_array_equal(np.asarray(result).view(np.int32), np.float32(expected).view(np.int32))


def test_microscaling_clips_the_scale_of_float64():
    x = np.linspace(-1, 1, 32) * 2.0 ** np.array([[-300], [-130], [0], [135], [300]])
    expected = [gfloat.quantize_block(MX["mxfp8_e4m3"], r, gfloat.compute_scale_amax) for r in x]
    with jax.enable_x64(True):
        assert_array_equal(round_to(x, "mxfp8_e4m3"), expected)


def fake_quantize(x, name, axis):
    scale = np.abs(x).max(axis, keepdims=True) / np.float32(Format(name).max)
    levels = np.rint(x / scale) if "int" in name else (x / scale).astype(name).astype(np.float32)
    return levels * scale


@pytest.mark.parametrize("name", ["int8", "int2", "float8_e4m3fn", "float4_e2m1fn"])
def test_tensor_channel_and_block_scales_follow_the_usual_formula(name):
    x = normal(12, 5, 64).astype(ml_dtypes.bfloat16).astype(np.float32)  # Rich in ties.
    blocks = [fake_quantize(part, name, 0) for part in (x[:5], x[5:10], x[10:])]
    cases = [
        ("tensor", -1, fake_quantize(x, name, None)),
        ("channel", (0, 2), fake_quantize(x, name, (0, 2))),
        (5, 0, np.concatenate(blocks)),
    ]
    results = jax.jit(lambda x: [round_to(x, name, scaling=s, axis=a) for s, a, _ in cases])(x)
    for result, (_, _, expected) in zip(results, cases, strict=True):
        assert_allclose(result, expected, rtol=2.0**-23)  # We keep the peak exact; it does not.


def test_nvfp4_has_float8_block_scales_under_a_tensor_scale():
    x = normal(40, 16) * np.float32(2.0 ** np.linspace(-22, 0, 40))[:, None]
    tensor_scale = np.abs(x).max() / (448 * 6)
    scales = (np.abs(x).max(1, keepdims=True) / 6 / tensor_scale).astype(ml_dtypes.float8_e4m3fn)
    scales = np.maximum(scales.astype(np.float32), 2.0**-9) * tensor_scale
    expected = (x / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    assert_allclose(round_to(x.reshape(10, 64), "nvfp4").reshape(x.shape), expected, rtol=4e-7)


@pytest.mark.parametrize("rounder", SCALED, ids=str)
def test_zeros_non_finite_values_and_padding(rounder):
    x = normal(3, 37)
    x[0, 1] = x[1, 5] = x[2, 36] = 0
    clean = np.array(rounder(x, seed=SEED))
    assert_array_equal(rounder(np.zeros_like(x), seed=SEED), 0)
    assert_array_equal(rounder(np.pad(x, ((0, 2), (0, 27))), seed=SEED)[:3, :37], clean)
    for array in (x, clean):
        array[0, 1], array[1, 5], array[2, 36] = np.nan, np.inf, -np.inf
    assert_array_equal(rounder(x, seed=SEED), clean)


@pytest.mark.parametrize("name", ["int8", "bfloat16", "float64"])
def test_scales_neither_overflow_nor_underflow(name):
    x = np.float32([2 - 2.0**-23, -1.3, 0.7, 0.26])
    scaled = np.float32(x * 2.0 ** np.array([[0], [127], [-122]]))
    result = np.asarray(round_to(scaled, name, scaling="channel"), float)
    assert_allclose(result[0], x, atol=0.008)
    assert_array_equal(result, result[0] * 2.0 ** np.array([[0], [127], [-122]]))


def test_the_peak_survives_directed_rounding():
    x = normal(500, 4)
    result = round_to(x, "int8", scaling="channel", rounding="toward_zero")
    assert_array_equal(np.abs(result).max(1), np.abs(x).max(1))


def test_integers_in_range_are_kept():
    x = np.arange(-127, 128, dtype=np.float32)
    assert_array_equal(round_to(x, "int8", scaling="tensor"), x)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_inputs_get_the_float32_result_cast(dtype):
    x = normal(3, 37).astype(dtype)
    expected = np.asarray(SCALED[0](x.astype(np.float32))).astype(dtype).astype(np.float32)
    assert_array_equal(jax.jit(lambda x: SCALED[0](x).astype(np.float32))(x), expected)


def test_finite_values_stay_finite():
    assert round_to(jnp.float16([-65504]), "mxint8") == -65504
    assert round_to(jnp.float32([-3.4e38]), "mxint8") == -127 * 2.0**121


def test_without_contracted_axes_each_element_has_its_own_scale():
    x = normal(5)
    assert_array_equal(Rounder.of("int2", scaling="channel")(x, axes=()), x)
    assert_array_equal(Rounder.of("mxfp4")(x, axes=()), round_to(x[:, None], "mxfp4")[:, 0])
    assert round_to(jnp.float32(7), "mxfp4") == 6


def test_a_bad_axis_is_refused():
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        round_to(normal(2, 2), "mxfp4", axis=2)
