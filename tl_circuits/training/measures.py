"""What the trainer records about the model as it goes."""

import math
from typing import Any

from torch import Tensor

from tl_circuits.activations.head_scores import head_scores
from tl_circuits.activations.in_context import copy_losses, in_context_score
from tl_circuits.core.batch import Batch
from tl_circuits.host.frequencies import ordinary_tokens
from tl_circuits.host.hooks import suspended
from tl_circuits.host.view import View
from tl_circuits.weights.eigenvalues import ov_eigenvalues

_OF_HEADS = ("previous_token", "induction", "positivity", "second_copy_gain")


def measure(model: Any, held_out: Tensor) -> dict[str, float]:
    """Head scores are the best head's. What a model is too small to have is NaN."""
    view = View(model)
    figures = dict.fromkeys(("held_out_loss", *_OF_HEADS, "in_context_score"), math.nan)
    with suspended(model):
        if held_out.shape[1] >= 3:
            context = in_context_score(model, Batch.unpadded(held_out))
            figures |= {"held_out_loss": float(context.tensor.mean()), "in_context_score": context.score}
        if view.heads.n_layers and view.n_ctx >= 5 and len(ordinary_tokens(view)) > 1:
            first, second = copy_losses(model)
            figures |= {kind: float(head_scores(model, kind).tensor.max()) for kind in ("previous_token", "induction")}
            figures["positivity"] = float(ov_eigenvalues(model).positivity.tensor.max())
            figures["second_copy_gain"] = first - second
    return figures
