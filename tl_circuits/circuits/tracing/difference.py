"""A paired run as a graph. The effect of an edge is a dot product:

    effect(source -> reader) = Δ(what the source wrote) · g(at the reader's input)

A reader's `g` is kept by the boundary at which it arrives. That is usually the stream, but a reader may also take
something straight from an earlier node, as it does when an edge is ablated.
"""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.heads import HeadsOfLayer
from tl_circuits.circuits.tracing.paired_run import (
    Boundary,
    PairedRun,
    Pulled,
    allowing_for_scores,
    by_sequence,
    is_unequal,
    size_of,
)
from tl_circuits.circuits.tracing.plan import Check
from tl_circuits.core.graph import EMBED, KINDS, LOGITS, Added, Mlp, Node, Reader
from tl_circuits.core.heads import Head
from tl_circuits.model.anatomy import EMBEDDING

AtReaders = dict[Boundary, Float[Tensor, "reader sequence seq ..."]]

_STREAMS = ("resid_pre", "resid_mid", "resid_post")


class Difference:
    """`written` [sequence, writer, seq, d_model] is the difference in what each writer adds to the stream."""

    def __init__(self, run: PairedRun) -> None:
        self.run, self.view, self.wiring = run, run.plan.view, run.plan.wiring
        self.heads = {layer.index: HeadsOfLayer(run, layer) for layer in self.view.reading.layers if layer.n_heads}
        embedded = run.at[EMBEDDING.hook].delta
        self.written = embedded.new_empty(len(embedded), len(self.wiring.writers), *embedded.shape[1:])
        self._writers_in: dict[Boundary, slice] = {}  # Those whose sum each boundary holds.
        self._summands: dict[Boundary, list[Boundary]] = {}  # What each stream is the sum of, if nothing is added.

        since_last_stream: list[Boundary] = []
        for boundary in run.boundaries:
            if boundary.role == "written":
                self._note_output(boundary)
                since_last_stream.append(boundary)
            elif boundary.role in _STREAMS:
                self._note_stream(boundary, since_last_stream)
                since_last_stream = [boundary]

    def _note_output(self, boundary: Boundary) -> None:
        layer = self.view.reading.layers[boundary.layer]
        is_mixer = boundary is self.run.at.get(str(layer.mixer_out))
        first = self.wiring.writer_index[layer.nodes[0] if is_mixer else Mlp(layer.index)]
        if is_mixer and layer.n_heads:
            self._writers_in[boundary] = slice(first, first + layer.n_heads)
            self.written[:, self._writers_in[boundary]] = self.heads[layer.index].written().transpose(0, 1)
        else:
            self._writers_in[boundary] = slice(first, first + 1)
            self.written[:, first] = boundary.delta

    def _note_stream(self, boundary: Boundary, summands: list[Boundary]) -> None:
        node = Added(boundary.layer, boundary.role)
        n_before = self.wiring.n_writers_before(node)
        self._writers_in[boundary] = slice(0, n_before + (node in self.wiring.writer_index))
        self._summands[boundary] = summands
        if not summands:
            self.written[:, 0] = boundary.delta
        elif node in self.wiring.writer_index:
            self.written[:, n_before] = boundary.delta - sum(summand.delta for summand in summands)
        else:
            runs = [torch.stack([point.value.detach(), point.twin]) for point in (boundary, *summands)]
            size = sum(both.norm(dim=-1) for both in runs)
            has_more = (runs[0] - sum(runs[1:])).norm(dim=-1) > 1e-5 * size
            self.run.checks.append(Check(has_more.any(), partial(self.run.plan.add_node, node), ""))

    # Edges.

    def effects(self, g: AtReaders, n_readers: int, n_sources: int, *, by_position: bool = False) -> Tensor:
        """[sequence, reader, source], or with a last axis of positions, those at which the sources wrote."""
        n_sequences, _, length, _ = self.written.shape
        effects = self.written.new_zeros(n_sequences, n_readers, n_sources, *[length] * by_position)
        for boundary, g_there in g.items():
            if boundary in self._writers_in:
                sources = self._writers_in[boundary]
                written = self.written[:, sources]
                if by_position:
                    effects[:, :, sources] += einsum(g_there, written, "r b seq d, b s seq d -> b r s seq")
                else:
                    effects[:, :, sources] += g_there.flatten(2).transpose(0, 1) @ written.flatten(2).mT
                continue
            direct = (g_there * boundary.delta).flatten(4 if boundary.role == "z" else 3).sum(-1)
            direct = direct.view(*direct.shape[:3], -1).permute(1, 0, 3, 2)
            first = self.wiring.writer_index[Head(boundary.layer, 0) if boundary.role == "z" else EMBED]
            effects[:, :, first : first + direct.shape[2]] += direct if by_position else direct.sum(-1)
        return effects

    def _boundary_of(self, node: Node) -> Boundary:
        return self.run.at[LOGITS if node == LOGITS else self.view.site(node).hook]

    def _at_one_reader(self, node: Node, pulled: Pulled, g: Tensor) -> AtReaders:
        """For a node with one input, from `g` at its output and what that became when it was pulled back."""
        boundary = self._boundary_of(node)
        pulled = HeadsOfLayer.past_projections(pulled)
        for summand in self._summands.get(boundary, ()):  # What only passes through is no part of what is added.
            pulled[summand] = pulled.get(summand, 0) - g
        return {source: g_there[None] for source, g_there in pulled.items()}

    @cached_property
    def at_logits(self) -> AtReaders:
        return self._at_one_reader(LOGITS, self._boundary_of(LOGITS).pulled, self.written)

    def edges(self, *, by_position: bool) -> Float[Tensor, "sequence edge ..."]:
        """Every edge's effect, reader by reader."""
        return torch.cat([effects.flatten(1, 2) for effects in self._edges_by_depth(by_position)], 1)

    def _edges_by_depth(self, by_position: bool) -> Iterator[Tensor]:
        for node in (*self.wiring.writers[1:], LOGITS):
            boundary, n_sources = self._boundary_of(node), self.wiring.n_writers_before(node)
            effects = partial(self.effects, n_sources=n_sources, by_position=by_position)
            if not isinstance(node, Head):
                yield effects({} if boundary.g is None else self._at_one_reader(node, boundary.pulled, boundary.g), 1)
            elif node.head == 0:
                layer = self.heads[node.layer]
                into_heads = effects({}, len(KINDS) * layer.n_heads).unflatten(1, (layer.n_heads, len(KINDS)))
                if boundary.g is not None:
                    for heads in layer.rounds():
                        n_readers = len(KINDS) * len(range(layer.n_heads)[heads])
                        found = effects(layer.at_readers(boundary.g, heads), n_readers)
                        into_heads[:, heads] = found.unflatten(1, (-1, len(KINDS)))
                self._check_heads(node.layer, boundary, into_heads)
                yield into_heads.flatten(1, 2)

    def _check_heads(self, layer: int, z: Boundary, into_heads: Tensor) -> None:
        """What goes into each head comes out of it."""
        if z.g is not None:
            came_out, went_in = (z.delta * z.g).sum((1, 3)), into_heads.flatten(2).sum(2)
            size = size_of(z, z.g) + sum(size_of(source, g) for source, g in z.pulled.items())
            size = allowing_for_scores(size + by_sequence(into_heads.abs()), self.run.paired.largest_score)
            refusal = f"What goes into layer {layer}'s heads does not come out of them, so they can't be told apart."
            amend = partial(self.run.plan.distrust_weights, layer)
            self.run.checks.append(Check(is_unequal(went_in, came_out, size[:, None]), amend, refusal))

    # Single steps, of which paths are made.

    def at_output(self, node: Node, g: Pulled) -> Tensor:
        """The part of one reader's `g` that reaches what this node adds to the stream."""
        index = self.wiring.writer_index[node]
        holding = [there for there, held in self._writers_in.items() if there in g and held.start <= index < held.stop]
        return sum((g[boundary] for boundary in holding), start=torch.zeros_like(self.written[:, 0]))

    def back_through(self, node: Node, g: Pulled) -> tuple[list[Reader], AtReaders]:
        """This node's readers, and one later reader's `g` carried through the node to each."""
        boundary, at_output = self._boundary_of(node), self.at_output(node, g)
        if not isinstance(node, Head):
            return [Reader(node)], self._at_one_reader(node, boundary.pull(at_output), at_output)
        layer, head = self.heads[node.layer], slice(node.head, node.head + 1)
        g_z = layer.at_z(at_output, head) + g.get(boundary, 0)
        return [Reader(node, kind) for kind in KINDS], layer.at_readers(g_z, head)

    def from_embedding(self, g: Pulled) -> Float[Tensor, " sequence"]:
        """The effect of the edge from the embedding into one reader."""
        looked_up = [by_sequence(g[source] * source.delta) for source in g if source.role == "lookup"]
        return sum(looked_up, start=by_sequence(self.at_output(EMBED, g) * self.written[:, 0]))

    @cached_property
    def via_first_mlp(self) -> Tensor:
        """What the embedding's difference becomes through the first MLP alone. Most large paths begin so.

        The way back is linear in `g`, so its own gradient runs forwards.
        """
        with torch.enable_grad():
            g = torch.zeros_like(self.written[:, 0]).requires_grad_()
            effect = self.from_embedding(self._boundary_of(Mlp(0)).pull(g, create_graph=True)).sum()
            return torch.autograd.grad(effect, g)[0] if effect.requires_grad else g.detach()
