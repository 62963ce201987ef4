"""How far each head's token table can be trusted.

    fidelity = mean over destinations of  sum over sources of  min(real attention, table's attention)

The table's attention is the softmax of the QK circuit and the query bias: no positions, no earlier heads.
QK norm, a soft cap and a window apply to it as they do in the model.
"""

from typing import Any

import torch

from tl_circuits.activations.scored import chosen_mask, position_conventions
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.norms import soft_capped
from tl_circuits.core.positions import Positions
from tl_circuits.core.statistics import TokenMean
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read
from tl_circuits.results.scores import Scores, head_axis


@analysis
def table_fidelity(
    model: Any, input: Input, *, positions: Positions | None = None, embedding: str = "auto", cache: Any = None
) -> Scores:
    """The share [layer, head] of each head's real attention that its token table puts in the same place.

    1 means that the skip-trigram table is the whole story. `df` has `uniform`, the same share for even
    attention, which a useful table must beat. `positions` (indices, a slice or a mask) are the destinations
    to average over.
    """
    view = read(model, "heads", "qk", "embed")
    view.heads.need_layers(1, "table_fidelity")
    X, layers, shares = Embedding(view, embedding), range(view.heads.n_layers), TokenMean()
    run = Run.of(view, input, cache, min_length=2)
    chosen = chosen_mask(positions, run.batch)
    if not chosen[:, 1:].any():
        raise CircuitsError("Position 0 can attend only to itself, so it says nothing of a table. Choose later ones.")
    for piece in run.pieces("Table fidelity"):
        patterns, overlaps = piece.get(hook_name("pattern", layer) for layer in layers), []
        for layer, rows in X.by_layer(layers, piece.batch.tokens.flatten()):
            attention, x = view.attention(layer), rows.view(*piece.batch.tokens.shape, -1)
            queries, keys = (side.head_norm(side(attention.norm.affine(x))) for side in (attention.Q, attention.K))
            scores = soft_capped(attention.scores(queries, keys), attention.soft_cap)
            hidden = attention.hidden(attention.distances(*scores.shape[-2:]))
            table, uniform = (s.masked_fill(hidden, -torch.inf).softmax(-1) for s in (scores, 0 * scores[0, 0]))
            overlaps.append(torch.stack([patterns[layer].minimum(guess).sum(-1) for guess in (table, uniform)]))
        # The first position can only attend to itself.
        shares.add(torch.stack(overlaps, 1).transpose(2, 3)[..., 1:], chosen[piece.rows, 1:])
    (fidelity, uniform), (error, _) = map(view.take, shares.result())
    run.check_finite(fidelity)
    return Scores(
        title="Fidelity of each head's token table",
        tensor=fidelity,
        notes=run.notes + X.notes,
        conventions={"embedding": X.label(*layers)} | position_conventions(positions, chosen),
        _axes=(head_axis(view.heads),),
        _value="fidelity",
        _unit="share of attention",
        _extras={"standard_error": error, "uniform": uniform},
    )
