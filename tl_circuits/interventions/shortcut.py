"""A sweep's passes on our own blocks, which compute only what a change can reach.

The layers below a change, and the positions before it, are taken from one unchanged pass. The last layer is computed
only where it is scored. That unchanged pass is first held against the model's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.attention import PerHead
from tl_circuits.core.block import Block
from tl_circuits.core.graph import LOGITS, Mlp, Reader
from tl_circuits.core.norms import Stream
from tl_circuits.host.checks import stream_gap
from tl_circuits.host.hooks import has_hooks
from tl_circuits.host.runs import Run
from tl_circuits.host.support import EVERY_PART
from tl_circuits.host.view import View
from tl_circuits.interventions.changes import Change, Ledger
from tl_circuits.interventions.replacements import EMBEDDING, Site


def can_take_shortcut(view: View) -> bool:
    """Our blocks feel no hooks, and would round half precision otherwise than the model does."""
    return view.verified >= {*EVERY_PART, "neurons"} and not view.is_half and not has_hooks(view.model)


@dataclass
class _Layer:
    """What the unchanged pass computed. Keys are through their norm and rotation."""

    stream: Stream
    keys: PerHead
    values: PerHead


class Shortcut:
    def __init__(self, run: Run) -> None:
        self.view, self.length = run.view, run.batch.length
        self._blocks = [run.view.block(layer) for layer in range(run.view.heads.n_layers)]
        self._layers: list[_Layer] = []
        stream = run.view.embed(run.batch.tokens)
        self._written, self._largest_score = {EMBEDDING: stream}, stream.new_zeros(())
        for layer, block in enumerate(self._blocks):
            stream = self._record(layer, block, stream)
        self._final, self._scaled = stream, stream / run.view.final_norm.scale(stream)
        gap = stream_gap(len(self._blocks) - 1, stream, run.final_stream(), run.batch.real, self._largest_score)
        self.is_faithful = not gap.fails

    def _record(self, layer: int, block: Block, stream: Stream) -> Stream:
        attention, normed = block.attention, block.attention.norm(stream)
        queries, keys = (attention.placed(kind, attention.project(kind, normed)) for kind in "QK")
        values = attention.project("V", normed)
        scores = attention.scores(queries, keys)
        z = attention.softmax_input(scores).softmax(-1) @ values
        self._largest_score = self._largest_score.maximum(scores.abs().amax())
        self._layers.append(_Layer(stream, keys, values))
        self._written[Site("z", layer)] = z.transpose(1, 2)
        middle = stream + attention.output(z)
        if block.mlp is None:
            return middle
        self._written[Site("mlp_out", layer)] = block.mlp(stream if block.parallel else middle)
        return middle + self._written[Site("mlp_out", layer)]

    def _gather(self, layer: int, stream: Stream, ledger: Ledger, n_queries: int) -> Tensor:
        """`z` [batch, n_queries, head, d_head] at the last positions. `stream` may begin part of the way in."""
        attention, earlier = self._blocks[layer].attention, self._layers[layer]
        normed, shifts = attention.norm(stream), ledger.head_shifts(layer, stream)

        def projected(kind: str, count: int) -> PerHead:
            start = self.length - count
            x = attention.project(kind, normed[:, -count:], start)
            x = x + shifts[kind][:, :, -count:] if kind in shifts else x
            return x if kind == "V" else attention.placed(kind, x, start)

        count, start = stream.shape[1], self.length - stream.shape[1]
        keys = torch.cat([earlier.keys[:, :, :start], projected("K", count)], dim=2)
        values = torch.cat([earlier.values[:, :, :start], projected("V", count)], dim=2)
        pattern = attention.softmax_input(attention.scores(projected("Q", n_queries), keys)).softmax(-1)
        return (pattern @ values).transpose(1, 2)

    def _first_layer(self, change: Change) -> int:
        if change.readers is None:
            return min(site.layer for site in change.sites)
        return min(self.view.wiring.layer(reader.node) for reader in change.readers)

    def run(self, changes: Sequence[Change], first_changed: int, first_scored: int) -> tuple[Tensor, Any]:
        """The scaled final stream from `first_scored` on, and the unembedding. No change precedes `first_changed`."""
        unembedding, n_layers = self.view.unembedding, len(self._blocks)
        if not changes:
            return self._scaled[:, first_scored:], unembedding
        ledger = Ledger(lambda layer: self._blocks[layer].attention, changes)
        ledger.written.update(self._written)
        first_layer, last_start = min(map(self._first_layer, changes)), max(first_changed, first_scored)
        state = _State(ledger, [change for change in changes if change.readers is None])

        stream = self._layers[first_layer].stream[:, first_changed:] if first_layer < n_layers else self._final
        stream = state.write(EMBEDDING, stream) if first_layer == 0 else stream
        for layer in range(first_layer, n_layers):
            n_queries = self.length - (last_start if layer == n_layers - 1 else first_changed)
            stream = self._through_block(layer, stream, state, n_queries)
        stream = stream[:, last_start - self.length :]
        scaled = ledger.scaled(Reader(LOGITS), unembedding.norm, stream)
        return torch.cat([self._scaled[:, first_scored:last_start], scaled], dim=1), unembedding

    def _through_block(self, layer: int, stream: Stream, state: "_State", n_queries: int) -> Stream:
        block, ledger, heads, mlp = self._blocks[layer], state.ledger, Site("z", layer), Site("mlp_out", layer)
        stream_has_changed = state.has_changed
        if stream_has_changed or any(ledger.heads_reached(layer, kind) for kind in "QKV"):
            z, state.has_changed = self._gather(layer, stream, ledger, n_queries), True
        else:
            z = self._written[heads][:, -n_queries:]
        stream = stream[:, -n_queries:]
        middle = stream + block.attention.output(state.write(heads, z).transpose(1, 2))
        if block.mlp is None:
            return middle
        source, reader = stream if block.parallel else middle, Reader(Mlp(layer))
        if ledger.reaches(reader):
            normed = block.mlp.norm(source) + ledger.normed_shift(reader, block.mlp.norm, source)
            output, state.has_changed = block.mlp.output_norm(block.mlp.body(normed)), True
        elif stream_has_changed if block.parallel else state.has_changed:
            output = block.mlp(source)
        else:
            output = self._written[mlp][:, -n_queries:]
        return middle + state.write(mlp, output)


@dataclass
class _State:
    """One changed pass."""

    ledger: Ledger
    node_changes: list[Change]
    has_changed: bool = False  # Until something has, the unchanged pass's activations still hold.

    def write(self, site: Site, activation: Tensor) -> Tensor:
        for change in self.node_changes:
            if site in change.sites:
                activation, self.has_changed = change.applied(site, activation), True
        self.ledger.written[site] = activation
        return activation
