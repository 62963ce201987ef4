"""What was released keeps working: signatures, command-line flags, result members and columns.

`data/release.json` is the `surface()` of the release. The surface may grow, but nothing in it may go or change.
"""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import torch
import typer
from models import random_tokens
from test_results import ANALYSES, TEXT, small_model

import tl_circuits as tlc
from tl_circuits import cli

RELEASE = Path(__file__).parent / "data" / "release.json"
REQUIRED = "required"


def parameters(function):
    """Each parameter as `name:kind:default`."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        found.append(f"{parameter.name}:{parameter.kind.name}:{default}")
    return found


def members(value):
    """Each public attribute, with its parameters if it is a method."""
    kind = type(value)
    names = set(dir(kind)) | ({field.name for field in fields(value)} if is_dataclass(value) else set())
    protocols = {"__getitem__", "__bool__", "__len__", "__enter__", "__exit__", "_repr_html_"}
    public = sorted(name for name in names if not name.startswith("_") or name in protocols)
    return {
        name: parameters(getattr(kind, name)) if inspect.isfunction(getattr(kind, name, None)) else []
        for name in public
    }


def flags(command):
    return {"/".join(option.opts + option.secondary_opts): str(option.default) for option in command.params}


def face(result):
    return {
        "types": [kind.__name__ for kind in type(result).__mro__ if kind.__name__ in tlc.__all__],
        "members": members(result),
        "columns": list(result.df.columns),
        "top columns": list(result.top(1).columns),
        "conventions": list(result.conventions),
        "axes": result.tensor.ndim,
    }


def surface():
    model = small_model()
    tokens = random_tokens(model)
    text = torch.arange(1, 37).repeat(60)
    results = {name: analysis(model, tokens) for name, analysis in ANALYSES.items()}
    results["spectrum"] = tlc.ov_eigenvalues(model)
    results["logit terms"] = tlc.expand_logits(model, tokens)
    results["ablations"] = results["induction_circuit"].ablations
    results["reproduction"] = tlc.reproduce([small_model(n_layers=depth) for depth in range(3)], text)
    results["history"] = tlc.train(small_model(), TEXT, steps=2)
    objects = {
        "Head": tlc.Head(1, 2),
        "Corpus": tlc.read_corpus(["some text"], vocab_size=257),
        "Ablation": tlc.ablate(model, "L0H0"),
        "Report": tlc.report(small_model(n_layers=0)),
    }
    functions = {name: getattr(tlc, name) for name in tlc.__all__ if inspect.isfunction(getattr(tlc, name))}
    return {
        "names": list(tlc.__all__),
        "functions": {name: parameters(function) for name, function in functions.items()},
        "commands": {name: flags(command) for name, command in typer.main.get_command(cli._app).commands.items()},
        "objects": {name: members(value) for name, value in objects.items()},
        "results": {name: face(result) for name, result in results.items()},
    }


def call_breaks(released, current):
    """Why a call that fitted the released parameters might not fit the current ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(p.split(":", 2) for p in current)}
    for place, (name, kind, default) in enumerate(p.split(":", 2) for p in released):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind or (kind.startswith("POSITIONAL") and new_place != place):
            yield f"{name} has moved"
        if default not in (REQUIRED, new_default):
            yield f"{name} has another default"
    yield from (f"{name} is new and required" for name, (_, _, default) in now.items() if default == REQUIRED)


def breaks(released, current, where=""):
    if isinstance(released, dict):
        for key, value in released.items():
            yield from breaks(value, current[key], f"{where}/{key}") if key in current else [f"{where}/{key} is gone"]
    elif isinstance(released, list) and any(":" in item for item in released):
        yield from (f"{where}: {reason}" for reason in call_breaks(released, current))
    elif isinstance(released, list):
        if [item for item in current if item in released] != released:
            yield f"{where} was {released}, and is {current}"
    elif released != current:
        yield f"{where} was {released}, and is {current}"


def test_nothing_released_has_gone_or_changed():
    assert list(breaks(json.loads(RELEASE.read_text("utf-8")), surface())) == []
    assert issubclass(tlc.CircuitsError, ValueError) and tlc.Head(1, 2) == (1, 2)


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda model, kind=None, *, k=5, new=None: None, False),
        (lambda kind, model, *, k=5: None, True),
        (lambda model, kind, *, k=6: None, True),
        (lambda model, kind, *, top=5: None, True),
        (lambda model, kind, *, k=5, new: None, True),
        (lambda model, *, kind, k=5: None, True),
    ],
)
def test_the_pin_notices_a_changed_signature(later, broken):
    released = {"f": parameters(lambda model, kind, *, k=5: None)}
    assert bool(list(breaks(released, {"f": parameters(later)}))) == broken


def test_the_pin_notices_a_lost_column_or_flag():
    released = {"columns": ["head", "score"], "flags": {"--output/-o": "model"}}
    assert not list(breaks(released, {"columns": ["head", "new", "score"], "flags": released["flags"] | {"-x": "1"}}))
    assert len(list(breaks(released, {"columns": ["head"], "flags": {"--output": "model"}}))) == 2
