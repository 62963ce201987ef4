"""How the user has set a model up. The trainer has its own forward pass, so it must honour each thing or refuse it."""

import hashlib
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.analysis import set_for_analysis
from tl_circuits.model.architecture import Architecture, Weights
from tl_circuits.model.hooks import has_hooks, suspended
from tl_circuits.model.library import Model
from tl_circuits.model.parameters import live_weight
from tl_circuits.model.view import View
from tl_circuits.training.network import is_bias

_OWN_LOOP = "or train it with a PyTorch loop of your own."


def _place(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()


def frozen_weights(model: Model, architecture: Architecture) -> list[str]:
    """The names of the weights that don't require a gradient."""
    # A bridge's weights are views of its parameters, so the two are matched by where they lie in memory.
    stored = {_place(tensor): tensor for tensor in (*model.buffers(), *model.parameters())}
    frozen, names_by_place = [], dict[Any, str]()
    for name in architecture.shapes():
        if is_bias(name):
            continue
        place = _place(live_weight(model, name))
        if place not in stored:
            raise CircuitsError(
                f"{name} is computed from other parameters, which train can't follow. Remove its parametrization or "
                f"pruning mask, {_OWN_LOOP}"
            )
        if place in names_by_place:
            raise CircuitsError(
                f"{names_by_place[place]} and {name} are tied, and train can't keep them so. Untie them, {_OWN_LOOP}"
            )
        if stored[place]._backward_hooks or stored[place]._post_accumulate_grad_hooks:
            raise CircuitsError(
                f"{name} has a hook on its gradient, which train would not call. Remove it, {_OWN_LOOP} "
                "To freeze a whole weight, use requires_grad_(False)."
            )
        names_by_place[place] = name
        if not stored[place].requires_grad:
            frozen.append(name)
    return frozen


def refuse_edits(view: View, tokens: Int[Tensor, "batch seq"]) -> None:
    """Hooks that only watch do no harm. Those that edit would be left out of every step."""
    if any(module._backward_hooks or module._backward_pre_hooks for module in view.model.modules()):
        raise CircuitsError(f"The model has a backward hook, which train would not call. Remove it, {_OWN_LOOP}")
    if not has_hooks(view.model):
        return
    tokens = tokens.to(view.device)
    with set_for_analysis(view.model), torch.no_grad():
        hooked = view.run(tokens)
        with suspended(view.model):
            plain = view.run(tokens)
    if not torch.allclose(hooked, plain, rtol=1e-5, atol=1e-6):
        raise CircuitsError(
            "A hook, such as an ablation's, changes this model's output, and train would leave it out. "
            f"Remove it with model.reset_hooks(including_permanent=True), {_OWN_LOOP}"
        )


def identity_of_frozen(weights: Weights, frozen: list[str]) -> dict[str, Any]:
    """A checkpoint holds only what is trained, so a resumed run must be given the same frozen weights."""
    if not frozen:
        return {}
    digest = hashlib.sha256()
    for name in frozen:
        digest.update(weights[name].cpu().flatten().view(torch.uint8).numpy().data)
    return {"frozen": frozen, "frozen_values": digest.hexdigest()}
