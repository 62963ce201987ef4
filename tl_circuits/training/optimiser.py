"""Muon for the layers' matrices, and AdamW for the rest.

Muon evens out an update's singular values, so that a matrix learns along its weak directions as fast as its strong.
"""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.training.network import Network

_MOMENTUM = 0.95
_MUON_RATE = 2.0  # Times AdamW's.
_MUON_DECAY = 0.05
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def orthogonalise(matrices: Float[Tensor, "n rows columns"], dtype: torch.dtype) -> Float[Tensor, "n rows columns"]:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        # Each singular value s becomes 3.4445 s - 4.7750 s^3 + 2.0315 s^5.
        higher_powers = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, higher_powers, x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype)


class Optimiser:
    """`torch.optim.Muon` is missing before torch 2.9, and works in bfloat16 even where that is slow."""

    def __init__(self, network: Network) -> None:
        self.dtype = torch.bfloat16 if network.autocasts else network.dtype
        self.by_shape: dict[str, list[Tensor]] = defaultdict(list)
        self.others: dict[str, Tensor] = {}
        for name, weight in network.trained.items():
            if ".attn." in name:
                self.by_shape["x".join(map(str, weight.shape))].append(weight)
            else:
                self.others[name] = weight
        self.momenta = {shape: torch.zeros_like(torch.stack(group)) for shape, group in self.by_shape.items()}
        others = {"params": list(self.others.values())}  # Given as a group, since all of them may be frozen.
        self.adam = torch.optim.AdamW([others], betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for shape, group in self.by_shape.items():
            gradients = torch.stack([weight.grad for weight in group if weight.grad is not None])
            momentum = self.momenta[shape].lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalise(gradients.lerp_(momentum, _MOMENTUM), self.dtype)
            size = rate * _MUON_RATE * max(1, updates.shape[1] / updates.shape[2]) ** 0.5
            for weight, update in zip(group, updates, strict=True):
                weight.mul_(1 - rate * _MUON_RATE * _MUON_DECAY).sub_(update, alpha=size)

    def state(self) -> dict[str, Tensor]:
        adam = {
            f"adam/{name}/{part}": value
            for name, w in self.others.items()
            for part, value in self.adam.state[w].items()
        }
        return adam | {f"muon/{shape}": momentum for shape, momentum in self.momenta.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for shape, momentum in self.momenta.items():
            momentum.copy_(state[f"muon/{shape}"])
        for name, weight in self.others.items():
            self.adam.state[weight] = {
                part: state[f"adam/{name}/{part}"].to(weight.device).clone() for part in _ADAM_STATE
            }
