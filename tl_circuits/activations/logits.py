"""The logits as a sum over end-to-end paths.

    logit = embed . u  +  sum over heads (A_h embed OV_h) . u  +  (A_b A_a embed OV_a OV_b) . u  + ...  +  bias

`u` is the unembedding of the token being explained, so no term ever spans the vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.activations.frozen import Frozen, check_terms, count_paths, frozen_pieces, highest_order
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.folded import future
from tl_circuits.core.heads import Head, HeadsLike, Path, path_label
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.inputs import Input, Run
from tl_circuits.host.support import read_linear
from tl_circuits.results.expansion import Expansion
from tl_circuits.results.scores import TokenPairs, counting_axis


def spelt(run: Run) -> dict[str, Any]:
    """The fields by which a result names the positions of its input."""
    tokens, length = run.batch.tokens.cpu(), run.batch.length
    texts = run.view.vocabulary.texts(tokens.flatten().tolist())
    return {"_tokens": [texts[at : at + length] for at in range(0, len(texts), length)], "_ids": tokens.clone()}


@dataclass(frozen=True)
class _Explained:
    """The logit that is being explained at each position."""

    run: Run
    target: Int[Tensor, "batch seq"]
    versus: Int[Tensor, "batch seq"] | None
    real: Tensor  # [batch, positions explained]
    title: str

    @classmethod
    def of(cls, model: Any, analysis: str, input: Any, cache: Any, target: Any, versus: Any) -> "_Explained":
        run = Run.of(read_linear(model, analysis), input, cache, min_length=2 if target is None else 1)
        title = ("the next token's logit" if target is None else "the chosen logit") + " difference" * (
            versus is not None
        )
        ids = run.batch.tokens.roll(-1, 1) if target is None else _ids(run, target)
        real = run.batch.predicts if target is None else run.batch.real
        return cls(run, ids, None if versus is None else _ids(run, versus), real, title)

    def reader(self, rows: slice, frozen: Frozen) -> tuple[Float[Tensor, "batch seq d_model"], Tensor]:
        """The direction that reads it from the final stream, and its bias."""
        unembedding = frozen.unembedding
        direction, bias = unembedding.directions(self.target[rows]), unembedding.b[self.target[rows]]
        if self.versus is not None:
            direction = direction - unembedding.directions(self.versus[rows])
            bias = bias - unembedding.b[self.versus[rows]]
        return direction / frozen.final_scale, bias


def _ids(run: Run, tokens: Any) -> Int[Tensor, "batch seq"]:
    batch, vocabulary = run.batch, run.view.vocabulary
    if isinstance(tokens, Tensor) and tokens.shape == batch.tokens.shape:
        return batch.tokens.new_tensor(vocabulary.ids(tokens.flatten())).view_as(batch.tokens)
    ids = None if getattr(tokens, "ndim", 0) > 1 else vocabulary.ids(tokens)
    if ids is None or len(ids) not in (1, len(batch)):
        raise CircuitsError(
            f"Give one token, one for each of the {len(batch)} sequences, or ids shaped {list(batch.tokens.shape)}."
        )
    return batch.tokens.new_tensor(ids)[:, None].expand_as(batch.tokens)


def _path_terms(frozen: Frozen, direction: Tensor, order: int) -> dict[Path, Float[Tensor, "batch seq"]]:
    terms: dict[Path, Tensor] = {(): (frozen.embedded * direction).sum(-1)}
    readers = [einsum(direction, layer.W_O, "b s d, h e d -> b h s e") for layer in frozen.layers]
    for earlier, layer, z in frozen.walk(len(frozen.layers), order):
        for head, value in enumerate((z * readers[layer]).sum(-1).unbind(1)):
            terms[(*earlier, Head(layer, head))] = value
    return dict(sorted(terms.items(), key=lambda item: (len(item[0]), item[0])))


def expand_logits(
    model: Any,
    input: Input,
    *,
    target: TokensLike | Tensor | None = None,
    versus: TokensLike | Tensor | None = None,
    max_order: int | None = None,
    cache: Any = None,
) -> Expansion:
    """The actual next token's logit as terms [term, batch, seq - 1] that sum to the model's own.

    The terms are `direct`, each head, each virtual head (`L0H7 -> L1H2`), and `bias` for all that began as
    a bias. `target` explains a chosen token instead, at all `seq` positions, and `versus` subtracts another
    token's logit; each is one token, one for each sequence, or ids shaped like the input. Paths through
    more than `max_order` heads go into one `remainder`. Over 10,000 terms are refused.
    """
    explained = _Explained.of(model, "expand_logits", input, cache, target, versus)
    run, view = explained.run, explained.run.view
    order, n_layers = highest_order(view.heads.n_layers, max_order), view.heads.n_layers
    extras = ["remainder"] * (order < n_layers) + ["bias"]
    count = count_paths(view.heads, order) + len(extras)
    check_terms(count, "expand_logits")
    n_bytes = 3 * count * explained.real.numel() * view.dtype.itemsize
    check_fits("The expansion", n_bytes, view.device, "Set max_order lower, or shorten the input.")

    values = torch.empty(count, *explained.real.shape, dtype=view.dtype, device=view.device)
    for rows, frozen in frozen_pieces(run, "Expanding logits"):
        direction, bias = explained.reader(rows, frozen)
        paths, biases = _path_terms(frozen, direction, order), frozen.of_biases(n_layers)
        listed = torch.stack(list(paths.values()))
        rest = {
            "remainder": ((frozen.final - biases) * direction).sum(-1) - listed.sum(0),
            "bias": (biases * direction).sum(-1) + bias,
        }
        values[:, rows] = torch.cat([listed, *(rest[name][None] for name in extras)])[..., : values.shape[-1]]
    terms = [(path_label(path), len(path), path[-1].layer if path else "direct") for path in paths]
    return Expansion(
        title=f"Paths to {explained.title}",
        tensor=values.masked_fill_(~explained.real, torch.nan),
        conventions={} if max_order is None else {"max_order": max_order},
        _terms=pd.DataFrame(terms + [(name,) * 3 for name in extras], columns=["term", "order", "layer"]),
        **spelt(run),
    )


def term_sources(
    model: Any,
    input: Input,
    term: HeadsLike,
    *,
    target: TokensLike | Tensor | None = None,
    versus: TokensLike | Tensor | None = None,
    cache: Any = None,
) -> TokenPairs:
    """One term of `expand_logits`, such as `"L0H7 -> L1H2"`, divided among the source tokens that it came from.

    The values are [batch, destination, source], and their sum over sources is that term.
    """
    explained = _Explained.of(model, "term_sources", input, cache, target, versus)
    run, view, length = explained.run, explained.run.view, explained.run.batch.length
    path, pieces = view.heads.path(term), []
    for rows, frozen in frozen_pieces(run, "Tracing sources"):
        x, carried = frozen.embedded, torch.eye(length, dtype=view.dtype, device=view.device)
        for layer, head in path:
            x = x @ frozen.layers[layer].V.W[head] @ frozen.layers[layer].W_O[head]
            carried = frozen.patterns[layer][:, head] @ (carried / frozen.scales[layer])
        pieces.append(carried * (explained.reader(rows, frozen)[0] @ x.mT))
    destinations = explained.real.shape[1]
    values = torch.cat(pieces).masked_fill(future(length, view.device), torch.nan)[:, :destinations]
    sizes = {"batch": len(values), "destination": destinations, "source": length}
    return TokenPairs(
        title=f"Sources of {path_label(path)} in {explained.title}",
        tensor=values.masked_fill(~explained.real[..., None], torch.nan),
        _axes=tuple(counting_axis(name, size) for name, size in sizes.items()),
        _value="value",
        _unit="logit",
        **spelt(run),
    )
