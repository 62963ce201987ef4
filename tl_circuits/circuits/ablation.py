"""Ablations of nodes and of edges, for the user's own forward passes."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeAlias

import pandas as pd

from tl_circuits.core.arithmetic import uncompiled
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Edge, Node, NodesLike, Reader, Wiring
from tl_circuits.core.heads import HeadLike
from tl_circuits.core.vocabulary import Token
from tl_circuits.inputs.positions import Positions, as_positions
from tl_circuits.inputs.reading import Input
from tl_circuits.model.borrowing import analysis
from tl_circuits.model.hooks import Hook, attached, hook_name, suspended
from tl_circuits.model.library import ActivationCache, Model
from tl_circuits.model.support import read
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change, Kind
from tl_circuits.passes.edges import all_but, edges_between, require_edges
from tl_circuits.passes.engine import freezing_hooks, hooks_for
from tl_circuits.passes.forward_pass import end_pass
from tl_circuits.passes.input_guards import padding_guard, same_input_check
from tl_circuits.passes.replacements import Mode, Replacement, sites_of
from tl_circuits.passes.runs import Run

EdgesLike: TypeAlias = Iterable[Edge | tuple[HeadLike, HeadLike, str | None]] | pd.DataFrame


class Ablation:
    """Hooks that are on the model for the length of a `with` block, beside the user's own.

    `hooks` is the same as a list for `run_with_hooks(fwd_hooks=...)`. Ablations can be nested, or their lists added,
    in any order.
    """

    def __init__(self, model: Model, description: str, hooks: list[Hook]) -> None:
        self._model, self._description, self._hooks = model, description, hooks
        self._entered: list[ExitStack] = []

    @property
    def hooks(self) -> list[Hook]:
        return list(self._hooks)

    def __enter__(self) -> "Ablation":
        with ExitStack() as stack:  # If a step fails, those before it are undone.
            stack.callback(end_pass, self._model)
            stack.enter_context(uncompiled())
            stack.enter_context(attached(self._model, self._hooks, every_thread=True))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        return f"Ablation({self._description})"


def _described(view: View, what: object, mode: Mode, reference: Input | None) -> str:
    description = f"{mode} of {what}"
    if mode != "mean":
        return description
    if reference is not None:
        return f"{description}, averaged over the reference"
    description += ", averaged over random repeated tokens; reference= chooses others"
    return ". ".join([description, *view.vocabulary.start_notes])


def _replacing_hooks(view: View, changes: list[Change], replacement: Replacement) -> list[Hook]:
    changes = [replace(change, replacement=replacement) for change in changes]
    return padding_guard(view, replacement) + hooks_for(view.model, changes)


def _pattern_hooks(run: Run) -> list[Hook]:
    """Hooks that hold every head's attention as it is in this run."""
    view, batch = run.view, run.batch
    with suspended(view.model):
        patterns = run.get(hook_name("pattern", layer) for layer in range(view.heads.n_layers))
    # The user's pass will have its padding where they put it, along both destinations and sources.
    patterns = [batch.as_given(batch.as_given(pattern, 2), 3) for pattern in patterns]
    return freezing_hooks(view.model, patterns, same_input_check(run))


