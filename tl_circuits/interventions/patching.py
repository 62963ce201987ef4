"""Activation patching and path patching: what is lost when a node writes what it wrote on another input."""

from typing import Any

from tl_circuits.activations.labels import longest_row
from tl_circuits.activations.measures import Measure, Metric, chosen_measure
from tl_circuits.activations.pairs import read_pairs
from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Node, NodesLike, Reader
from tl_circuits.core.positions import Positions, mask_for_batch
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.interventions.ablation import require_edges
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.replacements import Replacement
from tl_circuits.interventions.sweeper import Case, Sweeper
from tl_circuits.results.effects import Patching, node_axis, position_axis


def _patched_nodes(view: View, names: NodesLike | None, readers: tuple[Reader, ...]) -> list[Node]:
    wiring = view.wiring
    if names is None:
        nodes = [node for node in wiring.writers()[1:] if all(wiring.feeds(node, r.node) for r in readers)]
    else:
        nodes = wiring.sources(names)
    if not nodes:
        raise CircuitsError("There is no head or MLP to patch. Name nodes, such as 'embed', that come before into=.")
    for reader in readers:
        wiring.check_feeds(max(nodes, key=wiring.depth), reader.node)
    return nodes


def measure_on_corrupt(measure: Measure, corrupt: Batch) -> float:
    """The same question, asked of the corrupt rows. A metric is still given the clean tokens, which name the answer."""
    return Sweeper(measure, Replacement(), inputs=corrupt).sweep([], "Baseline").baseline


@analysis
def patch(
    model: Any,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    nodes: NodesLike | None = None,
    into: NodesLike | None = None,
    kind: str | None = None,
    positions: Positions | None = None,
    by_position: bool = False,
    freeze_scale: bool = False,
) -> Patching:
    """For each head and MLP, what is lost when it writes what it wrote on `corrupt`: clean minus patched.

    The rows of `clean` and `corrupt` pair up, with equal lengths in each pair. What is measured is the logit of
    `target`, less that of `versus`, at each row's last real position; each is one token or one for each row. Or it
    is `metric(logits, tokens)`, one number for each row, where `tokens` are always the clean ones. In those logits
    a row's padding repeats its last real position, and a metric with a third argument is also given the mask.

    `nodes` chooses what to patch, and may include `"embed"`. With `into` (and `kind`, for a head), only that reader
    sees the change, which is path patching; `freeze_scale` then holds its norm's scale. `positions` limits where,
    and counts within each row. `by_position` patches each position alone.

    The tensor is [node], or [node, position]. `.clean` and `.corrupt` are the two baselines.
    """
    view = read(model, "heads")
    view.heads.need_layers(1, "patch")
    if kind is not None and into is None:
        raise CircuitsError("kind= needs into=, the head whose queries, keys or values see the change.")
    readers = () if into is None else tuple(view.wiring.targets(into, kind))
    chosen = _patched_nodes(view, nodes, readers)
    if readers:
        require_edges(view, readers)
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure = chosen_measure(view, clean_rows, target, versus, metric)
    covered = mask_for_batch(positions, clean_rows)
    if not covered.any():
        raise CircuitsError("positions holds no real token, so there is nothing to patch.")
    places: list[Any] = covered.any(0).nonzero()[:, 0].tolist() if by_position else [None]

    changes = [Change((node,), readers or None, freeze_scale=freeze_scale) for node in chosen]
    cases = [Case([change], place) for change in changes for place in places]
    swept = Sweeper(measure, corrupt_rows, covered, source_feels_hooks=True).sweep(cases, "Patching")
    shape = (len(chosen), len(places)) if by_position else (len(chosen),)
    axes = [node_axis(view.wiring, chosen)]
    if by_position:
        axes.append(position_axis(places))
    return Patching(
        title="Patching each node" + (f" into {', '.join(map(str, readers))}" if readers else ""),
        tensor=view.take(0 - swept.changes).view(shape),
        clean=swept.baseline,
        corrupt=measure_on_corrupt(measure, corrupt_rows),
        conventions={"effect": "clean minus patched", "measure": measure.unit, "pairs": len(clean_rows)},
        notes=tuple(dict.fromkeys(clean_rows.notes + corrupt_rows.notes + measure.notes)),
        _axes=tuple(axes),
        _value="effect",
        _unit=f"{measure.unit} lost",
        _extras={"standard_error": view.take(swept.change_errors).view(shape)},
        _nodes=tuple(chosen),
        _first_row=longest_row(view, clean_rows),
    )
