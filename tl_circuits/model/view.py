"""A read-only view of a TransformerLens model of any class.

A view lasts for one call, so the weights are always the current ones. `model.support.read` gives one that has been
checked against a real run.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.arithmetic import InFloat32
from tl_circuits.core.devices import working_dtype
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Wiring
from tl_circuits.core.heads import HeadGrid
from tl_circuits.core.vocabulary import Token, Vocabulary
from tl_circuits.model import families
from tl_circuits.model.adapters import adapter_for
from tl_circuits.model.hooks import record
from tl_circuits.model.library import Model, uncompiled_model
from tl_circuits.model.parts.attention import Attention
from tl_circuits.model.parts.block import Block, FeedForward
from tl_circuits.model.parts.norms import Norm, Stream, centre
from tl_circuits.model.parts.unembedding import Unembedding
from tl_circuits.model.provenance import provenance
from tl_circuits.model.tokenizer import tokenizer_of


class View:
    """With `differentiable`, the weights keep their link to the model's parameters, so gradients reach them."""

    def __init__(self, model: Model, *, differentiable: bool = False) -> None:
        model = uncompiled_model(model)
        if not all(hasattr(model, name) for name in ("cfg", "hook_dict", "modules")):
            raise CircuitsError(
                f"Expected a TransformerLens model; got {type(model).__name__}. "
                "Get one from tl_circuits.load(name) or tl_circuits.attn_only()."
            )
        self.model, self.cfg = model, model.cfg
        self._check_is_decoder()
        self.heads = HeadGrid(self.cfg.n_layers, self.cfg.n_heads)
        self.n_ctx: int = self.cfg.n_ctx
        self.raw_W_E: Tensor = model.W_E.detach()
        self.d_model = self.raw_W_E.shape[1]
        device, dtype = self.raw_W_E.device, working_dtype(self.raw_W_E.dtype)
        self.device, self.dtype = device, dtype
        self.vocabulary = Vocabulary(len(self.raw_W_E), tokenizer_of(model), provenance(model).start_token)
        self.has_mlps: bool = self.cfg.n_layers > 0 and not self.cfg.attn_only
        self.wiring = Wiring(self.heads, self.has_mlps, bool(self.cfg.parallel_attn_mlp))
        self.positions: str = self.cfg.positional_embedding_type
        self.verified: frozenset[str] = frozenset()  # The parts that `read` found to be as we read them.

        def take(tensor: Tensor) -> Tensor:
            """A tensor in working precision on the working device, which is the embedding's."""
            return (tensor if differentiable else tensor.detach()).to(device, dtype)

        self.take, self.adapter = take, adapter_for(model, take)

    def _check_is_decoder(self) -> None:
        config = getattr(getattr(self.model, "original_model", None), "config", None)
        has_parts = all(hasattr(self.model, part) for part in ("blocks", "unembed"))
        if self.cfg.attention_dir != "causal" or not has_parts or families.is_encoder(config):
            raise CircuitsError(
                f"{self.name} is an encoder, or otherwise not a causal language model. "
                "The framework describes decoder-only models such as gpt2."
            )

    @property
    def name(self) -> str:
        name = provenance(self.model).name or self.cfg.model_name
        return "This model" if name in ("custom", "native") else name

    @property
    def n_outputs(self) -> int:
        return int(self.model.W_U.shape[1])

    @property
    def outputs(self) -> Vocabulary:
        """The tokens that have a logit. Output `i` stands for the same token as input `i`."""
        if self.n_outputs == self.vocabulary.size:
            return self.vocabulary
        return replace(self.vocabulary, size=self.n_outputs, ids_name="output ids")

    def need_square(self, analysis: str, remedy: str = "circuit_table shows the OV circuit itself.") -> None:
        if self.n_outputs != self.vocabulary.size:
            raise CircuitsError(
                f"{analysis} needs a square circuit, from each token to that same token's logit. This model has "
                f"{self.vocabulary.size} input tokens and {self.n_outputs} output tokens (d_vocab_out). {remedy}"
            )

    def starting_with(self, start_token: Token | None) -> "View":
        """This view, told the analysis's `start_token` option. The model is left as it is."""
        self.vocabulary = self.vocabulary.starting_with(start_token)
        return self

    @property
    def has_grouped_queries(self) -> bool:
        """Whether several heads share each key and value."""
        return self.cfg.n_key_value_heads not in (None, self.heads.n_heads)

    @property
    def is_half(self) -> bool:
        return self.raw_W_E.dtype != self.dtype

    @property
    def final_norm(self) -> Norm:
        return self.adapter.final_norm

    @property
    def first_norm(self) -> Norm:
        return self.adapter.first_norm

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"] | None:
        return self.adapter.W_pos

    def attention(self, layer: int) -> Attention:
        return self.adapter.attention(layer)

    def attention_layers(self) -> list[Attention]:
        return [self.attention(layer) for layer in range(self.heads.n_layers)]

    def mlp(self, layer: int) -> FeedForward:
        return self.adapter.mlp(layer, as_neurons="neurons" in self.verified)

    def block(self, layer: int) -> Block:
        return Block(self.attention(layer), self.mlp(layer) if self.has_mlps else None, self.wiring.parallel)

    @cached_property
    def unembedding(self) -> Unembedding:
        return self.adapter.unembedding(self.model.W_U.detach().to(self.device))

    def written(self, x: Stream) -> Stream:
        """What the embedding or a head writes, as a model with centred weights would hold it."""
        return centre(x) if self.adapter.centres_writers else x

    def token_stream(self, ids: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model"]:
        """What these tokens write, without their positions."""
        rows, scale = self.take(self.raw_W_E[ids]), self.adapter.embedding_scale()
        is_scaled = isinstance(scale, Tensor) or scale != 1
        return self.adapter.embedding_norm()(rows * scale if is_scaled else rows)

    def embed(self, tokens: Int[Tensor, "... seq"]) -> Stream:
        """The residual stream as the first layer finds it."""
        if self.W_pos is None or self.positions != "standard":
            return self.token_stream(tokens)
        return self.token_stream(tokens) + self.W_pos[: tokens.shape[-1]]

    def in_float32(self) -> AbstractContextManager[Any]:
        """Inside this, the model's own pass is free of half precision's rounding."""
        return InFloat32() if self.is_half else nullcontext()

    def run(self, tokens: Int[Tensor, "batch seq"]) -> Float[Tensor, "batch seq vocab"]:
        """The model's own forward pass."""
        return self.model(tokens, **self.adapter.run_options(tokens))

    def record(
        self, tokens: Tensor, names: Iterable[str], reduce: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """These activations of the model's own pass, in working precision and each passed through `reduce`."""

        def keep(activation: Tensor) -> Tensor:
            return self.take(activation) if reduce is None else reduce(self.take(activation))

        return record(self.model, lambda: self.run(tokens), names, keep)
