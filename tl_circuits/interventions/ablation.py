"""Ablations of nodes and of edges, for the user's own forward passes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.core.arithmetic import uncompiled
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import LOGITS, Edge, Mlp, Node, NodesLike, Reader, Wiring
from tl_circuits.core.positions import Positions, as_positions
from tl_circuits.core.vocabulary import Token
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.hooks import EMBED, Hook, attached, hook_name, suspended
from tl_circuits.host.inputs import Input
from tl_circuits.host.probe import Part
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read, require
from tl_circuits.host.view import View
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.engine import freezing_hooks, hooks_for
from tl_circuits.interventions.forward_pass import end_pass
from tl_circuits.interventions.replacements import Mode, Replacement, sites_of


class Ablation:
    """Hooks that are on the model for the length of a `with` block, beside the user's own.

    `hooks` is the same as a list for `run_with_hooks(fwd_hooks=...)`. Ablations can be nested, or their lists added,
    in any order.
    """

    def __init__(self, model: Any, description: str, hooks: list[Hook]) -> None:
        self._model, self._description, self._hooks = model, description, hooks
        self._entered: list[ExitStack] = []

    @property
    def hooks(self) -> list[Hook]:
        return list(self._hooks)

    def __enter__(self) -> "Ablation":
        with ExitStack() as stack:
            stack.callback(end_pass, self._model)
            stack.enter_context(uncompiled())
            stack.enter_context(attached(self._model, self._hooks, every_thread=True))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        return f"Ablation({self._description})"


def require_edges(view: View, readers: Iterable[Reader]) -> None:
    """Refuse a model whose weights can't carry a change to these readers."""
    parts: dict[Part, None] = {"ov": None}
    for node, kind in readers:
        if isinstance(node, Mlp):
            parts["mlp"] = None
        elif node == LOGITS:
            parts["unembed"] = None
        elif kind != "V" or view.has_grouped_queries:
            parts["qk"] = None
    require(view, *parts)


def all_but(wiring: Wiring, kept: Iterable[Edge]) -> list[Change]:
    """Changes, as yet without a replacement, to every edge that is not kept."""
    spared: dict[Reader, set[Node]] = defaultdict(set)
    for edge in kept:
        spared[edge.reader].add(edge.source)
    writers, alike = wiring.writers(), defaultdict(list)
    for reader in wiring.readers():
        alike[wiring.n_writers_before(reader.node), frozenset(spared[reader])].append(reader)
    return [
        Change(tuple(writer for writer in writers[:count] if writer not in sources), tuple(readers))
        for (count, sources), readers in alike.items()
        if len(sources) < count
    ]


def _embedded(view: View, tokens: Tensor) -> Tensor:
    with suspended(view.model):
        return view.record(tokens, [EMBED])[EMBED]


def _padding_guard(view: View, replacement: Replacement) -> list[Hook]:
    """Refuses to put what a reference computed on its padding in the place of a real token."""
    reference = replacement.reference
    if reference is None or reference.real.all():
        return []
    pad = getattr(view.vocabulary.tokenizer, "pad_token_id", None)
    padding = _embedded(view, reference.tokens.new_tensor([[view.vocabulary.start, pad or 0]]))[0]

    def guard(embedded: Tensor, hook: Any) -> None:
        replacement.check_fits(*embedded.shape[:2])
        is_padding = torch.isclose(view.take(embedded)[:, :, None], padding, rtol=1e-2).all(-1).any(-1)
        if (rows := (~is_padding & ~reference.real).any(1)).any():
            raise CircuitsError(
                f"Row {int(rows.long().argmax())} of the input has real tokens where the reference has padding. "
                "Pair rows of equal length, padded on the same side."
            )

    return [(EMBED, guard)]


def _mode_in_words(view: View, mode: Mode, reference: Any) -> str:
    if mode != "mean":
        return ""
    if reference is not None:
        return ", averaged over the reference"
    return ". ".join(
        [", averaged over random repeated tokens; reference= chooses others", *view.vocabulary.start_notes]
    )


def _ablation(view: View, description: str, changes: list[Change], replacement: Replacement) -> Ablation:
    changes = [replace(change, replacement=replacement) for change in changes]
    return Ablation(view.model, description, _padding_guard(view, replacement) + hooks_for(view.model, changes))


def _same_input_check(run: Run) -> Callable[[Tensor], None]:
    real = run.batch.as_given(run.batch.real)
    expected = run.batch.as_given(_embedded(run.view, run.batch.tokens))

    def check(embedded: Tensor) -> None:
        if embedded.shape != expected.shape or not torch.equal(run.view.take(embedded)[real], expected[real]):
            raise CircuitsError("The patterns were frozen on other tokens. Run the input given as freeze_patterns.")

    return check


def _frozen_patterns(run: Run) -> list[Hook]:
    view, batch = run.view, run.batch
    with suspended(view.model):
        patterns = run.get(hook_name("pattern", layer) for layer in range(view.heads.n_layers))
    patterns = [batch.as_given(batch.as_given(pattern, 2), 3) for pattern in patterns]
    return freezing_hooks(view.model, patterns, _same_input_check(run))


