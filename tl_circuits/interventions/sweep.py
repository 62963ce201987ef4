"""Ablate each head in turn."""

from typing import Any

import torch

from tl_circuits.activations.measures import Loss, Metric, UsersMetric
from tl_circuits.activations.pairs import paired_with
from tl_circuits.activations.probes import copies, run_or_probe
from tl_circuits.activations.scored import Scored, scored_predictions
from tl_circuits.core.batch import Batch
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import NodesLike
from tl_circuits.core.heads import Head, HeadsLike
from tl_circuits.core.positions import Positions, mask_for_batch
from tl_circuits.core.vocabulary import Token
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read
from tl_circuits.interventions.ablation import require_edges
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.replacements import Mode, Replacement, check_mode, sites_of
from tl_circuits.interventions.sweeper import Case, Sweeper
from tl_circuits.results.scores import Scores, head_axis


def _source(run: Run, heads: list[Head], mode: Mode, reference: Input | None) -> Replacement | Batch:
    if mode == "zero":
        return Replacement.zero(run.view, sites_of(heads))
    other = run if reference is None else Run.of(run.view, reference)
    if mode == "mean":
        return Replacement.mean(other, sites_of(heads))
    return paired_with(run.batch, other.batch, ("the input", "the reference"), may_be_longer=True)


@analysis
def ablation_sweep(
    model: Any,
    input: Input | None = None,
    *,
    heads: HeadsLike | None = None,
    mode: Mode = "mean",
    reference: Input | None = None,
    metric: Metric | None = None,
    target: NodesLike | None = None,
    kind: str | None = None,
    positions: Positions | None = None,
    loss_positions: Positions | None = None,
    start_token: Token | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Scores:
    """The `change` in loss [layer, head] when each head is ablated, with its `standard_error`.

    By default the input is `repeated_tokens`, scored on the second copy. Any other is scored throughout, or where a
    toy model was trained; `loss_positions` names the positions whose next-token prediction counts instead.
    `metric(logits, tokens)` replaces the loss; one number for each sequence gives it standard errors.
    With `target` (and `kind`, for a head), only each head's edge into `target` is cut. `positions` limits where
    heads are ablated, and counts within each row. `mode` is as in `ablate`, and the mean is over the input
    (whose activations `cache` may hold) unless there is a `reference`. `start_token` is as in `repeated_tokens`.

    It prints the largest changes of either sign, as `top(by="size")` gives them.
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "ablation_sweep")
    check_mode(mode, reference)
    if kind is not None and target is None:
        raise CircuitsError("kind= needs target=, the head whose edges are to be cut.")
    if metric is not None and loss_positions is not None:
        raise CircuitsError(
            "loss_positions is for the loss. A metric chooses its own positions: give only one of them."
        )
    readers = () if target is None else tuple(view.wiring.targets(target, kind))
    chosen = [head for head in view.heads.many(heads) if all(view.wiring.feeds(head, r.node) for r in readers)]
    if not chosen:
        raise CircuitsError("There is no head to ablate. Name heads in layers before any target's.")
    if readers:
        require_edges(view, readers)
    run = run_or_probe(view, input, cache, seed=seed, min_length=2 if metric is None else 1)
    is_second_copy = input is None and loss_positions is None
    if metric is not None or is_second_copy:
        scored = Scored(copies(run.batch.tokens)[1] if is_second_copy else run.batch.predicts, (), {})
    else:
        scored = scored_predictions(view, run.batch, loss_positions, "loss_positions")
    measure = Loss(view, run.batch, scored.mask) if metric is None else UsersMetric(view, run.batch, metric)
    covered = mask_for_batch(positions, run.batch)
    cases = [Case([Change((head,), readers or None, freeze_scale=True)]) for head in chosen]
    swept = Sweeper(measure, _source(run, chosen, mode, reference), covered).sweep(cases, "Ablating heads")

    grids = torch.full((2, view.heads.n_layers, view.heads.n_heads), torch.nan, dtype=torch.float64, device=CPU)
    for index, (layer, head) in enumerate(chosen):
        grids[0, layer, head], grids[1, layer, head] = swept.changes[index], swept.change_errors[index]
    change, error = view.take(grids)
    conventions: dict[str, Any] = {"mode": mode, "unablated": round(swept.baseline, 4)} | scored.conventions
    if input is None:
        conventions |= {"input": "repeated tokens, second copy" if is_second_copy else "repeated tokens", "seed": seed}
    if mode == "mean":
        conventions["mean over"] = "the input" if reference is None else "the reference"
    return Scores(
        title=f"{mode.capitalize()} ablation of each " + (f"edge into {list(readers)}" if readers else "head"),
        tensor=change,
        conventions=conventions,
        notes=run.notes + scored.notes + measure.notes,
        _axes=(head_axis(view.heads),),
        _value="change",
        _signed=True,
        _unit="rise in loss (nats)" if metric is None else "change in the metric",
        _extras={"standard_error": error},
    )
