"""Remove what one head feeds into another's queries, keys or values, and nothing else.

Native bridges have no split-input hooks. So the change in what the source writes is carried, through the
target's norm with its scale held fixed, to `hook_q`, `hook_k` or `hook_v`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.activations.ablation import Ablation, Replacement, Z, head_mask
from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.folded import causal_softmax
from tl_circuits.core.heads import Head, HeadsLike, by_layer
from tl_circuits.host.hooks import Hook, hook_name
from tl_circuits.host.inputs import Input
from tl_circuits.host.support import read
from tl_circuits.host.view import View

_SHARED = "With grouped queries, K and V edges"


def read_for_edges(model: Any, kind: Any) -> View:
    check_choice("kind", kind, ("Q", "K", "V"))
    view = read(model, "ov") if kind == "V" else read(model, "ov", "qk")
    view.heads.need_layers(2, "Ablating an edge")
    return view


def edge_hooks(
    view: View, replacement: Replacement, sources: Sequence[Head], targets: Sequence[Head], kind: str
) -> list[Hook]:
    changes: dict[int, Tensor] = {}  # What each source layer's output would change by.

    def at_source(layer: int, heads: list[int]) -> Hook:
        W_O = view.attention(layer).W_O

        def note(z: Z, hook: Any) -> None:
            change = replacement.applied(z, layer, heads).to(W_O) - z.to(W_O)
            changes[layer] = einsum(change, W_O, "b s h e, h e d -> b s d")

        return hook_name("z", layer), note

    hooks = [at_source(layer, heads) for layer, heads in by_layer(sources).items()]
    for layer, heads in by_layer(targets).items():
        hooks += _Target(view, layer, heads, kind, changes).hooks()
    return hooks


class _Target:
    """The hooks in one reading layer. A host may call each twice, so the change is used up when applied."""

    def __init__(self, view: View, layer: int, heads: list[int], kind: str, changes: dict[int, Tensor]) -> None:
        self.layer, self.kind, self.changes, self.attention = layer, kind, changes, view.attention(layer)
        self.reader = self.attention.reader(kind).W * head_mask(heads, view.heads.n_heads, view.device)[:, None, None]
        self.shared = kind != "Q" and view.cfg.n_key_value_heads not in (None, view.heads.n_heads)
        self.seen: dict[str, Tensor] = {}

    def hooks(self) -> list[Hook]:
        def stash(name: str) -> Hook:
            return hook_name(name, self.layer), lambda x, hook: self.seen.update({name: x})

        start = hook_name("resid_pre", self.layer), self._read_change
        if not self.shared:
            return [start, (hook_name(self.kind.lower(), self.layer), self._edit)]
        return [start, *map(stash, ("q", "k", "v", "pattern")), (hook_name("z", self.layer), self._recompute)]

    def _read_change(self, stream: Tensor, hook: Any) -> None:
        change = sum(value for layer, value in self.changes.items() if layer < self.layer)
        scaled = change / self.attention.norm.scale(stream.to(self.reader))
        self.seen = {"change": einsum(scaled, self.reader, "b s d, h d e -> b s h e")}

    def _edit(self, x: Tensor, hook: Any) -> Tensor:
        return x + self.seen.pop("change").to(x) if "change" in self.seen else x

    def _recompute(self, z: Z, hook: Any) -> Z:
        """Shared keys and values can't be edited for one head, so its `z` is corrected instead."""
        if "change" not in self.seen:
            return z
        change, attention = self.seen.pop("change").transpose(1, 2), self.attention
        q, k, v = (
            x.to(self.reader).transpose(1, 2).repeat_interleave(z.shape[2] // x.shape[2], dim=1)
            for x in (self.seen[name] for name in "qkv")
        )
        before, after = (attention.turn(q) @ attention.turn(keys).mT / attention.divisor for keys in (k, k + change))
        padding = self._padding(causal_softmax(before), v, z.to(v).transpose(1, 2))
        before, after = (causal_softmax(x.masked_fill(padding, torch.finfo(x.dtype).min)) for x in (before, after))
        return z + (before @ change if self.kind == "V" else (after - before) @ v).transpose(1, 2).to(z)

    def _padding(self, unmasked: Tensor, v: Tensor, z: Tensor) -> Bool[Tensor, "batch 1 1 source"]:
        """Hooks don't show the attention mask. A key is padding if its scores earn attention and it gets none."""
        if "pattern" in self.seen:
            real = self.seen["pattern"].to(unmasked)
            if real.shape != unmasked.shape:
                raise CircuitsError(f"{_SHARED} need whole passes. When generating, pass use_past_kv_cache=False.")
            return ((real == 0) & (unmasked > 1e-4)).any(2, keepdim=True).any(1, keepdim=True)
        # A native 3.9 bridge shows its pattern only after `z`. Its first position tells whether there is padding.
        if not torch.allclose(z[:, :, 0], v[:, :, 0], rtol=1e-2, atol=1e-5):
            raise CircuitsError(f"{_SHARED} don't take left padding on this host. Pad on the right.")
        return torch.zeros_like(unmasked[:, :1, :1], dtype=torch.bool)


def ablate_edge(
    model: Any,
    source: HeadsLike,
    target: HeadsLike,
    kind: str,
    *,
    mode: str = "mean",
    reference: Input | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Ablation:
    """Ablate `source` as `target`'s queries, keys or values see it (`kind` `"Q"`, `"K"` or `"V"`).

    Every other reader sees the source whole, and the target's norm keeps its scale. Either end may be
    several heads. It is used like `ablate`, and takes the same options.
    """
    view = read_for_edges(model, kind)
    sources, targets = view.heads.many(source), view.heads.many(target)
    if not (sources and targets):
        raise CircuitsError("An edge needs a source head and a target head.")
    view.heads.path(min(sources), min(targets))
    view.heads.path(max(sources), max(targets))
    replacement = Replacement.of(view, list(by_layer(sources)), mode, reference, cache, seed)
    description = f"{mode} of the {kind} edges from {sources} to {targets}"
    return Ablation(model, description, edge_hooks(view, replacement, sources, targets, kind))
