"""Random nested programs equal the same programs rounded by hand, in NumPy."""

import random

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, cast, normal, rule
from jax import lax

import mixedprec as mp

# No multiply, which XLA may fuse with an add into an instruction that NumPy does not have.
OPS = {
    "add": (lax.add, np.add),
    "subtract": (lax.sub, np.subtract),
    "maximum": (lax.max, np.maximum),
    "minimum": (lax.min, np.minimum),
}
NESTS = ["scope", "scope", "jit", "scan", "while", "cond", "remat", "jvp", "vjp", "vmap"]
FORMATS = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float8_e5m2": ml_dtypes.float8_e5m2,
}


def generate(rng, depth):
    return [
        (rng.choice(NESTS), rng.choice("pqr"), generate(rng, depth - 1))
        if depth and rng.random() < 0.6
        else (rng.choice(list(OPS)), None, None)
        for _ in range(rng.randint(1, 3))
    ]


def in_jax(program, x, y):
    for kind, name, inner in program:

        def body(x, y, inner=inner):
            return in_jax(inner, x, y)

        if kind in OPS:
            x, y = y, OPS[kind][0](x, y)
        elif kind == "scan":
            x, y = lax.scan(lambda c, _, f=body: (f(*c), None), (x, y), length=2)[0]
        elif kind == "while":
            step = lambda s, f=body: (s[0] + 1, f(*s[1]))  # noqa: E731
            x, y = lax.while_loop(lambda s: s[0] < 2, step, (0, (x, y)))[1]
        elif kind == "cond":
            x, y = lax.cond(x.ravel()[0] == x.ravel()[0], body, lambda x, y: (x, y), x, y)
        elif kind == "vmap":
            x, y = (z[0] for z in jax.vmap(body)(x[None], y[None]))
        elif kind == "jvp":
            x, y = _custom_jvp(body)(x, y)
        elif kind == "vjp":
            x, y = _custom_vjp(body)(x, y)
        else:
            wrap = {"scope": jax.named_scope(name), "jit": jax.jit, "remat": jax.checkpoint}[kind]
            x, y = wrap(body)(x, y)
    return x, y


def _custom_jvp(body):
    f = jax.custom_jvp(lambda x, y: body(x, y))
    f.defjvp(lambda primals, tangents: (body(*primals), tangents))
    return f


def _custom_vjp(body):
    f = jax.custom_vjp(lambda x, y: body(x, y))
    f.defvjp(lambda x, y: (body(x, y), None), lambda _, cotangents: cotangents)
    return f


def by_hand(program, x, y, rules, path=""):
    for kind, name, inner in program:
        if kind not in OPS:
            for _ in range(2 if kind in ("scan", "while") else 1):
                x, y = by_hand(inner, x, y, rules, path + f"{name}/" * (kind == "scope"))
            continue
        chosen = [(at, FORMATS[f]) for at, ops, part, f in rules if kind in ops and part in path]
        a, b = x, y
        for dtype in (dtype for at, dtype in chosen if at == "OP_INPUTS"):
            a, b = cast(a, dtype), cast(b, dtype)
        x, y = y, OPS[kind][1](a, b)
        for dtype in (dtype for at, dtype in chosen[::-1] if at == "OP_OUTPUTS"):
            y = cast(y, dtype)
    return x, y


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    rng = random.Random(seed)
    program = generate(rng, 3)
    rules = [
        (
            rng.choice(["OP_INPUTS", "OP_OUTPUTS"]),
            rng.sample(list(OPS), 3),
            rng.choice(["", "", "p/", "q/", "p/r/"]),
            rng.choice(list(FORMATS)),
        )
        for _ in range(3)
    ]
    config = [rule(at, " ".join(ops), part, f, optional=True) for at, ops, part, f in rules]
    x, y = normal(16, seed=seed), normal(16, seed=seed + 100)
    rounded = mp.reduce_precision(lambda x, y: in_jax(program, x, y), config)
    expected = by_hand(program, x, y, rules)
    assert_same(jax.jit(rounded)(x, y), expected)
    assert_same(jax.jit(lambda x, y: jax.vjp(rounded, jnp.asarray(x), y)[0])(x, y), expected)
