"""An attention-only host model as an `Architecture` and named weights, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.architecture import Architecture, Weights
from tl_circuits.core.errors import CircuitsError
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View, norm_parameters


def _live(model: Any, name: str) -> Tensor:
    """The model's own storage for a weight, to read or to copy into."""
    *path, kind = name.split(".")
    owner = model.blocks[int(path[1])] if path[0] == "blocks" else model
    if path[-1].startswith("ln"):
        parameter = norm_parameters(getattr(owner, path[-1]))[kind == "b"]
        assert parameter is not None
        return parameter
    if path[-1] == "attn":  # With grouped queries, HookedTransformer's public name is an expanded copy.
        return getattr(owner.attn, f"_{kind}" if f"_{kind}" in owner.attn._parameters else kind)
    return model.pos_embed.W_pos if kind == "W_pos" else getattr(model, kind)


def architecture_of(model: Any, action: str) -> Architecture:
    view = View(model)
    if view.has_mlps:
        raise CircuitsError(f"{action} takes attention-only models, and {view.name} has MLPs.")
    read(model, *EVERY_PART)
    cfg, norm, rotary = view.cfg, view.first_norm, view.rotary
    divisors = {view.divisor(layer) for layer in range(cfg.n_layers)}
    if len(divisors) > 1 or view.unembedding.raw.shape[1] != view.vocabulary.size:
        raise CircuitsError(f"{action} does not support scale_attn_by_inverse_layer_idx or d_vocab_out.")
    norm_type = ("LN" if norm.centres else "RMS") + ("Pre" if norm.gain is None else "")
    return Architecture(
        *(cfg.n_layers, view.d_model, cfg.n_heads, cfg.d_head, cfg.n_ctx, view.vocabulary.size),
        normalization_type=None if norm.eps is None else norm_type,
        positional_embedding_type=view.positions,
        n_key_value_heads=cfg.n_key_value_heads,
        eps=cfg.eps,
        attn_scale=next((d for d in divisors if not math.isclose(d, math.sqrt(cfg.d_head))), None),
        final_rms=norm.centres and not view.final_norm.centres,
        rotary_dim=rotary.dims if rotary else None,
        rotary_base=rotary.base if rotary else 10000,
        rotary_adjacent_pairs=rotary.adjacent_pairs if rotary else True,
        default_prepend_bos=bool(cfg.default_prepend_bos),
        dtype=str(view.raw_W_E.dtype).removeprefix("torch."),
    )


def weights_of(model: Any, architecture: Architecture) -> Weights:
    return {
        name: _live(model, name).detach().clone(memory_format=torch.contiguous_format) for name in architecture.shapes()
    }


def set_weights(model: Any, weights: Weights) -> None:
    with torch.no_grad():
        for name, weight in weights.items():
            _live(model, name).copy_(weight)
