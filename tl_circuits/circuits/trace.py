"""The difference between two runs, divided exactly among all the edges. `rules.py` has the mathematics."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.circuits.difference import Difference
from tl_circuits.circuits.largest import effects_of, largest_paths
from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.graph import Mlp, Path
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import RowMean
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.reading import Input
from tl_circuits.model.borrowing import analysis
from tl_circuits.model.checks import refuse_unless_close
from tl_circuits.model.library import Model
from tl_circuits.model.support import EVERY_PART, read
from tl_circuits.model.view import View
from tl_circuits.passes.labels import longest_row
from tl_circuits.passes.measures import Answer, Metric, UsersMetric, chosen_measure
from tl_circuits.passes.pairs import read_pairs
from tl_circuits.results.effects import NodeEffects, node_axis, position_axis
from tl_circuits.results.graphs import Graph, NeuronEffects, PathEffects
from tl_circuits.results.scores import Axis


def read_for_trace(model: Model, analysis: str) -> View:
    view = read(model, *EVERY_PART)
    view.heads.need_layers(1, analysis)
    if "neurons" not in view.verified:
        raise CircuitsError(
            f"{analysis} is exact only through MLPs that are one layer of neurons, and {view.name}'s are not. "
            "A mixture of experts, SoLU and an unmerged LoRA adapter are common causes. Merge any adapter, or use "
            "patch or expand_logits, which work with any MLP."
        )
    return view


def _source_counts(view: View) -> list[int]:
    """How many edges go into each reader."""
    return [view.wiring.n_writers_before(reader.node) for reader in view.wiring.readers()]


def _numbers_per_token(view: View, length: int, by_position: bool) -> int:
    """About how much memory a token of one pair takes."""
    written = len(view.wiring.writers()) * view.d_model
    rules_and_search = 7 * written // 2
    patterns = 4 * len(view.heads.all()) * length
    edges = 6 * sum(_source_counts(view)) if by_position else 0
    return written + rules_and_search + patterns + edges


def differences(
    measure: Answer | UsersMetric, corrupt: Batch, *, by_position: bool = False
) -> Iterator[tuple[slice, Difference]]:
    """A few pairs at a time. After the last, it refuses runs that the weights don't explain."""
    view, length = measure.view, measure.batch.length
    per_token = _numbers_per_token(view, length, by_position)
    remedy = "Shorten the prompts, or leave by_position out." if by_position else "Shorten the prompts."
    check_fits("Tracing one pair", length * per_token * view.dtype.itemsize, view.device, remedy)
    # In half precision a block that has been read is a float32 copy, so only one is kept.
    block = lru_cache(maxsize=1 if view.is_half else None)(view.block)
    gaps = []
    for rows in progress(measure.pieces(per_token), "Tracing"):
        difference = Difference(measure, corrupt, rows, block)
        gaps += difference.gaps
        yield rows, difference
        difference.release()
    refuse_unless_close(gaps, "the effects would not add up")


class _Totals:
    """Means over the pairs, gathered a piece at a time."""

    def __init__(self, measure: Answer | UsersMetric, corrupt: Batch, by_position: bool, n_paths: int) -> None:
        self.measure, self.by_position, self.n_paths = measure, by_position, n_paths
        self.values = RowMean()  # Of clean, of corrupt, and of their difference.
        self.edges, self.nodes, self.neurons, self.paths = RowMean(), RowMean(), RowMean(), RowMean()
        self.candidates: list[Path] = []
        sources = [torch.arange(count, device=CPU) for count in _source_counts(measure.view)]
        self._source_of_each_edge = torch.cat(sources).to(measure.view.device)
        for _, difference in differences(measure, corrupt, by_position=by_position):
            self._add(difference)
            if n_paths > 0:
                self._add_paths(difference)

    def _add(self, difference: Difference) -> None:
        clean, corrupt = difference.values
        self.values.add(torch.stack([clean, corrupt, clean - corrupt], 1))
        edges, neurons = difference.backward(by_position=self.by_position)
        self.edges.add(edges)
        self.neurons.add(neurons)
        # A node's effect is the sum of the edges that leave it.
        n_pairs, n_writers = difference.written.shape[:2]
        nodes = edges.new_zeros(n_pairs, n_writers, *edges.shape[2:])
        self.nodes.add(nodes.index_add_(1, self._source_of_each_edge, edges))

    def _add_paths(self, difference: Difference) -> None:
        """Only the first piece is searched. It finds some paths to spare, if later pairs may change their order."""
        if self.candidates:
            found = effects_of(difference, self.candidates)
        else:
            has_every_pair = len(difference.written) == len(self.measure.batch)
            found = largest_paths(difference, self.n_paths, self.n_paths if has_every_pair else 2 * self.n_paths)
            self.candidates = list(found)
        self.paths.add(torch.stack(list(found.values()), 1))

    def result(self, means: RowMean) -> tuple[Tensor, Tensor]:
        """The means, and their standard errors if the measure has a value for each row."""
        if means.count == 0:
            nothing = self.measure.view.raw_W_E.new_zeros(0, dtype=self.measure.view.dtype)
            return nothing, nothing
        mean, error = means.result()
        return mean, error if self.measure.has_errors else torch.full_like(error, torch.nan)


def _table(totals: _Totals, means: RowMean, labels: dict[str, Any], k: int | None = None) -> dict[str, Any]:
    """The fields of a table of the `k` largest effects."""
    mean, error = totals.result(means)
    order = mean.abs().argsort(descending=True, stable=True)[:k]
    frame = pd.DataFrame(labels | {"effect": mean.cpu().numpy(), "standard_error": error.cpu().numpy()})
    frame = frame.iloc[order.cpu().numpy()].reset_index(drop=True)
    return {"tensor": mean[order], "_frame": frame, "_value": "effect", "_unit": totals.measure.unit}


