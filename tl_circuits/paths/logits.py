"""The logits as a sum over end-to-end paths.

    logit = x . u  +  sum over heads (A_h x OV_h) . u  +  (A_b A_a x OV_a OV_b) . u  + ...  +  bias

There is one such sum for each source `x`: the embedding, and each MLP's output. `u` is the unembedding of the token
being explained, so no term ever spans the vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.activations.labels import token_labels
from tl_circuits.core.attention import future
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import EMBED, Node, NodesLike, Path
from tl_circuits.core.heads import Head
from tl_circuits.core.positions import one_for_each_row
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.paths.frozen import (
    MAX_TERMS,
    Frozen,
    check_terms,
    count_paths,
    frozen_pieces,
    highest_order,
    path_order,
)
from tl_circuits.results.expansion import Expansion
from tl_circuits.results.scores import TokenPairs, counting_axis

Term = Float[Tensor, "batch read"]
Direction = Float[Tensor, "batch read d_model"]


@dataclass(frozen=True)
class _Explained:
    """The logit that is being explained at each position."""

    run: Run
    target: Int[Tensor, "batch seq"]
    versus: Int[Tensor, "batch seq"] | None
    real: Bool[Tensor, "batch read"]
    positions: Int[Tensor, " batch"] | None
    title: str

    @classmethod
    def of(cls, model: Any, input: Any, cache: Any, target: Any, versus: Any, position: Any) -> "_Explained":
        run = Run.of(read(model, *EVERY_PART), input, cache, min_length=2 if target is None else 1)
        title = "the next token's logit" if target is None else "the chosen logit"
        if versus is not None:
            title += " difference"
        ids = run.batch.tokens.roll(-1, 1) if target is None else _ids(run, target)
        foils = None if versus is None else _ids(run, versus)
        for chosen in (*([] if target is None else [ids]), *([] if foils is None else [foils])):
            if (highest := int(chosen.max())) >= run.view.n_outputs:
                raise CircuitsError(f"Token {highest} has no logit: this model's run to {run.view.n_outputs - 1}.")
        real = run.batch.predicts if target is None else run.batch.real
        positions = None if position is None else one_for_each_row("position", position, real.sum(1))
        if position is not None:
            real, title = run.batch.real[:, :1], f"{title}, at position {position}"
        has_logit = ids < run.view.n_outputs  # A next token may be one that the model only reads.
        real = real & (has_logit[:, : real.shape[1]] if positions is None else has_logit.gather(1, positions[:, None]))
        if not real.any():
            raise CircuitsError(f"No next token here has a logit: those run to {run.view.n_outputs - 1}. Give target=.")
        return cls(run, ids.clamp(max=run.view.n_outputs - 1), foils, real, positions, title)

    def reader(self, rows: slice, frozen: Frozen) -> tuple[Direction, Term]:
        """The direction that reads it from the final stream, and its bias."""
        unembedding, target = frozen.unembedding, frozen.at_positions(self.target[rows])
        direction, bias = unembedding.directions(target), unembedding.bias_of(target)
        if self.versus is not None:
            versus = frozen.at_positions(self.versus[rows])
            direction, bias = direction - unembedding.directions(versus), bias - unembedding.bias_of(versus)
        return direction / frozen.at_positions(frozen.final_scale), bias

    @property
    def notes(self) -> tuple[str, ...]:
        cap = self.run.view.unembedding.soft_cap
        capped = f"The terms sum to what enters the model's soft cap, which then gives {cap} * tanh(logit / {cap})."
        return self.run.notes + (() if cap is None else (capped,))


def _ids(run: Run, tokens: Any) -> Int[Tensor, "batch seq"]:
    batch, vocabulary = run.batch, run.view.vocabulary
    if isinstance(tokens, Tensor) and tokens.shape == batch.tokens.shape:
        return batch.aligned(batch.tokens.new_tensor(vocabulary.ids(tokens.flatten())).view_as(batch.tokens))
    ids = None if getattr(tokens, "ndim", 0) > 1 else vocabulary.ids(tokens)
    if ids is None or len(ids) not in (1, len(batch)):
        raise CircuitsError(
            f"Give one token, one for each of the {len(batch)} sequences, or ids shaped {list(batch.tokens.shape)}."
        )
    return batch.tokens.new_tensor(ids)[:, None].expand_as(batch.tokens)


class _Terms:
    """One piece's terms."""

    def __init__(self, frozen: Frozen, direction: Direction) -> None:
        self.frozen, self.direction = frozen, direction
        self._head_readers = [einsum(direction, layer.W_O, "b s d, h e d -> b h s e") for layer in frozen.layers]

    def of(self, x: Tensor) -> Term:
        return (self.frozen.at_positions(x) * self.direction).sum(-1)

    def _of_heads(self, layer: int, z: Tensor) -> dict[Head, Term]:
        values = (z * self._head_readers[layer]).sum(-1)
        return {Head(layer, head): value for head, value in enumerate(values.unbind(1))}

    def paths(self, order: int) -> dict[Path, Term]:
        terms = {Path(source): self.of(x) for source, x in self.frozen.sources.items()}
        for earlier, layer, z in self.frozen.walk(len(self.frozen.layers), order):
            terms |= {earlier.then(head): value for head, value in self._of_heads(layer, z).items()}
        return {path: terms[path] for path in sorted(terms, key=path_order)}

    def writers(self) -> dict[Node, Term]:
        """All that each node writes, whichever paths it came by."""
        terms: dict[Node, Term] = {source: self.of(x) for source, x in self.frozen.sources.items()}
        for layer, stream in enumerate(self.frozen.streams):
            terms.update(self._of_heads(layer, self.frozen.z_read(layer, stream)).items())
        return terms


