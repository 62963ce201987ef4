"""A read-only view of a TransformerLens model of either class.

Modules are read rather than the config, which a bridge leaves stale. A view lasts for one call, so the
weights are always the current ones.
"""

import math
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import working_dtype
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.folded import Attention, Norm, Reader, Stream, Unembedding, centre
from tl_circuits.core.heads import HeadGrid
from tl_circuits.core.rotary import Rotary
from tl_circuits.core.vocabulary import Vocabulary
from tl_circuits.host.library import is_bridge, is_native, unwrap
from tl_circuits.host.provenance import provenance
from tl_circuits.host.tokenizer import tokenizer_of


def _attribute(owner: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(owner, name, None)) is not None), None)


def norm_parameters(module: Any) -> tuple[Tensor | None, Tensor | None]:
    return _attribute(unwrap(module), "w", "weight"), _attribute(unwrap(module), "b", "bias")


class View:
    def __init__(self, model: Any) -> None:
        if not all(hasattr(model, name) for name in ("cfg", "hook_dict", "modules")):
            raise CircuitsError(
                f"Expected a TransformerLens model; got {type(model).__name__}. "
                "Get one from tl_circuits.load(name) or tl_circuits.attn_only()."
            )
        self.model, self.cfg = model, model.cfg
        self.hf_config: Any = getattr(self.model.original_model, "config", None) if is_bridge(model) else None
        if not self._is_decoder():
            raise CircuitsError(
                f"{self.name} is an encoder, or otherwise not a causal language model. "
                "The framework describes decoder-only models such as gpt2."
            )
        self.heads = HeadGrid(self.cfg.n_layers, self.cfg.n_heads)
        self.n_ctx: int = self.cfg.n_ctx
        self.raw_W_E: Tensor = self.model.W_E.detach()
        self.d_model = self.raw_W_E.shape[1]
        self.device, self.dtype = self.raw_W_E.device, working_dtype(self.raw_W_E.dtype)
        self.vocabulary = Vocabulary(len(self.raw_W_E), tokenizer_of(model))
        self.has_mlps: bool = self.cfg.n_layers > 0 and not self.cfg.attn_only
        self.positions: str = self.cfg.positional_embedding_type

    def _is_decoder(self) -> bool:
        classes = getattr(self.hf_config, "architectures", None) or []
        return (
            self.cfg.attention_dir == "causal"
            and all(hasattr(self.model, part) for part in ("blocks", "unembed"))
            and not getattr(self.hf_config, "is_encoder_decoder", False)
            and not any("MaskedLM" in name or "Bert" in name for name in classes)
        )

    @property
    def name(self) -> str:
        name = provenance(self.model).name or self.cfg.model_name
        return "This model" if name in ("custom", "native") else name

    @property
    def rounding(self) -> float:
        """The relative error of one of the host's operations. Hosts keep some in float32 whatever the dtype."""
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        return max(torch.finfo(dtype).eps for dtype in (self.raw_W_E.dtype, torch.half if tf32 else torch.float))

    def take(self, tensor: Tensor) -> Tensor:
        """A tensor in working precision on the working device, which is the embedding's."""
        return tensor.detach().to(self.device, self.dtype)

    def norm(self, module: Any) -> Norm:
        inner = unwrap(module)
        if inner is None or isinstance(inner, torch.nn.Identity):
            return Norm()
        gain, bias = (None if part is None else self.take(part) for part in norm_parameters(module))
        if gain is not None and getattr(module, "uses_weight_offset", False):
            gain = gain + 1
        eps = _attribute(inner, "eps", "variance_epsilon")
        return Norm("RMS" not in type(inner).__name__, self.cfg.eps if eps is None else eps, gain, bias)

    @cached_property
    def final_norm(self) -> Norm:
        return self.norm(getattr(self.model, "ln_final", None))

    @cached_property
    def first_norm(self) -> Norm:
        return self.norm(self.model.blocks[0].ln1) if self.heads.n_layers else self.final_norm

    @property
    def centres_writers(self) -> bool:
        """Whether no reader at all can see the stream's mean."""
        return self.first_norm.centres and self.final_norm.centres

    @cached_property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"] | None:
        learned = self.positions in ("standard", "shortformer")
        return self.take(self.model.pos_embed.W_pos) if learned else None

    @cached_property
    def rotary(self) -> Rotary | None:
        if self.positions != "rotary":
            return None
        if is_native(self.model) or not is_bridge(self.model):
            adjacent = is_native(self.model) or self.cfg.rotary_adjacent_pairs
            return Rotary(self.cfg.rotary_dim or self.cfg.d_head, self.cfg.rotary_base, adjacent)
        rope = getattr(self.hf_config, "rope_parameters", None) or {}
        dims = getattr(self.hf_config, "rotary_dim", None)
        dims = dims or int(self.cfg.d_head * rope.get("partial_rotary_factor", 1))
        rates = getattr(unwrap(getattr(self.model, "rotary_emb", None)), "inv_freq", None)
        rates = self.take(rates) if rates is not None and rates.shape == (dims // 2,) else None
        return Rotary(dims, rope.get("rope_theta", 10000), self.cfg.rotary_adjacent_pairs, rates)

    def divisor(self, layer: int) -> float:
        attention = self.model.blocks[layer].attn
        if not is_bridge(self.model):
            return float(attention.attn_scale)
        if is_native(self.model):
            return float(unwrap(attention).scale)
        if self.hf_config is not None and self.hf_config.model_type == "gpt2":
            by_layer = layer + 1 if self.hf_config.scale_attn_by_inverse_layer_idx else 1
            return math.sqrt(self.cfg.d_head) * by_layer  # As the bridge does, whatever `scaling` says.
        return 1 / getattr(unwrap(attention), "scaling", self.cfg.d_head**-0.5)

    def attention(self, layer: int) -> Attention:
        block = self.model.blocks[layer]
        norm = self.norm(block.ln1)

        def bias(kind: str, *shape: int) -> Tensor:
            value = getattr(block.attn, f"b_{kind}", None)
            return torch.zeros(shape, device=self.device, dtype=self.dtype) if value is None else self.take(value)

        def for_every_head(shared: Tensor) -> Tensor:
            copies = self.heads.n_heads // len(shared)
            return shared if copies == 1 else shared.repeat_interleave(copies, dim=0)

        def reader(kind: str) -> Reader:
            weight = for_every_head(self.take(getattr(block.attn, f"W_{kind}")))
            return Reader(weight, for_every_head(bias(kind, len(weight), weight.shape[2])), norm)

        return Attention(
            norm,
            *(reader("Q"), reader("K"), reader("V")),
            raw_W_O=self.take(block.attn.W_O),
            b_O=bias("O", self.d_model),
            divisor=self.divisor(layer),
            centres_writers=self.centres_writers,
            rotary=self.rotary,
            shortformer=self.W_pos if self.positions == "shortformer" else None,
        )

    def attention_layers(self) -> list[Attention]:
        return [self.attention(layer) for layer in range(self.heads.n_layers)]

    @cached_property
    def unembedding(self) -> Unembedding:
        W_U = self.model.W_U.detach().to(self.device)
        return Unembedding(W_U, self.take(self.model.b_U), self.final_norm)

    def written(self, x: Stream) -> Stream:
        """What the embedding or a head writes, as a processed model would hold it."""
        return centre(x) if self.centres_writers else x

    def position_stream(self, length: int) -> Float[Tensor, "seq d_model"] | float:
        return self.W_pos[:length] if self.W_pos is not None and self.positions == "standard" else 0.0

    def embed(self, tokens: Int[Tensor, "... seq"]) -> Stream:
        """The residual stream as the first layer finds it."""
        return self.take(self.raw_W_E[tokens]) + self.position_stream(tokens.shape[-1])
