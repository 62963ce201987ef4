"""The model as a plain module, for speed. A test holds its logits equal to TransformerLens's."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from tl_circuits.core.devices import working_dtype
from tl_circuits.model.architecture import Architecture, Weights
from tl_circuits.training.examples import Examples

ByHead = Float[Tensor, "batch head seq d_head"]

_WIDE_HEAD = 64


class _UnembeddedLoss(torch.autograd.Function):
    """The unembedding and its loss, most of a small model's work, in one step.

    The gradients are made while each tile of logits is still in cache, and no logits are kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, W_U: Tensor, b_U: Tensor | None, targets: Tensor, dtype: torch.dtype) -> Tensor:
        W = W_U.to(dtype)
        x_grad, W_grad, loss = torch.empty_like(x), torch.zeros_like(W_U), W_U.new_zeros(())
        numbers_a_tile = 2**21 if x.device.type == "cpu" else 2**27
        tile = min(len(x), max(128, numbers_a_tile // W.shape[1]))
        buffer = W.new_empty(tile, W.shape[1])
        tiles = zip(x.to(dtype).split(tile), targets[:, None].split(tile), x_grad.split(tile), strict=True)
        for rows, wanted, rows_grad in tiles:
            logits = torch.mm(rows, W, out=buffer[: len(rows)])  # [row, vocab]
            if b_U is not None:
                logits += b_U
            p = torch.softmax(logits, 1, out=logits)
            p_wanted = p.gather(1, wanted)
            loss -= p_wanted.to(loss.dtype).clamp(min=1e-37).log().sum()
            # The loss's gradient at the logits is p, less 1 at the wanted token.
            logits_grad = p.scatter_(1, wanted, p_wanted - 1)
            rows_grad.copy_(logits_grad @ W.T)
            if dtype == W_grad.dtype:
                W_grad.addmm_(rows.T, logits_grad)
            else:
                W_grad += rows.T @ logits_grad
        ctx.save_for_backward(x_grad, W_grad)
        return loss / len(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, W_grad = ctx.saved_tensors
        return x_grad * (grad / len(x_grad)), W_grad * (grad / len(x_grad)), None, None, None


def _mixed_values(q: ByHead, k: ByHead, v: ByHead, seen: Bool[Tensor, "n seq"] | None, divisor: float) -> ByHead:
    """The values, averaged by attention. Each position sees those that `seen` marks, or else itself and all before."""
    # On a CPU, PyTorch's attention is up to four times slower in bfloat16 than in float32, unless the heads are wide.
    widens = q.device.type == "cpu" and q.dtype == torch.bfloat16 and q.shape[-1] < _WIDE_HEAD
    if widens:
        with torch.autocast("cpu", enabled=False):
            return _mixed_values(q.float(), k.float(), v.float(), seen, divisor)
    return F.scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None, scale=1 / divisor)


def _as_matrix(name: str, weight: Tensor) -> Tensor:
    """A layer's heads side by side, so that each map is one product and one matrix for Muon."""
    if name.endswith(("W_Q", "W_K", "W_V")):
        return rearrange(weight, "head d e -> d (head e)")
    return weight.flatten(0, 1) if name.endswith(("W_O", "b_Q", "b_K", "b_V")) else weight


def is_bias(name: str) -> bool:
    return name.rsplit(".", 1)[1].startswith("b")


class Network(nn.Module):
    """Weights and gains are trained, unless `frozen`. Biases keep their values, as the paper's models have none."""

    def __init__(
        self, architecture: Architecture, weights: Weights, *, frozen: Collection[str] = (), bfloat16: bool = False
    ) -> None:
        super().__init__()
        self.architecture, self.autocasts = architecture, bfloat16
        self.dtype = working_dtype(getattr(torch, architecture.dtype))
        matrices = {name: _as_matrix(name, w).to(self.dtype).contiguous().clone() for name, w in weights.items()}
        biases = set(filter(is_bias, weights))
        unused = {"pos_embed.W_pos"} if architecture.n_layers == 0 and self._shortformer else set()
        fixed = biases | unused | set(frozen)
        self.trained = {name: nn.Parameter(w) for name, w in matrices.items() if name not in fixed}
        self.matrices: Weights = matrices | self.trained
        self.registered = nn.ParameterList(self.trained.values())
        self.biases = {name: matrices[name] for name in biases if matrices[name].any()}

    @property
    def _shortformer(self) -> bool:
        return self.architecture.positional_embedding_type == "shortformer"

    def weights(self) -> Weights:
        """The trained weights, in TransformerLens's shapes."""
        shapes = self.architecture.shapes()

        def restored(name: str, w: Tensor) -> Tensor:
            if name.endswith(("W_Q", "W_K", "W_V")):
                return rearrange(w, "d (head e) -> head d e", e=self.architecture.d_head)
            return w.view(shapes[name])

        return {name: restored(name, w.detach()) for name, w in self.trained.items()}

    def _norm(self, name: str, x: Tensor) -> Tensor:
        kind, gain = self.architecture.norm_type(name), self.matrices.get(f"{name}.w")
        if kind is None:
            return x
        if kind.startswith("RMS"):
            return F.rms_norm(x, x.shape[-1:], gain, self.architecture.eps)
        return F.layer_norm(x, x.shape[-1:], gain, self.biases.get(f"{name}.b"), self.architecture.eps)

    def _map(self, prefix: str, kind: str, x: Tensor) -> Tensor:
        return F.linear(x, self.matrices[f"{prefix}.W_{kind}"].T, self.biases.get(f"{prefix}.b_{kind}"))

    def _heads(self, prefix: str, kind: str, x: Tensor) -> ByHead:
        return self._map(prefix, kind, x).unflatten(-1, (-1, self.architecture.d_head)).transpose(1, 2)

    def _attend(self, prefix: str, x: Tensor, places: Int[Tensor, " n"] | None) -> Tensor:
        """The layer's output at every position, or only at `places`."""
        shape = self.architecture
        placed = x + self.matrices["pos_embed.W_pos"][: x.shape[1]] if self._shortformer else x
        chosen = slice(None) if places is None else places
        if rotary := shape.rotary:
            q = rotary.rotate(self._heads(prefix, "Q", placed))[:, :, chosen]
            k = rotary.rotate(self._heads(prefix, "K", placed))
        else:
            q, k = self._heads(prefix, "Q", placed[:, chosen]), self._heads(prefix, "K", placed)
        v = self._heads(prefix, "V", x)
        if shape.shared_heads < shape.n_heads:
            k, v = (part.repeat_interleave(shape.n_heads // shape.shared_heads, dim=1) for part in (k, v))
        seen = None if places is None else torch.arange(x.shape[1], device=x.device) <= places[:, None]
        z = _mixed_values(q, k, v, seen, shape.divisor)
        return self._map(prefix, "O", z.transpose(1, 2).flatten(2))

    def final(
        self, tokens: Int[Tensor, "batch seq"], places: Int[Tensor, " n"] | None = None
    ) -> Float[Tensor, "batch n d_model"]:
        """What the unembedding reads, everywhere or at `places`. The last layer need not attend from any others."""
        n_layers = self.architecture.n_layers
        x = F.embedding(tokens, self.matrices["embed.W_E"])
        if self.architecture.positional_embedding_type == "standard":
            x = x + self.matrices["pos_embed.W_pos"][: tokens.shape[1]]
        if n_layers == 0 and places is not None:
            x = x[:, places]
        for layer in range(n_layers):
            needed = places if layer == n_layers - 1 else None
            output = self._attend(f"blocks.{layer}.attn", self._norm(f"blocks.{layer}.ln1", x), needed)
            x = output + (x if needed is None else x[:, needed])
        return self._norm("ln_final", x)

    def forward(self, examples: Examples) -> Float[Tensor, ""]:
        """The mean next-token loss, over the predictions that count."""
        with torch.autocast("cuda" if examples.tokens.is_cuda else "cpu", torch.bfloat16, enabled=self.autocasts):
            x = self.final(examples.tokens, examples.places).flatten(0, 1)
        if examples.picked is not None:
            x = x[examples.picked]
        W_U, b_U = self.matrices["unembed.W_U"], self.biases.get("unembed.b_U")
        return _UnembeddedLoss.apply(x, W_U, b_U, examples.targets, torch.bfloat16 if self.autocasts else self.dtype)
