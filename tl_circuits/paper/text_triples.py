"""Which of a text's own triples save the most loss, and what each saves.

A triple that raises its out can save loss only where the out follows, and it costs some wherever else it is boosted.
So a first pass sums the gains alone, which bound the whole from above, and a second measures the leaders exactly.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.heads import Head, by_layer
from tl_circuits.core.statistics import RowMean
from tl_circuits.paper.triple_edit import Passage, TripleEdit, passages
from tl_circuits.passes.runs import Run
from tl_circuits.weights.triples import ID_COLUMNS, Roles, out_readers

EFFECT_COLUMNS = ["loss_effect", "standard_error", "logit_effect"]

_SOURCES_A_POSITION = 8  # For each head, those that raise the next token most.
_FEWEST_TALLIED = 2**14


class _Tally:
    """Each head's largest totals by key. It keeps only `size` of them, so memory does not grow with the text."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._keys: list[Int[Tensor, "head n"]] = []
        self._gains: list[Float[Tensor, "head n"]] = []

    def add(self, keys: Int[Tensor, "head n"], gains: Float[Tensor, "head n"]) -> None:
        self._keys.append(keys)
        self._gains.append(gains)
        if sum(part.shape[1] for part in self._keys) > 3 * self._size:
            keys, gains = self.largest(self._size)
            self._keys, self._gains = [keys], [gains]

    def largest(self, count: int) -> tuple[Int[Tensor, "head count"], Float[Tensor, "head count"]]:
        """Any spare places have a total of 0. No shape depends on the data, so a GPU never waits."""
        keys, order = torch.cat(self._keys, 1).sort(1)
        gains = torch.cat(self._gains, 1).gather(1, order)
        firsts = torch.searchsorted(keys, keys)
        totals, places = torch.zeros_like(gains).scatter_add_(1, firsts, gains).topk(min(count, keys.shape[1]))
        return keys.gather(1, places), totals


class _Allowed(NamedTuple):
    """The tokens that may take each role, and how far back a source may be."""

    sources: Bool[Tensor, " vocab"]
    destinations: Bool[Tensor, " vocab"]
    outs: Bool[Tensor, " vocab"]
    window: int
    start: int

    def pairs(self, passage: Passage) -> Bool[Tensor, "batch destination source"]:
        """Where a triple occurs. Of a token's copies before the destination, the nearest stands for them all."""
        tokens = passage.tokens
        places = torch.arange(tokens.shape[1], device=tokens.device)
        distance = places[:, None] - places
        is_later_copy = (tokens[:, :, None] == tokens[:, None]) & (distance > 0)
        is_nearest = is_later_copy.cumsum(1) == is_later_copy
        document = (tokens == self.start).cumsum(1)
        is_near = (distance > 0) & (distance <= self.window) & (document[:, :, None] == document[:, None])
        ends_well = self.destinations[tokens] & self.outs[passage.targets]
        return is_nearest & is_near & ends_well[:, :, None] & self.sources[tokens][:, None]


def _allowed(run: Run, roles: Roles, window: int) -> _Allowed:
    view, start = run.view, run.view.vocabulary.start
    everything = torch.arange(max(view.vocabulary.size, view.n_outputs), device=view.device)
    sources, destinations, outs = (torch.isin(everything, role.ids) for role in roles)
    if not roles.sources.are_named:  # The start token is before every destination, so its triples are only bigrams.
        sources &= everything != start
    return _Allowed(sources, destinations, outs, window, start)


def _gains(
    passage: Passage, boosts: Float[Tensor, "batch head destination source"], pairs: Bool[Tensor, "batch seq seq"]
) -> tuple[Int[Tensor, "head batch seq n"], Float[Tensor, "head batch seq n"]]:
    """The source tokens that raise each next token most, and the loss that each saves there."""
    tokens, n_heads = passage.tokens, boosts.shape[1]
    is_same = (tokens[:, :, None] == tokens[:, None]).to(boosts.dtype)
    by_token = (boosts @ is_same[:, None]).mul_(pairs[:, None])
    best, places = by_token.topk(min(_SOURCES_A_POSITION, tokens.shape[1]))
    best, places = (part.permute(0, 2, 1, 3).flatten(2) for part in (best, places))  # [batch, seq, head * n]
    sources = tokens.gather(1, places.flatten(1)).view_as(places)
    gains = passage.loss_rise(passage.targets[..., None].expand_as(best), best.clamp(min=0))
    sources, gains = (part.unflatten(2, (n_heads, -1)).movedim(2, 0) for part in (sources, gains))
    return sources, gains


def leading_triples(run: Run, heads: list[Head], roles: Roles, window: int, count: int) -> pd.DataFrame:
    """For each head, up to `count` triples that occur in the run, by their gains: a table of heads and ids."""
    view, layers = run.view, by_layer(heads)
    allowed, base = _allowed(run, roles, window), max(view.vocabulary.size, view.n_outputs)
    tallies = {layer: _Tally(max(_FEWEST_TALLIED, 4 * count)) for layer in layers}
    indices = {layer: run.batch.tokens.new_tensor(own) for layer, own in layers.items()}

    for passage in passages(run, layers, "Finding skip-trigrams"):
        pairs, targets = allowed.pairs(passage), passage.targets
        ends = passage.tokens * base + targets
        for layer, own in indices.items():
            to_earlier, values = (part[:, own] for part in passage.layers[layer])
            readers = out_readers(view, view.attention(layer).W_O[own], targets.flatten())
            readers = readers.unflatten(2, targets.shape).permute(2, 0, 3, 1)  # [batch, head, destination, d_head]
            sources, gains = _gains(passage, to_earlier * (readers @ values.mT), pairs)
            tallies[layer].add((sources * base**2 + ends[..., None]).flatten(1), gains.flatten(1))

    leaders = [tally.largest(count) for tally in tallies.values()]
    keys, totals = (torch.cat(parts).cpu().numpy() for parts in zip(*leaders, strict=True))
    names = np.array([str(Head(layer, index)) for layer, own in layers.items() for index in own])
    ids = np.unravel_index(keys[totals > 0], (base, base, base))
    return pd.DataFrame({"head": names[np.nonzero(totals > 0)[0]], **dict(zip(ID_COLUMNS, ids, strict=True))})


def _by_row(passage: Passage, outs: Int[Tensor, " n"], boosts: Float[Tensor, "batch seq n"]) -> Tensor:
    """[3, batch, n]: each row's mean rise in loss, its total boost, and how many of its positions have one."""
    rises = passage.loss_rise(outs.expand_as(boosts), boosts)
    return torch.stack([rises.mean(1), boosts.sum(1), boosts.sign().abs_().sum(1)])


def measured_effects(run: Run, triples: pd.DataFrame) -> pd.DataFrame:
    """The loss that each triple saves, a token of the run, with its error; and its mean boost where it has one."""
    if triples.empty:
        return pd.DataFrame(columns=EFFECT_COLUMNS, dtype=float)
    edit, figures = TripleEdit(run.view, triples), RowMean()
    most_of_a_head = int(triples["head"].value_counts().max())
    for passage in passages(run, edit.layers, "Pricing skip-trigrams", n_triples=most_of_a_head):
        by_head = [_by_row(passage, outs, boosts) for outs, boosts in edit.boosts(passage)]
        figures.add(torch.cat(by_head, 2).transpose(0, 1))
    (saved, boost, n_boosts), (error, _, _) = figures.result()
    return pd.DataFrame(torch.stack([saved, error, boost / n_boosts], 1).cpu().numpy(), columns=EFFECT_COLUMNS)
