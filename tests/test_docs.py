"""The README, the manual and the notebooks are run, not just read."""

import inspect
import json
import re
from pathlib import Path

import pytest
from models import skip_if_offline

import tl_circuits as tlc

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PUBLISHED_EXAMPLE = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)  # These download GPT-2.


def pages_with(example):
    return [page for page in PAGES if example.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", pages_with(EXAMPLE), ids=lambda p: p.name)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(EXAMPLE.findall(page.read_text("utf-8"))), names)
    assert names["tlc"] is tlc


@pytest.mark.download
@pytest.mark.parametrize("page", pages_with(PUBLISHED_EXAMPLE), ids=lambda p: p.name)
def test_the_code_for_a_published_model_runs(page, tmp_path, monkeypatch):
    skip_if_offline("gpt2")
    monkeypatch.chdir(tmp_path)
    names = {"tlc": tlc}
    exec("\n".join(PUBLISHED_EXAMPLE.findall(page.read_text("utf-8"))), names)
    assert names["gpt2"].cfg.n_layers == 12


def test_the_api_page_has_every_public_name_and_option():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in tlc.__all__:
        value = getattr(tlc, name)
        assert f"`{name}" in page and (value.__doc__ or name == "Figure")  # That one is plotly's own class.
        if inspect.isfunction(value):
            documented = re.search(rf"^\| `{name}\((.*?)\)`", page, re.MULTILINE)[1]
            assert re.findall(r"(?:^|, )\**(\w+)", documented) == list(inspect.signature(value).parameters)


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    for page in PAGES:
        text = page.read_text("utf-8")
        assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)), page
        assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text)), page


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(p, id=p.stem, marks=[pytest.mark.download] * ("gpt2" in p.name))
        for p in sorted(ROOT.glob("demos/*.ipynb"))
    ],
)
def test_each_notebook_runs(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    assert not any(cell.get("outputs") for cell in json.loads(path.read_text("utf-8"))["cells"])
    if "gpt2" in path.name:
        skip_if_offline("gpt2")
    monkeypatch.setenv("DEMO_STEPS", "60")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=900)
    shown = [kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())]
    assert "application/vnd.plotly.v1+json" in shown
