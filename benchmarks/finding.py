"""`find_circuit` with its default options. Every figure is on pairs that did not choose the circuit."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
from harness import main, measure, race, ratio
from tasks import agreement, indirect_object, pairs_from_csv

import tl_circuits as tlc

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _figures(circuit: tlc.Circuit) -> str:
    names = ("agreement", "faithfulness", "kl_share", "complement", "control")
    return ", ".join([circuit.title, *(f"{name} {getattr(circuit, name):.2f}" for name in names)])


def _found(model: tlc.Model, clean: Any, corrupt: Any, answer: dict[str, Any], **options: Any) -> dict[str, Any]:
    """It says first whether the model can do the task at all."""
    baselines = tlc.patch(model, clean, corrupt, **answer, nodes="embed")
    circuit = tlc.find_circuit(model, clean, corrupt, **answer, **options)
    found = {"clean": round(baselines.clean, 2), "corrupt": round(baselines.corrupt, 2), "circuit": _figures(circuit)}
    return found | {"largest": circuit.top(14).drop(columns="standard_error").round(2).to_numpy().tolist()}


def given_pairs(options: Namespace) -> dict[str, Any]:
    """The task on which the method was tuned. It needs --pairs."""
    if options.pairs is None:
        return {"skipped": "give --pairs"}
    model, pairs = tlc.load("gpt2", device=options.device), pairs_from_csv(options.pairs, slice(128))
    traced, forward = race(lambda: tlc.trace(model, **pairs), lambda: model(pairs["clean"]), device=options.device)
    found = measure(lambda: tlc.find_circuit(model, **pairs), options.device)
    row = {"trace, in forward passes": ratio(traced, forward), "find_circuit, in forward passes": ratio(found, forward)}
    sized = {size: _figures(tlc.find_circuit(model, **pairs, size=size)) for size in (32, 324)}
    return row | {"default": _figures(found.value)} | sized


def subject_verb(name: str, options: Namespace, **parts: str) -> dict[str, Any]:
    return _found(tlc.load(name, device=options.device), *agreement(32), **parts)


def heads_by_span(options: Namespace) -> dict[str, Any]:
    task = indirect_object(32)
    return _found(tlc.load("gpt2", device=options.device), *task, parts="nodes", spans={"repeated name": -5})


def induction(options: Namespace) -> dict[str, Any]:
    model = tlc.load("code-2l", device=options.device)
    tokens = tlc.repeated_tokens(model, batch=64, length=8)
    with torch.no_grad():
        return _found(
            model, tokens[:, :-1], tlc.scrambled(model, tokens[:, :-1], slice(1, 9)), {"target": tokens[:, -1]}
        )


if __name__ == "__main__":
    models = {"gpt2": "gpt2", "pythia": "EleutherAI/pythia-70m", "smol": SMOL}
    cases = {f"subject_verb_{short}": partial(subject_verb, name) for short, name in models.items()}
    cases["neurons"] = partial(subject_verb, "gpt2", parts="neurons")
    main(cases | {case.__name__: case for case in (given_pairs, heads_by_span, induction)}, __doc__)
