"""The user's `ActivationCache`, used only once it proves to be of this model, as it is now, on this input."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.memory import tiles
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.checks import (
    Mismatch,
    first_fault,
    output_mismatch,
    pattern_mismatch,
    projection_mismatch,
    rounding_of,
    vector_mismatch,
)
from tl_circuits.model.hooks import EMBED, has_hooks, hook_name, suspended
from tl_circuits.model.view import View
from tl_circuits.passes.layout import Layout, announced


def _by_position(name: str, activation: Tensor) -> Tensor:
    return activation.transpose(1, 2) if name.endswith("pattern") else activation


def _described(name: str) -> str:
    match = re.fullmatch(r"blocks\.(\d+)\..*hook_(\w+)", name)
    return f"layer {match[1]}'s {match[2]}" if match else "the embedding"


class Cache:
    def __init__(self, view: View, batch: Batch, activations: Any) -> None:
        if not hasattr(activations, "keys"):
            raise CircuitsError(
                f"cache= takes an ActivationCache; got {type(activations).__name__}. "
                "It is the second item that run_with_cache returns."
            )
        self.view, self.batch, self._activations = view, batch, activations
        self._rounding = rounding_of(view.raw_W_E.dtype)
        self._trusted: set[str] = set()
        self._shows_tokens = EMBED in self
        if self._shows_tokens and (fault := self._first_difference([EMBED], len(batch), hooked=False)):
            self._refuse_unless_hooks_explain([EMBED], fault)

    def __contains__(self, name: str) -> bool:
        return name in self._activations

    def get(self, names: list[str], rows: slice) -> list[Tensor]:
        if new := [name for name in names if name not in self._trusted]:
            self._check(new)
            self._trusted.update(new)
        return [self.unchecked(name, rows) for name in names]

    def unchecked(self, name: str, rows: slice) -> Tensor:
        if name not in self:
            raise CircuitsError(f"The cache lacks {name!r}. Include it in names_filter, or leave cache= out.")
        value = self._activations[name]
        if not getattr(self._activations, "has_batch_dim", True):
            value = value[None]
        found, expected = list(_by_position(name, value).shape[:2]), list(self.batch.tokens.shape)
        if found != expected:
            raise CircuitsError(
                f"The cache is of a run shaped {found}, and the input is shaped {expected}. "
                "Pass the input that the cache was made from."
            )
        value, batch = self.view.take(value[rows]), self.batch[rows]
        if name.endswith("pattern"):  # Both its destinations and its sources are positions.
            return batch.aligned(batch.aligned(value, dim=2), dim=3)
        return batch.aligned(value)

    def check_is_repeatable(self) -> None:
        """Refuses it unless the model, with the hooks that it has now, would make the same again."""
        kinds, layers = ("pattern", "z", "mlp_out", "resid_post"), range(self.view.heads.n_layers)
        names = [name for layer in layers for kind in kinds if (name := hook_name(kind, layer)) in self]
        if fault := self._first_difference(names, len(self.batch), hooked=True):
            raise CircuitsError(
                f"In the cache, {fault}. A half-precision run is made again in float32, so the model and its hooks "
                "must be as they were. Leave cache= out, and call this inside the hooks that you want."
            )

    def _check(self, names: list[str]) -> None:
        """If the tokens are known to be right, one row tells whether the weights are too."""
        enough = self._shows_tokens and self.batch.shifts is None
        fault = self._first_difference(names, 1 if enough else len(self.batch), hooked=False)
        if fault and not (self._shows_tokens and self._is_an_edited_run()):
            self._refuse_unless_hooks_explain(names, fault)

    def _first_difference(self, names: Iterable[str], n_rows: int, *, hooked: bool) -> Mismatch | None:
        """Between the cache and a fresh run of its first rows."""
        view, mismatches = self.view, []
        width = self.batch.length * max(view.d_model, view.heads.n_heads * self.batch.length)
        for rows in tiles(n_rows, width, view.device):
            cached = {name: self.unchecked(name, rows) for name in names}
            layout = Layout.of(self.batch, rows, self.batch.length)
            with announced(layout) if hooked else suspended(view.model):
                fresh = view.record(self.batch.tokens[rows], cached, rounds=True)
            for name in cached:
                if cached[name].shape != fresh[name].shape:
                    raise CircuitsError(f"The cache is of another model: {name!r} has another shape. Make it again.")
                ours, theirs = (_by_position(name, run[name]) for run in (fresh, cached))
                mismatches.append(
                    vector_mismatch(_described(name), ours, theirs, self._rounding, self.batch.real[rows])
                )
        return first_fault(mismatches)

    def _is_an_edited_run(self) -> bool:
        """Whether today's weights made the cache, under hooks that have since been removed.

        Every weight must show that it is unchanged: each step must follow from the cached input to that step. So `z`
        and the stream may have been edited. Where `ablate_edge` has cut edges into a layer, its patterns may be too.
        """
        view, mismatches = self.view, []
        first = slice(1) if self.batch.shifts is None else slice(None)  # One row will do, but for left padding.
        kinds = ("resid_pre", "pattern", "v", "z", "attn_out", *["mlp_out"] * view.has_mlps)
        names = [hook_name(kind, layer) for layer in range(view.heads.n_layers) for kind in kinds]
        if not view.verified >= {"qk", "ov", "mlp", "embed"} or not all(name in self for name in names):
            return False
        seen, real = {name: self.unchecked(name, first) for name in names}, self.batch.real[first]
        stream = view.embed(self.batch.tokens[first])
        for layer, attention in enumerate(view.attention_layers()):
            before, pattern, _, z, output, *mlp_out = (seen[hook_name(kind, layer)] for kind in kinds)
            if layer == 0:
                mismatches.append(vector_mismatch("the first stream", stream, before, self._rounding, real))
            if layer not in view.reading.kept.get("layers cut into", ()):
                mismatches.append(pattern_mismatch(layer, attention, before, pattern, self._rounding, real))
                mismatches.append(projection_mismatch(layer, attention, "V", seen, self._rounding, real))
            mismatches.append(output_mismatch(layer, attention, z.transpose(1, 2), output, self._rounding, real))
            if mlp_out:
                ours = view.mlp(layer)(before if view.wiring.parallel else before + output)
                mismatches.append(vector_mismatch("an MLP's output", ours, mlp_out[0], self._rounding, real))
        return first_fault(mismatches) is None

    def _refuse_unless_hooks_explain(self, names: list[str], fault: Mismatch) -> None:
        if has_hooks(self.view.model) and not self._first_difference(names, len(self.batch), hooked=True):
            return
        raise CircuitsError(
            f"In the cache, {fault}. It was made from other tokens, or before the model changed, or under hooks that "
            "are now gone. Make it again from this input, with any attention mask, or leave cache= out."
        )
