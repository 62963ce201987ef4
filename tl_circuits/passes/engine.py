"""The patch engine: it carries changes into the model's own forward pass, through TransformerLens's hooks.

A change that every reader sees is simple: an ordinary hook replaces the node's activation.

A change to edges must give the same answer whatever the order of the hooks. So its hooks change nothing themselves.
They only tell the `ForwardPass` that is under way about the change, before its first source writes. That is called
joining the pass. The `ForwardPass` then adds up every change that has joined, and applies the sum once.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.hooks import EMBED, Hook, hook_name
from tl_circuits.model.library import Model
from tl_circuits.model.parts.attention import Pattern
from tl_circuits.passes.changes import Change
from tl_circuits.passes.forward_pass import ForwardPass, end_pass, pass_of
from tl_circuits.passes.replacements import EMBEDDING, Site

Join = Callable[[ForwardPass, Tensor, str], None]  # It is given the pass, and the activation and name of a hook point.


def hooks_for(model: Model, changes: Sequence[Change]) -> list[Hook]:
    """Hooks that make these changes, alone or beside those of any others."""
    hooks = []
    for change in changes:
        if change.readers is None:
            hooks += [_node_hook(change, site) for site in change.sites]
    to_edges = [change for change in changes if change.readers]
    if to_edges:
        hooks += _edge_hooks(model, to_edges)
    layers_needing_positions = [site.layer for change in changes if change.depends_on_position for site in change.sites]
    if layers_needing_positions:
        hooks.append((hook_name("pattern", min(layers_needing_positions)), _refuse_cached_pass))
    return hooks


def freezing_hooks(model: Model, patterns: list[Pattern], check_input: Callable[[Tensor], None]) -> list[Hook]:
    """Hooks that hold every head's attention. `check_input` is given the embedded tokens."""

    def join(under_way: ForwardPass, embedded: Tensor, start: str) -> None:
        check_input(embedded)
        under_way.freeze(patterns)

    return _joining_hooks(model, [EMBED], 0, join)


def _refuse_cached_pass(pattern: Pattern, hook: Any) -> None:
    n_destinations, n_sources = pattern.shape[-2:]
    if n_destinations != n_sources:
        raise CircuitsError(
            "This ablation depends on positions, and a pass with a key-value cache holds only the newest. "
            "When generating, pass use_past_kv_cache=False."
        )


def _node_hook(change: Change, site: Site) -> Hook:
    def replace(activation: Tensor, hook: Any) -> Tensor:
        change.check_fits(*activation.shape[:2])
        return change.applied(site, activation)

    return site.hook, replace


def _edge_hooks(model: Model, changes: list[Change]) -> list[Hook]:
    sites = {site for change in changes for site in change.sites}
    first_layer = min(site.layer for site in sites)

    def join(under_way: ForwardPass, activation: Tensor, start: str) -> None:
        for change in changes:
            change.check_fits(*activation.shape[:2])
        under_way.join(changes)
        if EMBEDDING in sites and start == EMBEDDING.hook:
            under_way.take_embedding(activation)

    # If the embedding is a source, the pass is joined before the first stream, unless the pass begins with it.
    starts = [EMBED, EMBEDDING.hook] if EMBEDDING in sites else [hook_name("resid_pre", first_layer)]
    return _joining_hooks(model, starts, first_layer, join)


class _Member(threading.local):
    """One set of joining hooks, in one thread."""

    has_joined = False


def _joining_hooks(model: Model, starts: list[str], layer: int, join: Join) -> list[Hook]:
    """Hooks that join the pass at the first of `starts` to fire, and make sure in `layer` that they did.

    They may not have: a pass can begin after `starts`, or be of a copy of the model. Then nothing would be cut, so
    the pass is refused.
    """
    member, checkpoint = _Member(), hook_name("q", layer)

    def note_joined(activation: Tensor) -> None:
        member.has_joined = True

    def joining_hook(start: str) -> Hook:
        def on_start(activation: Tensor, hook: Any) -> None:
            member.has_joined = False
            under_way = pass_of(model)
            if member in under_way.members:
                return
            under_way.members.append(member)
            under_way.once(checkpoint, note_joined, first=True, key=id(member))  # It fires only in `model` itself.
            try:
                join(under_way, activation, start)
            except BaseException:
                under_way.close()
                raise

        return start, on_start

    def refuse_unless_joined(activation: Tensor, hook: Any) -> None:
        if not member.has_joined:
            end_pass(model)
            raise CircuitsError(
                "This ablation is for whole passes of the model that it was made for, and this pass is not one. "
                "If this model was copied inside the ablation, call its reset_hooks()."
            )

    def reset_for_next_pass(activation: Tensor, hook: Any) -> None:
        member.has_joined = False

    hooks = [joining_hook(start) for start in starts]
    return [*hooks, (checkpoint, refuse_unless_joined), (hook_name("z", layer), reset_for_next_pass)]
