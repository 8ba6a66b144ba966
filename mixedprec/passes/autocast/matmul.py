"""A narrow matmul whose derivatives, of any order and in either mode, are narrow too.

The matmul itself is ordinary lax ops. Its tangent is a primitive of ours, because scaling an
operand by its largest value is not linear and so JAX could not transpose it. Transposing that
primitive gives ordinary ops again, so it only ever runs under forward-mode differentiation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mixedprec.ir.compat import Value
from mixedprec.ir.custom_rules import ancestors
from mixedprec.ir.interpreter import Interpreter
from mixedprec.ir.operands import contracted_axes
from mixedprec.ir.program import Op, read_jaxpr
from mixedprec.passes.autocast.operands import cast, per_channel, per_tensor
from mixedprec.passes.autocast.tables import MATMULS
from mixedprec.passes.marks import Mark
from mixedprec.runtime import Type, is_cpu


def operand_dtypes(type: Type, gradient: int | None) -> list[Any]:
    """The dtypes of both operands. `gradient` is the position of the one that is a gradient."""
    dtypes = [type.dtype, type.dtype]
    if type is Type.FP8 and gradient is not None:
        dtypes[gradient] = jnp.dtype(jnp.float8_e5m2)
    return dtypes


class Product(NamedTuple):
    """A function that is linear in each of its first two arguments, and how to run it.

    Attributes:
        function: One matmul of float32 arrays, perhaps among ops that move data.
        type: The type of its operands.
        derivative_type: The same, for its derivatives.
        gradient: The position of the operand that is a gradient or a tangent, if any.
        result: The dtype of its result.
    """

    function: Callable[..., Value]
    type: Type
    derivative_type: Type
    gradient: int | None
    result: Any

    def trace(self, avals: Sequence[Any]) -> Any:
        return jax.make_jaxpr(self.function)(*map(_widened, avals[:2]), *avals[2:])

    def derivative(self, gradient: int, **changes: Any) -> "Product":
        return self._replace(type=self.derivative_type, gradient=gradient, **changes)


def _widened(aval: Any) -> Any:
    return aval.update(dtype=jnp.dtype(jnp.float32), weak_type=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Accumulating(Interpreter):
    """Runs a float32 product on narrow operands."""

    def apply(self, op: Op, args: list[Value]) -> list[Value]:
        if op.primitive not in MATMULS:
            return super().apply(op, args)
        if op.primitive == "dot_general" and args[0].dtype == jnp.bfloat16 and is_cpu():
            return _fenced_dot(op, *args)
        return op.bind(args, preferred_element_type=jnp.dtype(jnp.float32))


def _fenced_dot(op: Op, *operands: Value) -> list[Value]:
    """A bfloat16 dot that sums over the last axes, behind barriers.

    XLA's CPU backend folds transposes into such a dot, and then can't run the form that it made.
    """
    summed, batch = op.eqn.params["dimension_numbers"]
    fenced, last = [], []
    for x, gone, shared in zip(operands, summed, batch, strict=True):
        order = (*shared, *(a for a in range(x.ndim) if a not in (*shared, *gone)), *gone)
        # Bound even if it changes nothing, because it brings an axis of a later vmap to the front.
        fenced.append(lax.optimization_barrier(lax.transpose_p.bind(x, permutation=order)))
        last.append(tuple(range(x.ndim - len(gone), x.ndim)))
    numbers = tuple(last), (tuple(range(len(batch[0]))),) * 2
    total = op.bind(fenced, dimension_numbers=numbers, preferred_element_type=jnp.dtype("float32"))
    return list(lax.optimization_barrier(total))


def _evaluate(*args: Value, product: Product) -> Value:
    dtypes = operand_dtypes(product.type, product.gradient)
    operands, scales = zip(*map(per_tensor, args[:2], dtypes), strict=True)
    body = read_jaxpr(product.trace([jax.typeof(arg) for arg in args]))
    body = dataclasses.replace(body, ops=ancestors(body, body.jaxpr.outvars))
    with Mark.SCALED.on_new_ops(any(scale is not None for scale in scales)):
        (result,) = _Accumulating().run(body, [*operands, *args[2:]])
    for scale in scales:
        result = result if scale is None else result * scale
    return cast(result, product.result)


def _evaluate_int8(op: Op, *args: Value, product: Product) -> Value:
    summed = [contracted_axes(op, position) or () for position in (0, 1)]
    operands, scales = zip(*map(per_channel, args, summed), strict=True)
    with Mark.SCALED.on_new_ops():
        (total,) = op.bind(operands, preferred_element_type=jnp.dtype(jnp.int32))
    result = cast(total, jnp.float32)
    sharding = jax.typeof(result).sharding  # The op's `out_sharding` may not be its operands'.
    for scale, axes in zip(scales, _result_axes(op, summed), strict=True):
        order = sorted(range(len(axes)), key=axes.__getitem__)
        result *= lax.broadcast_in_dim(
            lax.transpose(scale, order),
            result.shape,
            sorted(axes),
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )
    return cast(result, product.result)


def _result_axes(op: Op, summed: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each operand, where the axes that are not summed over end up in the result."""
    numbers = op.eqn.params["dimension_numbers"]
    if op.primitive == "conv_general_dilated":
        return [[axis] for axis in numbers.out_spec[:2]]
    free = iter(range(len(numbers[1][0]), op.eqn.outvars[0].aval.ndim))
    return [
        [batch.index(a) if a in batch else next(free) for a in range(x.aval.ndim) if a not in gone]
        for x, batch, gone in zip(op.eqn.invars, numbers[1], summed, strict=True)
    ]


