"""Which analyses a model can be given: its weights, as we read them, are checked against a real run."""

from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from einops import rearrange
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.folded import Attention, causal_softmax
from tl_circuits.host.hooks import hook_name, record, suspended
from tl_circuits.host.library import is_native, unwrap
from tl_circuits.host.view import View

Part = Literal["qk", "ov", "embed", "unembed"]
EVERY_PART: tuple[Part, ...] = ("qk", "ov", "embed", "unembed")

_DESCRIPTIONS = {
    "qk": "attention patterns",
    "ov": "attention outputs",
    "embed": "first residual stream",
    "unembed": "logits",
}

# The parts of each model that passed. A failure is never remembered, in case the user mends the model.
_VERIFIED: WeakKeyDictionary[Any, frozenset[Part]] = WeakKeyDictionary()


def read(model: Any, *parts: Part) -> View:
    """A view of `model`, refused unless the weights behind these parts mean what the paper's algebra assumes."""
    view = View(model)
    if not _VERIFIED.get(model, frozenset()).issuperset(parts):
        faults = _faults(view)
        _VERIFIED[model] = frozenset(EVERY_PART).difference(faults)
        for part in parts:
            if part in faults:
                raise CircuitsError(
                    f"{view.name} {faults[part]}, so this analysis would be wrong for it. "
                    "head_scores, ablate and ablation_sweep read no weights, and remain available."
                )
    return view


def read_linear(model: Any, analysis: str) -> View:
    """A view of a model that is linear once its patterns and norm scales are frozen."""
    if View(model).has_mlps:
        raise CircuitsError(
            f"{analysis} needs an attention-only model: MLPs are not linear, so the logits are not a sum "
            "over paths. Try 'mini-2l', or use ablate and ablate_edge, which work with MLPs."
        )
    return read(model, *EVERY_PART)


def _faults(view: View) -> dict[Part, str]:
    faults = _named_faults(view)
    if len(faults) < len(EVERY_PART):
        for part in _mismatches(view):
            if not all(parameter.isfinite().all() for parameter in view.model.parameters()):
                raise CircuitsError(f"{view.name} has NaN or infinite weights. Load or initialise it again.")
            what = _DESCRIPTIONS[part]
            faults.setdefault(part, f"has {what} that its weights, read as a standard transformer's, don't give")
    return faults


def _named_faults(view: View) -> dict[Part, str]:
    model, hf = view.model, view.hf_config

    def setting(*names: str) -> Any:
        return next((v for c in (view.cfg, hf) for name in names if (v := getattr(c, name, None))), 0)

    block = model.blocks[0] if view.heads.n_layers else None
    attention = unwrap(getattr(block, "attn", None))
    architecture = f"{view.cfg.original_architecture} {getattr(hf, 'architectures', '')}"
    rope = getattr(hf, "rope_parameters", None) or setting("rope_scaling") or {}
    local = not is_native(model) and "local" in (setting("attn_types", "attention_layers") or ())
    features: list[tuple[Any, str, tuple[Part, ...]]] = [
        (
            setting("load_in_4bit", "quantization_config")
            or not all(p.is_floating_point() and p.element_size() > 1 for p in model.parameters()),
            "is quantised",
            EVERY_PART,
        ),
        (
            getattr(hf, "do_layer_norm_before", True) is False
            or any(name in architecture for name in ("Olmo2", "Olmo3", "OpenAIGPT")),
            "uses post-norm",
            EVERY_PART,
        ),
        (block is not None and not hasattr(block, "ln1"), "has no norm before attention (post-norm)", EVERY_PART),
        (getattr(block, "ln1_post", None) is not None, "normalises each layer's output (post-norm)", ("ov",)),
        (getattr(attention, "q_norm", None) is not None, "uses QK norm", ("qk",)),
        (view.positions not in ("standard", "shortformer", "rotary"), f"uses {view.positions} positions", ("qk",)),
        (setting("attn_scores_soft_cap") > 0, "soft-caps its attention scores", ("qk",)),
        (setting("output_logits_soft_cap") > 0, "soft-caps its logits", ("unembed",)),
        (local, "uses local attention", ("qk",)),
        (
            rope.get("rope_type", rope.get("type", "default")) != "default"
            or setting("use_NTK_by_parts_rope", "use_yarn_rope"),
            "rescales its rotary frequencies",
            ("qk",),
        ),
    ]
    faults: dict[Part, str] = {}
    for present, reason, parts in features:
        if present:
            faults = dict.fromkeys(parts, reason) | faults
    return faults


def _mismatches(view: View) -> list[Part]:
    n_layers = view.heads.n_layers
    if n_layers == 0:
        return []
    tokens = torch.randint(view.vocabulary.size, (1, min(8, view.n_ctx)), generator=generator(0), device=CPU)
    tokens[0, 0] = view.vocabulary.start
    tokens = tokens.to(view.device)
    kinds = ("resid_pre", "pattern", "z", "attn_out", "resid_post")
    with suspended(view.model):
        run = record(view.model, tokens, [hook_name(k, i) for k in kinds for i in range(n_layers)], view.take)
        logits = view.take(view.model(tokens))

    def close(ours: Tensor, real: Tensor, summands: Tensor | float = 0.0) -> Tensor:
        """Where a sum cancels, its rounding error still has the size of its summands."""
        return (ours - real).norm() <= max(1e-3, 8 * view.rounding) * (real.norm() + summands) + 1e-6

    def same_pattern(attention: Attention, scaled: Tensor, real: Tensor) -> Tensor:
        # Rounding errors in a score grow with the size of the query and the key.
        sizes = [reader.affine(scaled).norm(dim=-1).amax(-1) for reader in (attention.Q, attention.K)]
        scores = attention.scores(scaled, scaled)
        largest = torch.maximum(sizes[0] * sizes[1] / attention.divisor, scores.abs().amax((-2, -1)))
        error = (causal_softmax(scores) - real).abs().amax((-2, -1))
        return (error <= 1e-3 + 4 * view.rounding * (1 + largest)).all()

    last = run[hook_name("resid_post", n_layers - 1)]
    checks: dict[Part, list[Tensor]] = {
        "embed": [close(view.embed(tokens), run[hook_name("resid_pre", 0)])],
        "unembed": [close(view.unembedding.logits(last / view.final_norm.scale(last)), logits)],
        "qk": [],
        "ov": [],
    }
    for layer in range(n_layers):
        stream, pattern, z, out, after = (run[hook_name(kind, layer)] for kind in kinds)
        attention = view.attention(layer)
        scaled = stream / attention.norm.scale(stream)
        z = rearrange(z, "batch seq head e -> batch head seq e")
        checks["qk"].append(same_pattern(attention, scaled, pattern))
        checks["ov"].append(close(pattern @ attention.V.affine(scaled), z))
        summands = (z * attention.W_O.norm(dim=-1)[:, None]).norm()
        checks["ov"].append(close(view.written(attention.write(z) + attention.b_O), view.written(out), summands))
        if not view.has_mlps:
            checks["ov"].append(close(stream + out, after))
    return [part for part, results in checks.items() if not torch.stack(results).all()]
