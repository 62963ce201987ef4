"""A sweep's passes on the model itself, for when our own blocks can't stand in for it.

A pass starts at the first layer that it changes. `start_at_layer` is missing from some versions and wrong on others,
so each block is called again with the arguments that the model gave it. If that does not give the model's own logits,
or if the user has hooks on it, whole passes are used.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.batch import Batch
from tl_circuits.host.hooks import attached, has_hooks, in_this_thread
from tl_circuits.host.view import View
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.engine import hooks_for
from tl_circuits.interventions.forward_pass import end_pass
from tl_circuits.interventions.replacements import EMBEDDING


def _stateless(argument: Any) -> Any:
    """A key-value cache would remember the previous pass."""
    return None if "Cache" in type(argument).__name__ else argument


class Replay:
    def __init__(self, view: View, batch: Batch) -> None:
        self.view, self.batch = view, batch
        model = view.model
        self._calls: list[tuple[list[Any], dict[str, Any]]] = []
        self._output = [part for part in (getattr(model, "ln_final", None), model.unembed) if part is not None]
        self._skips_layers = not has_hooks(model) and self._reproduces(self._note_calls())

    def _note_calls(self) -> Tensor:
        def note(block: Any, args: Any, kwargs: Any) -> None:
            self._calls.append(([*map(_stateless, args)], {k: _stateless(v) for k, v in kwargs.items()}))

        with ExitStack() as stack:
            for block in self.view.model.blocks:
                stack.callback(block.register_forward_pre_hook(in_this_thread(note), with_kwargs=True).remove)
            return self.view.run(self.batch.tokens)[:, -1].clone()

    def _reproduces(self, last: Tensor) -> bool:
        if len(self._calls) != self.view.heads.n_layers or not all(args for args, _ in self._calls):
            return False
        try:
            ours = self._through_output(self._final_stream(0)[:, -1:])[:, 0]
        except (TypeError, AttributeError, RuntimeError):
            return False
        tolerance = max(1e-5, 2 * torch.finfo(last.dtype).eps)
        return ours.shape == last.shape and bool((ours - last).float().norm() <= tolerance * last.float().norm())

    def _final_stream(self, first: int) -> Tensor:
        stream = self._calls[first][0][0].clone()
        for layer in range(first, len(self._calls)):
            args, kwargs = self._calls[layer]
            output = self.view.model.blocks[layer](stream.to(args[0].device), *args[1:], **kwargs)
            stream = output[0] if isinstance(output, tuple) else output
        return stream

    def _through_output(self, stream: Tensor) -> Tensor:
        for part in self._output:
            stream = part(stream.to(next(part.parameters(), stream).device))
        return stream

    def run(self, changes: Sequence[Change], first_changed: int, first_scored: int) -> tuple[Tensor, Any]:
        """The pass's end from `first_scored` on, and the function that makes logits of it."""
        view, sites = self.view, [site for change in changes for site in change.sites]
        reaches_ends = any(
            change.readers and (EMBEDDING in change.sites or change.reaches_logits) for change in changes
        )
        try:
            with attached(view.model, hooks_for(view.model, changes)):
                if reaches_ends or not self._skips_layers:
                    return view.run(self.batch.tokens)[:, first_scored:].to(view.device), view.take
                final = self._final_stream(min((site.layer for site in sites), default=0))
        finally:
            end_pass(view.model)
        return final[:, first_scored:].to(view.device), lambda stream: view.take(self._through_output(stream))
