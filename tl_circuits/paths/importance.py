"""What each order of path is worth, without listing paths.

Pass 0 lets no head write. In pass n each head writes what it gathered in pass n - 1, so pass n holds
exactly the paths through n heads or fewer. Biases are in every pass, folded into each layer's constant.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.activations.scored import Scored, scored_predictions
from tl_circuits.core.errors import check_choice
from tl_circuits.core.norms import Stream
from tl_circuits.core.positions import Positions
from tl_circuits.core.statistics import TokenMean
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read_linear
from tl_circuits.host.view import View
from tl_circuits.paths.frozen import Frozen, frozen_pieces
from tl_circuits.results.findings import TermImportance
from tl_circuits.results.tables import Table


def _headless(frozen: Frozen) -> list[Stream]:
    """The stream before each layer, and at the end, when no head writes."""
    return list(accumulate(frozen.constants, initial=frozen.embedded))


def _passes(frozen: Frozen) -> Iterator[Stream]:
    """The final stream with paths up to order 0, 1, 2 and so on. Each pass adds only its own order."""
    streams, n_layers = _headless(frozen), len(frozen.layers)
    yield (total := streams[-1])
    for order in range(1, n_layers + 1):
        # A path of this order cannot end before layer `order - 1`.
        streams = list(
            accumulate(frozen.output(layer, x) for layer, x in zip(range(order - 1, n_layers), streams, strict=False))
        )
        yield (total := total + streams[-1])


def _first_order_parts(frozen: Frozen, split: str) -> Iterator[Stream]:
    for layer, x in enumerate(_headless(frozen)[:-1]):
        attention, z = frozen.layers[layer], frozen.z(layer, x)
        if split == "layer":
            yield attention.write(z)
        else:
            yield from (z[:, head] @ W_O for head, W_O in enumerate(attention.W_O))


@analysis
def term_importance(
    model: Any, input: Input, *, split: str | None = None, positions: Positions | None = None, cache: Any = None
) -> TermImportance:
    """The `loss` with paths up to each order, and each order's `reduction` of it, in nats.

    Order 0 is the direct path, measured against uniform guessing, and the last loss is the model's own.
    `split="layer"` or `"head"` also divides order 1, in `.split`: what each part saves `alone`, added to
    order 0, and `given_others`, added last. `positions` (indices, a slice or a mask) are those whose next-token
    prediction counts: by default all, or those that a toy model was trained on.
    """
    check_choice("split", split, (None, "layer", "head"))
    view = read_linear(model, "term_importance")
    if split:
        view.heads.need_layers(1, "Splitting order 1")
    run, orders, parts = Run.of(view, input, cache, min_length=2), TokenMean(), TokenMean()
    scored = scored_predictions(view, run.batch, positions)
    for rows, frozen in frozen_pieces(run, "Term importance"):
        streams = list(_passes(frozen))
        losses = torch.stack([frozen.losses(stream) for stream in streams])
        before = torch.cat([torch.full_like(losses[:1], math.log(view.unembedding.raw.shape[1])), losses[:-1]])
        orders.add(torch.stack([losses, before - losses]), scored.mask[rows])
        if split:
            savings = [
                torch.stack(
                    [losses[0] - frozen.losses(streams[0] + part), frozen.losses(streams[1] - part) - losses[1]]
                )
                for part in _first_order_parts(frozen, split)
            ]
            parts.add(torch.stack(savings, 1), scored.mask[rows])

    (loss, reduction), (loss_error, error) = orders.result()
    columns = {"loss": loss, "reduction": reduction, "standard_error": error, "loss_error": loss_error}
    return TermImportance(
        title="Term importance",
        tensor=view.take(reduction),
        conventions=scored.conventions,
        notes=run.notes + scored.notes,
        split=_split_table(view, split, parts, scored) if split else None,
        _frame=pd.DataFrame({"order": range(len(loss))} | {name: value.numpy() for name, value in columns.items()}),
        _value="reduction",
        _unit="nats saved",
        _label="order {order}",
        _of="paths",
        _in_order=True,
    )


def _split_table(view: View, split: str, parts: TokenMean, scored: Scored) -> Table:
    labels = list(map(str, view.heads.all())) if split == "head" else range(view.heads.n_layers)
    (alone, given), (alone_error, error) = parts.result()
    columns = {"alone": alone, "alone_error": alone_error, "given_others": given, "standard_error": error}
    return Table(
        title=f"Order 1 by {split}",
        tensor=view.take(torch.stack([alone, given], 1)),
        conventions=scored.conventions,
        _frame=pd.DataFrame({split: labels} | {name: value.numpy() for name, value in columns.items()}),
        _value="given_others",
        _unit="nats saved, given the others",
        _label=f"{{{split}}}",
        _of=split,
        _in_order=True,
    )


def _without(frozen: Frozen, kind: str) -> Stream:
    """The final stream when every query, key or value reads only the embedding and the biases."""
    stream = frozen.embedded
    for layer, (attention, headless) in enumerate(zip(frozen.layers, _headless(frozen), strict=False)):
        q, k, v = (
            attention.norm.affine((headless if side == kind else stream) / frozen.scales[layer]) for side in "QKV"
        )
        z = attention.pattern_of(q, k) @ attention.project("V", v)
        stream = stream + attention.output_norm.affine(attention.summed(z) / frozen.output_scales[layer])
    return stream


@analysis
def composition_importance(model: Any, input: Input, *, positions: Positions | None = None, cache: Any = None) -> Table:
    """The `loss`, and its `increase` in nats, when all Q-, all K- or all V-composition is cut.

    The norm scales stay those of the real run, and the patterns are computed afresh. `positions` is as in
    `term_importance`.
    """
    view = read_linear(model, "composition_importance")
    view.heads.need_layers(2, "composition_importance")
    run, means = Run.of(view, input, cache, min_length=2), TokenMean()
    scored = scored_predictions(view, run.batch, positions)
    for rows, frozen in frozen_pieces(run, "Composition importance"):
        # The patterns are made afresh here, so an edit to the real ones would count as an effect of the cut.
        frozen.gaps += [frozen.pattern_gap(layer, run.rounding) for layer in range(view.heads.n_layers)]
        losses: Tensor = torch.stack([frozen.losses(_without(frozen, kind)) for kind in "QKV"])
        means.add(torch.stack([losses, losses - frozen.losses(frozen.final)]), scored.mask[rows])
    (loss, increase), (_, error) = means.result()
    columns = {"loss": loss, "increase": increase, "standard_error": error}
    return Table(
        title="Loss without each kind of composition",
        tensor=view.take(increase),
        conventions=scored.conventions,
        notes=run.notes + scored.notes,
        _frame=pd.DataFrame({"kind": list("QKV")} | {name: value.numpy() for name, value in columns.items()}),
        _value="increase",
        _unit="rise in loss (nats)",
        _label="{kind}",
        _of="composition cut",
        _in_order=True,
    )
