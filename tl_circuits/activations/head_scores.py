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
from tl_circuits.activations.scored import chosen_mask, position_conventions
from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.positions import Positions
from tl_circuits.core.vocabulary import Token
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
def head_scores(
    model: Any,
    kind: str,
    input: Input | None = None,
    *,
    positions: Positions | None = None,
    start_token: Token | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Scores:
    """Scores [layer, head], by default on `repeated_tokens(model, seed=seed)`.

    `kind` is `"previous_token"`, `"duplicate_token"` (earlier copies of the query's token) or
    `"induction"` (the positions just after those copies). `positions` (indices, a slice or a mask) are the
    queries to average over. `start_token` is as in `repeated_tokens`.
    """
    check_choice("kind", kind, _TITLES)
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "head_scores")
    names = [hook_name("pattern", layer) for layer in range(view.heads.n_layers)]
    run, totals, queries = run_or_probe(view, input, cache, seed=seed, min_length=2), [], []
    chosen = chosen_mask(positions, run.batch)
    for piece in run.pieces(_TITLES[kind]):
        wanted = wanted_positions(piece.batch, kind) & chosen[piece.rows, :, None]
        totals.append(torch.stack(piece.get(names, partial(_attention_on, wanted))))
        queries.append(wanted.any(-1).sum())
    if not (n_queries := torch.stack(queries).sum()):
        if positions is not None:
            raise CircuitsError(f"None of these positions has a {kind} position to attend to. Choose later ones.")
        raise CircuitsError(f"No token repeats in this input, so it has no {kind} score. Leave the input out.")
    scores = torch.stack(totals).sum(0) / n_queries
    run.check_finite(scores)
    probe = {"input": "repeated tokens", "seed": seed} if input is None else {}
    return Scores(
        title=_TITLES[kind],
        tensor=scores,
        notes=run.notes,
        conventions=probe | position_conventions(positions, chosen),
        _axes=(head_axis(view.heads),),
        _unit="attention",
    )
