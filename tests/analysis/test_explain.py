import jax
import jax.numpy as jnp
import pytest
from helpers import rule

import mixedprec as mp


def model(params, x):
    with jax.named_scope("<b>dense"):
        y = x @ params["w"]
    first = jax.nn.relu(y)
    return jax.nn.relu(first)


ARGS = {"w": jax.ShapeDtypeStruct((3, 5), jnp.float32)}, jnp.ones((2, 3))


def line(offset):
    return f"{__file__}:{model.__code__.co_firstlineno + offset}"


def test_rows_name_each_rounding():
    config = [rule("OP_INPUTS", "dot"), rule(opcodes="parameter maximum")]
    rows = mp.explain(model, ARGS, config).rows
    assert [(r.rule, r.name, r.opcode, r.value, r.shape, r.source) for r in rows] == [
        (1, "parameter", "parameter", "params['w']", (3, 5), line(0)),
        (1, "parameter", "parameter", "x", (2, 3), line(0)),
        (0, "<b>dense/dot_general", "dot", "input 0", (2, 3), line(2)),
        (0, "<b>dense/dot_general", "dot", "input 1", (3, 5), line(2)),
        (1, "max", "maximum", "output 0", (2, 5), line(3)),
        (1, "max", "maximum", "output 0", (2, 5), line(4)),
    ]


def test_nothing_runs(compiles):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x)
        return x * 2

    assert len(mp.explain(f, (1.0,), rule(opcodes="multiply")).rows) == 1
    assert seen == compiles == []


def test_errors():
    with pytest.raises(mp.NoMatchError):
        mp.explain(model, ARGS, rule(opcodes="tanh"))
    with pytest.raises(TypeError, match=r"\(x,\)"):
        mp.explain(jnp.sin, jnp.ones(3), rule(opcodes="sine"))


def test_long_reports_are_cut_and_names_stay_text():
    def long(x):
        for _ in range(100):
            x = jax.named_scope("<b>")(jnp.sin)(x)
        return x

    report = mp.explain(long, (1.0,), rule(opcodes="sine"))
    assert len(str(report).splitlines()) < 50 and "60 more" in str(report)
    assert report.text(None).count("<b>/sin") == 100
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;/sin" in report._repr_html_()
