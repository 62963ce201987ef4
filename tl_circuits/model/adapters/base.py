"""The part of reading a model that all of TransformerLens's classes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tl_circuits.core.arithmetic import InFloat32
from tl_circuits.model.hooks import Place, suspended
from tl_circuits.model.library import Model, unwrap
from tl_circuits.model.parts.attention import Attention, HeadsOutput, Projection
from tl_circuits.model.parts.mlp import FeedForward, NeuronLayer
from tl_circuits.model.parts.norms import Norm, Stream
from tl_circuits.model.parts.rotary import Rotary
from tl_circuits.model.parts.unembedding import Unembedding


def first_attribute(owner: Any, *names: str) -> Any:
    """The first of these attributes that is set. Each library has its own name for the same thing."""
    for name in names:
        if (value := getattr(owner, name, None)) is not None:
            return value
    return None


def norm_parameters(module: Any) -> tuple[Tensor | None, Tensor | None]:
    """Its gain and its bias."""
    return first_attribute(unwrap(module), "w", "weight"), first_attribute(unwrap(module), "b", "bias")


def stored_weight(attention: Any, name: str) -> Any:
    """The module's own tensor, if it has one. With grouped queries, `HookedTransformer`'s public name is a copy."""
    private = f"_{name}"
    return getattr(attention, private if private in attention._parameters else name, None)


def soft_cap(value: float | None) -> float | None:
    """TransformerLens writes "no cap" as -1."""
    return float(value) if value is not None and value > 0 else None


def rotary_from_tables(cos: Tensor, sin: Tensor, base: float, adjacent_pairs: bool, stretch: float = 1.0) -> Rotary:
    """The tables have a column for each pair. Their second row gives the rates, for positions past their end."""
    rates = torch.atan2(sin[1], cos[1]) if len(cos) > 1 else None
    return Rotary(2 * cos.shape[1], base, adjacent_pairs, rates, (cos, sin), stretch)


class Adapter(ABC):
    """`take` brings each tensor to the working device and precision."""

    def __init__(self, model: Model, take: Callable[[Tensor], Tensor]) -> None:
        self.model, self.cfg, self.take = model, model.cfg, take
        self.config: Any = None  # Hugging Face's own.

    # What each class does in its own way.

    @abstractmethod
    def divisor(self, layer: int) -> float: ...

    @abstractmethod
    def rotary(self, layer: int) -> Rotary | None: ...

    @abstractmethod
    def neurons(self, layer: int) -> NeuronLayer | None:
        """The MLP, if it is one layer of neurons with a known activation."""

    @abstractmethod
    def mlp_input(self, layer: int) -> Place:
        """Where the MLP's input can be edited, after its norm."""

    @abstractmethod
    def unembedding_input(self) -> Place: ...

    def window(self, layer: int) -> int | None:
        return None

    def score_cap(self, layer: int) -> float | None:
        return soft_cap(self.cfg.attn_scores_soft_cap)

    def logit_cap(self) -> float | None:
        return soft_cap(getattr(self.cfg, "output_logits_soft_cap", None))

    def embedding_scale(self) -> float | Tensor:
        return 1.0

    def embedding_norm(self) -> Norm:
        return Norm()

    def output_multiplier(self) -> float:
        return 1.0

    def logit_multiplier(self) -> float:
        return 1.0

    def adds_one_to_gain(self, norm: Any) -> bool:
        return False

    def activation(self, layer: int) -> Any:
        """The MLP's activation function or module, if it has one of its own."""
        return None

    def takes_key_values(self) -> bool:
        """Whether a pass can start from the keys and values of an earlier one's first positions."""
        return False

    def run_options(self, tokens: Tensor) -> dict[str, Any]:
        """Arguments that make the model's forward pass a plain one."""
        return {}

    # The rest is shared.

    def take_optional(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.take(tensor)

    def _bare_norm(self, module: Any) -> Norm:
        """Without its weights, which may be on disk."""
        inner = unwrap(module)
        if inner is None or isinstance(inner, nn.Identity):
            return Norm()
        eps = first_attribute(inner, "eps", "variance_epsilon")
        return Norm("RMS" not in type(inner).__name__, self.cfg.eps if eps is None else eps)

    def norm(self, module: Any) -> Norm:
        gain, bias = map(self.take_optional, norm_parameters(module))
        if gain is not None and self.adds_one_to_gain(module):
            gain = gain + 1
        return replace(self._bare_norm(module), gain=gain, bias=bias)

    def _final_norm_module(self) -> Any:
        return getattr(self.model, "ln_final", None)

    def _mixer_norm_module(self, layer: int) -> Any:
        return first_attribute(self.model.blocks[layer], "ln1", "norm")

    @property
    def bare_final_norm(self) -> Norm:
        return self._bare_norm(self._final_norm_module())

    @property
    def bare_first_norm(self) -> Norm:
        return self._bare_norm(self._mixer_norm_module(0))

    @cached_property
    def final_norm(self) -> Norm:
        return self.norm(self._final_norm_module())

    @cached_property
    def first_norm(self) -> Norm:
        return self.mixer_norm(0) if self.cfg.n_layers else self.final_norm

    @property
    def centres_writers(self) -> bool:
        """Whether no reader at all can see the stream's mean."""
        return self.first_norm.centres and self.final_norm.centres

    @cached_property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"] | None:
        if self.cfg.positional_embedding_type not in ("standard", "shortformer"):
            return None
        skipped = getattr(unwrap(self.model.pos_embed), "offset", 0)  # Some tables begin with unused rows.
        return self.take(self.model.pos_embed.W_pos)[skipped:]

    def _slopes(self, like: Tensor) -> Float[Tensor, " head"] | None:
        """ALiBi's slopes halve evenly from head to head. Heads beyond a power of two take the steps between."""
        if self.cfg.positional_embedding_type != "alibi":
            return None
        power = 2 ** (self.cfg.n_heads.bit_length() - 1)  # The largest power of two that the heads reach.
        heads = torch.arange(self.cfg.n_heads, dtype=like.dtype, device=like.device)
        steps = torch.where(heads < power, heads + 1, heads - power + 0.5)
        return 2 ** (-8 * steps / power)

    def _output_norm(self, layer: int, name: str) -> Norm:
        norm = self.norm(getattr(self.model.blocks[layer], name, None))
        multiplier = self.output_multiplier()
        if multiplier == 1:
            return norm
        any_weight = self.take(next(self.model.blocks[layer].parameters()))
        return norm.times(multiplier, like=any_weight.new_ones(self.cfg.d_model))

    def _projection(self, attention: Any, kind: str, norm: Norm) -> Projection:
        weight = self.take_optional(stored_weight(attention, f"W_{kind}"))
        if weight is None:
            raise AttributeError(f"its attention has no W_{kind}")
        bias = self.take_optional(stored_weight(attention, f"b_{kind}"))
        bias = weight.new_zeros(len(weight), weight.shape[2]) if bias is None else bias
        head_norm = self.norm(getattr(attention, f"{kind.lower()}_norm", None)) if kind != "V" else Norm()
        return Projection(weight, bias, self.cfg.n_heads, norm, head_norm)

    def heads_output(self, layer: int) -> HeadsOutput:
        attention = self.model.blocks[layer].attn
        W_O, b_O = self.take(attention.W_O), self.take_optional(getattr(attention, "b_O", None))
        b_O = W_O.new_zeros(W_O.shape[2]) if b_O is None else b_O
        return HeadsOutput(W_O, b_O, self._output_norm(layer, "ln1_post"))

    def attention(self, layer: int) -> Attention:
        block, norm, output = self.model.blocks[layer], self.mixer_norm(layer), self.heads_output(layer)
        positions = self.cfg.positional_embedding_type
        return Attention(
            **vars(output),
            norm=norm,
            Q=self._projection(block.attn, "Q", norm),
            K=self._projection(block.attn, "K", norm),
            V=self._projection(block.attn, "V", norm),
            divisor=self.divisor(layer),
            centres_writers=self.centres_writers,
            rotary=self.rotary(layer) if positions == "rotary" else None,
            shortformer=self.W_pos if positions == "shortformer" else None,
            window=self.window(layer),
            soft_cap=self.score_cap(layer),
            slopes=self._slopes(output.raw_W_O),
        )

    def mixer_norm(self, layer: int) -> Norm:
        return self.norm(self._mixer_norm_module(layer))

    def mlp_norm(self, layer: int) -> Norm:
        return self.norm(first_attribute(self.model.blocks[layer], "ln2", "ln1"))  # Parallel blocks may share one.

    def features(self) -> set[str]:
        """What the layers have beyond plain attention, found without reading their weights."""
        found = set()
        for layer, block in enumerate(self.model.blocks):
            if "attn" not in block._modules:
                continue
            present = {
                "QK norm": self._bare_norm(getattr(block.attn, "q_norm", None)).rescales,
                "window": self.window(layer),
                "score cap": self.score_cap(layer),
                "ALiBi": self.cfg.positional_embedding_type == "alibi",
                "output norm": self._bare_norm(getattr(block, "ln1_post", None)).rescales,
            }
            found |= {feature for feature, value in present.items() if value}
        return found | ({"logit cap"} if self.logit_cap() else set())

    def mlp(self, layer: int, *, as_neurons: bool) -> FeedForward:
        """Unless it is read `as_neurons`, its body is the model's own module."""
        block = self.model.blocks[layer]

        def own_module(normed: Stream) -> Stream:
            rows = normed.reshape(1, -1, normed.shape[-1]).to(next(block.mlp.parameters()).device)
            with suspended(block.mlp), InFloat32():
                output = block.mlp(rows)
            output = output[0] if isinstance(output, tuple) else output  # Experts may add their router's scores.
            return output.to(normed).reshape(normed.shape)

        body = self.neurons(layer) if as_neurons else own_module
        if body is None:
            raise AttributeError("its MLP is not one layer of neurons with an elementwise activation")
        return FeedForward(self.mlp_norm(layer), body, self._output_norm(layer, "ln2_post"))

    def unembedding(self, W_U: Float[Tensor, "d_model vocab"]) -> Unembedding:
        """`W_U` is large, so it stays in the model's precision."""
        multiplier = self.logit_multiplier()
        norm = self.final_norm.times(multiplier, like=self.take(W_U[:, 0]))
        cap = self.logit_cap()
        return Unembedding(W_U, self.take(self.model.b_U) * multiplier, norm, cap)
