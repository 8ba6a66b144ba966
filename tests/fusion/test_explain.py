"""`explain` after fusion, and the names that post-fusion rules see."""

import jax
import jax.numpy as jnp
import pytest
from helpers import normal
from jax import lax

import mixedprec as mp

X = normal(40, 40)


def named(config, fun, *args):
    return {(row.name, row.phase) for row in mp.explain(fun, args, config).rows}


def test_fusions_their_contents_and_the_roundings():
    def f(a, b):
        with jax.named_scope("mix"):
            return jnp.abs(a + b) @ b

    config = ["FUSION_INPUTS_BY_CONTENT=8,7:add", "UNFUSED_OP_OUTPUTS=5,10:dot"]
    report = mp.explain(f, (X, jax.ShapeDtypeStruct((40, 40), "float32")), config)
    assert [(row.rule, row.name, row.value) for row in report.rows] == [
        (0, "mix/add", f"input 0 of {report.fusions[0].fusion}"),
        (0, "mix/add", f"input 1 of {report.fusions[0].fusion}"),
        (1, "mix/dot_general", "output 0"),
    ]
    assert all(row.shape == (40, 40) and __file__ in row.source for row in report.rows)
    (fusion,) = report.fusions
    assert fusion.contents == (("mix/add", "add"), ("mix/abs", "abs"))
    assert (fusion.input_rules, fusion.output_rules) == ((0,), ())
    assert fusion.fusion in str(report) and "add abs" in str(report)
    with pytest.raises(mp.NoMatchError, match="Names nearest to 'mux': mix"):
        mp.explain(f, (X, X), "UNFUSED_OP_OUTPUTS=5,10:dot;mux")


def test_names_and_phases_are_those_of_the_jaxpr_passes():
    @jax.checkpoint
    @jax.jit
    def layer(x, w):
        with jax.named_scope("body"):  # As XLA also names the inside of a loop.
            return jnp.tanh(jnp.einsum("ij,jk->ik", x, w))

    def loss(w, x):
        with jax.named_scope("stack"):
            x = lax.scan(lambda x, _: (layer(x, w), None), x, length=3)[0]
        with jax.named_scope("head"):
            return jnp.sin(layer(x, w)).sum()

    before = named("OP_OUTPUTS=8,7:dot", jax.grad(loss), X, X)
    assert before == {
        (f"{scope}/body/dot_general", phase)
        for scope in ("stack", "head")
        for phase in ("forward", "backward")
    }
    after = set()
    for location in ("UNFUSED_OP_OUTPUTS", "FUSION_OUTPUTS_BY_CONTENT"):
        rule = mp.load_config(f"{location}=8,7:dot")
        rule.hlo_reduce_precision_options[0].optional = True
        after |= named(rule, jax.grad(loss), X, X)
    assert after == before


def test_ops_whose_metadata_xla_drops_keep_their_names():
    def f(x):
        with jax.named_scope("running"):
            y = jnp.cumsum(x.ravel())
        with jax.named_scope("total"):
            return jnp.sin(y), x.max()

    names = {name for name, _ in named("UNFUSED_OP_OUTPUTS=8,7:reduce-window", f, X)}
    assert "running/cumsum" in names and names <= {"running/cumsum", "total/reduce_max"}


def test_under_a_policy():
    report = mp.explain(jnp.matmul, (X, X), "UNFUSED_OP_OUTPUTS=8,3:convert", dtype="bfloat16")
    assert any(getattr(row, "opcode", "") == "convert" for row in report.rows)