def _neurons(totals: _Totals) -> NeuronEffects:
    view = totals.measure.view
    labels: dict[str, list[Any]] = {"layer": [], "node": [], "neuron": []}
    if view.has_mlps:
        effects, _ = totals.neurons.result()
        width = len(effects) // view.heads.n_layers
        for layer in range(view.heads.n_layers):
            labels["layer"] += [layer] * width
            labels["node"] += [str(Mlp(layer))] * width
            labels["neuron"] += range(width)
    return NeuronEffects(
        title="Effect of each neuron",
        notes=() if view.has_mlps else ("This model has no MLPs, so it has no neurons.",),
        _label="{node}.{neuron}",
        _of="neuron",
        **_table(totals, totals.neurons, labels),
    )


def _paths(totals: _Totals) -> PathEffects:
    routes = {str(path): path for path in totals.candidates}
    return PathEffects(
        title="The largest paths",
        notes=("Each effect is exact, but the search, made on the first few pairs, may have missed a path.",),
        _label="{path}",
        _of="path",
        _routes=routes,
        **_table(totals, totals.paths, {"path": list(routes)}, totals.n_paths),
    )


def _position_axes(totals: _Totals) -> tuple[Axis, ...]:
    return (position_axis(range(totals.measure.batch.length)),) if totals.by_position else ()


def _nodes(totals: _Totals, common_fields: dict[str, Any]) -> NodeEffects:
    view = totals.measure.view
    writers = view.wiring.writers()
    effects, errors = totals.result(totals.nodes)
    return NodeEffects(
        title="Effect of each node",
        tensor=effects,
        _axes=(node_axis(view.wiring, writers), *_position_axes(totals)),
        _extras={"standard_error": errors},
        _nodes=tuple(writers),
        _first_row=longest_row(view, totals.measure.batch),
        **common_fields,
    )


def _common_fields(measure: Answer | UsersMetric, corrupt: Batch) -> dict[str, Any]:
    """Those that the edges' result shares with the nodes'."""
    notes = tuple(dict.fromkeys(measure.batch.notes + corrupt.notes + measure.notes))
    if measure.view.is_half:
        notes += ("The weights are in half precision, and both runs were computed from them in float32.",)
    conventions = {"effect": "share of clean minus corrupt", "measure": measure.unit, "pairs": len(measure.batch)}
    return {"conventions": conventions, "notes": notes, "_value": "effect", "_unit": measure.unit}


def _graph(measure: Answer | UsersMetric, corrupt: Batch, *, by_position: bool, n_paths: int) -> Graph:
    totals = _Totals(measure, corrupt, by_position, n_paths)
    values, value_errors = totals.result(totals.values)
    edges, edge_errors = totals.result(totals.edges)
    if not (values.isfinite().all() and edges.isfinite().all()):
        raise CircuitsError(
            f"The {measure.unit} or its gradient is NaN or infinite on these prompts. Check the metric."
        )
    on_clean, on_corrupt, total = values.tolist()
    wiring, common_fields = measure.view.wiring, _common_fields(measure, corrupt)
    return Graph(
        title="Effect of each edge",
        tensor=edges,
        total=total,
        total_error=float(value_errors[2]),
        clean=on_clean,
        corrupt=on_corrupt,
        nodes=_nodes(totals, common_fields),
        neurons=_neurons(totals),
        paths=_paths(totals),
        _axes=(wiring.edge_columns(), *_position_axes(totals)),
        _extras={"standard_error": edge_errors},
        _wiring=wiring,
        **common_fields,
    )


@analysis
def trace(
    model: Model,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    by_position: bool = False,
    n_paths: int = 20,
) -> Graph:
    """Which edges carry the difference between two prompts: an exact share for each, from one backward pass.

    An edge joins a node that writes (the embedding, a head or an MLP) to a later one that reads. The effects out of
    the embedding, and those into the logits, each sum to `.total`, the mean of clean minus corrupt. At every other
    node, what goes in comes out. This divides the difference up, and removes nothing: `patch` does that.

    Args:
        model: A TransformerLens model.
        clean: Prompts on which the model shows the behaviour: text, a list of texts, or token ids.
        corrupt: The same prompts with the cause of the behaviour changed. Rows pair up, with equal lengths in each
            pair. One row may stand for all.
        target: The token whose logit is measured, at each row's last real position: one, or one for each row.
        versus: A token whose logit is subtracted, given in the same way.
        metric: In place of `target`, a function of `(logits, tokens)`, as in `patch`. It must have a gradient.
        by_position: Whether to divide each effect by the position at which its source wrote.
        n_paths: How many of the largest end-to-end paths to look for. 0 skips the search.

    Returns:
        A `Graph`, whose `.tensor` is [edge], or [edge, position]. `.df` has `source`, `target`, `kind`, `effect` and
        `standard_error`, and `.plot()` draws the largest edges. `.nodes`, `.neurons` and `.paths` are results too.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> clean, corrupt = "a red tree, a white ship, a red", "a white tree, a red ship, a red"
        >>> graph = tlc.trace(model, clean, corrupt, target=" tree")
        >>> into_logits = graph.df[graph.df["target"] == "logits"]
        >>> bool(abs(into_logits["effect"].sum() - graph.total) < 1e-3)
        True
        >>> graph.paths.top(1)["path"].tolist()
        ['embed -> L0H1.V -> L1H7.K -> logits']
    """
    check_count("n_paths", n_paths, minimum=0)
    view = read_for_trace(model, "trace")
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure = chosen_measure(view, clean_rows, target, versus, metric)
    return _graph(measure, corrupt_rows, by_position=by_position, n_paths=n_paths)
