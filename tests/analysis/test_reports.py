import io
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import normal
from matplotlib import pyplot

import mixedprec as mp
from mixedprec.analysis.progress import progress

NAME = "<b>$\\x$&"


def model(w, x):
    with jax.named_scope(NAME):
        return jnp.exp(x @ w)


ARGS = normal(8, 8), normal(4, 8)
REPORTS = {
    "profile": lambda: mp.profile(model, ARGS),
    "sweep": lambda: mp.sweep(model, ARGS, ["float32", "bfloat16", "mxfp4"]),
    "tune": lambda: mp.tune(model, ARGS, ["bfloat16", "mxfp4"], 0.1),
}


@pytest.mark.parametrize("name", REPORTS)
def test_text_html_and_picture(name):
    report = REPORTS[name]()
    assert NAME in str(report)
    assert "&lt;b&gt;$\\x$&amp;" in report._repr_html_() and "<b>" not in report._repr_html_()
    figure, picture = report.plot(), io.BytesIO()
    figure.savefig(picture, format="png")
    pyplot.close(figure)
    assert picture.getvalue().startswith(b"\x89PNG")


def test_ten_thousand_ops_print_on_a_screen():
    def long(x):
        for _ in range(10_000):
            x = x + 10
        return x

    report = mp.profile(long, (0.0,))
    assert len(report.rows) == 10_001 and len(str(report).splitlines()) < 50
    assert report.first_overflow.max == 65520


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with progress("sweep", "runs", 3) as bar:
        bar.refresh()
    assert ("sweep" in stream.getvalue()) == is_terminal
