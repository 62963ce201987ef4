"""The one-run expansions, for every head at once.

`expand_logits`, `term_sources` and `expand_attention` each divide a run among its writers, one head at a time. They
are all linear, so it is far cheaper to carry the measure backwards, and meet it with what each writer wrote.
Below, `at_x` is how much the measure would rise for each unit added to `x`, with patterns and norm scales frozen.
"""

from functools import partial
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.circuits.explaining.question import Question
from tl_circuits.core.devices import check_fits
from tl_circuits.core.graph import Mlp
from tl_circuits.core.heads import Head
from tl_circuits.model.checks import refuse_unless_close
from tl_circuits.model.parts.attention import Pattern, PerHead
from tl_circuits.model.parts.norms import Stream, soft_capped
from tl_circuits.passes.rules import chord_slope, logarithmic_mean
from tl_circuits.passes.runs import Run
from tl_circuits.paths.frozen import Frozen

AtHeads = Float[Tensor, "head seq d_model"]


class Effects(NamedTuple):
    """Edges are in the order of `Wiring.edges`. A writer's effect is the sum of the paths through it."""

    edges: Float[Tensor, " edge"]
    writers: Float[Tensor, "writer position"]


class _Layer:
    """One layer's heads in this run."""

    def __init__(self, run: "OneRun", layer: int) -> None:
        frozen = run.frozen
        self.attention = attention = frozen.layers[layer]
        self.scale, self.output_scale = frozen.scales[layer][0], frozen.output_scales[layer][0]
        self.pattern = frozen.pattern(layer)[0]
        stream = frozen.streams[layer][0]
        self.values = attention.V.linear(stream / self.scale)
        self.projected = {kind: attention.project(kind, attention.norm(stream)) for kind in "QK"}
        self.queries, self.keys = (attention.placed(kind, self.projected[kind]) for kind in "QK")

    def at_z(self, at_output: Stream) -> PerHead:
        return einsum(at_output / self.output_scale, self.attention.W_O, "seq d, head e d -> head seq e")

    def at_scores(self, at_z: PerHead) -> Pattern:
        """Weights under which the scores add up to what each head gains by its pattern, over scores of zero.

        This is the softmax rule of `passes/rules.py`. A gradient would not do: a sharp pattern's is zero.
        """
        scores = self.attention.scores(self.queries, self.keys)
        both = scores, torch.zeros_like(scores)
        real, even = (self.attention.softmax_input(x).log_softmax(-1) for x in both)
        weights = logarithmic_mean((real, even))
        worth = at_z @ self.values.mT  # What each destination would get by attending to each source alone.
        typical = (weights * worth).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        capped = partial(soft_capped, cap=self.attention.soft_cap)
        return weights * (worth - typical) * chord_slope(capped, both, (capped(scores), both[1]))

    def at_projection(self, kind: str, at_scores: Pattern) -> PerHead:
        """At the queries with the keys held as they are, or the other way round."""
        attention = self.attention
        at_placed = at_scores @ self.keys if kind == "Q" else at_scores.mT @ self.queries
        if attention.rotary is not None:
            at_placed = attention.rotary.rotate_back(at_placed)
        return at_placed / attention.divisor / attention.projection(kind).head_norm.scale(self.projected[kind])

    def at_input(self, kind: str, at_projection: PerHead) -> AtHeads:
        return at_projection @ self.attention.projection(kind).W.mT / self.scale


class Attending(NamedTuple):
    """What each head does at one destination."""

    attention: Float[Tensor, "head source"]
    moved: Float[Tensor, "head source"]  # Attention times the length of the vector moved, as a share of the row.
    direct: Float[Tensor, "head source"]  # The direct effect on the measure, which is 0 before the last position.


