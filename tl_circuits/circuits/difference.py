"""Two runs of some pairs of rows, as one linear map from the difference in the embedding to that in the measure.

Going forwards gives the difference in what each writer wrote. Going back, by `rules.py`, gives a vector `g` at each
reader. The effect of the edge between them is their dot product:

    effect(source -> reader) = Δ(what the source wrote) · g(reader)
"""

from collections.abc import Callable
from functools import cached_property

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.measure_rules import measure_rule
from tl_circuits.circuits.rules import EVERY_HEAD, AttentionRule, MlpRule, NormRule, Pair, delta
from tl_circuits.core.graph import KINDS, LOGITS, Mlp, Node, Reader
from tl_circuits.core.heads import Head
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.checks import Gap, stream_gap
from tl_circuits.model.hooks import hook_name
from tl_circuits.model.parts.block import Block
from tl_circuits.model.parts.norms import Stream
from tl_circuits.passes.measures import Answer, UsersMetric
from tl_circuits.passes.runs import Run

AtReaders = Float[Tensor, "batch reader seq d_model"]


class Difference:
    """Making one runs the model forwards on both inputs.

    `written` [batch, writer, seq, d_model] is the difference in what each writer wrote, `values` [2, batch] the
    measure in the two runs, `at_logits` the `g` that the backward pass starts from, and `gaps` how far these runs are
    from the model's own.
    """

    def __init__(
        self, measure: Answer | UsersMetric, corrupt: Batch, rows: slice, block: Callable[[int], Block]
    ) -> None:
        view, clean = measure.view, measure.batch[rows]
        self.view, self.wiring, self._block = view, view.wiring, block
        self._attention_rules: list[AttentionRule] = []
        self._mlp_rules: list[MlpRule] = []

        tokens = torch.stack([clean.tokens, corrupt.tokens[rows]])
        streams = view.embed(tokens)
        self.written = streams.new_empty(len(clean), len(view.wiring.writers()), clean.length, view.d_model)
        self.written[:, 0] = delta(streams)
        after_each_layer = []
        for layer in range(view.heads.n_layers):
            streams = self._through_layer(layer, streams)
            after_each_layer.append(streams)

        both = Batch(tokens.flatten(0, 1), clean.real.repeat(2, 1))
        self.gaps = self._gaps(both, after_each_layer)
        self.values, g = measure_rule(measure, streams / view.final_norm.scale(streams), rows)
        self.at_logits = NormRule(view.unembedding.norm, streams).back(g)

    def _through_layer(self, layer: int, streams: Pair) -> Pair:
        block = self._block(layer)
        first_head = self.wiring.n_writers_before(Head(layer, 0))
        after_heads = first_head + self.view.heads.n_heads

        heads = AttentionRule(block.attention, streams)
        self._attention_rules.append(heads)
        self.written[:, first_head:after_heads] = heads.written(block.attention)
        middle = streams + heads.outputs
        if block.mlp is None:
            return middle

        mlp = MlpRule(block.mlp, streams if block.parallel else middle)
        self._mlp_rules.append(mlp)
        self.written[:, after_heads] = delta(mlp.outputs)
        return middle + mlp.outputs

    def _gaps(self, both: Batch, after_each_layer: list[Pair]) -> list[Gap]:
        run, layers = Run(self.view, both), range(len(after_each_layer))
        with self.view.in_float32():
            theirs = run.get(hook_name("resid_post", layer) for layer in layers)
            output_gaps = run.output_gaps(theirs[-1])
        largest_scores = torch.stack([rule.largest_score for rule in self._attention_rules])
        largest_so_far = largest_scores.cummax(0).values
        gaps = []
        for layer in layers:
            ours = after_each_layer[layer].flatten(0, 1)
            gaps.append(stream_gap(layer, ours, theirs[layer], both.real, largest_so_far[layer]))
        return gaps + output_gaps

    def release(self) -> None:
        """Frees its memory before the next piece takes as much, though the caller's loop still names it."""
        vars(self).clear()

    def effects_into(self, node: Node, g: AtReaders, *, by_position: bool = False) -> Tensor:
        """[batch, reader, source], or with a last axis of positions, for readers that have the sources of `node`."""
        written = self.written[:, : self.wiring.n_writers_before(node)]
        if by_position:
            return einsum(g, written, "batch reader seq d, batch source seq d -> batch reader source seq")
        return g.flatten(2) @ written.flatten(2).mT

    @cached_property
    def via_first_mlp(self) -> Stream | None:
        """What the embedding's difference becomes through the first MLP alone. Most large paths begin so."""
        mlp = self._block(0).mlp
        return None if mlp is None else self._mlp_rules[0].forward(mlp, self.written[:, 0])

    def back_through(self, node: Head | Mlp, g: Stream) -> tuple[list[Reader], AtReaders]:
        """This node's readers, and `g` carried from its output to each."""
        block = self._block(node.layer)
        if isinstance(node, Head):
            one_head = slice(node.head, node.head + 1)
            at_inputs = self._attention_rules[node.layer].back(block.attention, g, one_head)
            return [Reader(node, kind) for kind in KINDS], at_inputs
        assert block.mlp is not None
        rule = self._mlp_rules[node.layer]
        at_input = rule.back_from_neurons(block.mlp, rule.back_to_neurons(block.mlp, g))
        return [Reader(node)], at_input[:, None]

    def backward(self, *, by_position: bool) -> tuple[Float[Tensor, "batch edge ..."], Float[Tensor, "batch neuron"]]:
        """Every edge's effect, in the order of `Wiring.edges`, and every neuron's, layer by layer."""
        g = self.at_logits  # The sum of `g` over all the readers passed so far, which is `g` at the stream.
        edges = [self.effects_into(LOGITS, g[:, None], by_position=by_position)]
        neurons = [g.new_zeros(len(g), 0)]
        for layer in reversed(range(self.view.heads.n_layers)):
            block = self._block(layer)
            at_heads_output = g
            if block.mlp is not None:
                rule = self._mlp_rules[layer]
                at_neurons = rule.back_to_neurons(block.mlp, g)
                at_mlp_input = rule.back_from_neurons(block.mlp, at_neurons)
                neurons.append((rule.neuron_difference * at_neurons).sum(1))
                edges.append(self.effects_into(Mlp(layer), at_mlp_input[:, None], by_position=by_position))
                g = g + at_mlp_input
                if not block.parallel:  # The MLP read these heads too.
                    at_heads_output = g
            at_heads_inputs = self._attention_rules[layer].back(block.attention, at_heads_output, EVERY_HEAD)
            edges.append(self.effects_into(Head(layer, 0), at_heads_inputs, by_position=by_position))
            g = g + at_heads_inputs.sum(1)
        edges_in_order = [effects.flatten(1, 2) for effects in reversed(edges)]
        return torch.cat(edges_in_order, 1), torch.cat(neurons[::-1], 1)
