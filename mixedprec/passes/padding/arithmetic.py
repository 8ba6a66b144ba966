"""Padding rules for ops that compute: garbage is masked wherever elements meet."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mixedprec.ir.compat import Value
from mixedprec.ir.operands import contracted_axes
from mixedprec.passes.padding.layout import padded_along
from mixedprec.passes.padding.plan import Dims, Size
from mixedprec.passes.padding.step import Step, identity_of, require, rule, varies

# How many trailing axes make up one matrix or vector. All the axes before them are batch axes.
_CORE_RANKS = {
    **dict.fromkeys("cholesky triangular_solve lu qr geqrf eigh svd".split(), 2),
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
    (batch, features, *spatial), (outputs, *_), _ = params["dimension_numbers"]
    for groups, size in (("feature", lhs_dims[features]), ("batch", lhs_dims[batch])):
        split = varies([size, rhs_dims[outputs]])
        require(params[f"{groups}_group_count"] == 1 or not split, "groups a padded axis")
    lhs, rhs = (step.masked(i, contracted_axes(step.op, i), 0) for i in (0, 1))
    lhs, padding, dilation = _windowed(step, lhs, spatial, params["lhs_dilation"], 0)
    return step.bind([lhs, rhs], padding=padding, lhs_dilation=dilation)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(step: Step) -> list[Value]:
    identity = identity_of(step.op.primitive[-3:], step.dtype())
    x = step.masked(0, _pooled_axes(step, step.ins[0]), identity)
    axes = list(range(len(step.ins[0])))
    x, padding, dilation = _windowed(step, x, axes, step.params["base_dilation"], identity)
    return step.bind([x], padding=padding, base_dilation=dilation)


@rule("select_and_scatter_add")
def _pool_gradient(step: Step) -> list[Value]:
    require(not varies(step.sized[::2]), "shifts its windows with the size")
    axes = _pooled_axes(step, step.ins[1])
    operation = {"ge": "max", "le": "min"}[step.params["select_prim"].name]
    operand = step.masked(1, axes, identity_of(operation, step.dtype(1)))
    return step.bind([step.masked(0, axes, 0), operand])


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
    step: Step, x: Value, axes: list[int], dilations: tuple[int, ...], fill: Value
) -> tuple[Value, tuple[tuple[int, int], ...], tuple[int, ...]]:
    """Where the padding before an axis changes with the size ("SAME" with strides), pad it here."""
    padding, dilation = list(step.params["padding"]), list(dilations)
    for i, axis in enumerate(axes):
        if step.sized[2 * i].varies:
            length = (x.shape[axis] - 1) * dilation[i] + 1 + sum(padding[i])
            before, size = step.sized[2 * i], step.ins[0][axis]
            x = padded_along(step, x, axis, size, before, dilation[i], length, fill)
            padding[i], dilation[i] = (0, 0), 1
    return x, tuple(padding), tuple(dilation)


@rule("sort")
def _sort(step: Step) -> list[Value]:
    inside = step.is_real(step.ins[0], [step.params["dimension"]])
    if inside is None:
        return step.bind()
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