@analysis
def ablate(
    model: Model,
    heads: NodesLike,
    *,
    mode: Mode = "mean",
    reference: Input | None = None,
    positions: Positions | None = None,
    freeze_patterns: Input | None = None,
    start_token: Token | None = None,
    cache: ActivationCache | None = None,
    seed: int = 0,
) -> Ablation:
    """What the model does without some heads or MLPs: hooks that replace what they write.

    For a head, its `z` is replaced, which is what it has gathered before `W_O`. The reference is run once, now, with
    your own hooks suspended.

    Args:
        model: A TransformerLens model.
        heads: One or several of the heads (`"L1H0"`), the MLPs (`"MLP3"`) and `"embed"`.
        mode: What takes their place. `"mean"` is one vector for each node, its mean over `reference`, which fits any
            input and generation. `"resample"` is what the node writes on `reference`, which must have the input's
            shape. `"zero"` is zero; it alone depends on whether the value bias was folded, so a raw model and its
            processed twin differ.
        reference: The input to average over or resample from. For the mean it is by default `repeated_tokens`.
        positions: Where to ablate, as indices, a slice or a mask. By default everywhere.
        freeze_patterns: The input that you will run. Every head's attention is then held as it is on that input,
            which cuts the ablation's effect through queries and keys.
        start_token: The token that opens the default reference, if not the model's own.
        cache: The `ActivationCache` of the reference, to save a run.
        seed: Draws the default reference.

    Returns:
        An `Ablation`. Use it in a `with` block, or pass its `.hooks` to `run_with_hooks` as `fwd_hooks`.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> tokens = tlc.repeated_tokens(model, length=20)
        >>> with tlc.ablate(model, ["L1H0", "L1H7"]):  # The induction heads.
        ...     ablated = model(tokens, return_type="loss")
        >>> bool(ablated > model(tokens, return_type="loss") + 2)
        True
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "ablate")
    if heads is None:
        raise CircuitsError("Name the heads to ablate, such as 'L1H2' or ['L1H2', 'L1H5'].")
    if isinstance(freeze_patterns, bool):
        raise CircuitsError("freeze_patterns takes the input whose patterns are to be held, not True or False.")
    nodes = view.wiring.sources(heads)
    change = Change(tuple(nodes), positions=as_positions(positions))
    replacement = Replacement.of(view, sites_of(nodes), mode, reference, cache, seed)
    hooks = _replacing_hooks(view, [change], replacement)
    if freeze_patterns is not None:
        hooks = _pattern_hooks(Run.of(view, freeze_patterns)) + hooks
    return Ablation(view.model, _described(view, nodes, mode, reference), hooks)


def _check_each_has_an_edge(wiring: Wiring, sources: list[Node], readers: list[Reader]) -> None:
    if not sources or not readers:
        raise CircuitsError("An edge needs a source and a target. Name at least one of each.")
    targets = [reader.node for reader in readers]
    # Every target has a source if the earliest does, and every source has a target if the latest does.
    wiring.check_feeds(min(sources, key=wiring.depth), min(targets, key=wiring.depth))
    wiring.check_feeds(max(sources, key=wiring.depth), max(targets, key=wiring.depth))


@analysis
def ablate_edge(
    model: Model,
    source: NodesLike,
    target: NodesLike,
    kind: Kind | None = None,
    *,
    mode: Mode = "mean",
    reference: Input | None = None,
    positions: Positions | None = None,
    freeze_scale: bool = True,
    start_token: Token | None = None,
    cache: ActivationCache | None = None,
    seed: int = 0,
) -> Ablation:
    """What the model does without one connection: hooks that ablate `source` only as `target` sees it.

    Every other reader sees the source whole.

    Args:
        model: A TransformerLens model.
        source: The node that writes, or several: `"embed"`, a head or an MLP.
        target: The later node that reads, or several: a head, an MLP or `"logits"`.
        kind: For a head, which of its inputs: `"Q"` for its queries, `"K"` for its keys or `"V"` for its values.
        mode: What takes the source's place, as in `ablate`: its `"mean"` over `reference`, what it writes on
            `reference` (`"resample"`), or `"zero"`.
        reference: The input to average over or resample from. For the mean it is by default `repeated_tokens`.
        positions: Those at which the source wrote, as indices, a slice or a mask. By default all.
        freeze_scale: Whether the target's norm goes on dividing by the same scale, so that only this edge changes.
        start_token: The token that opens the default reference, if not the model's own.
        cache: The `ActivationCache` of the reference, to save a run.
        seed: Draws the default reference.

    Returns:
        An `Ablation`. Use it in a `with` block, or pass its `.hooks` to `run_with_hooks` as `fwd_hooks`.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> tokens = tlc.repeated_tokens(model, length=20)
        >>> before = model(tokens, return_type="loss")
        >>> for kind in ("Q", "K"):  # Which input of the induction heads needs the previous-token head?
        ...     with tlc.ablate_edge(model, "L0H1", ["L1H0", "L1H7"], kind):
        ...         print(kind, bool(model(tokens, return_type="loss") > before + 1))
        Q False
        K True
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "Ablating an edge")
    wiring = view.wiring
    sources, readers = wiring.sources(source), wiring.targets(target, kind)
    _check_each_has_an_edge(wiring, sources, readers)
    require_edges(view, readers)
    changes = edges_between(wiring, sources, readers, positions=as_positions(positions), freeze_scale=freeze_scale)
    replacement = Replacement.of(view, sites_of(sources), mode, reference, cache, seed)
    description = _described(view, f"the edges from {sources} to {readers}", mode, reference)
    return Ablation(view.model, description, _replacing_hooks(view, changes, replacement))


def _named_edges(wiring: Wiring, edges: EdgesLike) -> set[Edge]:
    if isinstance(edges, pd.DataFrame) and {"source", "target", "kind"} <= set(edges.columns):
        edges = edges[["source", "target", "kind"]].itertuples(index=False)
    elif isinstance(edges, str | pd.DataFrame) or not isinstance(edges, Iterable):
        raise CircuitsError(
            "edges is a list of (source, target, kind), such as [('L4H11', 'L5H5', 'K')], "
            "or a table with those columns."
        )
    return {wiring.edge(edge) for edge in edges}


@analysis
def ablate_except(
    model: Model,
    edges: EdgesLike,
    *,
    reference: Input | None,
    mode: Mode = "resample",
    start_token: Token | None = None,
    cache: ActivationCache | None = None,
    seed: int = 0,
) -> Ablation:
    """What a circuit does alone: hooks that ablate every edge but these.

    With no edges, resampling gives the logits of `reference`; with all, it gives the input's own. Each norm divides by
    the scale of what its reader really sees.

    Args:
        model: A TransformerLens model.
        edges: Those to keep, each `(source, target, kind)`, such as `("L0H1", "L1H0", "K")`. A table with those
            columns will do, such as the top rows of `trace`.
        reference: The input that the other edges carry, which is usually the corrupt prompts.
        mode: What the other edges carry, as in `ablate`: what their source writes on `reference` (`"resample"`), its
            `"mean"` over `reference`, or `"zero"`.
        start_token: For a mean with `reference=None`, the token that opens the random repeated tokens used instead.
        cache: The `ActivationCache` of the reference, to save a run.
        seed: Draws those random tokens.

    Returns:
        An `Ablation`. Use it in a `with` block, or pass its `.hooks` to `run_with_hooks` as `fwd_hooks`.

    Example:
        >>> import torch
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> clean, corrupt = "for name in names", "for line in lines"
        >>> with tlc.ablate_except(model, [], reference=corrupt):  # No edge carries the clean prompt.
        ...     logits = model(clean)
        >>> torch.allclose(logits, model(corrupt), atol=1e-3)
        True
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "ablate_except")
    wiring = view.wiring
    kept = _named_edges(wiring, edges)
    require_edges(view, wiring.readers())
    replacement = Replacement.of(view, sites_of(wiring.writers()), mode, reference, cache, seed)
    description = _described(view, f"all but {len(kept):,} edges", mode, reference)
    return Ablation(view.model, description, _replacing_hooks(view, all_but(wiring, kept), replacement))
