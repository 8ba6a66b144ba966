"""Runs the padding pass with the worst garbage in the padding of every array."""

import jax
import jax.numpy as jnp
import numpy as np

from mixedprec.ir.program import read_jaxpr
from mixedprec.passes.padding import Outline, Plan
from mixedprec.passes.padding.padding_pass import PaddingPass


def garbage(dtype):
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    return True if dtype == np.bool_ else 1


class PoisoningPass(PaddingPass):
    def apply(self, op, args):
        step = self._step(op, args)
        return [
            step.mask(x, dims, range(len(dims)), garbage(x.dtype))
            if isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jax.dtypes.extended)
            else x
            for x, dims in zip(super().apply(op, args), step.outs, strict=True)
        ]


def outline(fun, args):
    return Outline(read_jaxpr(jax.make_jaxpr(lambda *args: fun(*args))(*args), share=False))


def padded_results(fun, make_args, sizes, bucket):
    """For each size, its arguments and its results, all from one executable for the bucket."""
    big = make_args(*bucket)
    calls = [make_args(*size) for size in sizes]
    padded, reals = outline(fun, big), [outline(fun, args) for args in calls]
    plan = Plan(padded, reals, None)

    @jax.jit
    def run(binding, *args):
        context = list(binding.sizes), binding.values
        return PoisoningPass(plan=plan, context=context).run(padded.body, args)

    for args, real in zip(calls, reals, strict=True):
        wide = [
            np.pad(
                x,
                [(0, b - a) for a, b in zip(x.shape, y.shape, strict=True)],
                constant_values=garbage(x.dtype),
            )
            for x, y in zip(args, big, strict=True)
        ]
        results = run(plan.bind(real), *wide)
        shapes = [atom.aval.shape for atom in real.body.jaxpr.outvars]
        yield (
            args,
            [np.asarray(x)[tuple(map(slice, s))] for x, s in zip(results, shapes, strict=True)],
        )


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(a.dtype, jnp.inexact):
            scale = np.max(np.abs(b), initial=1.0, where=np.isfinite(b))
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(a, b)


def check(fun, make_args, sizes, bucket):
    for args, results in padded_results(fun, make_args, sizes, bucket):
        assert_close(results, jax.jit(fun)(*args))
