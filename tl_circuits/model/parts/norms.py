"""LayerNorm and RMSNorm, and how they fold into the matrices beside them.

A norm is `centre(x) / scale(x) * gain + bias`. The scale is each position's own size. That depends on the input, so
it can't be folded into the weights, but all the rest can. Nothing here writes to a model's tensors.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "... seq d_model"]


def centre(x: Tensor, dim: int = -1) -> Tensor:
    return x - x.mean(dim, keepdim=True)


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    """Squashed smoothly to lie within plus or minus `cap`. Small values barely move."""
    return x if cap is None else cap * torch.tanh(x / cap)


@dataclass(frozen=True)
class Norm:
    """LayerNorm (`centres`), RMSNorm, or with `eps` None nothing but a gain. `Norm()` changes nothing."""

    centres: bool = False
    eps: float | None = None
    gain: Float[Tensor, " width"] | None = None
    bias: Float[Tensor, " width"] | None = None

    @property
    def rescales(self) -> bool:
        return self.eps is not None

    def __call__(self, x: Stream) -> Stream:
        if self.eps is None:
            return self.affine(x)
        if self.centres:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)
        return self.affine(x / self.scale(x))

    def centred(self, x: Stream) -> Stream:
        return centre(x) if self.centres else x

    def scale(self, x: Stream) -> Float[Tensor, "... seq 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        length = torch.linalg.vector_norm(self.centred(x), dim=-1, keepdim=True)
        return (length.square() / x.shape[-1] + self.eps).sqrt()

    def bare(self, x: Stream) -> Stream:
        """The norm without its gain and bias."""
        if self.centres and self.eps is not None:
            return F.layer_norm(x, x.shape[-1:], eps=self.eps)  # The same, in one pass over `x`.
        return self.centred(x) / self.scale(x)

    def linear(self, x: Stream) -> Stream:
        """The centring and the gain. Applied to a matrix, this folds them into what the matrix writes."""
        return self.centred(x) if self.gain is None else self.centred(x) * self.gain

    def affine(self, scaled: Stream) -> Stream:
        """The rest of the norm, for a stream that is already divided by its scale."""
        return self.linear(scaled) if self.bias is None else self.linear(scaled) + self.bias

    def fold(self, reader: Float[Tensor, "... width n"]) -> Float[Tensor, "... width n"]:
        """A matrix that reads through this norm, with the centring and the gain moved into it."""
        reader = reader if self.gain is None else reader * self.gain[:, None]
        return centre(reader, -2) if self.centres else reader

    def times(self, multiplier: float, like: Float[Tensor, " width"]) -> "Norm":
        """This norm and then a constant multiplier."""
        if multiplier == 1:
            return self
        gain = torch.ones_like(like) if self.gain is None else self.gain
        bias = None if self.bias is None else self.bias * multiplier
        return replace(self, gain=gain * multiplier, bias=bias)
