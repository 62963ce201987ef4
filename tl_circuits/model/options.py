"""Which of a config's options take effect. TransformerLens accepts many that a model then silently ignores."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model import library

# Labels, and settings of MLPs, which ask nothing of an attention-only model.
_HARMLESS = frozenset(
    {
        *("model_name", "tokenizer_name", "architecture", "original_architecture", "trust_remote_code", "seed"),
        *("from_checkpoint", "checkpoint_index", "checkpoint_label_type", "checkpoint_value", "init_weights"),
        *("act_fn", "d_mlp", "gated_mlp", "use_hook_mlp_in", "tokenizer_prepends_bos", "default_padding_side"),
    }
)
_HONOURED = frozenset({"attention_dir", "attn_scores_soft_cap", "output_logits_soft_cap"})
_HONOURED_BY_HOOKED = frozenset(
    {
        *("use_attn_scale", "scale_attn_by_inverse_layer_idx", "use_qk_norm", "clip_qkv", "use_attention_sinks"),
        *("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_tokens", "n_devices"),
        *(
            "use_local_attn",
            "ungroup_grouped_query_attention",
            "post_embedding_ln",
            "use_normalization_before_and_after",
        ),
        *("use_logn_attn", "train_seq_length"),
    }
)
_OF_STARTING_WEIGHTS = frozenset({"init_mode", "initializer_range"})


def _defaults() -> dict[str, Any]:
    classes = reversed(library.config_class().__mro__[:-1])
    return {name: p.default for cls in classes for name, p in inspect.signature(cls).parameters.items()}


def _takes_effect(name: str, options: Mapping[str, Any]) -> bool:
    if name in _HARMLESS or name in _HONOURED:
        return True
    if not library.hooked_transformer():
        return False
    if name in ("window_size", "attn_types"):
        return bool(options.get("use_local_attn"))
    if any(part in name.lower() for part in ("rotary", "rope", "ntk", "yarn")):
        return options.get("positional_embedding_type") == "rotary"
    return name in _HONOURED_BY_HOOKED


def check_options(extras: Iterable[str], options: Mapping[str, Any], usual: Iterable[str], *, builds: bool) -> None:
    """Refuse those `extras` among the `options` that would do nothing. `builds` says that we draw the weights."""
    defaults = _defaults()
    for name in extras:
        if name not in defaults:
            raise CircuitsError(f"Unknown option {name!r}. The usual ones are {', '.join(sorted(usual))}.")
        # We draw a model's starting weights ourselves, so options for those count only in a config.
        is_used = (not builds) if name in _OF_STARTING_WEIGHTS else _takes_effect(name, options)
        if options[name] != defaults[name] and not is_used:
            raise CircuitsError(f"This model would silently ignore {name}={options[name]!r}. Leave it out.")
