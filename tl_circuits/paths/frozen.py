"""A run with its patterns and norm scales frozen, and its MLPs' outputs taken as given. What is left is linear."""

from collections.abc import Iterator
from math import comb

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.attention import Attention, Pattern, PerHead
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.graph import EMBED, Mlp, Node, Path, Wiring
from tl_circuits.core.heads import Head
from tl_circuits.core.norms import Stream
from tl_circuits.host.checks import Gap, first_fault, pattern_gap, refuse_unless_close, vector_gap
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.runs import Run

MAX_TERMS = 10_000

_HELD_PATTERNS = 2**25  # With more numbers than this in a piece's patterns, each is made again when it is needed.


class Frozen:
    """The patterns and MLP outputs are the model's own. The scales follow from them, as scale hooks are unreliable.

    `layers` may stop short of the last. With `positions`, one for each row, paths are read only there.
    """

    def __init__(self, run: Run, layers: list[Attention], positions: Tensor | None, *, holds_patterns: bool) -> None:
        view, numbers = run.view, range(len(layers))
        self.batch, self.layers, self.unembedding, self.positions = run.batch, layers, view.unembedding, positions
        kinds = ["pattern"] * holds_patterns + ["mlp_out"] * view.has_mlps
        checked = [name for layer in numbers if run.has(name := hook_name("resid_post", layer))]
        self._seen = run.named([hook_name(kind, layer) for kind in kinds for layer in numbers] + checked)

        self.embedded = stream = view.embed(run.batch.tokens)
        self.sources: dict[Node, Stream] = {EMBED: stream}
        self.streams: list[Stream] = []  # Each list has an entry for each layer.
        self.scales: list[Tensor] = []
        self.output_scales: list[Tensor] = []
        self.constants: list[Stream] = []
        self.gaps: list[Gap] = []
        self._rows: list[Float[Tensor, "batch head source"]] = []
        largest = stream.norm(dim=-1)
        for layer in numbers:
            stream = self._through(layer, stream, view.has_mlps)
            if (name := hook_name("resid_post", layer)) in self._seen:
                what, real = f"the stream after layer {layer}", self._seen[name]
                self.gaps.append(vector_gap(what, stream, real, run.rounding, run.batch.real, summands=largest))
            else:  # A cache of patterns alone.
                self.gaps.append(self.pattern_gap(layer, run.rounding))
            largest = largest.maximum(stream.norm(dim=-1))
        self.final, self.final_scale = stream, view.final_norm.scale(stream)

    def _through(self, layer: int, stream: Stream, has_mlp: bool) -> Stream:
        attention = self.layers[layer]
        self.streams.append(stream)
        self.scales.append(attention.norm.scale(stream))
        pattern = self.pattern(layer)
        if self.positions is not None:
            self._rows.append(self.at_positions(pattern.transpose(1, 2))[:, 0])
        summed = attention.summed(pattern @ attention.project("V", attention.norm(stream)))
        self.output_scales.append(attention.output_norm.scale(summed))
        self.constants.append(attention.constant(self.output_scales[layer]))
        stream = stream + attention.output_norm(summed)
        if has_mlp:
            self.sources[Mlp(layer)] = self._seen[hook_name("mlp_out", layer)]
            stream = stream + self.sources[Mlp(layer)]
        return stream

    def pattern(self, layer: int) -> Pattern:
        name = hook_name("pattern", layer)
        return self._seen[name] if name in self._seen else self.layers[layer].pattern(self.streams[layer])

    def pattern_gap(self, layer: int, rounding: float, head: int | None = None) -> Gap:
        """Whether the real pattern is also what the weights give."""
        if hook_name("pattern", layer) not in self._seen:  # It is the weights' own, and the stream has vouched for it.
            return self.gaps[layer]
        stream = self._seen.get(hook_name("resid_post", layer - 1), self.streams[layer])
        return pattern_gap(layer, self.layers[layer], stream, self.pattern(layer), rounding, self.batch.real, head)

    def at_positions(self, x: Float[Tensor, "batch seq ..."]) -> Float[Tensor, "batch read ..."]:
        if self.positions is None:
            return x
        return x[torch.arange(len(x), device=x.device), self.positions, None]

    def z(self, layer: int, x: Stream) -> PerHead:
        """What this layer's heads gather of `x`, a part of the stream before it, over any output norm's scale."""
        gathered = self.pattern(layer) @ self.layers[layer].V.linear(x / self.scales[layer])
        return gathered / self.output_scales[layer][:, None]

    def z_read(self, layer: int, x: Stream) -> Float[Tensor, "batch head read d_head"]:
        """`z` where paths are read. For one position it is far cheaper to gather first, and project afterwards."""
        if self.positions is None:
            return self.z(layer, x)
        gathered = self._rows[layer] @ (x / self.scales[layer]) / self.at_positions(self.output_scales[layer])
        return einsum(gathered, self.layers[layer].V.W, "batch head d, head d e -> batch head e")[:, :, None]

    def output(self, layer: int, x: Stream) -> Stream:
        return self.layers[layer].write(self.z(layer, x))

    def of_biases(self, stop: int) -> Stream:
        """The part of the stream before layer `stop` that began as an attention layer's bias."""
        stream = torch.zeros_like(self.embedded)
        for layer in range(stop):
            stream = stream + self.output(layer, stream) + self.constants[layer]
        return stream

    def sources_before(self, stop: int) -> dict[Node, Stream]:
        return {node: x for node, x in self.sources.items() if not isinstance(node, Mlp) or node.layer < stop}

    def walk(self, stop: int, max_order: int) -> Iterator[tuple[Path, int, Tensor]]:
        """Every path through heads below layer `stop`, as (all but its last head, that head's layer, `z_read`).

        Depth first, so memory grows with the depth and not with the number of paths.
        """

        def onwards(path: Path, x: Stream) -> Iterator[tuple[Path, int, Tensor]]:
            first = path.last.layer + 1 if isinstance(path.last, Head | Mlp) else 0
            for layer in range(first, stop):
                z = self.z_read(layer, x)
                yield path, layer, z
                if path.order + 1 < max_order and layer + 1 < stop:
                    z = z if self.positions is None else self.z(layer, x)
                    for head, W_O in enumerate(self.layers[layer].W_O):
                        yield from onwards(path.then(Head(layer, head)), z[:, head] @ W_O)

        for source, x in self.sources_before(stop).items() if max_order else ():
            yield from onwards(Path(source), x)

    def losses(self, stream: Stream) -> Float[Tensor, "batch seq-1"]:
        targets = self.batch.targets.clamp(max=len(self.unembedding.raw_bias) - 1)  # One with no logit is never scored.
        return self.unembedding.losses(stream / self.final_scale, targets)