@analysis
def ablate(
    model: Any,
    heads: NodesLike,
    *,
    mode: Mode = "mean",
    reference: Input | None = None,
    positions: Positions | None = None,
    freeze_patterns: Input | None = None,
    start_token: Token | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Ablation:
    """Replace what these nodes write, inside a `with` block or through `run_with_hooks(fwd_hooks=....hooks)`.

    `heads` may name heads, MLPs (`"MLP3"`) and `"embed"`. For a head, its `z` is replaced. `mode` says by what:

    - `"mean"`: one vector a node, its mean over `reference` (by default `repeated_tokens`, which
      `start_token` opens). It fits any input, and generation.
    - `"resample"`: what it is on `reference`, which must have the input's shape.
    - `"zero"`: zero. This alone depends on whether the value bias was folded, so a raw model and its
      processed twin differ.

    `positions` (indices, a slice or a mask) limits where. `freeze_patterns=tokens` holds every head's
    attention as it is on `tokens`, which cuts the effect through queries and keys. The reference is run
    once, now, with the user's hooks suspended, unless `cache` is its `ActivationCache`.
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
    description = f"{mode} of {nodes}{_mode_in_words(view, mode, reference)}"
    ablation = _ablation(view, description, [change], replacement)
    if freeze_patterns is None:
        return ablation
    return Ablation(view.model, description, _frozen_patterns(Run.of(view, freeze_patterns)) + ablation.hooks)


def edges_between(wiring: Wiring, sources: list[Node], readers: list[Reader], **options: Any) -> list[Change]:
    """A change to each reader's edges from those sources that come before it."""
    by_depth: dict[int, list[Reader]] = defaultdict(list)
    for reader in readers:
        by_depth[wiring.depth(reader.node)].append(reader)
    return [
        Change(tuple(source for source in sources if wiring.depth(source) < depth), tuple(alike), **options)
        for depth, alike in by_depth.items()
        if any(wiring.depth(source) < depth for source in sources)
    ]


@analysis
def ablate_edge(
    model: Any,
    source: NodesLike,
    target: NodesLike,
    kind: str | None = None,
    *,
    mode: Mode = "mean",
    reference: Input | None = None,
    positions: Positions | None = None,
    freeze_scale: bool = True,
    start_token: Token | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Ablation:
    """Ablate `source` as `target` sees it. Every other reader sees the source whole.

    `source` is `"embed"`, a head or an MLP. `target` is an MLP, `"logits"`, or a head with `kind` `"Q"`, `"K"` or
    `"V"`. Either may be several. The target's norm keeps its scale, unless `freeze_scale` is False. `positions` are
    those at which the source wrote. It is used like `ablate`, and takes the same options.
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "Ablating an edge")
    wiring = view.wiring
    sources, readers = wiring.sources(source), wiring.targets(target, kind)
    if not (sources and readers):
        raise CircuitsError("An edge needs a source and a target.")
    for end in (min, max):
        wiring.check_feeds(end(sources, key=wiring.depth), end((r.node for r in readers), key=wiring.depth))
    require_edges(view, readers)
    changes = edges_between(wiring, sources, readers, positions=as_positions(positions), freeze_scale=freeze_scale)
    replacement = Replacement.of(view, sites_of(sources), mode, reference, cache, seed)
    description = f"{mode} of the edges from {sources} to {readers}{_mode_in_words(view, mode, reference)}"
    return _ablation(view, description, changes, replacement)


@analysis
def ablate_except(
    model: Any,
    edges: Iterable[tuple[Any, Any, str | None]] | pd.DataFrame,
    *,
    reference: Input | None,
    mode: Mode = "resample",
    start_token: Token | None = None,
    cache: Any = None,
    seed: int = 0,
) -> Ablation:
    """Ablate every edge but these, so that only a circuit carries the input. Norm scales stay live.

    `edges` are `(source, target, kind)`, or a table with those columns, such as the top rows of `trace`. With none,
    resampling gives the logits of `reference`; with all, the input's own. It is used like `ablate`.
    """
    view = read(model, "heads").starting_with(start_token)
    view.heads.need_layers(1, "ablate_except")
    if isinstance(edges, pd.DataFrame) and {"source", "target", "kind"} <= set(edges.columns):
        edges = edges[["source", "target", "kind"]].itertuples(index=False)
    elif isinstance(edges, str | pd.DataFrame) or not isinstance(edges, Iterable):
        raise CircuitsError("edges is a list of (source, target, kind), such as [('L4H11', 'L5H5', 'K')].")
    kept = set(map(view.wiring.edge, edges))
    require_edges(view, view.wiring.readers())
    replacement = Replacement.of(view, sites_of(view.wiring.writers()), mode, reference, cache, seed)
    description = f"{mode} of all but {len(kept):,} edges{_mode_in_words(view, mode, reference)}"
    return _ablation(view, description, all_but(view.wiring, kept), replacement)
