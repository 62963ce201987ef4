"""Autoencoders that SAELens has spliced into a model. Each takes a hook point's place, and counts as a hook there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from tl_circuits.model.forwards import replacing

_OUTPUT = "hook_sae_output"


def splices(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _OUTPUT in module._modules]


def points_with_splices(model: Any) -> dict[str, Any]:
    """By name. An autoencoder's output stands in for the point that it replaced, under each of that point's names."""
    points = dict(model.hook_dict)
    registry = vars(model).get("_hook_registry", {})
    for name in [name for name in points if name.endswith(f".{_OUTPUT}")]:
        replaced = name.removesuffix(f".{_OUTPUT}")
        aliases = [alias for alias, point in registry.items() if point is registry.get(replaced)]
        points |= dict.fromkeys([replaced, *aliases], points[name])
    return points


@contextmanager
def without_splices(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for splice in splices(model):
            stack.enter_context(replacing(splice, getattr(splice, _OUTPUT)))
        yield