def _frozen(run: Run, layers: list[Attention], positions: Tensor | None) -> Frozen:
    """A long input's patterns are too large to hold, so they are made again as needed, if that gives the same run."""
    view = run.view
    n_numbers = len(layers) * view.heads.n_heads * run.batch.tokens.numel() * run.batch.length
    if n_numbers > _HELD_PATTERNS and run.cache is None and not view.is_half:
        frozen = Frozen(run, layers, positions, holds_patterns=False)
        if first_fault(frozen.gaps) is None:
            return frozen
        del frozen
    check_fits("Holding this run's patterns", n_numbers * view.dtype.itemsize, view.device, "Shorten the input.")
    return Frozen(run, layers, positions, holds_patterns=True)


def frozen_pieces(
    run: Run, description: str, *, stop: int | None = None, positions: Tensor | None = None
) -> Iterator[tuple[slice, Frozen]]:
    """Each piece's rows and frozen run, up to layer `stop` or else to the logits.

    After the last, it refuses a run that the weights don't explain. A caller may add to each piece's `gaps`.
    """
    view, gaps = run.view, []
    layers = [view.attention(layer) for layer in range(view.heads.n_layers if stop is None else stop)]
    for piece in run.pieces(description):
        frozen = _frozen(piece, layers, None if positions is None else positions[piece.rows])
        yield piece.rows, frozen
        gaps += frozen.gaps + (piece.output_gaps(frozen.final) if stop is None else [])
    refuse_unless_close(gaps, "its paths would not add up")


def path_order(path: Path) -> tuple[int, int, tuple[Head, ...]]:
    """Sorts by order, then by source, then by heads."""
    return path.order, path.source.layer if isinstance(path.source, Mlp) else -1, path.heads


def count_paths(wiring: Wiring, stop: int, order: int) -> int:
    """Of at most this order, below layer `stop`."""
    layers_after_each_source = range(stop + 1) if wiring.has_mlps else [stop]
    n_heads = wiring.heads.n_heads
    return sum(comb(layers, n) * n_heads**n for layers in layers_after_each_source for n in range(order + 1))


def highest_order(n_layers: int, max_order: int | None) -> int:
    if max_order is not None:
        check_count("max_order", max_order, minimum=0)
    return n_layers if max_order is None else min(max_order, n_layers)


def check_terms(count: int, analysis: str) -> None:
    if count > MAX_TERMS:
        raise CircuitsError(
            f"{analysis} would list {count:,} terms, and its limit is {MAX_TERMS:,}. "
            "Set max_order lower, or leave it out: deeper paths then go into one remainder, and the sum stays exact."
        )
