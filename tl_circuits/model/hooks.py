"""Hooks that behave alike on every TransformerLens version.

Hooks go straight onto their hook points. The models' own context managers ignore unknown names on 3.9, and call a
hook once for each alias in compatibility mode.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from tl_circuits.core.arithmetic import despite_interrupts
from tl_circuits.core.errors import CircuitsError

HookFunction = Callable[..., Tensor | None]
Hook = tuple[str, HookFunction]
Place = str | nn.Module  # A hook point's name, or a module whose input has no hook point.

EMBED = "hook_embed"
LOGITS = "logits"  # Not a hook point: the model's output, where a set of activations includes it.

_EDITING = threading.RLock()


def hook_name(activation: str, layer: int) -> str:
    inside = "attn." if activation in ("q", "k", "v", "z", "pattern") else ""
    return f"blocks.{layer}.{inside}hook_{activation}"


class _UntilCopied:
    """A hook's `is_permanent`. The model's clean-up after a nested call must leave our hooks, but a copy of the
    model has nobody to remove them, so there `reset_hooks()` must."""

    def __deepcopy__(self, memo: Any) -> bool:
        return False


def in_this_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that other threads' passes don't feel."""
    owner = threading.get_ident()

    def hook_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if threading.get_ident() == owner else None

    return hook_function


def attach(points: Mapping[str, Any], place: Place, function: HookFunction, *, first: bool) -> Callable[[], None]:
    """Add a hook before or after those that are there, and return what removes it."""
    if isinstance(place, nn.Module):

        def on_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            edited = function(args[0], hook=None)
            return None if edited is None else (edited, *args[1:])

        return place.register_forward_pre_hook(on_input, prepend=first).remove
    if place not in points:
        raise CircuitsError(f"This model has no hook point {place!r}, which the analysis needs.")
    point = points[place]
    with _EDITING:
        point.add_hook(function, is_permanent=_UntilCopied(), prepend=first)
        handle = point.fwd_hooks[0 if first else -1]

    def remove() -> None:
        handle.hook.remove()
        with _EDITING:
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]

    return remove


def call_all(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()


@contextmanager
def attached(model: Any, hooks: Sequence[Hook], *, every_thread: bool = False) -> Iterator[None]:
    """Add hooks after the user's own, and remove only these."""
    points, removers = model.hook_dict, []
    try:
        for name, function in hooks:
            removers.append(attach(points, name, function if every_thread else in_this_thread(function), first=False))
        yield
    finally:
        despite_interrupts(partial(call_all, removers))


def has_hooks(model: Any) -> bool:
    """Whether the model has any of TransformerLens's hooks, or any at all on its output."""
    return any(vars(module).get("fwd_hooks") for module in model.modules()) or output_has_hooks(model)


def output_has_hooks(model: Any) -> bool:
    """Whether any hook, TransformerLens's or PyTorch's own, comes between the last layer and the model's caller."""
    parts = [getattr(model, "ln_final", None), model.unembed]
    inside = [module for part in parts if part is not None for module in part.modules()]
    return any(module._forward_hooks or module._forward_pre_hooks for module in inside) or bool(model._forward_hooks)


def _in_other_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    owner = threading.get_ident()
    return lambda *args: None if threading.get_ident() == owner else function(*args)


@contextmanager
def suspended(model: Any) -> Iterator[None]:
    """The bare model: our own probes must neither trigger the user's hooks nor feel them."""
    saved = []
    for point in model.modules():
        for handle in vars(point).get("fwd_hooks", ()):
            functions, key = point._forward_hooks, handle.hook.id
            if key in functions:
                saved.append((functions, key, functions[key]))

    def restore() -> None:
        for functions, key, function in saved:
            if key in functions:
                functions[key] = function

    try:
        for functions, key, function in saved:
            functions[key] = _in_other_threads(function)
        yield
    finally:
        despite_interrupts(restore)


class _Finished(BaseException):
    """Ends a forward pass early. Not an Exception, so that no model takes it for a failure."""


def record(
    model: Any, run: Callable[[], Tensor], names: Iterable[str], keep: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Run only as far as the last of these activations, and give what `keep` makes of each."""
    wanted, is_hooked = set(names), has_hooks(model)
    seen: dict[str, Tensor] = {}

    def keeper(name: str) -> Hook:
        def note(activation: Tensor, hook: Any) -> None:
            # A later hook of the user's may edit the same tensor in place.
            seen[name] = keep(activation.clone() if is_hooked else activation)
            if len(seen) == len(wanted):
                raise _Finished

        return name, note

    if wanted:
        with attached(model, [keeper(name) for name in wanted - {LOGITS}]), suppress(_Finished):
            logits = run()
            if LOGITS in wanted:
                seen[LOGITS] = keep(logits)
    if missing := sorted(wanted - seen.keys()):
        raise CircuitsError(f"This model never fires {missing[0]!r}, which the analysis needs.")
    return seen
