"""Hooks and forward passes that behave alike on every host.

Hooks go straight onto their hook points. The hosts' own context managers ignore unknown names on 3.9,
and call a hook once for each alias in compatibility mode.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.errors import CircuitsError

Hook = tuple[str, Callable[..., Tensor | None]]

EMBED = "hook_embed"


def hook_name(activation: str, layer: int) -> str:
    inside = "attn." if activation in ("q", "k", "v", "z", "pattern") else ""
    return f"blocks.{layer}.{inside}hook_{activation}"


def _detach(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


@contextmanager
def attached(model: Any, hooks: Sequence[Hook], *, first: bool = False) -> Iterator[None]:
    """Add hooks after the user's own, or before them, and remove only these."""
    points = model.hook_dict
    with ExitStack() as stack:
        for name, function in hooks:
            if name not in points:
                raise CircuitsError(f"This model has no hook point {name!r}, which the analysis needs.")
            point = points[name]
            # Permanent, so that a host's clean-up after a nested call leaves it in place.
            point.add_hook(function, is_permanent=True, prepend=first)
            stack.callback(_detach, point, point.fwd_hooks[0 if first else -1])
        yield


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients; every module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def suspended(model: Any) -> Iterator[None]:
    """Evaluate the bare model: our own probes must neither trigger the user's hooks nor feel them."""
    hooked = {id(point): point for point in model.hook_dict.values() if point.fwd_hooks}.values()
    saved = [(point, dict(point._forward_hooks), list(point.fwd_hooks)) for point in hooked]
    try:
        for point, _, handles in saved:
            for handle in handles:
                point._forward_hooks.pop(handle.hook.id, None)
            point.fwd_hooks.clear()
        with evaluating(model):
            yield
    finally:
        for point, functions, handles in saved:
            point._forward_hooks.clear()
            point._forward_hooks.update(functions)
            point.fwd_hooks[:] = handles


class _Finished(BaseException):
    """Ends a forward pass early. Not an Exception, so that no host takes it for a failure."""


def record(
    model: Any, tokens: Tensor, names: Iterable[str], reduce: Callable[[Tensor], Tensor] = lambda activation: activation
) -> dict[str, Tensor]:
    """Run only as far as the last of these activations, keeping `reduce` of each."""
    wanted = set(names)
    seen: dict[str, Tensor] = {}

    def keeper(name: str) -> Hook:
        def keep(activation: Tensor, hook: Any) -> None:
            seen[name] = reduce(activation.detach())
            if len(seen) == len(wanted):
                raise _Finished

        return name, keep

    if wanted:
        with evaluating(model), attached(model, [keeper(name) for name in wanted]), suppress(_Finished):
            model(tokens)
    if missing := sorted(wanted - seen.keys()):
        raise CircuitsError(f"This model never fires {missing[0]!r}, which the analysis needs.")
    return seen
