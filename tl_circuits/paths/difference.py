"""Two runs of some pairs of rows, as one linear map from the difference in the embedding to that in the measure."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.activations.measures import Answer, UsersMetric
from tl_circuits.core.batch import Batch
from tl_circuits.core.block import Block
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import KINDS, LOGITS, Mlp, Node, Reader
from tl_circuits.core.heads import Head
from tl_circuits.core.norms import Stream, soft_capped
from tl_circuits.host.checks import Gap, stream_gap
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.runs import Run
from tl_circuits.paths.rules import AttentionRule, MlpRule, NormRule, Pair, cap_slope, delta

AtReaders = Float[Tensor, "batch reader seq d_model"]

_POINTS_ON_THE_LINE = 4


def _answer_rule(measure: Answer, scaled: Pair, rows: slice) -> tuple[Pair, Stream]:
    """The measure in both runs, and `g` after the final norm."""
    unembedding, batch = measure.view.unembedding, measure.batch[rows]
    uncapped = torch.stack([measure.uncapped(measure.last_of(x, rows), unembedding, rows) for x in scaled])
    slope = cap_slope(uncapped, unembedding.soft_cap)
    weights = measure.signs.expand_as(uncapped[0]) if slope is None else measure.signs * slope
    direction = weights[:, None] @ unembedding.columns(measure.ids[rows])
    is_last = torch.arange(batch.length, device=scaled.device) == batch.lengths[:, None] - 1
    return soft_capped(uncapped, unembedding.soft_cap) @ measure.signs, direction * is_last[..., None]


def _mean_gradient(metric: Callable[[Tensor], Tensor], logits: Pair) -> Tensor:
    """Along the line between the two runs' logits, by Gauss-Legendre quadrature."""
    total = torch.zeros_like(logits[0])
    for place, weight in zip(*np.polynomial.legendre.leggauss(_POINTS_ON_THE_LINE), strict=True):
        with torch.enable_grad():
            point = torch.lerp(logits[1], logits[0], float(place + 1) / 2).requires_grad_()
            value = metric(point)
            if not value.requires_grad:
                raise CircuitsError(
                    "This metric has no gradient, so its change can't be divided among the logits. Compute it with "
                    "tensor operations, without argmax or .item(), or use patch, which needs no gradient."
                )
            total.add_(torch.autograd.grad(value.sum(), point)[0], alpha=float(weight) / 2)
    return total


def _metric_rule(measure: UsersMetric, scaled: Pair, rows: slice) -> tuple[Pair, Stream]:
    """The metric's mean gradient, corrected along the logits' difference so that it gives the metric's exactly."""
    unembedding = measure.view.unembedding

    def metric(logits: Tensor) -> Tensor:
        return measure.of_logits(measure.filled(logits, rows).clone(), rows)

    uncapped = unembedding.uncapped(scaled)
    logits = soft_capped(uncapped, unembedding.soft_cap)
    values, g = torch.stack([metric(run) for run in logits]), _mean_gradient(metric, logits)
    step = delta(logits).mul_(measure.batch.real[rows, :, None])
    missing, size = delta(values) - (g * step).sum((1, 2)), step.square().sum((1, 2))
    if not measure.has_errors:  # One number for all the rows has one correction for them all.
        missing, size = missing.sum(0, keepdim=True), size.sum(0, keepdim=True)
    g.addcmul_(step, (missing / size).where(size > 0, 0)[:, None, None])
    slope = cap_slope(uncapped, unembedding.soft_cap)
    return values, unembedding.carried_back(g if slope is None else g * slope)


class Difference:
    """`written` is the difference in what each writer wrote, and `values` the measure in the two runs."""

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
            streams = self._through(layer, streams)
            after_each_layer.append(streams)
        self.gaps = self._gaps(Batch(tokens.flatten(0, 1), clean.real.repeat(2, 1)), after_each_layer)

        scaled = streams / view.final_norm.scale(streams)
        self.values, g = (
            _answer_rule(measure, scaled, rows) if isinstance(measure, Answer) else _metric_rule(measure, scaled, rows)
        )
        self.at_logits = NormRule(view.unembedding.norm, streams).back(g)

    def _through(self, layer: int, streams: Pair) -> Pair:
        block, first = self._block(layer), self.wiring.n_writers_before(Head(layer, 0))
        heads = AttentionRule(block.attention, streams)
        self._attention_rules.append(heads)
        self.written[:, first : first + self.view.heads.n_heads] = heads.written(block.attention)
        middle = streams + heads.outputs
        if block.mlp is None:
            return middle
        mlp = MlpRule(block.mlp, streams if block.parallel else middle)
        self._mlp_rules.append(mlp)
        self.written[:, first + self.view.heads.n_heads] = delta(mlp.outputs)
        return middle + mlp.outputs

    def _gaps(self, both: Batch, after_each_layer: list[Pair]) -> list[Gap]:
        """Between these two runs and the model's own."""
        run, ours = Run(self.view, both), [pair.flatten(0, 1) for pair in after_each_layer]
        with self.view.in_float32():
            theirs = run.get(hook_name("resid_post", layer) for layer in range(len(ours)))
            output_gaps = run.output_gaps(theirs[-1])
        largest = torch.stack([rule.largest_score for rule in self._attention_rules]).cummax(0).values
        gaps = [stream_gap(layer, ours[layer], theirs[layer], both.real, largest[layer]) for layer in range(len(ours))]
        return gaps + output_gaps

    def release(self) -> None:
        """Free its memory before the next piece takes as much, though a loop still names it."""
        vars(self).clear()

    def effects_into(self, node: Node, g: AtReaders, *, by_position: bool = False) -> Tensor:
        """[batch, reader, source], or with a last axis of positions, for readers as deep as `node`."""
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
            carried = self._attention_rules[node.layer].back(block.attention, g, slice(node.head, node.head + 1))
            return [Reader(node, kind) for kind in KINDS], carried
        rule = self._mlp_rules[node.layer]
        assert block.mlp is not None
        return [Reader(node)], rule.back_from_neurons(block.mlp, rule.back_to_neurons(block.mlp, g))[:, None]

    def backward(self, *, by_position: bool) -> tuple[Float[Tensor, "batch edge ..."], Float[Tensor, "batch neuron"]]:
        """One pass back. Edges are in the order of `Wiring.edges`, and neurons layer by layer."""
        g = self.at_logits  # The sum of `g` at every reader further on.
        edges, neurons = [self.effects_into(LOGITS, g[:, None], by_position=by_position)], [g.new_zeros(len(g), 0)]
        for layer in reversed(range(self.view.heads.n_layers)):
            block, at_heads_output = self._block(layer), g
            if block.mlp is not None:
                rule = self._mlp_rules[layer]
                at_neurons = rule.back_to_neurons(block.mlp, g)
                at_input = rule.back_from_neurons(block.mlp, at_neurons)
                neurons.append((rule.neuron_difference * at_neurons).sum(1))
                edges.append(self.effects_into(Mlp(layer), at_input[:, None], by_position=by_position))
                g = g + at_input
                at_heads_output = at_heads_output if block.parallel else g
            at_heads = self._attention_rules[layer].back(block.attention, at_heads_output, slice(None))
            edges.append(self.effects_into(Head(layer, 0), at_heads, by_position=by_position))
            g = g + at_heads.sum(1)
        return torch.cat([effects.flatten(1, 2) for effects in edges[::-1]], 1), torch.cat(neurons[::-1], 1)
