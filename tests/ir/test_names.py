import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import rule
from jax import lax

import mixedprec as mp
from mixedprec.ir.opcodes import CONTROL_FLOW, PRIMITIVE_OPCODES, XLA_OPCODES


@jax.custom_vjp
def attention(x):
    with jax.named_scope("attn"):
        return jnp.einsum("ij,jk->ik", x, x)


attention.defvjp(
    lambda x: (attention(x), x), lambda x, g: (jax.named_scope("attn")(jnp.dot)(g, x),)
)


def plain_attention(x):
    return attention.fun(x)


def scanned(f):
    return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0]


def gradient(f):
    return jax.grad(lambda x: jnp.sin(f(x)).sum())


WRAPPERS = {"none": lambda f: f, "jit": jax.jit, "remat": jax.checkpoint, "scan": scanned}
OUTER = {
    "none": lambda f: f,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "grad": gradient,
    "grad of grad": lambda f: gradient(gradient(f)),
}


@pytest.mark.parametrize("core", [attention, plain_attention], ids=["custom", "plain"])
@pytest.mark.parametrize("outer", OUTER)
@pytest.mark.parametrize("middle", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS)
def test_a_name_is_the_same_under_every_transform(core, outer, middle, inner):
    layer = jax.named_scope("layer1")(WRAPPERS[inner](core))
    encoder = jax.named_scope("encoder")(WRAPPERS[middle](layer))
    model = jax.named_scope("step")(OUTER[outer](encoder))
    rows = mp.explain(model, (jnp.ones((2, 2)),), rule(opcodes="dot")).rows
    assert {row.name for row in rows} == {"step/encoder/layer1/attn/dot_general"}
    assert {row.phase for row in rows} == {"forward", "backward" if "grad" in outer else "forward"}


def test_opcode_numbers_are_those_of_the_original_pass():
    table = (Path(__file__).parents[1] / "data/xla_pass/hlo_opcodes.tsv").read_text().split()
    assert dict(enumerate(XLA_OPCODES)) == dict(zip(map(int, table[::2]), table[1::2], strict=True))


def test_every_primitive_of_this_jax_has_an_opcode():
    """Fails when a JAX release adds a primitive: give it its opcode in ir/opcodes.py."""
    script = (
        "import gc, jax, jax.extend, jax.scipy.linalg, jax.scipy.special, jax.nn, jax.export;"
        "import jax.experimental.checkify, jax.ad_checkpoint, jax.custom_batching;"
        "print(*{p.name for p in gc.get_objects() if isinstance(p, jax.extend.core.Primitive)})"
    )
    # In a process of its own, where no other test has defined primitives.
    names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    not_on_arrays = {"new_box", "box_get", "box_set", "new_log", "log_extend", "log_read"}
    assert len(names) > 200
    assert names - PRIMITIVE_OPCODES.keys() - CONTROL_FLOW - not_on_arrays == set()


@pytest.mark.parametrize(
    "fun",
    [
        *(jnp.exp, jnp.expm1, jnp.log1p, jnp.tanh, jnp.cos, jnp.sin, lax.rsqrt, jnp.sqrt),
        *(jnp.negative, jnp.abs, jnp.floor, jnp.square, jnp.flip, jnp.transpose, jnp.ravel),
        lambda x: x**2,
        lambda x: x @ x,
        lambda x: lax.pow(x, x),
        lambda x: lax.rem(x, x),
        lambda x: lax.min(x, x),
        lambda x: lax.reduce_max(x, [0]),
        lambda x: lax.concatenate([x, x], 0),
    ],
)
def test_opcodes_agree_with_the_hlo_that_jax_emits(fun):
    x = jnp.ones((2, 3)) @ jnp.ones((3, 2))
    hlo = jax.jit(fun).lower(x).as_text("hlo")
    (row,) = [r for r in mp.explain(fun, (x,), rule(opcodes="all")).rows if r.name != "parameter"]
    assert f" {row.opcode}(" in hlo


def test_a_scope_that_numbers_a_layer_keeps_its_name():
    fun = jax.named_scope("layer=3")(jnp.sin)
    assert mp.explain(fun, (1.0,), rule(opcodes="sine")).rows[0].name == "layer=3/sin"


def rounded_names(fun, args, opcodes):
    return [row.name for row in mp.explain(fun, args, f"OP_OUTPUTS=8,7:{opcodes}").rows]


def test_ops_that_grad_moves_out_of_a_scan_keep_their_scopes():
    def loss(w, xs):
        @jax.named_scope("cell")
        def step(h, x):
            return jnp.tanh(h @ (w @ w) + x), None

        with jax.named_scope("rnn"):
            return jax.lax.scan(step, w, xs)[0].sum()

    def train(w, xs):
        return jax.grad(loss)(w @ w, xs)

    def recomputing(w, xs):
        return jax.grad(jax.checkpoint(loss))(w @ w, xs)

    args = jnp.ones((4, 4)), jnp.ones((3, 4, 4))
    for fun in (train, recomputing, mp.reduce_precision(train, "OP_OUTPUTS=8,7:tanh")):
        first, *others = rounded_names(fun, args, "dot")
        assert (first, set(others)) == ("w/dot_general", {"rnn/cell/dot_general"})


@pytest.mark.parametrize("path", ["mid", "a/b", "mid/mid"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_custom_jvp_in_a_call_does_not_double_its_scopes(path, sharded):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda dot, _, x: jnp.where(x > 0, dot * x, 0))
    body = sine
    for name in reversed(path.split("/")):
        body = jax.named_scope(name)(body)
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("i")
    call = (
        jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec) if sharded else jax.jit(body)
    )
    grad = jax.grad(jax.named_scope("top")(lambda x: call(x).sum()))
    names = rounded_names(grad, (jnp.ones(4),), "multiply,select")
    assert set(names) == {f"top/{path}/mul", f"top/{path}/select_n"}
