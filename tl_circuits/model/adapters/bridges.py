"""`TransformerBridge`, around a Hugging Face model or around TransformerLens's own native one.

A bridge's `cfg` is often stale or incomplete, so the modules inside are read wherever they hold the answer.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tl_circuits.model import families
from tl_circuits.model.adapters.base import Adapter, first_attribute, rotary_from_tables, soft_cap
from tl_circuits.model.hooks import Place
from tl_circuits.model.library import Model, unwrap
from tl_circuits.model.parts.mlp import Linear, NeuronLayer, known_activation
from tl_circuits.model.parts.norms import Norm
from tl_circuits.model.parts.rotary import Rotary

_ACTIVATION_NAMES = ("act", "act_fn", "activation_fn", "gelu_impl")


class _BridgeAdapter(Adapter):
    def _inner_attention(self, layer: int) -> Any:
        return unwrap(self.model.blocks[layer].attn)

    def _linear(self, component: Any) -> Linear:
        is_transposed = type(unwrap(component)).__name__ == "Conv1D"
        weight = self.take(component.weight)
        return Linear(weight if is_transposed else weight.T, self.take_optional(component.bias))

    def activation(self, layer: int) -> Any:
        block = self.model.blocks[layer]
        return first_attribute(block.mlp, *_ACTIVATION_NAMES) or first_attribute(block, *_ACTIVATION_NAMES)

    def neurons(self, layer: int) -> NeuronLayer | None:
        parts, function = self.model.blocks[layer].mlp._modules, self.activation(layer)
        activation = function and known_activation(function)
        if not activation or "in" not in parts or "out" not in parts:
            return None
        gate = self._linear(parts["gate"]) if "gate" in parts else None
        return NeuronLayer(self._linear(parts["in"]), gate, self._linear(parts["out"]), activation)

    def mlp_input(self, layer: int) -> Place:
        # A block whose MLP is not a module of its own may never fire `mlp.hook_in`.
        has_own_norm = isinstance(getattr(self.model.blocks[layer], "ln2", None), nn.Module)
        return f"blocks.{layer}.ln2.hook_out" if has_own_norm else f"blocks.{layer}.mlp.hook_in"

    def unembedding_input(self) -> Place:
        return "unembed.hook_in"


class NativeAdapter(_BridgeAdapter):
    def divisor(self, layer: int) -> float:
        return float(self._inner_attention(layer).scale)

    def rotary(self, layer: int) -> Rotary:
        module = unwrap(self._inner_attention(layer).rotary)
        cos, sin = (self.take(table[:, ::2]) for table in (module.cos_cached, module.sin_cached))
        return rotary_from_tables(cos, sin, self.cfg.rotary_base, adjacent_pairs=True)

    def score_cap(self, layer: int) -> float | None:
        return soft_cap(self._inner_attention(layer).attn_scores_soft_cap)


class HuggingFaceAdapter(_BridgeAdapter):
    def __init__(self, model: Model, take: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model, take)
        config = getattr(model.original_model, "config", None)
        self.config = getattr(config, "text_config", None) or config

    def _layer_type(self, layer: int) -> str | None:
        types = getattr(self.config, "layer_types", None)
        return types[layer] if types else None

    def divisor(self, layer: int) -> float:
        scaling = getattr(self._inner_attention(layer), "scaling", None)
        usual = math.sqrt(self.cfg.d_head) if scaling is None else 1 / scaling
        return families.score_divisor(self.config, layer, self.cfg.d_head) or usual

    def rotary(self, layer: int) -> Rotary | None:
        attention = self._inner_attention(layer)
        if not getattr(attention, "use_rope", True):
            return None
        adjacent = self.cfg.rotary_adjacent_pairs or families.rotates_adjacent_pairs(self.config)
        if (table := getattr(attention, "embed_positions", None)) is not None:
            sin, cos = self.take(table).chunk(2, dim=-1)
            return rotary_from_tables(cos, sin, 10000, adjacent)
        if getattr(attention, "rotary_dim", None) and not hasattr(self.model, "rotary_emb"):
            return Rotary(attention.rotary_dim, 10000, adjacent)
        module = unwrap(self.model.rotary_emb)
        # Some models keep one set of rates for each type of layer.
        prefix = "" if hasattr(module, "inv_freq") else f"{self._layer_type(layer)}_"
        # Some swap `inv_freq` for another on a very long input. A run that long fails its check.
        changes_with_length = getattr(module, "rope_type", None) in ("dynamic", "longrope")
        name = "original_inv_freq" if changes_with_length else "inv_freq"
        rates = self.take(getattr(module, prefix + name))
        stretch = float(getattr(module, f"{prefix}attention_scaling", 1.0))
        return Rotary(2 * len(rates), 10000, adjacent, rates, stretch=stretch)

    def window(self, layer: int) -> int | None:
        if self._layer_type(layer) not in (None, "sliding_attention"):
            return None
        return families.local_window(self.config, layer) or getattr(self.config, "sliding_window", None)

    def score_cap(self, layer: int) -> float | None:
        return soft_cap(getattr(self._inner_attention(layer), "attn_logit_softcapping", None))

    def embedding_scale(self) -> float | Tensor:
        scale = getattr(unwrap(self.model.embed), "embed_scale", None)
        if isinstance(scale, Tensor):
            return self.take(scale)
        return scale or getattr(self.config, "embedding_multiplier", 1.0)

    def embedding_norm(self) -> Norm:
        return self.norm(self.model._modules.get("embed_ln"))

    def output_multiplier(self) -> float:
        return getattr(self.config, "residual_multiplier", 1.0)

    def logit_multiplier(self) -> float:
        return getattr(self.model.original_model, "logit_scale", 1.0) / getattr(self.config, "logits_scaling", 1.0)

    def adds_one_to_gain(self, norm: Any) -> bool:
        return getattr(norm, "uses_weight_offset", getattr(self.cfg, "rmsnorm_uses_offset", False))

    def takes_key_values(self) -> bool:
        """Some rotary rates change with the length of the pass, which no short trial would show."""
        kinds = str([vars(module).get("rope_type") for module in self.model.original_model.modules()])
        return "dynamic" not in kinds and "longrope" not in kinds

    def run_options(self, tokens: Tensor) -> dict[str, Any]:
        return {"output_attentions": False, "use_cache": False}  # Or every layer's would be kept to the end.
