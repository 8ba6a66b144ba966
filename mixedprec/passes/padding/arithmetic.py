"""Padding rules for ops that compute: garbage is masked wherever elements meet."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mixedprec.ir.compat import Value
from mixedprec.ir.operands import contracted_axes
from mixedprec.passes.padding.layout import padded_along
from mixedprec.passes.padding.plan import Dims, Size
from mixedprec.passes.padding.step import Step, identity_of, positions, require, rule, varies

# How many trailing axes make up one matrix or vector. All the axes before them are batch axes.
_CORE_RANKS = {
    **dict.fromkeys("cholesky lu qr geqrf eigh svd".split(), 2),
    "lu_pivots_to_permutation": 1,
}


@rule(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p
    log2 logistic lt lt_to max min mul mulhi name ne neg nextafter not or polygamma population_count
    pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stage stop_gradient sub tan
    tanh xor zeta acospi asinpi atanpi atan2pi cospi sinpi tanpi exp2m1 log2p1 fma fmuladd
    one_minus_square polynomial threefry2x32 random_seed random_fold_in random_clone"""
)
def _elementwise(step: Step) -> list[Value]:
    for dims in filter(None, step.ins):
        for size, result in zip(dims, step.outs[0], strict=True):
            require(size in (result, Size(1)), "broadcasts an axis only because its length is 1")
    return step.bind()


@rule("div")
def _divide(step: Step) -> list[Value]:
    # XLA multiplies by the reciprocal of a constant, and the padded program must round alike.
    dividend, divisor = step.args
    was_constant = type(step.op.eqn.invars[1]) is core.Literal
    if was_constant and isinstance(divisor, jax.core.Tracer) and step.dtype().kind == "f":
        return [lax.mul(dividend, lax.div(lax.full_like(divisor, 1), divisor))]
    return _elementwise(step)


@rule("bitcast_convert_type random_wrap random_unwrap")
def _reinterpret(step: Step) -> list[Value]:
    shorter, longer = sorted([step.ins[0], step.outs[0]], key=len)
    require(not varies(longer[len(shorter) :]), "reads the bits of a padded axis as one value")
    return step.bind()


@rule("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin")
def _reduce(step: Step) -> list[Value]:
    # An arg-reduction gives the first of equal elements, and the padding comes last.
    return _masking(
        step, step.params["axes"], step.op.primitive.removeprefix("reduce_").removeprefix("arg")
    )


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _cumulative(step: Step) -> list[Value]:
    operation = step.op.primitive.removeprefix("cum").replace("logsumexp", "max")
    return _masking(step, [step.params["axis"]], operation)


def _masking(step: Step, axes: list[int], operation: str) -> list[Value]:
    if not varies(step.ins[0][axis] for axis in axes):
        return step.bind()
    return step.bind([step.masked(0, axes, identity_of(operation, step.dtype()))])


@rule("reduce")
def _custom_reduce(step: Step) -> list[Value]:
    reduced = [step.ins[0][axis] for axis in step.params["dimensions"]]
    require(not varies(reduced), "reduces a padded axis with a function of its own")
    return step.bind()


@rule("dot_general")
def _dot(step: Step) -> list[Value]:
    # Both sides, because 0 times NaN is NaN.
    return step.bind([step.masked(i, contracted_axes(step.op, i), 0) for i in (0, 1)])


@rule("conv_general_dilated")
def _convolve(step: Step) -> list[Value]:
    params, (lhs_dims, rhs_dims) = step.params, step.ins
    (_, _, *spatial), (_, features, *taps), (batch, *_) = params["dimension_numbers"]
    # Padding may add whole groups at the end, as under vmap, but not grow each group.
    for kind, each in (("feature", rhs_dims[features]), ("batch", step.outs[0][batch])):
        require(params[f"{kind}_group_count"] == 1 or not each.varies, "groups a padded axis")
    lhs, rhs = (step.masked(i, contracted_axes(step.op, i), 0) for i in (0, 1))
    lhs, padding, dilation = _windowed(step, lhs, lhs_dims, spatial, params["lhs_dilation"], 0)

    def convolve(lhs: Value, rhs: Value, **changes: Any) -> Value:
        return step.bind([lhs, rhs], padding=padding, lhs_dilation=dilation, **changes)[0]

    is_tap = step.is_real(rhs_dims, taps)
    if is_tap is None or not jnp.issubdtype(step.dtype(), jnp.inexact):
        return [convolve(lhs, rhs)]
    require(step.dtype().kind != "c", "slides a padded kernel over complex numbers")
    # A kernel's padding slides over real elements, and 0 times inf or NaN is NaN.
    careful = functools.partial(_convolve_non_finite, convolve, is_tap)
    return [lax.cond(jnp.isfinite(lhs).all(), convolve, careful, lhs, rhs)]


