"""A run with its patterns and norm scales frozen, which makes an attention-only model linear."""

from collections.abc import Iterator
from math import comb

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.folded import Attention, PerHead, Stream
from tl_circuits.core.heads import Head, HeadGrid, Path
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.inputs import Run

MAX_TERMS = 10_000


class Frozen:
    """The patterns are the host's. The scales follow from them, since hosts' scale hooks are unreliable."""

    def __init__(self, run: Run, layers: list[Attention]) -> None:
        view = run.view
        self.batch, self.layers, self.unembedding = run.batch, layers, view.unembedding
        last = hook_name("resid_post", len(layers) - 1)
        has_end = bool(layers) and run.has(last)
        recorded = run.get([hook_name("pattern", layer) for layer in range(len(layers))] + [last] * has_end)
        self.patterns = recorded[: len(layers)]
        self.embedded = stream = view.embed(run.batch.tokens)
        self.scales: list[Tensor] = []
        self.streams: list[Stream] = []
        for layer, attention in enumerate(layers):
            self.streams.append(stream)
            self.scales.append(attention.norm.scale(stream))
            stream = stream + self.output(layer, stream) + attention.constant
        self.final, self.final_scale = stream, view.final_norm.scale(stream)

        # A hook that edits anything but patterns breaks the link between the weights and this run.
        if has_end:
            ours, real = view.written(stream), view.written(recorded[-1])
            error = (ours - real).norm(dim=-1) / real.norm(dim=-1).clamp(min=1e-12)
        else:
            error = torch.zeros_like(stream[..., 0])
            for attention, before, pattern in zip(layers, self.streams, self.patterns, strict=True):
                error = error.maximum((attention.pattern(before) - pattern).abs().amax((1, 3)) / 10)
        self.faithful = (error.where(run.batch.real, 0) <= max(1e-4, 16 * view.rounding)).all()

    def z(self, layer: int, x: Stream) -> PerHead:
        """What this layer's heads gather of `x`, a part of the stream before it."""
        return self.patterns[layer] @ self.layers[layer].V.linear(x / self.scales[layer])

    def output(self, layer: int, x: Stream) -> Stream:
        return self.layers[layer].write(self.z(layer, x))

    def of_biases(self, stop: int) -> Stream:
        """The part of the stream before layer `stop` that began as a bias."""
        stream = torch.zeros_like(self.embedded)
        for layer in range(stop):
            stream = stream + self.output(layer, stream) + self.layers[layer].constant
        return stream

    def walk(self, stop: int, max_order: int) -> Iterator[tuple[Path, int, PerHead]]:
        """Every path from the embedding below layer `stop`, as (its earlier heads, its last layer, their `z`).

        Depth first, so memory grows with the depth and not with the number of paths.
        """

        def onwards(path: Path, x: Stream) -> Iterator[tuple[Path, int, PerHead]]:
            for layer in range(path[-1].layer + 1 if path else 0, stop):
                z = self.z(layer, x)
                yield path, layer, z
                if len(path) + 1 < max_order and layer + 1 < stop:
                    for head, W_O in enumerate(self.layers[layer].W_O):
                        yield from onwards((*path, Head(layer, head)), z[:, head] @ W_O)

        return onwards((), self.embedded) if max_order else iter(())

    def losses(self, stream: Stream) -> Float[Tensor, "batch seq-1"]:
        return self.unembedding.losses(stream / self.final_scale, self.batch.targets)


def frozen_pieces(run: Run, description: str) -> Iterator[tuple[slice, Frozen]]:
    """Each piece's rows and frozen run. After the last, it refuses a run that the weights don't explain."""
    layers, verdicts = run.view.attention_layers(), []
    for piece in run.pieces(description):
        frozen = Frozen(piece, layers)
        verdicts.append(frozen.faithful)
        yield piece.rows, frozen
    if not torch.stack(verdicts).all():
        raise CircuitsError(
            "This run is not what the model's weights compute, so its paths would not add up. "
            "Remove hooks that edit activations, such as an ablation's, and pass a cache only with its own input."
        )


def highest_order(n_layers: int, max_order: int | None) -> int:
    if max_order is not None:
        check_count("max_order", max_order, minimum=0)
    return n_layers if max_order is None else min(max_order, n_layers)


def count_paths(grid: HeadGrid, order: int) -> int:
    return sum(comb(grid.n_layers, n) * grid.n_heads**n for n in range(order + 1))


def check_terms(count: int, analysis: str) -> None:
    if count > MAX_TERMS:
        raise CircuitsError(
            f"{analysis} would list {count:,} terms, and its limit is {MAX_TERMS:,}. "
            "Set max_order lower: the deeper paths then go into one remainder, and the sum stays exact."
        )