class OneRun:
    def __init__(self, question: Question) -> None:
        self.view = view = question.view
        self.wiring, length = view.wiring, question.prompt.length
        shape = len(self.wiring.writers), length, view.d_model
        n_numbers = torch.Size(shape).numel() + len(view.heads.all()) * length**2
        n_bytes = n_numbers * view.dtype.itemsize
        check_fits("Holding each head's pattern and output", n_bytes, view.device, "Shorten the prompt.")
        run = Run.of(view, question.prompt)
        self.frozen = Frozen(run, view.attention_layers(), None, holds_patterns=True)
        refuse_unless_close(
            self.frozen.mismatches + run.output_mismatches(self.frozen.final), "its effects would not add up"
        )

        self.written = self.frozen.embedded.new_empty(shape)
        self.written[0] = self.frozen.embedded[0]
        for layer, attention in enumerate(self.frozen.layers):
            first, after = self.n_before(layer), self.n_before(layer) + view.heads.n_heads
            self.written[first:after] = self.frozen.z(layer, self.frozen.streams[layer])[0] @ attention.W_O
            if view.has_mlps:
                self.written[after] = self.frozen.sources[Mlp(layer)][0]

        self.at_logits = torch.zeros_like(self.written[0])
        self.at_logits[-1] = question.direction() / self.frozen.final_scale[0, -1]
        self.direct = self.written[:, -1] @ self.at_logits[-1]
        last = self.frozen.final[0, -1] / self.frozen.final_scale[0, -1]
        self.of_biases = question.measure(view.unembedding.uncapped(last)) - self.direct.sum()

    def n_before(self, layer: int) -> int:
        """How many writers this layer's heads can read."""
        return self.wiring.n_writers_before(Head(layer, 0))

    def effects(self) -> Effects:
        """A value edge is the sum of the paths through it. Edges into MLPs are NaN, as their outputs are given.

        A head's query edges divide what it gains by its pattern, and its key edges divide the same gain again.
        So only value edges are followed further back, and count towards a writer.
        """
        at_output, edges = self.at_logits, [self.direct]
        writers = (self.written * self.at_logits).sum(-1)
        for number in reversed(range(self.view.heads.n_layers)):
            if self.view.has_mlps:
                edges.append(self.direct.new_full((self.wiring.n_writers_before(Mlp(number)),), torch.nan))
            layer, earlier = _Layer(self, number), self.written[: self.n_before(number)]
            at_z = layer.at_z(at_output)
            at_scores = layer.at_scores(at_z)
            at_query, at_key = (layer.at_input(kind, layer.at_projection(kind, at_scores)) for kind in "QK")
            at_value = layer.at_input("V", layer.pattern.mT @ at_z)
            at_readers = torch.stack([at_query, at_key, at_value], 1).flatten(0, 1)
            edges.append((at_readers.flatten(1) @ earlier.flatten(1).T).flatten())
            writers[: len(earlier)] += einsum(earlier, at_value.sum(0), "writer seq d, seq d -> writer seq")
            at_output = at_output + at_value.sum(0)
        return Effects(torch.cat(edges[::-1]), writers)

    def attending(self, number: int, destinations: Int[Tensor, " head"]) -> Attending:
        layer, heads = _Layer(self, number), torch.arange(len(destinations), device=destinations.device)
        attention = layer.pattern[heads, destinations]
        moved = attention * (layer.values @ layer.attention.W_O).norm(dim=-1)
        total = moved.sum(-1, keepdim=True)
        at_z = layer.at_z(self.at_logits)[heads, destinations]
        direct = attention * einsum(layer.values, at_z, "head source e, head e -> head source")
        return Attending(attention, moved / total.where(total > 0, 1), direct)

    def score_writers(self, number: int) -> list[str]:
        """What `score_leads` divides a score among."""
        earlier = self.wiring.writers[1 : self.n_before(number)]
        return ["token", *([] if self.view.W_pos is None else ["position"]), *map(str, earlier), "bias"]

    def score_leads(
        self, number: int, destinations: Int[Tensor, " head"], sources: Int[Tensor, " head"]
    ) -> Float[Tensor, "head writer query_or_key"]:
        """Each writer's part of the lead of one source's score over the mean of the scores that the head can see."""
        layer, heads = _Layer(self, number), torch.arange(len(destinations), device=destinations.device)
        attention, length = layer.attention, self.frozen.batch.length
        is_seen = ~attention.hidden(attention.distances(length, length))[destinations]
        at_scores = torch.zeros_like(layer.pattern)
        at_scores[heads, destinations] = -is_seen.to(at_scores.dtype) / is_seen.sum(-1, keepdim=True)
        at_scores[heads, destinations, sources] += 1
        lead = (at_scores * attention.scores(layer.queries, layer.keys)).sum((1, 2))

        tokens, sides = self.view.token_stream(self.frozen.batch.tokens[0]), []
        for kind in "QK":
            at_projection = layer.at_projection(kind, at_scores)
            at_input = layer.at_input(kind, at_projection).flatten(1)
            of_writers = at_input @ self.written[: self.n_before(number)].flatten(1).T
            parts = [at_input @ tokens.flatten()]
            if attention.shortformer is not None:  # These positions join after the norm, so they meet unfolded weights.
                projection = attention.projection(kind)
                positions = projection.head_norm.linear(attention.shortformer[:length] @ projection.raw)
                parts.append((at_projection * positions).sum((1, 2)))
            elif self.view.W_pos is not None:
                parts.append(of_writers[:, 0] - parts[0])
            listed = torch.cat([torch.stack(parts, 1), of_writers[:, 1:]], 1)
            sides.append(torch.cat([listed, (lead - listed.sum(1))[:, None]], 1))
        return torch.stack(sides, -1)
