"""How much attention each head pays to one kind of position.

A score is the attention on the positions of that kind, averaged over the queries that have one, so a
perfect head scores 1.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.activations.probes import run_or_probe
from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.inputs import Input
from tl_circuits.host.support import read
from tl_circuits.results.scores import Scores, head_axis

_TITLES = {
    "induction": "Induction score",
    "previous_token": "Previous-token score",
    "duplicate_token": "Duplicate-token score",
}

Wanted = Bool[Tensor, "batch destination source"]


def wanted_positions(batch: Batch, kind: str) -> Wanted:
    if kind == "previous_token":
        positions = torch.arange(batch.length, device=batch.tokens.device)
        return (positions[:, None] - positions == 1) & batch.real[..., None]
    earlier_copies = (batch.tokens[:, :, None] == batch.tokens[:, None]).tril(-1) & batch.real[..., None]
    return earlier_copies.roll(1, -1) if kind == "induction" else earlier_copies


def _attention_on(wanted: Wanted, pattern: Float[Tensor, "batch head destination source"]) -> Tensor:
    return pattern.where(wanted[:, None], 0).sum((0, 2, 3))


@analysis
def head_scores(model: Any, kind: str, input: Input | None = None, *, cache: Any = None, seed: int = 0) -> Scores:
    """Scores [layer, head], by default on `repeated_tokens(model, seed=seed)`.

    `kind` is `"previous_token"`, `"duplicate_token"` (earlier copies of the query's token) or
    `"induction"` (the positions just after those copies).
    """
    check_choice("kind", kind, _TITLES)
    view = read(model, "heads")
    view.heads.need_layers(1, "head_scores")
    names = [hook_name("pattern", layer) for layer in range(view.heads.n_layers)]
    run, totals, queries = run_or_probe(view, input, cache, seed=seed, min_length=2), [], []
    for piece in run.pieces(_TITLES[kind]):
        wanted = wanted_positions(piece.batch, kind)
        totals.append(torch.stack(piece.get(names, partial(_attention_on, wanted))))
        queries.append(wanted.any(-1).sum())
    if not (n_queries := torch.stack(queries).sum()):
        raise CircuitsError(f"No token repeats in this input, so it has no {kind} score. Leave the input out.")
    scores = torch.stack(totals).sum(0) / n_queries
    run.check_finite(scores)
    return Scores(
        title=_TITLES[kind],
        tensor=scores,
        notes=run.notes,
        conventions={"input": "repeated tokens", "seed": seed} if input is None else {},
        _axes=(head_axis(view.heads),),
        _unit="attention",
    )
