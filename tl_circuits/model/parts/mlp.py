"""An MLP's weights, for tables that pass each token through the first MLP."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.model.parts.norms import Norm, Stream

Activation = Callable[[Tensor], Tensor]

_ELEMENTWISE: tuple[Activation, ...] = (
    lambda x: F.gelu(x, approximate="tanh"),
    F.silu,
    F.gelu,
    F.relu,
    lambda x: F.relu(x).square(),
    lambda x: x * torch.sigmoid(1.702 * x),
)


def known_activation(function: Activation) -> Activation | None:
    """PyTorch's own version of a model's activation function, found by its values. Models' own are often slower."""
    points = torch.linspace(-8, 8, 33, dtype=torch.float64, device=CPU)[None, None]
    values = function(points.clone())
    return next((known for known in _ELEMENTWISE if torch.allclose(known(points), values, rtol=0, atol=1e-9)), None)


@dataclass(frozen=True)
class Linear:
    W: Float[Tensor, "n_in n_out"]
    b: Float[Tensor, " n_out"] | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.W.T, self.b)


@dataclass(frozen=True)
class NeuronLayer:
    """`down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))`."""

    up: Linear
    gate: Linear | None
    down: Linear
    activation: Activation

    def __call__(self, normed: Stream) -> Stream:
        if self.gate is None:
            return self.down(self.activation(self.up(normed)))
        return self.down(self.activation(self.gate(normed)) * self.up(normed))


@dataclass(frozen=True)
class FeedForward:
    """An MLP between its norms. The `body` of a mixture of experts, say, is the model's own module."""

    norm: Norm
    body: NeuronLayer | Callable[[Stream], Stream]
    output_norm: Norm = Norm()  # A constant multiplier is part of its gain.

    def __call__(self, stream: Stream) -> Stream:
        return self.output_norm(self.body(self.norm(stream)))
