"""The manual's code blocks and the docstrings' examples run."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import mixedprec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)))
    runpy.run_path(str(script))


def test_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    modules = pkgutil.walk_packages(mixedprec.__path__, "mixedprec.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    accuracy = dict(re.findall(r"^(\w+) +([\d.]+)%", capsys.readouterr().out, re.M))
    assert float(accuracy["float32"]) > 95 > float(accuracy["mxfp4"])
