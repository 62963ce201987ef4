"""Ablate each head in turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tl_circuits.activations.ablation import Replacement
from tl_circuits.activations.edges import edge_hooks, read_for_edges
from tl_circuits.activations.probes import copies, run_or_probe
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.heads import Head, HeadsLike, by_layer
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import TokenMean
from tl_circuits.host.hooks import Hook
from tl_circuits.host.inputs import Input, Run
from tl_circuits.host.replay import Replay
from tl_circuits.host.view import View
from tl_circuits.results.scores import Scores, head_axis

Metric = Callable[[Tensor, Tensor], Any]


def _measured(metric: Metric, replay: Replay, hooks: list[Hook], first: int) -> Tensor:
    """The user's metric as [rows, 1], with one row if it gave a single number."""
    value = metric(replay.logits(hooks, first), replay.batch.tokens)
    value = torch.as_tensor(value, device=replay.view.device, dtype=replay.view.dtype)
    if value.shape not in ((), (len(replay.batch),)):
        raise CircuitsError(
            f"The metric returned shape {list(value.shape)}. Return one number for each of the "
            f"{len(replay.batch)} sequences, or a single number."
        )
    return value.reshape(-1, 1)


def ablation_sweep(
    model: Any,
    input: Input | None = None,
    *,
    heads: HeadsLike | None = None,
    mode: str = "mean",
    reference: Input | None = None,
    metric: Metric | None = None,
    target: HeadsLike | None = None,
    kind: str | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Scores:
    """The `change` in loss [layer, head] when each head is ablated, with its `standard_error`.

    By default the input is `repeated_tokens`, scored on the second copy; any other is scored throughout.
    `metric(logits, tokens)` replaces the loss; one number for each sequence gives it standard errors.
    With `target` and `kind`, only each head's edge into `target` is cut. `mode` is as in `ablate`, and
    the mean is over the input (whose activations `cache` may hold) unless there is a `reference`.
    """
    view = View(model) if target is None and kind is None else read_for_edges(model, kind)
    view.heads.need_layers(1, "ablation_sweep")
    if kind is not None and target is None:
        raise CircuitsError("kind= needs target=, the head whose edges are to be cut.")
    chosen, targets = view.heads.many(heads), [] if target is None else view.heads.many(target)
    chosen = [head for head in chosen if all(head.layer < reader.layer for reader in targets)]
    if not chosen:
        raise CircuitsError("There is no head to ablate. Name heads in layers before any target's.")
    run = run_or_probe(view, input, cache, seed=seed, min_length=1 if metric else 2)
    scored = copies(run.batch.tokens)[1] if input is None else run.batch.predicts
    source = run if reference is None and mode == "mean" else reference
    replacement = Replacement.of(view, list(by_layer(chosen)), mode, source, None, seed)

    def hooks(piece: Run, head: Head) -> list[Hook]:
        own = replacement.rows(piece.rows)
        return edge_hooks(view, own, [head], targets, str(kind)) if targets else own.hooks([head])

    changes = TokenMean()
    for piece in [run] if metric else run.pieces("Sequences"):
        replay = Replay(view, piece.batch, scored[piece.rows])
        cases = [([], 0), *((hooks(piece, head), head.layer) for head in chosen)]
        values = torch.stack(
            [_measured(metric, replay, *c) if metric else replay.losses(*c) for c in progress(cases, "Ablating heads")]
        )
        counted = torch.ones_like(values[0], dtype=torch.bool) if metric else replay.scored
        changes.add(torch.cat([values[:1], values[1:] - values[0]]), counted)

    means, errors = changes.result()
    grids = torch.full((2, view.heads.n_layers, view.heads.n_heads), torch.nan, dtype=torch.float64, device=CPU)
    for index, (layer, head) in enumerate(chosen, start=1):
        grids[0, layer, head], grids[1, layer, head] = means[index], errors[index]
    change, error = view.take(grids)
    probe = {"input": "repeated tokens, second copy", "seed": seed} if input is None else {}
    return Scores(
        title=f"{mode.capitalize()} ablation of each " + (f"{kind} edge into {targets}" if targets else "head"),
        tensor=change,
        conventions={"mode": mode, "unablated": round(float(means[0]), 4), **probe},
        _axes=(head_axis(view.heads),),
        _value="change",
        _unit="change in the metric" if metric else "rise in loss (nats)",
        _extras={"standard_error": error},
    )
