"""A sweep's passes on the model itself, for when our own blocks can't stand in for it.

A pass starts at the first layer that it changes. `start_at_layer` is missing from some versions and wrong on others,
so each block is called again with the arguments that the model gave it. If the user has hooks on the model, or its
blocks can't be called so, whole passes are used.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.inputs.batch import Batch
from tl_circuits.model.hooks import attached, has_hooks, in_this_thread
from tl_circuits.model.parts.norms import Stream
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change
from tl_circuits.passes.engine import hooks_for
from tl_circuits.passes.forward_pass import end_pass
from tl_circuits.passes.measures import Unembed
from tl_circuits.passes.replacements import EMBEDDING


def _stateless(argument: Any) -> Any:
    """A key-value cache would remember the previous pass."""
    return None if "Cache" in type(argument).__name__ else argument


class _Call(NamedTuple):
    """How the model called one block."""

    stream: Stream
    args: list[Any]
    kwargs: dict[str, Any]


class Replay:
    """`is_faithful` says whether its unchanged pass gives the model's own logits. It stays on the device."""

    def __init__(self, view: View, batch: Batch, *, may_skip_layers: bool = True) -> None:
        self.view, self.batch = view, batch
        model = view.model
        self._calls: list[_Call] = []
        self._output_parts = [part for part in (getattr(model, "ln_final", None), model.unembed) if part is not None]
        agrees = self._try_skipping() if may_skip_layers and not has_hooks(model) else None
        self._skips_layers = agrees is not None
        self.is_faithful = torch.ones((), dtype=torch.bool, device=view.device) if agrees is None else agrees

    def _try_skipping(self) -> Bool[Tensor, ""] | None:
        """Whether calling the blocks again gives the model's logits, or None if they can't be called again at all."""
        theirs = self._note_calls()
        if len(self._calls) != self.view.heads.n_layers:
            return None
        try:
            ours = self._logits(self._final_stream(0)[:, -1:])[:, 0]
        except (TypeError, AttributeError, RuntimeError):
            return None
        if ours.shape != theirs.shape:
            return None
        tolerance = max(1e-5, 2 * torch.finfo(theirs.dtype).eps)
        error = (ours - theirs).float().norm()
        return (error <= tolerance * theirs.float().norm()).to(self.view.device)

    def _note_calls(self) -> Float[Tensor, "batch vocab"]:
        """Runs the model, and gives its last logits."""

        def note(block: Any, args: Any, kwargs: Any) -> None:
            if args:
                stream, *others = map(_stateless, args)
                self._calls.append(_Call(stream, others, {name: _stateless(x) for name, x in kwargs.items()}))

        with ExitStack() as stack:
            for block in self.view.model.blocks:
                handle = block.register_forward_pre_hook(in_this_thread(note), with_kwargs=True)
                stack.callback(handle.remove)
            return self.view.run(self.batch.tokens)[:, -1].clone()

    def _final_stream(self, first_layer: int) -> Stream:
        stream = self._calls[first_layer].stream.clone()
        for layer in range(first_layer, len(self._calls)):
            block, call = self.view.model.blocks[layer], self._calls[layer]
            output = block(stream.to(call.stream.device), *call.args, **call.kwargs)
            stream = output[0] if isinstance(output, tuple) else output
        return stream

    def _logits(self, stream: Stream) -> Tensor:
        for part in self._output_parts:
            device = next(part.parameters(), stream).device  # A model may be spread over several.
            stream = part(stream.to(device))
        return stream

    def run(self, changes: Sequence[Change], first_changed: int, first_scored: int) -> tuple[Tensor, Unembed]:
        """The pass's end from position `first_scored` on, and the function that makes logits of it."""
        view = self.view
        # An edge from the embedding or to the logits is cut by hooks outside the blocks.
        has_outer_edges = any(
            change.readers and (EMBEDDING in change.sites or change.reaches_logits) for change in changes
        )
        first_layer = min((site.layer for change in changes for site in change.sites), default=0)
        try:
            with attached(view.model, hooks_for(view.model, changes)):
                if has_outer_edges or not self._skips_layers:
                    logits = view.run(self.batch.tokens)
                    return logits[:, first_scored:].to(view.device), view.take
                final = self._final_stream(first_layer)
        finally:
            end_pass(view.model)
        return final[:, first_scored:].to(view.device), lambda stream: view.take(self._logits(stream))
