"""How a difference between two runs passes through each operation, exactly.

Write `Δ` for clean minus corrupt, and a bar for the mean of the two runs. Each rule is linear in its input's `Δ`:

    product        Δ(ab) = Δa b̄ + ā Δb
    elementwise    Δf = (the slope of the chord) Δx
    norm's scale   Δ(1/σ) = -(2/d) (x̄ · Δx) / (σ σ' (σ + σ'))
    softmax        Δp = m (Δs - Σ m Δs / Σ m),   with m = Δp / Δlog p

Each is kept here as its transpose, `back`, which carries a vector `g` from the operation's output to its input so
that `Δinput · back(g) = Δoutput · g`. A `Pair` is a tensor whose first axis is (clean, corrupt).
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.attention import Attention, Pattern, PerHead
from tl_circuits.core.block import FeedForward, NeuronLayer, Neurons
from tl_circuits.core.norms import Norm, Stream, soft_capped

Pair = Float[Tensor, "2 ..."]


def delta(pair: Pair) -> Tensor:
    return pair[0] - pair[1]


def midpoint(pair: Pair) -> Tensor:
    return (pair[0] + pair[1]) / 2


def chord(function: Callable[[Tensor], Tensor], inputs: Pair, outputs: Pair) -> Tensor:
    """`Δf / Δx`, or the derivative where `Δx` is so small that rounding would swamp the ratio."""
    step = delta(inputs)
    # Across zero the ratio is safe, and ReLU's derivative would be wrong.
    is_tiny = (step.abs() < torch.finfo(step.dtype).eps ** (1 / 3)) & (inputs[0] * inputs[1] >= 0)
    with torch.enable_grad():
        middle = midpoint(inputs).requires_grad_()
        (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
    return torch.where(is_tiny, derivative, delta(outputs) / step)


def cap_slope(inputs: Pair, cap: float | None) -> Tensor | None:
    return None if cap is None else chord(lambda x: soft_capped(x, cap), inputs, soft_capped(inputs, cap))


def logarithmic_mean(log_p: Pair) -> Tensor:
    """`Δp / Δlog p`, which is `p` where the two agree and 0 where both are masked."""
    gap = delta(log_p).abs().nan_to_num(nan=0.0).clamp(min=1e-30)
    return log_p.amax(0).exp() * -torch.expm1(-gap) / gap


class NormRule:
    """`part` picks from the axis after the batch, for a rule that has one for each head."""

    def __init__(self, norm: Norm, inputs: Pair) -> None:
        self.norm = norm
        if norm.rescales:
            first, second = norm.scale(inputs)
            self._mean = norm.centred(midpoint(inputs))
            self._shrink = (1 / first + 1 / second) / 2
            self._pull = self._mean * (-2 / inputs.shape[-1]) / (first * second * (first + second))

    def _rescaled(self, x: Tensor, part: slice) -> Tensor:
        """The rule for centring and dividing by the scale, which is its own transpose."""
        if not self.norm.rescales:
            return x
        along_mean = torch.linalg.vecdot(x, self._mean[:, part])[..., None]
        return (self.norm.centred(x) * self._shrink[:, part]).addcmul_(along_mean, self._pull[:, part])

    def forward(self, difference: Tensor) -> Tensor:
        rescaled = self._rescaled(difference, slice(None))
        return rescaled if self.norm.gain is None else rescaled * self.norm.gain

    def back(self, g: Tensor, part: slice = slice(None)) -> Tensor:
        return self._rescaled(g if self.norm.gain is None else g * self.norm.gain, part)


class AttentionRule:
    """Runs a layer's attention on both inputs, and keeps what its rule needs. It holds none of the layer's matrices."""

    def __init__(self, attention: Attention, streams: Pair) -> None:
        normed = attention.norm(streams)
        raw_queries, raw_keys, values = (attention.project(kind, normed) for kind in "QKV")
        queries, keys = attention.placed("Q", raw_queries), attention.placed("K", raw_keys)
        scores = attention.scores(queries, keys)
        log_patterns = attention.softmax_input(scores).log_softmax(-1)
        patterns = log_patterns.exp()
        z = patterns @ values
        summed = attention.summed(z)
        self.outputs, self.largest_score = attention.output_norm(summed), scores.abs().amax()

        self._input_norm = NormRule(attention.norm, streams[:, :, None])
        self._query_norm = NormRule(attention.Q.head_norm, raw_queries)
        self._key_norm = NormRule(attention.K.head_norm, raw_keys)
        self._output_norm = NormRule(attention.output_norm, summed[:, :, None])
        self._queries, self._keys, self._values = midpoint(queries), midpoint(keys), midpoint(values)
        self._pattern, self._weights = midpoint(patterns), logarithmic_mean(log_patterns)
        self._cap_slope, self._z_difference = cap_slope(scores, attention.soft_cap), delta(z)

    def written(self, attention: Attention) -> Float[Tensor, "batch head seq d_model"]:
        """The difference in what each head writes."""
        return self._output_norm.forward(_times_each_head(self._z_difference, attention.raw_W_O))

    def _back_to_scores(self, g_z: PerHead, heads: slice) -> Pattern:
        weights = self._weights[:, heads]
        weighted = weights * (g_z @ self._values[:, heads].mT)
        g_scores = weighted - weights * (weighted.sum(-1, keepdim=True) / weights.sum(-1, keepdim=True))
        return g_scores if self._cap_slope is None else g_scores * self._cap_slope[:, heads]

    def back(self, attention: Attention, g: Stream, heads: slice) -> Float[Tensor, "batch head*kind seq d_model"]:
        """`g` at the Q, K and V input of each of these heads, from `g` at their output."""
        W_O = attention.raw_W_O[heads]
        g_summed = self._output_norm.back(g[:, None])[:, 0]
        g_z = (g_summed @ W_O.flatten(0, 1).T).unflatten(-1, W_O.shape[:2]).transpose(1, 2)
        g_scores = self._back_to_scores(g_z, heads) / attention.divisor
        g_queries, g_keys = g_scores @ self._keys[:, heads], g_scores.mT @ self._queries[:, heads]
        if attention.rotary is not None:
            g_queries, g_keys = attention.rotary.rotate_back(g_queries), attention.rotary.rotate_back(g_keys)
        projected = {
            "Q": self._query_norm.back(g_queries, heads),
            "K": self._key_norm.back(g_keys, heads),
            "V": self._pattern[:, heads].mT @ g_z,
        }
        normed = [_times_each_head(g, attention.projection(kind).raw[heads].mT) for kind, g in projected.items()]
        return self._input_norm.back(torch.stack(normed, dim=2).flatten(1, 2))


def _times_each_head(x: PerHead, W: Float[Tensor, "head d_head d_model"]) -> Float[Tensor, "batch head seq d_model"]:
    """`x @ W` would copy `W` for every row of the batch."""
    return (x.transpose(0, 1).flatten(1, 2) @ W).unflatten(1, (len(x), -1)).transpose(0, 1)


def _neurons_of(mlp: FeedForward) -> NeuronLayer:
    assert isinstance(mlp.body, NeuronLayer), "read(model, 'neurons') comes first"
    return mlp.body


class MlpRule:
    """The same for an MLP."""

    def __init__(self, mlp: FeedForward, streams: Pair) -> None:
        body, normed = _neurons_of(mlp), mlp.norm(streams)
        before = body.up(normed) if body.gate is None else body.gate(normed)
        neurons = activated = body.activation(before)
        self._slope, self._gate = chord(body.activation, before, activated), None
        if body.gate is not None:
            up = body.up(normed)
            neurons, self._gate = activated * up, midpoint(activated)
            self._slope = self._slope * midpoint(up)
        summed = body.down(neurons)
        self.outputs = mlp.output_norm(summed)
        self.neuron_difference = delta(neurons)
        self._input_norm, self._output_norm = NormRule(mlp.norm, streams), NormRule(mlp.output_norm, summed)

    def forward(self, mlp: FeedForward, difference: Stream) -> Stream:
        """The part of the output's difference that comes from this part of the input's."""
        body, normed = _neurons_of(mlp), self._input_norm.forward(difference)
        if body.gate is None or self._gate is None:
            neurons = normed @ body.up.W * self._slope
        else:
            neurons = normed @ body.gate.W * self._slope + normed @ body.up.W * self._gate
        return self._output_norm.forward(neurons @ body.down.W)

    def back_to_neurons(self, mlp: FeedForward, g: Stream) -> Neurons:
        return self._output_norm.back(g) @ _neurons_of(mlp).down.W.T

    def back_from_neurons(self, mlp: FeedForward, g: Neurons) -> Stream:
        body = _neurons_of(mlp)
        if body.gate is None or self._gate is None:
            return self._input_norm.back((g * self._slope) @ body.up.W.T)
        return self._input_norm.back((g * self._slope) @ body.gate.W.T + (g * self._gate) @ body.up.W.T)
