"""The claims about induction heads."""

from collections.abc import Iterator

import pandas as pd
import torch

from tl_circuits.circuits.ablation import ablate_edge
from tl_circuits.core.heads import Head
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.paper.claims.finding import Measured, Verdict, untrained_like
from tl_circuits.paper.head_scores import head_scores
from tl_circuits.paper.in_context import copy_losses
from tl_circuits.paper.induction import induction_circuit
from tl_circuits.paper.plane import positivity_plane
from tl_circuits.passes.probes import repeated_tokens
from tl_circuits.results.findings import InductionCircuit

_NO_CIRCUIT = Measured("no circuit found", False)


def _best_score(model: Model, bar: float) -> Measured:
    best = float(head_scores(model, "induction").tensor.max())
    return Measured(f"best score {best:.2f}", best >= bar)


def _random_tokens(model: Model) -> Measured:
    """A model that only favours the tokens that it has seen does as well when they come back in reverse."""
    probe = repeated_tokens(model)
    first, second = copy_losses(model, probe)
    start_and_first = probe[:, : probe.shape[1] // 2 + 1]
    reversed_copy = start_and_first[:, 1:].flip(1)
    _, backwards = copy_losses(model, torch.cat([start_and_first, reversed_copy], dim=1))
    return Measured(
        f"loss {first:.2f} on the first copy, {second:.2f} on the second, and {backwards:.2f} if that is reversed",
        second < min(first, backwards) - 2,
    )


def _cutting_edges(model: Model, sources: list[Head], readers: list[Head]) -> Measured:
    """The share of the second copy's gain that is lost without each kind of edge."""
    probe = repeated_tokens(model)
    first, second = copy_losses(model, probe)
    if first <= second:
        return Measured("the second copy is no easier than the first", False)
    lost = {}
    for kind in ("Q", "K", "V"):
        with ablate_edge(model, sources, readers, kind):
            _, without = copy_losses(model, probe)
        lost[kind] = (without - second) / (first - second)
    return Measured(
        f"cutting K loses {lost['K']:.0%} of the gain, Q {lost['Q']:.0%}, V {lost['V']:.0%}",
        lost["K"] > 0.5 and max(lost["Q"], lost["V"]) < 0.25,
    )


def _k_composition(model: Model, circuit: InductionCircuit) -> tuple[Measured, Measured]:
    """With edges from the previous-token heads, and from the rest of their layer."""
    if not circuit.previous_token_heads:
        return _NO_CIRCUIT, _NO_CIRCUIT
    ours = _cutting_edges(model, circuit.previous_token_heads, circuit.heads)
    first_layer = [head for head in View(model).heads.all() if head.layer == 0]
    others = [head for head in first_layer if head not in circuit.previous_token_heads]
    if not others:
        return ours, Measured("there are none", False)
    return ours, _cutting_edges(model, others, circuit.heads)


def _in_corner(heads: pd.DataFrame) -> Measured:
    qk = heads["qk_positivity"].min(skipna=False)
    ov = heads["ov_positivity"].min(skipna=False)
    return Measured(f"{', '.join(heads['head'])}: lowest QK {qk:.2f}, OV {ov:.2f}", qk > 0.7 and ov > 0.7)


def _corner(model: Model, circuit: InductionCircuit) -> tuple[Measured, Measured]:
    """For the induction heads, and for the same heads before training."""
    if not circuit.previous_token_heads:
        return _NO_CIRCUIT, _NO_CIRCUIT
    heads = circuit.df.query("role == 'induction'")
    untrained = positivity_plane(untrained_like(model), circuit.previous_token_heads[0]).df
    return _in_corner(heads), _in_corner(untrained[untrained["head"].isin(heads["head"])])


def induction(one: Model, two: Model) -> Iterator[Verdict]:
    yield Verdict(
        claim="Induction appears with two layers, and not with one",
        paper="two layers only",
        bar="0.5 or more; the control must not reach 0.3",
        ours=_best_score(two, 0.5),
        control_name="one layer",
        control=_best_score(one, 0.3),
    )
    yield Verdict(
        claim="It works on random tokens",
        paper="it does",
        bar="the second copy is 2 nats easier than the first, and than a reversed one",
        ours=_random_tokens(two),
        control_name="one layer",
        control=_random_tokens(one),
    )
    circuit = induction_circuit(two)
    ours, control = _k_composition(two, circuit)
    yield Verdict(
        claim="It comes from K-composition with a previous-token head",
        paper="K-composition only",
        bar="the K edges cost over half the gain, and Q and V under a quarter",
        ours=ours,
        control_name="edges from layer 0's other heads",
        control=control,
    )
    ours, control = _corner(two, circuit)
    yield Verdict(
        claim="Its heads sit in the positive QK/OV corner",
        paper="all, at the extreme",
        bar="both above 0.7 for every head",
        ours=ours,
        control_name="untrained",
        control=control,
    )
