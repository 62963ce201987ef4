"""What the trainer records about the model as it goes."""

import math

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.memory import tiles
from tl_circuits.model.analysis import set_for_analysis
from tl_circuits.model.frequencies import ordinary_tokens
from tl_circuits.model.hooks import suspended
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.paper.head_scores import head_scores
from tl_circuits.paper.in_context import copy_losses
from tl_circuits.passes.probes import repeated_tokens
from tl_circuits.weights.eigenvalues import ov_eigenvalues

_OF_HEADS = ("previous_token", "induction", "positivity")


def best_heads(model: Model) -> tuple[dict[str, float], dict[str, str | None]]:
    """The best head's score of each kind, and its name. What a model is too small to have is NaN and None."""
    view = View(model)
    figures = dict.fromkeys((*_OF_HEADS, "second_copy_gain"), math.nan)
    names: dict[str, str | None] = {f"{kind}_head": None for kind in _OF_HEADS}
    if view.heads.n_layers == 0 or view.n_ctx < 5 or len(ordinary_tokens(view, may_be_empty=True)) < 2:
        return figures, names
    with suspended(model):
        first, second = copy_losses(model, repeated_tokens(model))
        scores = {kind: head_scores(model, kind).tensor for kind in ("previous_token", "induction")}
        if view.n_outputs == view.vocabulary.size:
            scores["positivity"] = ov_eigenvalues(model).positivity.tensor
    figures["second_copy_gain"] = first - second
    for kind, grid in scores.items():
        figures[kind] = float(grid.max())
        names[f"{kind}_head"] = str(view.heads.all()[int(grid.argmax())])
    return figures, names


def task_figures(model: Model, rows: Int[Tensor, "rows seq"], counted: Bool[Tensor, "rows seq-1"]) -> dict[str, float]:
    """The loss on the counted predictions, and the share of them whose highest logit is the right token's."""
    if len(rows) == 0:
        return {"held_out_loss": math.nan, "held_out_accuracy": math.nan}
    view, length = View(model), counted.shape[1]
    loss = n_right = 0.0
    numbers_per_row = length * max(view.d_model, view.n_outputs, view.heads.n_heads * length)
    with set_for_analysis(model), suspended(model), torch.no_grad():
        for part in tiles(len(rows), numbers_per_row, view.device):
            tokens, counts = rows[part].to(view.device), counted[part].to(view.device)
            logits, targets = view.take(view.run(tokens[:, :-1]))[counts], tokens[:, 1:][counts]
            loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
            n_right += float((logits.argmax(-1) == targets).sum())
    n_counted = int(counted.sum())
    return {"held_out_loss": loss / n_counted, "held_out_accuracy": n_right / n_counted}
