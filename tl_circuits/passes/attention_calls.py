"""A layer's attention, called again to see what its heads would gather from other queries, keys or values.

Heads that share a key can't each be given their own in one call. Nor can heads whose weights we don't read.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.hooks import Finished, attached, hook_name
from tl_circuits.model.view import View

Edits = Mapping[str, Callable[[Tensor], Tensor]]


def _without_memory(argument: Any, layer: int) -> Any:
    """A key-value cache would remember each further call."""
    if "Cache" not in type(argument).__name__ or getattr(argument, "is_read_only", False):
        return argument
    n_held = argument.past_keys.shape[1] if hasattr(argument, "past_keys") else argument.get_seq_length(layer)
    if n_held:
        raise CircuitsError(
            "In this model, edges into these heads can be cut only in a whole pass. "
            "When generating, pass use_past_kv_cache=False."
        )
    return None


class AttentionCall:
    """How the model is about to call one layer's attention."""

    def __init__(self, view: View, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._view, self._layer = view, layer
        self._args = [_without_memory(argument, layer) for argument in args]
        self._kwargs = {name: _without_memory(argument, layer) for name, argument in kwargs.items()}

    @property
    def input(self) -> Tensor:
        return self._args[0] if self._args else self._kwargs["hidden_states"]

    def until(self, last: str, edits: Edits, shift: Tensor | None = None) -> dict[str, Tensor]:
        """Runs it as far as `"k"`, `"v"` or `"z"`, perhaps on a shifted input. Edits come before the user's hooks.

        It gives that activation before their hooks, and any values on the way after them.
        """
        seen: dict[str, Tensor] = {}

        def stop(activation: Tensor, hook: Any) -> None:
            seen[last] = activation
            raise Finished

        def edited(edit: Callable[[Tensor], Tensor], activation: Tensor, hook: Any) -> Tensor:
            return edit(activation).to(activation)

        args, kwargs = self._args, self._kwargs
        if shift is not None:
            shifted = (self.input + shift).to(self.input)
            args, kwargs = ([shifted, *args[1:]], kwargs) if args else (args, kwargs | {"hidden_states": shifted})
        points, name = self._view.points, partial(hook_name, layer=self._layer)
        first = [(name(kind), partial(edited, edit)) for kind, edit in edits.items()] + [(name(last), stop)]
        note_values = name("v"), lambda values, hook: seen.update(v=values)
        with attached(points, first, first=True), attached(points, [note_values]), suppress(Finished):
            self._view.model.blocks[self._layer].attn(*args, **kwargs)
        if last not in seen:
            raise CircuitsError(f"This model never fires {name(last)!r}, so edges into that layer can't be cut.")
        return seen
