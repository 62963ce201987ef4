"""What a trace has learnt of a model and its hooks. Whenever a check teaches it more, the trace starts again."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Bool
from torch import Tensor, nn

from tl_circuits.core.devices import read_flags
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Added
from tl_circuits.core.wiring import Wiring
from tl_circuits.model.hooks import has_hooks, hook_name
from tl_circuits.model.library import is_bridge, unwrap
from tl_circuits.model.parts.mlp import known_activation
from tl_circuits.model.view import View
from tl_circuits.passes.paired import Operation
from tl_circuits.passes.runner import working_skips


class StartAgain(Exception):
    """The plan has changed."""


@dataclass(frozen=True)
class Check:
    """Its verdict stays on the device, so that a GPU waits once for them all."""

    fails: Bool[Tensor, ""]
    amend: Callable[[], bool]  # Changes the plan so that it may pass next time, if anything can.
    refusal: str


def no_rule(operation: Operation) -> str:
    inside = operation.modules
    if inside and "fwd_hooks" in vars(inside[0]):
        place = f"a hook on {inside[0].name}"
    else:
        classes = dict.fromkeys(type(unwrap(module)).__name__ for module in inside)
        place = " in ".join(list(classes)[:2]) or "the model"
    fault = "it runs with autograd off" if operation.is_outside_autograd else "it has no rule"
    return (
        f"A difference can't be followed through the operation {operation.name!r}, in {place}: {fault}, and is not in "
        "a part that works on each token alone. patch needs no rules, and still works."
    )


class Plan:
    def __init__(self, view: View) -> None:
        self.view, self.wiring = view.local, view.wiring
        self.wholes: dict[nn.Module, str] = {}
        self.activations: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        layers = list(zip(view.reading.layers, view.model.blocks, strict=True))
        self._mlps = [unwrap(block.mlp) for layer, block in layers if layer.has_mlp]
        # Only those that are one node, since heads would be lost inside a whole.
        self.mixers = [block._modules[layer.mixer] for layer, block in layers if layer.mixer and not layer.n_heads]
        self.boundaries = self._boundaries()
        self.is_on_one_device = len({weight.device for weight in view.model.parameters() if not weight.is_meta}) == 1
        self.may_run_by_layer = "layers" in working_skips(view)
        # Heads are split among their readers by their weights, or where those can't be trusted, one by one by autograd.
        self.read_heads = {layer for layer in view.reading.read_heads if not self._heads_have_hooks(layer)}
        for layer, block in layers:
            if layer.has_experts:
                self.wholes[unwrap(block.mlp)] = "routing among experts"
            elif layer.has_mlp:
                self._note_activation(view.adapter.activation(layer.index))

    def _note_activation(self, module: object) -> None:
        """PyTorch's own version is one step, where a model's may be several, or have no rule."""
        if not isinstance(module, nn.Module) or list(module.parameters()) or has_hooks(module):
            return
        if known := known_activation(module):
            self.activations[module] = known

    def _heads_have_hooks(self, layer: int) -> bool:
        parts = self.view.model.blocks[layer]._modules
        return any(has_hooks(parts[name]) for name in ("ln1", "attn", "ln1_post", "hook_attn_out") if parts.get(name))

    def _boundaries(self) -> dict[str, tuple[str, int]]:
        """The hook points at which a pass is divided, each with its role and its layer."""
        view, found = self.view, {"hook_embed": ("lookup", -1)}
        for layer in view.reading.layers:
            roles = {"resid_pre": "resid_pre", "resid_post": "resid_post"}
            if layer.n_heads:
                roles |= {kind: kind for kind in "qkvz"}
            if layer.has_mlp:
                roles["mlp_out"] = "written"
            if not is_bridge(view.model):  # A bridge's is only the MLP's copy of the stream.
                roles["resid_mid"] = "resid_mid"
            found |= {hook_name(name, layer.index): (role, layer.index) for name, role in roles.items()}
            if layer.mixer_out:
                found[layer.mixer_out] = "written", layer.index
        return {hook: boundary for hook, boundary in found.items() if hook in view.points}

    def add_node(self, node: Added) -> bool:
        before: Wiring = self.wiring
        self.wiring = before.with_nodes([node])
        return self.wiring != before

    def keep_layers_together(self) -> bool:
        could_part, self.may_run_by_layer = self.may_run_by_layer, False
        return could_part

    def distrust_weights(self, layer: int) -> bool:
        was_trusted = layer in self.read_heads
        self.read_heads.discard(layer)
        return was_trusted

    def take_whole(self, operation: Operation) -> bool:
        """The smallest module around this operation that will do: an activation or a hook, or else its MLP or mixer."""
        if not operation.modules:
            return False
        module = operation.modules[0]
        is_bare = not (module._modules or module._parameters) and module not in self.wholes
        if not is_bare:
            module = next((outer for outer in operation.modules if outer in self._mlps + self.mixers), module)
        divisions = {self.view.points[hook] for hook in self.boundaries}
        is_divided = any(part in divisions for part in module.modules() if part is not module)
        if module in self.wholes or (is_divided and module not in self.mixers):
            return False
        self.wholes[module] = operation.name
        return True

    def learn_from(self, checks: list[Check]) -> None:
        """If any check failed, this amends the plan and starts again. A failure that nothing can mend is refused."""
        verdicts = read_flags([check.fails for check in checks])
        failed = [check for check, fails in zip(checks, verdicts, strict=True) if fails]
        if failed and not any([check.amend() for check in failed]):  # noqa: C419 - every one is tried.
            raise CircuitsError(failed[0].refusal)
        if failed:
            raise StartAgain
