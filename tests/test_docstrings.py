"""Every public function explains itself in an editor, and its example runs."""

import doctest
import inspect
import re
from typing import Any

import pytest

import tl_circuits as tlc

FUNCTIONS = [name for name in tlc.__all__ if inspect.isfunction(getattr(tlc, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_explains_every_argument(name):
    function = getattr(tlc, name)
    explained = re.findall(r"^ +\**(\w+): \S", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= set(explained)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_editor_knows_the_model_the_options_and_the_result(name):
    signature = inspect.signature(getattr(tlc, name))
    for parameter in signature.parameters.values():
        if parameter.name == "model":
            assert parameter.annotation is tlc.Model
        assert parameter.annotation is not Any or parameter.kind is parameter.VAR_KEYWORD, parameter.name
        if isinstance(parameter.default, str) or parameter.name in ("kind", "dtype"):
            assert "Literal" in str(parameter.annotation), parameter.name
    returned = signature.return_annotation
    assert str(returned) != "typing.Any"
    if getattr(returned, "__module__", "").startswith("tl_circuits"):
        assert getattr(tlc, returned.__name__) is returned


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_runs_and_prints_what_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(tlc, name)), {}, name, None, None)
    assert any(f"tlc.{name}(" in step.source for step in example.examples)
    assert any(step.want for step in example.examples)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(optionflags=flags).run(example).failed == 0
