"""Replace what heads compute, through TransformerLens's own hooks."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.activations.probes import run_or_probe
from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError, check_choice, is_integer
from tl_circuits.core.heads import Head, HeadsLike, by_layer
from tl_circuits.host.hooks import EMBED, Hook, attached, hook_name, suspended
from tl_circuits.host.inputs import Input, Run
from tl_circuits.host.view import View

Z = Float[Tensor, "batch seq head d_head"]
Positions = int | slice | Sequence[int] | Tensor


class Ablation:
    """Hooks that are on the model for the length of a `with` block, beside the user's own.

    `hooks` is the same as a list for `run_with_hooks(fwd_hooks=...)`.
    """

    def __init__(self, model: Any, description: str, hooks: list[Hook], early: Sequence[Hook] = ()) -> None:
        self._model, self._description, self._early, self._late = model, description, list(early), hooks
        self._entered: list[ExitStack] = []

    @property
    def hooks(self) -> list[Hook]:
        return self._early + self._late

    def __enter__(self) -> "Ablation":
        with ExitStack() as stack:
            stack.enter_context(attached(self._model, self._early, first=True))
            stack.enter_context(attached(self._model, self._late))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        return f"Ablation({self._description})"


def _total(batch: Batch, z: Z) -> Float[Tensor, "head d_head"]:
    return z.where(batch.real[..., None, None], 0).sum((0, 1))


def head_mask(heads: list[int], n_heads: int, device: torch.device) -> Bool[Tensor, " head"]:
    """Filled in place, since a list would have to be copied to the device."""
    mask = torch.zeros(n_heads, dtype=torch.bool, device=device)
    for head in heads:
        mask[head].fill_(True)
    return mask


@dataclass(frozen=True)
class Replacement:
    """What stands in for `z` in each layer."""

    values: dict[int, Tensor]

    @classmethod
    def of(cls, view: View, layers: Sequence[int], mode: str, reference: Any, cache: Any, seed: int) -> "Replacement":
        check_choice("mode", mode, ("mean", "zero", "resample"))
        if mode == "resample" and reference is None:
            raise CircuitsError("mode='resample' needs reference=, an input of the same shape to take z from.")
        if mode == "zero" or not layers:
            return cls(dict.fromkeys(layers, view.raw_W_E.new_zeros(())))
        run = reference if isinstance(reference, Run) else run_or_probe(view, reference, cache, seed=seed)
        names = [hook_name("z", layer) for layer in layers]
        with suspended(view.model):
            if mode == "resample":
                return cls(dict(zip(layers, run.get(names), strict=True)))
            sums = [torch.stack(piece.get(names, partial(_total, piece.batch))) for piece in run.pieces("Means")]
        return cls(dict(zip(layers, torch.stack(sums).sum(0) / run.batch.real.sum(), strict=True)))

    def rows(self, rows: slice) -> "Replacement":
        return Replacement({i: z[rows] if z.ndim == 4 and len(z) > 1 else z for i, z in self.values.items()})

    def applied(self, z: Z, layer: int, heads: list[int], positions: Positions | None = None) -> Z:
        value = self.values[layer].to(z)
        if value.ndim == 4 and (value.shape[1] != z.shape[1] or len(value) not in (1, len(z))):
            raise CircuitsError(
                f"The reference is shaped {list(value.shape[:2])} and this input {list(z.shape[:2])}. "
                "Resampling needs the same length, and one row or as many. mode='mean' fits any input."
            )
        chosen = head_mask(heads, z.shape[2], z.device)[:, None]
        return torch.where(chosen if positions is None else chosen & _at(positions, z)[..., None, None], value, z)

    def hooks(self, heads: Sequence[Head], positions: Positions | None = None) -> list[Hook]:
        def replacer(layer: int, indices: list[int]) -> Hook:
            return hook_name("z", layer), lambda z, hook: self.applied(z, layer, indices, positions)

        return [replacer(layer, indices) for layer, indices in by_layer(heads).items()]


def _at(positions: Positions, z: Z) -> Bool[Tensor, "#batch seq"]:
    batch, length = z.shape[:2]
    if isinstance(positions, Tensor) and positions.dtype == torch.bool:
        if positions.shape not in ((length,), (1, length), (batch, length)):
            raise CircuitsError(
                f"The positions mask is shaped {list(positions.shape)}, and the input {[batch, length]}."
            )
        return positions.to(z.device)
    if isinstance(positions, slice):
        places = list(range(length)[positions])
    else:
        places = torch.as_tensor(positions, device="cpu").flatten().tolist()
    if not places or not all(is_integer(place) and -length <= place < length for place in places):
        raise CircuitsError(
            f"positions={positions!r} are not within this pass of {length} tokens. "
            "When generating, pass use_past_kv_cache=False."
        )
    mask = torch.zeros(length, dtype=torch.bool, device=z.device)
    mask[places] = True
    return mask


def _freezing_hooks(run: Run) -> tuple[list[Hook], list[Hook]]:
    """Hosts may lose an edit to a pattern, so `z` is rebuilt from the recorded pattern and the live values.

    The first hooks go before the user's, who then see the rebuilt `z`. The second go after, to keep their edits to `v`.
    """
    view, layers, real = run.view, range(run.view.heads.n_layers), run.batch.real
    with suspended(view.model):
        embedded, *patterns = run.get([EMBED, *(hook_name("pattern", layer) for layer in layers)])
    values: dict[int, Tensor] = {}

    def same_input(x: Tensor, hook: Any) -> None:
        if x.shape != embedded.shape or not torch.equal(view.take(x)[real], embedded[real]):
            raise CircuitsError("The patterns were frozen on other tokens. Run the input given as freeze_patterns.")

    def stash(layer: int, v: Tensor, hook: Any) -> None:
        values[layer] = v

    def rebuild(layer: int, z: Z, hook: Any) -> Z:
        v = values[layer].repeat_interleave(z.shape[2] // values[layer].shape[2], dim=2)
        return einsum(patterns[layer].to(v), v, "b h d s, b s h e -> b d h e").to(z.dtype)

    early: list[Hook] = [(hook_name("z", layer), partial(rebuild, layer)) for layer in layers]
    return [(EMBED, same_input), *early], [(hook_name("v", layer), partial(stash, layer)) for layer in layers]


def ablate(
    model: Any,
    heads: HeadsLike,
    *,
    mode: str = "mean",
    reference: Input | None = None,
    positions: Positions | None = None,
    freeze_patterns: Input | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Ablation:
    """Replace these heads' `z` inside a `with` block, or through `run_with_hooks(fwd_hooks=....hooks)`.

    - `"mean"`: one vector a head, its mean over `reference` (by default `repeated_tokens`). It fits any
      input, and generation.
    - `"resample"`: `z` as it is on `reference`, which must have the input's shape.
    - `"zero"`: zero. This alone depends on whether the value bias was folded, so a raw model and its
      processed twin differ.

    `positions` (indices, a slice or a mask) limits where. `freeze_patterns=tokens` holds every head's
    attention as it is on `tokens`, which cuts the effect through queries and keys. The reference is run
    once, now, with the user's hooks suspended, unless `cache` is its `ActivationCache`.
    """
    view = View(model)
    view.heads.need_layers(1, "ablate")
    if heads is None:
        raise CircuitsError("Name the heads to ablate, such as 'L1H2' or ['L1H2', 'L1H5'].")
    if isinstance(freeze_patterns, bool):
        raise CircuitsError("freeze_patterns takes the input whose patterns are to be held, not True or False.")
    chosen = view.heads.many(heads)
    replacement = Replacement.of(view, list(by_layer(chosen)), mode, reference, cache, seed)
    early, late = ([], []) if freeze_patterns is None else _freezing_hooks(Run.of(view, freeze_patterns))
    return Ablation(model, f"{mode} of {chosen}", late + replacement.hooks(chosen, positions), early)
