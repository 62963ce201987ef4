"""The patch engine: it carries changes into the model's own forward pass, through TransformerLens's hooks.

A change that every reader sees replaces the node's activation, in an ordinary hook. A change to edges must not depend
on the order of hooks. So its hooks only join it to the `ForwardPass` under way, before its first source writes.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tl_circuits.core.attention import Pattern
from tl_circuits.core.errors import CircuitsError
from tl_circuits.host.hooks import EMBED, Hook, hook_name
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.forward_pass import ForwardPass, end_pass, pass_of
from tl_circuits.interventions.replacements import EMBEDDING, Site


def _refuse_cached_pass(pattern: Pattern, hook: Any) -> None:
    if pattern.shape[-1] != pattern.shape[-2]:
        raise CircuitsError(
            "This ablation depends on positions, and a pass with a key-value cache holds only the newest. "
            "When generating, pass use_past_kv_cache=False."
        )


def _node_hooks(change: Change) -> list[Hook]:
    def replacer(site: Site) -> Hook:
        def replace(activation: Tensor, hook: Any) -> Tensor:
            change.check_fits(*activation.shape[:2])
            return change.applied(site, activation)

        return site.hook, replace

    return [replacer(site) for site in change.sites]


def _joining_hooks(
    model: Any, starts: list[str], layer: int, join: Callable[[ForwardPass, Tensor, str], None]
) -> list[Hook]:
    """Hooks that join the pass at the first of `starts` to fire, and make sure in `layer` that they did."""
    state, checkpoint = threading.local(), hook_name("q", layer)

    def joiner(start: str) -> Hook:
        def on_start(activation: Tensor, hook: Any) -> None:
            under_way, state.confirmed = pass_of(model), False
            if state in under_way.members:
                return
            under_way.members.append(state)
            under_way.once(checkpoint, lambda _: setattr(state, "confirmed", True), first=True, key=id(state))
            try:
                join(under_way, activation, start)
            except BaseException:
                under_way.close()
                raise

        return start, on_start

    def confirm(activation: Tensor, hook: Any) -> None:
        if not getattr(state, "confirmed", False):
            end_pass(model)
            raise CircuitsError(
                "This ablation is for whole passes of the model that it was made for, and this pass is not one. "
                "If this model was copied inside the ablation, call its reset_hooks()."
            )

    def forget(activation: Tensor, hook: Any) -> None:
        state.confirmed = False

    return [*map(joiner, starts), (checkpoint, confirm), (hook_name("z", layer), forget)]


def hooks_for(model: Any, changes: Sequence[Change]) -> list[Hook]:
    """Hooks that make these changes, alone or beside those of any others."""
    hooks = [hook for change in changes if change.readers is None for hook in _node_hooks(change)]
    if edges := [change for change in changes if change.readers]:
        sites = {site for change in edges for site in change.sites}
        layer = min(site.layer for site in sites)

        def join(under_way: ForwardPass, activation: Tensor, start: str) -> None:
            for change in edges:
                change.check_fits(*activation.shape[:2])
            under_way.join(edges)
            if EMBEDDING in sites and start == EMBEDDING.hook:
                under_way.take_embedding(activation)

        starts = [EMBED, EMBEDDING.hook] if EMBEDDING in sites else [hook_name("resid_pre", layer)]
        hooks += _joining_hooks(model, starts, layer, join)
    if layers := [site.layer for change in changes if change.depends_on_position for site in change.sites]:
        hooks.append((hook_name("pattern", min(layers)), _refuse_cached_pass))
    return hooks


def freezing_hooks(model: Any, patterns: list[Pattern], check_input: Callable[[Tensor], None]) -> list[Hook]:
    """Hooks that hold every head's attention. `check_input` is given the embedded tokens."""

    def join(under_way: ForwardPass, embedded: Tensor, start: str) -> None:
        check_input(embedded)
        under_way.freeze(patterns)

    return _joining_hooks(model, [EMBED], 0, join)