def _chosen_order(view: View, max_order: int | None) -> int:
    """By default the highest that keeps within the limit, with room for the remainder and the bias."""
    n_layers = view.heads.n_layers
    order = highest_order(n_layers, max_order)
    while max_order is None and order and count_paths(view.wiring, n_layers, order) + 2 > MAX_TERMS:
        order -= 1
    return order


@analysis
def expand_logits(
    model: Any,
    input: Input,
    *,
    target: TokensLike | Tensor | None = None,
    versus: TokensLike | Tensor | None = None,
    position: int | list[int] | None = None,
    max_order: int | None = None,
    cache: Any = None,
) -> Expansion:
    """The actual next token's logit as terms [term, batch, seq - 1] that sum to the model's own.

    The terms are `direct`, each head, each virtual head (`L0H7 -> L1H2`), and `bias` for all that began as an
    attention layer's or the unembedding's bias. Each MLP's output is a source too (`MLP0`, `MLP0 -> L9H9`).
    `.by("head")` gives each head's and MLP's whole direct effect.

    `target` explains a chosen token instead, at all `seq` positions, and `versus` subtracts another token's logit;
    each is one token, one for each sequence, or ids shaped like the input. `position` keeps one position of each row,
    so that the last axis has length 1. Paths through more than `max_order` heads go into one `remainder`. By default
    it is the highest that makes at most 10,000 terms.
    """
    explained = _Explained.of(model, input, cache, target, versus, position)
    run, view = explained.run, explained.run.view
    order, n_layers, writers = _chosen_order(view, max_order), view.heads.n_layers, view.wiring.writers()
    extras = ["remainder", "bias"] if order < n_layers else ["bias"]
    count = count_paths(view.wiring, n_layers, order) + len(extras)
    check_terms(count, "expand_logits")
    n_bytes = 3 * (count + len(writers)) * explained.real.numel() * view.dtype.itemsize
    check_fits("The expansion", n_bytes, view.device, "Give position=, set max_order lower, or shorten the input.")

    values = torch.empty(count + len(writers) + 1, *explained.real.shape, dtype=view.dtype, device=view.device)
    for rows, frozen in frozen_pieces(run, "Expanding logits", positions=explained.positions):
        direction, bias = explained.reader(rows, frozen)
        terms = _Terms(frozen, direction)
        paths, whole, of_biases = terms.paths(order), terms.writers(), terms.of(frozen.of_biases(n_layers))
        listed = torch.stack(list(paths.values()))
        rest = {"remainder": terms.of(frozen.final) - of_biases - listed.sum(0), "bias": of_biases + bias}
        direct_bias = sum(map(terms.of, frozen.constants), start=bias)
        others = [*(rest[name] for name in extras), *(whole[node] for node in writers), direct_bias]
        values[:, rows] = torch.cat([listed, torch.stack(others)])[..., : values.shape[-1]]
    values.masked_fill_(~explained.real, torch.nan)

    labels = [(path.label, path.order, _last_layer(view, path)) for path in paths]
    return Expansion(
        title=f"Paths to {explained.title}",
        tensor=values[:count],
        conventions={} if max_order is None and order == n_layers else {"max_order": max_order or order},
        notes=explained.notes,
        _terms=pd.DataFrame(labels + [(name,) * 3 for name in extras], columns=["term", "order", "layer"]),
        _by_head=(["direct", *map(str, writers[1:]), "bias"], values[count:]),
        _positions=explained.positions,
        **token_labels(run),
    )


