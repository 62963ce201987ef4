"""A sweep's passes on our own blocks, which compute only what a change can reach.

The layers below a change, and the positions before it, are taken from one unchanged pass. The last layer is computed
only where it is scored. That unchanged pass is checked against the model's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.graph import KINDS, LOGITS, Mlp, Reader
from tl_circuits.model.checks import stream_gap
from tl_circuits.model.hooks import has_hooks
from tl_circuits.model.parts.attention import PerHead
from tl_circuits.model.parts.block import Block
from tl_circuits.model.parts.norms import Stream
from tl_circuits.model.parts.unembedding import Unembedding
from tl_circuits.model.support import EVERY_PART
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change
from tl_circuits.passes.ledger import Ledger
from tl_circuits.passes.replacements import EMBEDDING, Site
from tl_circuits.passes.runs import Run


def can_take_shortcut(view: View) -> bool:
    """Our blocks feel no hooks, and would round half precision otherwise than the model does."""
    return view.verified >= {*EVERY_PART, "neurons"} and not view.is_half and not has_hooks(view.model)


@dataclass
class _Layer:
    """What the unchanged pass computed. Keys are through their norm and rotation."""

    stream: Stream
    keys: PerHead
    values: PerHead


@dataclass
class _ChangedPass:
    ledger: Ledger
    node_changes: list[Change]
    has_changed: bool = False  # Until something has, the unchanged pass's activations still hold.

    def write(self, site: Site, activation: Tensor) -> Tensor:
        """What this site really adds to the stream, once any of its nodes are replaced."""
        for change in self.node_changes:
            if site in change.sites:
                activation = change.applied(site, activation)
                self.has_changed = True
        self.ledger.written[site] = activation
        return activation


class Shortcut:
    """Making one runs the unchanged pass. `is_faithful` says whether that is the model's. It stays on the device."""

    def __init__(self, run: Run) -> None:
        view = run.view
        self.view, self.length = view, run.batch.length
        self._blocks = [view.block(layer) for layer in range(view.heads.n_layers)]
        self._layers: list[_Layer] = []
        stream = view.embed(run.batch.tokens)
        self._written = {EMBEDDING: stream}
        self._largest_score = stream.new_zeros(())
        for layer, block in enumerate(self._blocks):
            stream = self._record(layer, block, stream)
        self._final = stream
        self._final_scaled = stream / view.final_norm.scale(stream)
        gap = stream_gap(len(self._blocks) - 1, stream, run.final_stream(), run.batch.real, self._largest_score)
        self.is_faithful = ~gap.fails

    def _record(self, layer: int, block: Block, stream: Stream) -> Stream:
        attention = block.attention
        normed = attention.norm(stream)
        queries = attention.placed("Q", attention.project("Q", normed))
        keys = attention.placed("K", attention.project("K", normed))
        values = attention.project("V", normed)
        scores = attention.scores(queries, keys)
        z = attention.softmax_input(scores).softmax(-1) @ values
        self._largest_score = self._largest_score.maximum(scores.abs().amax())
        self._layers.append(_Layer(stream, keys, values))
        self._written[Site("z", layer)] = z.transpose(1, 2)
        middle = stream + attention.output(z)
        if block.mlp is None:
            return middle
        mlp_out = block.mlp(stream if block.parallel else middle)
        self._written[Site("mlp_out", layer)] = mlp_out
        return middle + mlp_out

    def run(self, changes: Sequence[Change], first_changed: int, first_scored: int) -> tuple[Stream, Unembedding]:
        """The final stream over its norm's scale, from position `first_scored` on, and the unembedding.

        No change comes before position `first_changed`.
        """
        unembedding, n_layers = self.view.unembedding, len(self._blocks)
        if not changes:
            return self._final_scaled[:, first_scored:], unembedding
        ledger = Ledger(lambda layer: self._blocks[layer].attention, changes)
        ledger.written.update(self._written)
        changed = _ChangedPass(ledger, [change for change in changes if change.readers is None])

        first_layer = min(self._first_layer(change) for change in changes)
        stream = self._final if first_layer == n_layers else self._layers[first_layer].stream[:, first_changed:]
        if first_layer == 0:
            stream = changed.write(EMBEDDING, stream)

        first_needed = max(first_changed, first_scored)  # Of the last layer's output.
        for layer in range(first_layer, n_layers):
            start = first_needed if layer == n_layers - 1 else first_changed
            stream = self._through_block(layer, stream, changed, self.length - start)

        n_needed = self.length - first_needed
        scaled = ledger.scaled(Reader(LOGITS), unembedding.norm, stream[:, -n_needed:])
        scored_but_unchanged = self._final_scaled[:, first_scored:first_needed]
        return torch.cat([scored_but_unchanged, scaled], dim=1), unembedding

    def _first_layer(self, change: Change) -> int:
        """Where the change is first felt: at its sources if every reader sees it, and otherwise at its readers."""
        if change.readers is None:
            return min(site.layer for site in change.sites)
        return min(self.view.wiring.layer(reader.node) for reader in change.readers)

    def _through_block(self, layer: int, stream: Stream, changed: _ChangedPass, n_out: int) -> Stream:
        """The stream after this layer, at the last `n_out` positions."""
        block, ledger = self._blocks[layer], changed.ledger
        heads_site, mlp_site = Site("z", layer), Site("mlp_out", layer)
        input_has_changed = changed.has_changed

        if input_has_changed or any(ledger.heads_reached(layer, kind) for kind in KINDS):
            z = self._gather(layer, stream, ledger, n_out)
            changed.has_changed = True
        else:
            z = self._written[heads_site][:, -n_out:]
        z = changed.write(heads_site, z)
        stream = stream[:, -n_out:]
        middle = stream + block.attention.output(z.transpose(1, 2))
        if block.mlp is None:
            return middle

        mlp_in = stream if block.parallel else middle
        mlp_in_has_changed = input_has_changed if block.parallel else changed.has_changed
        reader = Reader(Mlp(layer))
        if ledger.reaches(reader):
            normed = block.mlp.norm(mlp_in) + ledger.normed_shift(reader, block.mlp.norm, mlp_in)
            mlp_out = block.mlp.output_norm(block.mlp.body(normed))
            changed.has_changed = True
        elif mlp_in_has_changed:
            mlp_out = block.mlp(mlp_in)
        else:
            mlp_out = self._written[mlp_site][:, -n_out:]
        return middle + changed.write(mlp_site, mlp_out)

    def _gather(self, layer: int, stream: Stream, ledger: Ledger, n_out: int) -> Float[Tensor, "batch out head d_head"]:
        """`z` at the last `n_out` positions. Keys and values from before `stream` begins are the unchanged pass's."""
        attention, unchanged = self._blocks[layer].attention, self._layers[layer]
        normed = attention.norm(stream)
        shifts = ledger.head_shifts(layer, stream)

        def last(kind: str, count: int) -> PerHead:
            """The queries, keys or values of the last `count` positions."""
            start = self.length - count
            projected = attention.project(kind, normed[:, -count:], start)
            if kind in shifts:
                projected = projected + shifts[kind][:, :, -count:]
            return projected if kind == "V" else attention.placed(kind, projected, start)

        n_in = stream.shape[1]
        n_before = self.length - n_in
        keys = torch.cat([unchanged.keys[:, :, :n_before], last("K", n_in)], dim=2)
        values = torch.cat([unchanged.values[:, :, :n_before], last("V", n_in)], dim=2)
        scores = attention.scores(last("Q", n_out), keys)
        pattern = attention.softmax_input(scores).softmax(-1)
        return (pattern @ values).transpose(1, 2)