def _convolve_non_finite(
    convolve: Callable[..., Value], is_tap: Value, lhs: Value, rhs: Value
) -> Value:
    """Convolve the finite elements, and count the infs and NaNs that the real taps meet."""

    def count(lhs: Value, rhs: Value) -> Value:
        wide = lhs.astype(np.float32), rhs.astype(np.float32)
        return convolve(*wide, preferred_element_type=None, precision=None)

    is_finite = jnp.isfinite(lhs)
    signs = lax.select(jnp.isinf(lhs), lax.sign(lhs), lax.full_like(lhs, 0))
    result = convolve(lax.select(is_finite, lhs, signs), rhs)
    met, net = count(~is_finite, is_tap), count(signs, lax.sign(rhs))
    # They sum to an infinity only if all are infinities of one sign.
    total = jnp.where(lax.abs(net) == met, net * np.inf, np.nan).astype(result.dtype)
    return lax.select(met > 0.5, result + total, result)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(step: Step) -> list[Value]:
    identity = identity_of(step.op.primitive[-3:], step.dtype())
    x = step.masked(0, _pooled_axes(step, step.ins[0]), identity)
    axes = list(range(len(step.ins[0])))
    x, padding, dilation = _windowed(
        step, x, step.ins[0], axes, step.params["base_dilation"], identity
    )
    return step.bind([x], padding=padding, base_dilation=dilation)


@rule("select_and_scatter_add")
def _pool_gradient(step: Step) -> list[Value]:
    dims = step.ins[1]
    axes = _pooled_axes(step, dims)
    operation = {"ge": "max", "le": "min"}[step.params["select_prim"].name]
    identity, everywhere = identity_of(operation, step.dtype(1)), list(range(len(dims)))
    operand = step.masked(1, axes, identity)
    operand, padding, _ = _windowed(step, operand, dims, everywhere, (1,) * len(dims), identity)
    (result,) = step.bind([step.masked(0, axes, 0), operand], padding=padding)
    for axis, before in enumerate(step.sized[::2]):
        if before.varies:  # Undo the shift that _windowed made.
            index = step.real(before) + positions(dims[axis].padded)
            result = jnp.take(result, index, axis, mode="fill", fill_value=0)
    return [result]


def _pooled_axes(step: Step, dims: Dims) -> list[int]:
    """The axes along which a window holds anything but the one element at its place."""
    params = step.params
    dilation = params.get("base_dilation", (1,) * len(dims))
    windows = zip(params["window_dimensions"], dilation, params["padding"], strict=True)
    return [
        axis
        for axis, window in enumerate(windows)
        if window != (1, 1, (0, 0)) or varies(step.sized[2 * axis : 2 * axis + 2])
    ]


def _windowed(
    step: Step, x: Value, dims: Dims, axes: list[int], dilations: tuple[int, ...], fill: Value
) -> tuple[Value, tuple[tuple[int, int], ...], tuple[int, ...]]:
    """Where the padding before an axis changes with the size ("SAME" with strides), pad it here."""
    padding, dilation = list(step.params["padding"]), list(dilations)
    for i, axis in enumerate(axes):
        if step.sized[2 * i].varies:
            length = (x.shape[axis] - 1) * dilation[i] + 1 + sum(padding[i])
            before, size = step.sized[2 * i], dims[axis]
            x = padded_along(step, x, axis, size, before, dilation[i], length, fill)
            padding[i], dilation[i] = (0, 0), 1
    return x, tuple(padding), tuple(dilation)


@rule("sort")
def _sort(step: Step) -> list[Value]:
    inside = step.is_real(step.ins[0], [step.params["dimension"]])
    if inside is None:
        return step.bind()
    is_ordered = step.params["is_stable"] or step.params["num_keys"] == len(step.args)
    require(is_ordered, "is unstable, and may order ties by the padded length")
    # A first key that sends the padding to the end.
    return step.bind([lax.bitwise_not(inside), *step.args], num_keys=step.params["num_keys"] + 1)[
        1:
    ]


@rule("top_k")
def _top_k(step: Step) -> list[Value]:
    axis, dtype = step.params["axis"], step.dtype()
    if not step.ins[0][axis].varies:
        return step.bind()
    require(step.params.get("is_stable", True), "may prefer the padding in a tie")
    lowest = identity_of("max", dtype)
    if jnp.issubdtype(dtype, np.floating):  # A negative NaN ranks below -inf.
        lowest = np.array(-1, f"i{dtype.itemsize}").view(dtype)
    return step.bind([step.masked(0, [axis], lowest)])


@rule(" ".join([*_CORE_RANKS, "fft"]))
def _batched(step: Step) -> list[Value]:
    rank = _CORE_RANKS.get(step.op.primitive) or len(step.params["fft_lengths"])
    require(not any(varies(dims[-rank:]) for dims in step.ins), "works along a padded axis")
    # Iterative routines may never converge on garbage.
    return step.bind([step.masked(position, None, 0) for position in range(len(step.args))])


@rule("triangular_solve")
def _solve(step: Step) -> list[Value]:
    # Each right-hand side is solved on its own, so there may be any number of them.
    require(not varies(step.ins[0][-2:]), "works along a padded axis")
    return step.bind()
