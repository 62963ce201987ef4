"""`HookedTransformer`, which TransformerLens had until 4.0."""

from typing import Any

import torch
from torch import Tensor

from tl_circuits.model.adapters.base import Adapter, rotary_from_tables
from tl_circuits.model.hooks import Place
from tl_circuits.model.parts.mlp import Linear, NeuronLayer, known_activation
from tl_circuits.model.parts.norms import Norm
from tl_circuits.model.parts.rotary import Rotary


class HookedAdapter(Adapter):
    def divisor(self, layer: int) -> float:
        return float(self.model.blocks[layer].attn.attn_scale)

    def rotary(self, layer: int) -> Rotary:
        attention, adjacent = self.model.blocks[layer].attn, self.cfg.rotary_adjacent_pairs
        one_of_each_pair = slice(None, None, 2) if adjacent else slice(self.cfg.rotary_dim // 2)
        cos, sin = (self.take(table[:, one_of_each_pair]) for table in (attention.rotary_cos, attention.rotary_sin))
        stretch = float(cos[0, 0]) if getattr(self.cfg, "use_yarn_rope", False) else 1.0
        return rotary_from_tables(cos, sin, self.cfg.rotary_base, adjacent, stretch)

    def window(self, layer: int) -> int | None:
        return self.cfg.window_size if self.model.blocks[layer].attn.attn_type == "local" else None

    def embedding_norm(self) -> Norm:
        return self.norm(getattr(self.model.embed, "ln", None))

    def neurons(self, layer: int) -> NeuronLayer | None:
        mlp = self.model.blocks[layer].mlp
        activation = known_activation(mlp.act_fn) if hasattr(mlp, "W_in") else None
        if activation is None:
            return None
        up = Linear(self.take(mlp.W_in), self.take(mlp.b_in))
        down = Linear(self.take(mlp.W_out), self.take(mlp.b_out))
        if not hasattr(mlp, "W_gate"):
            return NeuronLayer(up, None, down, activation)
        # Its gated MLP adds `b_in` after the product, so that bias passes straight to the output.
        gate = Linear(self.take(mlp.W_gate), None)
        return NeuronLayer(Linear(up.W, None), gate, Linear(down.W, down(self.take(mlp.b_in))), activation)

    def mlp_input(self, layer: int) -> Place:
        return self.model.blocks[layer].mlp

    def unembedding_input(self) -> Place:
        return self.model.unembed

    def run_options(self, tokens: Tensor) -> dict[str, Any]:
        if getattr(self.model.tokenizer, "padding_side", None) != "left":
            return {}
        return {"attention_mask": torch.ones_like(tokens)}  # Or it would take a start token for padding.
