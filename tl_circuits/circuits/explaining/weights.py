"""What the weights alone say about the drawn heads, to hold beside what they did in the run."""

from collections.abc import Mapping

import pandas as pd
import torch

from tl_circuits.core.heads import by_layer, parse_head
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.view import View
from tl_circuits.results.scores import Composition

_TOKENS_LISTED = 6
_FEEDERS = 6


def token_effects(view: View, heads: pd.DataFrame) -> pd.DataFrame:
    """The row of each head's OV circuit for its main source token: both of its ends, and the token's own entry."""
    chosen, X = list(map(parse_head, heads["head"])), Embedding(view)
    ids = torch.tensor(heads["token_id"].tolist(), device=view.device)
    counts = [len(indices) for indices in by_layer(chosen).values()]
    written = []
    for (layer, indices), layer_ids in zip(by_layer(chosen).items(), ids.split(counts), strict=True):
        attention, tokens = view.attention(layer), X.rows(layer_ids, layer)
        written.append((tokens[:, None] @ attention.V.W[indices] @ attention.W_O[indices])[:, 0])
    rows = view.unembedding.table(torch.cat(written)).cpu()

    frames = []
    for head, row in zip(heads.itertuples(), rows, strict=True):
        ranks = pd.Series(row.numpy()).rank(method="max", ascending=False).astype(int)  # Ties count against.
        in_order = row.argsort(descending=True, stable=True).tolist()
        listed = {*in_order[:_TOKENS_LISTED], *in_order[-_TOKENS_LISTED:], head.token_id}
        outs = [out for out in in_order if out in listed]
        source = {"head": head.head, "token": head.token, "token_id": head.token_id}
        entries = {"out": view.outputs.texts(outs), "out_id": outs, "ov": row.numpy()[outs], "rank": ranks[outs]}
        frames.append(pd.DataFrame(source | entries))
    return pd.concat(frames, ignore_index=True)


def feeders(view: View, heads: pd.DataFrame, edges: pd.DataFrame, scores: Mapping[str, Composition]) -> pd.DataFrame:
    """The heads with the largest edges into each head, with their composition score of that kind, and its rank."""
    is_from_head = edges["source"].isin(list(map(str, view.heads.all())))
    largest = edges[is_from_head & edges["target"].isin(heads["head"])].groupby("target").head(_FEEDERS)
    tensors = {kind: result.tensor.cpu() for kind, result in scores.items()}
    rows = []
    for edge in largest.itertuples():
        feeder, head = parse_head(edge.source), parse_head(edge.target)
        rivals = tensors[edge.kind][: head.layer, :, head.layer, head.head]
        rank = int((rivals >= rivals[feeder]).sum())
        rows.append((edge.target, edge.source, edge.kind, edge.effect, float(rivals[feeder]), rank, rivals.numel()))
    return pd.DataFrame(rows, columns=["head", "feeder", "kind", "effect", "composition", "rank", "earlier_heads"])
