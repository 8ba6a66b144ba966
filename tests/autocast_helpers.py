"""What the autocast tests look at in a program."""

import jax
import numpy as np
from helpers import equations

MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def operand_types(fun, *args, primitives=MATMULS):
    """The dtypes of the first two operands of each matmul."""
    eqns = equations(jax.make_jaxpr(fun)(*args).jaxpr)
    found = [eqn for eqn in eqns if eqn.primitive.name in primitives]
    return [tuple(atom.aval.dtype.name for atom in eqn.invars[:2]) for eqn in found]


def error(actual, expected):
    """The largest relative error, in norm, over the leaves. Types must agree."""
    errors = []
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = np.asarray(a, np.complex128), np.asarray(b, np.complex128)
        errors.append(np.linalg.norm(a - b) / np.linalg.norm(b))
    return np.max(errors)
