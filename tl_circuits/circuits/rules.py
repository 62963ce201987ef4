"""How a difference between two runs passes through each operation, exactly.

Write `Δ` for clean minus corrupt, and a bar for the mean of the two runs. Each rule is linear in its input's `Δ`:

    product        Δ(ab) = Δa b̄ + ā Δb
    elementwise    Δf = (the slope of the chord between the two runs) Δx
    norm's scale   Δ(1/σ) = -(2/d) (x̄ · Δx) / (σ σ' (σ + σ')),   where σ and σ' are the two runs' scales
    softmax        Δp = m (Δs - Σ m Δs / Σ m),   with m = Δp / Δlog p

So the rules can be chained, as derivatives are in backpropagation, and like those they are cheapest to use backwards.
`back` carries a vector `g` from an operation's output to its input, so that `Δinput · back(g) = Δoutput · g`. Think
of `g` as a gradient that is exact for the whole step from one run to the other.

A `Pair` is a tensor whose first axis is (clean, corrupt).
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.model.parts.attention import Attention, Pattern, PerHead
from tl_circuits.model.parts.block import FeedForward, NeuronLayer, Neurons
from tl_circuits.model.parts.norms import Norm, Stream, soft_capped

Pair = Float[Tensor, "2 ..."]

EVERY_HEAD = slice(None)


def delta(pair: Pair) -> Tensor:
    return pair[0] - pair[1]


def midpoint(pair: Pair) -> Tensor:
    return (pair[0] + pair[1]) / 2


def chord_slope(function: Callable[[Tensor], Tensor], inputs: Pair, outputs: Pair) -> Tensor:
    """`Δf / Δx`, or the derivative where `Δx` is so small that rounding would swamp the ratio."""
    step = delta(inputs)
    is_tiny = step.abs() < torch.finfo(step.dtype).eps ** (1 / 3)
    on_one_side = inputs[0] * inputs[1] >= 0  # Across zero the ratio is safe, and ReLU's derivative would be wrong.
    with torch.enable_grad():
        middle = midpoint(inputs).requires_grad_()
        (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
    return torch.where(is_tiny & on_one_side, derivative, delta(outputs) / step)


def cap_slope(inputs: Pair, cap: float | None) -> Tensor | None:
    """The same for a soft cap, `cap * tanh(x / cap)`, if the model has one."""
    if cap is None:
        return None
    return chord_slope(lambda x: soft_capped(x, cap), inputs, soft_capped(inputs, cap))


def logarithmic_mean(log_p: Pair) -> Tensor:
    """`Δp / Δlog p`, which is `p` where the two agree and 0 where both are masked."""
    larger_p = log_p.amax(0).exp()
    distance = delta(log_p).abs().nan_to_num(nan=0.0).clamp(min=1e-30)  # Two masked entries give NaN.
    return larger_p * -torch.expm1(-distance) / distance


class NormRule:
    """A norm is a product, `x * (1/σ)`, so `Δ(x/σ) = Δx * mean(1/σ) + x̄ * Δ(1/σ)`.

    QK norm has a rule for each head, along the axis after the batch. `heads` picks among those.
    """

    def __init__(self, norm: Norm, inputs: Pair) -> None:
        self.norm = norm
        if norm.rescales:
            clean_scale, corrupt_scale = norm.scale(inputs)
            self._mean_input = norm.centred(midpoint(inputs))
            self._mean_inverse_scale = (1 / clean_scale + 1 / corrupt_scale) / 2
            # Times `x̄ · Δx`, this is the second term.
            scales = clean_scale * corrupt_scale * (clean_scale + corrupt_scale)
            self._through_scale = self._mean_input * (-2 / inputs.shape[-1]) / scales

    def _rescaled(self, x: Tensor, heads: slice) -> Tensor:
        """The rule for centring and dividing by the scale. It is symmetric, so it serves forwards and backwards."""
        if not self.norm.rescales:
            return x
        first_term = self.norm.centred(x) * self._mean_inverse_scale[:, heads]
        along_mean_input = torch.linalg.vecdot(x, self._mean_input[:, heads])[..., None]
        return first_term.addcmul_(along_mean_input, self._through_scale[:, heads])

    def _with_gain(self, x: Tensor) -> Tensor:
        return x if self.norm.gain is None else x * self.norm.gain

    def forward(self, difference: Tensor) -> Tensor:
        return self._with_gain(self._rescaled(difference, EVERY_HEAD))

    def back(self, g: Tensor, heads: slice = EVERY_HEAD) -> Tensor:
        return self._rescaled(self._with_gain(g), heads)


class AttentionRule:
    """Runs a layer's attention on both inputs, and keeps what its rule needs. It holds none of the layer's matrices."""

    def __init__(self, attention: Attention, streams: Pair) -> None:
        normed = attention.norm(streams)
        raw_queries, raw_keys, values = (attention.project(kind, normed) for kind in "QKV")
        queries = attention.placed("Q", raw_queries)  # Through any QK norm and rotary positions.
        keys = attention.placed("K", raw_keys)
        scores = attention.scores(queries, keys)
        log_patterns = attention.softmax_input(scores).log_softmax(-1)
        patterns = log_patterns.exp()
        z = patterns @ values
        summed = attention.summed(z)
        self.outputs = attention.output_norm(summed)
        self.largest_score = scores.abs().amax()

        self._input_norm = NormRule(attention.norm, streams[:, :, None])  # The new axis stands for every head.
        self._query_norm = NormRule(attention.Q.head_norm, raw_queries)
        self._key_norm = NormRule(attention.K.head_norm, raw_keys)
        self._output_norm = NormRule(attention.output_norm, summed[:, :, None])
        self._mean_queries = midpoint(queries)
        self._mean_keys = midpoint(keys)
        self._mean_values = midpoint(values)
        self._mean_pattern = midpoint(patterns)
        self._softmax_weights = logarithmic_mean(log_patterns)
        self._cap_slope = cap_slope(scores, attention.soft_cap)
        self._z_difference = delta(z)

    def written(self, attention: Attention) -> Float[Tensor, "batch head seq d_model"]:
        """The difference in what each head writes."""
        return self._output_norm.forward(_times_each_head(self._z_difference, attention.raw_W_O))

    def back(self, attention: Attention, g: Stream, heads: slice) -> Float[Tensor, "batch head*kind seq d_model"]:
        """`g` at the Q, K and V input of each of these heads, from `g` at their output."""
        g_z = self._back_to_z(attention, g, heads)
        # z = pattern @ values, and scores = queries @ keys.T, so each follows the rule for a product.
        g_values = self._mean_pattern[:, heads].mT @ g_z
        g_pattern = g_z @ self._mean_values[:, heads].mT
        g_scores = self._back_through_softmax(g_pattern, heads) / attention.divisor
        g_queries = g_scores @ self._mean_keys[:, heads]
        g_keys = g_scores.mT @ self._mean_queries[:, heads]

        if attention.rotary is not None:
            g_queries = attention.rotary.rotate_back(g_queries)
            g_keys = attention.rotary.rotate_back(g_keys)
        g_queries = self._query_norm.back(g_queries, heads)
        g_keys = self._key_norm.back(g_keys, heads)

        g_normed = [
            _times_each_head(g_queries, attention.Q.raw[heads].mT),
            _times_each_head(g_keys, attention.K.raw[heads].mT),
            _times_each_head(g_values, attention.V.raw[heads].mT),
        ]
        return self._input_norm.back(torch.stack(g_normed, dim=2).flatten(1, 2))

    def _back_to_z(self, attention: Attention, g: Stream, heads: slice) -> PerHead:
        W_O = attention.raw_W_O[heads]  # [head, d_head, d_model]
        g_summed = self._output_norm.back(g[:, None])[:, 0]
        g_z = g_summed @ W_O.flatten(0, 1).T  # [batch, seq, head * d_head]
        return g_z.unflatten(-1, W_O.shape[:2]).transpose(1, 2)

    def _back_through_softmax(self, g_pattern: Pattern, heads: slice) -> Pattern:
        weights = self._softmax_weights[:, heads]
        weighted = weights * g_pattern
        weighted_mean = weighted.sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        g_scores = weighted - weights * weighted_mean
        return g_scores if self._cap_slope is None else g_scores * self._cap_slope[:, heads]


def _times_each_head(x: PerHead, W: Float[Tensor, "head d_head d_model"]) -> Float[Tensor, "batch head seq d_model"]:
    """The same as `x @ W`, which would copy `W` for every row of the batch."""
    by_head = x.transpose(0, 1).flatten(1, 2)  # [head, batch * seq, d_head]
    return (by_head @ W).unflatten(1, (len(x), -1)).transpose(0, 1)


def _neurons_of(mlp: FeedForward) -> NeuronLayer:
    assert isinstance(mlp.body, NeuronLayer), "read_for_trace refuses any other MLP"
    return mlp.body


class MlpRule:
    """The same for an MLP. Its neurons are `f(up)`, or in a gated MLP the product `f(gate) * up`."""

    def __init__(self, mlp: FeedForward, streams: Pair) -> None:
        body, normed = _neurons_of(mlp), mlp.norm(streams)
        up = body.up(normed)
        # Δneurons = Δup * _by_up + Δgate * _by_gate
        self._by_gate: Tensor | None = None
        if body.gate is None:
            neurons = body.activation(up)
            self._by_up = chord_slope(body.activation, up, neurons)
        else:
            gate = body.gate(normed)
            activated = body.activation(gate)
            neurons = activated * up
            self._by_up = midpoint(activated)
            self._by_gate = chord_slope(body.activation, gate, activated) * midpoint(up)
        summed = body.down(neurons)
        self.outputs = mlp.output_norm(summed)
        self.neuron_difference = delta(neurons)
        self._input_norm = NormRule(mlp.norm, streams)
        self._output_norm = NormRule(mlp.output_norm, summed)

    def forward(self, mlp: FeedForward, difference: Stream) -> Stream:
        """The part of the output's difference that comes from this part of the input's."""
        body, normed = _neurons_of(mlp), self._input_norm.forward(difference)
        neurons = normed @ body.up.W * self._by_up
        if body.gate is not None and self._by_gate is not None:
            neurons = neurons + normed @ body.gate.W * self._by_gate
        return self._output_norm.forward(neurons @ body.down.W)

    def back_to_neurons(self, mlp: FeedForward, g: Stream) -> Neurons:
        return self._output_norm.back(g) @ _neurons_of(mlp).down.W.T

    def back_from_neurons(self, mlp: FeedForward, g: Neurons) -> Stream:
        body = _neurons_of(mlp)
        g_normed = (g * self._by_up) @ body.up.W.T
        if body.gate is not None and self._by_gate is not None:
            g_normed = g_normed + (g * self._by_gate) @ body.gate.W.T
        return self._input_norm.back(g_normed)
