"""What repairing a set of triples saves: the fall in loss under the edit of `triple_edit.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.statistics import TokenMean
from tl_circuits.paper.triple_edit import TripleEdit, passages
from tl_circuits.passes.runs import Run


class Costs(NamedTuple):
    """In nats a token."""

    together: float
    standard_error: float
    each: Float[Tensor, " triple"]


def costs(run: Run, sets: Sequence[pd.DataFrame]) -> list[Costs]:
    """The costs of each set of triples, which is sorted by head, on this run's text."""
    edits = [TripleEdit(run.view, triples) for triples in sets]
    layers = {layer for edit in edits for layer in edit.layers}
    together, each = TokenMean(), [run.view.unembedding.b.new_zeros(len(triples)) for triples in sets]

    for passage in passages(run, layers, "Costing bugs", n_triples=max(map(len, sets))):
        saved = []
        for edit, total in zip(edits, each, strict=True):
            boosts = torch.cat([of_head for _, of_head in edit.boosts(passage)], 2)
            total.sub_(passage.loss_rise(edit.outs.expand_as(boosts), boosts).sum((0, 1)))
            saved.append(-passage.joint_loss_rise(edit.outs, boosts))
        together.add(torch.stack(saved), torch.ones_like(passage.targets, dtype=torch.bool))

    means, errors = together.result()
    n_tokens = run.batch.targets.numel()
    return [
        Costs(float(mean), float(error), own / n_tokens) for mean, error, own in zip(means, errors, each, strict=True)
    ]