def _tangent(product: Product, args: Sequence[Value], dots: Sequence[Value | None]) -> Value:
    """The product rule. A dot is None where it is zero."""
    if product.derivative_type is Type.BF16:  # So the narrow copy is what the backward pass keeps.
        args = [cast(args[0], jnp.bfloat16), cast(args[1], jnp.bfloat16), *args[2:]]
    terms = [
        _product_p.bind(
            *args[:i], dot, *args[i + 1 :], product=product.derivative(i, result=jnp.float32)
        )
        for i, dot in enumerate(dots[:2])
        if dot is not None
    ]
    return cast(functools.reduce(lax.add, terms), product.result)


def _differentiable(product: Product, evaluate: Callable[..., Value] = _evaluate) -> Any:
    call = jax.custom_jvp(lambda *args: evaluate(*args, product=product))
    # Gives a result the product's derivative, for when the rule below is differentiated in turn.
    attach = jax.custom_jvp(lambda result, *args: result)

    def attached_jvp(args: Any, dots: Any) -> tuple[Value, Value]:
        dots = [None if type(dot) is SymbolicZero else dot for dot in dots[1:]]
        return attach(*args), _tangent(product, args[1:], dots)

    def jvp(args: Any, dots: Any) -> tuple[Value, Value]:
        # Outside any custom rule, so that a checkpoint policy that saves dots sees this one.
        result = evaluate(*lax.stop_gradient(args), product=product)
        return attached_jvp((result, *args), (None, *dots))

    call.defjvp(jvp, symbolic_zeros=True)
    attach.defjvp(attached_jvp, symbolic_zeros=True)
    return call


def narrow_matmul(op: Op, args: Sequence[Value], product: Product, linear: bool) -> Value:
    """Runs a matmul op narrow. `linear` says that JAX may have to transpose it."""
    if linear:
        return _product_p.bind(*args, product=product._replace(type=product.derivative_type))
    if product.type is Type.INT8:
        return _differentiable(product, functools.partial(_evaluate_int8, op))(*args)
    return _differentiable(product)(*args)


def _abstract_eval(*avals: Any, product: Product) -> Any:
    return product.trace(avals).out_avals[0].update(dtype=jnp.dtype(product.result))


def _jvp(args: Any, dots: Any, *, product: Product) -> tuple[Value, Value]:
    dots = [None if type(dot) is ad.Zero else dot for dot in dots]
    return _product_p.bind(*args, product=product), _tangent(product, args, dots)


def _transpose(cotangent: Value, *args: Value, product: Product) -> list[Value]:
    results = [None] * len(args)
    if type(cotangent) is ad.Zero:
        return results
    position = 0 if ad.is_undefined_primal(args[0]) else 1
    aval = args[position].aval
    if aval.sharding.spec.unreduced:  # No operand is, so JAX has given the type of its gradient.
        aval = aval.to_ct_aval()

    def transposed(cotangent: Value, *known: Value) -> Value:
        def linear(x: Value) -> Value:
            return product.function(*known[:position], x, *known[position:])

        # Not linear_transpose, which in jax 0.10 refuses the cotangent of an unreduced result.
        return jax.vjp(linear, ad.zeros_like_aval(_widened(aval)))[1](cotangent)[0]

    backward = product.derivative(0, function=transposed, result=aval.dtype)
    known = [*args[:position], *args[position + 1 :]]
    results[position] = _differentiable(backward)(cotangent, *known)
    return results


def _batch(args: Any, axes: Any, *, product: Product) -> tuple[Value, int]:
    mapped = product._replace(function=jax.vmap(product.function, tuple(axes)))
    return _product_p.bind(*args, product=mapped), 0


_product_p = core.Primitive("narrow_product")
_product_p.def_impl(_evaluate)
_product_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
mlir.register_lowering(_product_p, mlir.lower_fun(_evaluate, multiple_results=False))