def _last_layer(view: View, path: Path) -> int | str:
    return "direct" if path.last is None or path.last == EMBED else view.wiring.layer(path.last)


def _by_source(frozen: Frozen, path: Path, direction: Direction) -> Float[Tensor, "batch read source"]:
    x = frozen.streams[path.heads[0].layer] if path.source is None else frozen.sources[path.source]
    for layer, head in path.heads:
        x = x @ frozen.layers[layer].V.W[head] @ frozen.layers[layer].W_O[head]
    batch, length = frozen.batch.tokens.shape
    reach = frozen.at_positions(torch.eye(length, dtype=x.dtype, device=x.device).expand(batch, -1, -1))
    for layer, head in reversed(path.heads):
        reach = reach @ (frozen.pattern(layer)[:, head] / frozen.output_scales[layer]) / frozen.scales[layer].mT
    return reach * (direction @ x.mT)


@analysis
def term_sources(
    model: Any,
    input: Input,
    term: NodesLike,
    *,
    target: TokensLike | Tensor | None = None,
    versus: TokensLike | Tensor | None = None,
    position: int | list[int] | None = None,
    cache: Any = None,
) -> TokenPairs:
    """One term of `expand_logits`, such as `"L0H7 -> L1H2"`, divided among the source tokens that it came from.

    `"* -> L9H9"` is every path that ends at that head, by the token that the head took it from. The values are
    [batch, destination, source], and their sum over sources is that term. The options are `expand_logits`'s.
    """
    explained = _Explained.of(model, input, cache, target, versus, position)
    run, view, length = explained.run, explained.run.view, explained.run.batch.length
    path, n_destinations = view.wiring.term(term), explained.real.shape[1]
    check_fits("The sources", 3 * explained.real.numel() * length * view.dtype.itemsize, view.device, "Give position=.")
    pieces = []
    for rows, frozen in frozen_pieces(run, "Tracing sources", positions=explained.positions):
        impossible = frozen.at_positions(future(length, view.device).expand(len(frozen.batch), -1, -1))
        pieces.append(_by_source(frozen, path, explained.reader(rows, frozen)[0]).masked_fill(impossible, torch.nan))
    values = torch.cat(pieces)[:, :n_destinations]
    sizes = {"batch": len(values), "destination": n_destinations, "source": length}
    return TokenPairs(
        title=f"Sources of {path.label} in {explained.title}",
        tensor=values.masked_fill(~explained.real[..., None], torch.nan),
        notes=explained.notes,
        _axes=tuple(counting_axis(name, size) for name, size in sizes.items()),
        _value="value",
        _unit="logit",
        _positions=explained.positions,
        **token_labels(run),
    )
