"""References that share no code with the package."""

import jax
import ml_dtypes
import numpy as np
import pytest

import mixedprec as mp


def rule(location="OP_OUTPUTS", opcodes="", names="", format="bfloat16", **fields):
    return mp.HloReducePrecisionOptions(
        location=location,
        opcodes=opcodes.split(),
        opname_substrings_to_suffix=names.split(),
        format=format,
        **fields,
    )


def cast(x, dtype=ml_dtypes.bfloat16):
    """A real cast down and up again, in NumPy."""
    return np.asarray(x, np.float32).astype(dtype).astype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


def equations(jaxpr):
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def import_nnx():
    """Flax NNX, which lags behind the newest JAX at times."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
