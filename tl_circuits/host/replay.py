"""Rerun a model from a given layer, so that a sweep pays only for the layers that it changes.

`start_at_layer` is missing from some hosts and wrong on others. Instead, each block is called again with
the arguments that the host gave it. If that does not give the host's own logits, whole passes are used.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.core.batch import Batch
from tl_circuits.core.devices import vocabulary_tiles
from tl_circuits.host.hooks import Hook, attached, evaluating
from tl_circuits.host.view import View


def _stateless(argument: Any) -> Any:
    """A key-value cache would remember the previous pass."""
    return None if "Cache" in type(argument).__name__ else argument


def _has_hooks(module: Any) -> bool:
    return any(getattr(part, "fwd_hooks", None) for part in module.modules())


class Replay:
    def __init__(self, view: View, batch: Batch, scored: Bool[Tensor, "batch seq-1"]) -> None:
        self.view, self.batch, self.scored = view, batch, scored
        self._places = scored.nonzero(as_tuple=True)
        model = view.model
        self._calls: list[tuple[list[Any], dict[str, Any]]] = []
        self._output = [part for part in (getattr(model, "ln_final", None), model.unembed) if part is not None]

        def note(block: Any, args: Any, kwargs: Any) -> None:
            self._calls.append(([*map(_stateless, args)], {k: _stateless(v) for k, v in kwargs.items()}))

        with evaluating(model), ExitStack() as stack:
            for block in model.blocks:
                stack.callback(block.register_forward_pre_hook(note, with_kwargs=True).remove)
            last = model(batch.tokens)[:, -1].clone()
        self._usable = self._reproduces(last)

    def _reproduces(self, last: Tensor) -> bool:
        if len(self._calls) != self.view.heads.n_layers or not all(args for args, _ in self._calls):
            return False
        if any(map(_has_hooks, self._output)):  # The user's hooks there expect every position at once.
            return False
        with evaluating(self.view.model):
            try:
                ours = self._unembed(self._final_stream(0)[:, -1:])[:, 0]
            except (TypeError, AttributeError, RuntimeError):
                return False
        tolerance = max(1e-5, 2 * torch.finfo(last.dtype).eps)
        return bool((ours.float() - last.float()).norm() <= tolerance * last.float().norm())

    def _final_stream(self, first: int) -> Tensor:
        stream = self._calls[first][0][0].clone()  # The user's hooks may edit it in place.
        for layer in range(first, len(self._calls)):
            args, kwargs = self._calls[layer]
            output = self.view.model.blocks[layer](stream.to(args[0].device), *args[1:], **kwargs)
            stream = output[0] if isinstance(output, tuple) else output
        return stream

    def _unembed(self, stream: Tensor) -> Tensor:
        for part in self._output:
            stream = part(stream.to(next(part.parameters(), stream).device))
        return stream

    def logits(self, hooks: Sequence[Hook] = (), first: int = 0) -> Float[Tensor, "batch seq vocab"]:
        """The logits under hooks that touch no layer before `first`."""
        model = self.view.model
        with evaluating(model), attached(model, hooks):
            return self._unembed(self._final_stream(first)) if self._usable else model(self.batch.tokens)

    def losses(self, hooks: Sequence[Hook] = (), first: int = 0) -> Float[Tensor, "batch seq-1"]:
        """Next-token losses at the scored positions, which alone are unembedded, and 0 elsewhere."""
        view, targets = self.view, self.batch.targets[self._places]
        losses = torch.empty_like(targets, dtype=view.dtype)
        with evaluating(view.model), attached(view.model, hooks):
            rows = self._final_stream(first) if self._usable else view.model(self.batch.tokens)
            rows = rows[tuple(index.to(rows.device) for index in self._places)]
            for part in vocabulary_tiles(len(rows), view.vocabulary.size, view.device):
                logits = view.take(self._unembed(rows[None, part])[0] if self._usable else rows[part])
                losses[part] = torch.nn.functional.cross_entropy(logits, targets[part], reduction="none")
        return torch.zeros_like(self.scored, dtype=view.dtype).index_put_(self._places, losses)
