"""The difference between two runs, divided exactly among all the edges. `rules.py` has the mathematics."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.activations.labels import longest_row
from tl_circuits.activations.measures import Answer, Metric, UsersMetric, chosen_measure
from tl_circuits.activations.pairs import read_pairs
from tl_circuits.core.batch import Batch
from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.graph import Mlp, Path
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import RowMean
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.checks import refuse_unless_close
from tl_circuits.host.inputs import Input
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.paths.difference import Difference
from tl_circuits.paths.largest import effects_of, largest_paths
from tl_circuits.results.effects import NodeEffects, node_axis, position_axis
from tl_circuits.results.graphs import Graph, NeuronEffects, PathEffects
from tl_circuits.results.scores import Axis


def read_for_trace(model: Any, analysis: str) -> View:
    view = read(model, *EVERY_PART)
    view.heads.need_layers(1, analysis)
    if "neurons" not in view.verified:
        raise CircuitsError(
            f"{analysis} is exact only through MLPs that are one layer of neurons, and {view.name}'s are not. "
            "A mixture of experts, SoLU and an unmerged LoRA adapter are common causes. patch and expand_logits work."
        )
    return view


def _numbers_per_token(view: View, length: int) -> int:
    """Every writer's difference, several times as much for the rules and the search, and each layer's patterns."""
    return 9 * len(view.wiring.writers()) * view.d_model // 2 + 4 * len(view.heads.all()) * length


def differences(
    measure: Answer | UsersMetric, corrupt: Batch, *, by_position: bool = False
) -> Iterator[tuple[slice, Difference]]:
    """A few pairs at a time. After the last, it refuses runs that the weights don't explain."""
    view, length = measure.view, measure.batch.length
    per_token = _numbers_per_token(view, length) + (6 * sum(_source_counts(view)) if by_position else 0)
    remedy = "Shorten the prompts, or leave by_position out." if by_position else "Shorten the prompts."
    check_fits("Tracing one pair", length * per_token * view.dtype.itemsize, view.device, remedy)
    # In half precision a block that has been read is a float32 copy, so only one is kept.
    block, gaps = lru_cache(maxsize=1 if view.is_half else None)(view.block), []
    for rows in progress(measure.pieces(per_token), "Tracing"):
        difference = Difference(measure, corrupt, rows, block)
        gaps += difference.gaps
        yield rows, difference
        difference.release()
    refuse_unless_close(gaps, "the effects would not add up")


def _source_counts(view: View) -> list[int]:
    return [view.wiring.n_writers_before(reader.node) for reader in view.wiring.readers()]


class _Totals:
    """Means over the pairs, gathered a piece at a time."""

    def __init__(self, measure: Answer | UsersMetric, corrupt: Batch, by_position: bool, n_paths: int) -> None:
        self.measure, self.by_position, self.n_paths = measure, by_position, n_paths
        self.values, self.edges, self.nodes, self.neurons, self.paths = (RowMean() for _ in range(5))
        self.candidates: list[Path] = []
        sources = [torch.arange(count, device=CPU) for count in _source_counts(measure.view)]
        self._sources = torch.cat(sources).to(measure.view.device)
        for _, difference in differences(measure, corrupt, by_position=by_position):
            self._add(difference, is_only=len(difference.written) == len(corrupt))

    def _add(self, difference: Difference, *, is_only: bool) -> None:
        edges, neurons = difference.backward(by_position=self.by_position)
        nodes = edges.new_zeros(len(edges), difference.written.shape[1], *edges.shape[2:])
        clean, corrupt = difference.values
        self.values.add(torch.stack([clean, corrupt, clean - corrupt], 1))
        self.edges.add(edges)
        self.nodes.add(nodes.index_add_(1, self._sources, edges))
        self.neurons.add(neurons)
        if self.candidates:
            self.paths.add(torch.stack(list(effects_of(difference, self.candidates).values()), 1))
        elif self.n_paths:  # The first piece is searched, with some to spare if other pairs may reorder them.
            found = largest_paths(difference, self.n_paths, self.n_paths if is_only else 2 * self.n_paths)
            self.candidates = list(found)
            self.paths.add(torch.stack(list(found.values()), 1))

    def result(self, means: RowMean) -> tuple[Tensor, Tensor]:
        mean, error = means.result()
        return mean, error if self.measure.has_errors else torch.full_like(error, torch.nan)


def _table(totals: _Totals, means: RowMean, labels: dict[str, Any], k: int | None = None) -> dict[str, Any]:
    """The fields of a table of effects, largest first."""
    view = totals.measure.view
    empty = view.raw_W_E.new_zeros(0, dtype=view.dtype)
    mean, error = totals.result(means) if means.count else (empty, empty)
    order = mean.abs().argsort(descending=True, stable=True)[:k]
    frame = pd.DataFrame(labels | {"effect": mean.cpu().numpy(), "standard_error": error.cpu().numpy()})
    frame = frame.iloc[order.cpu().numpy()].reset_index(drop=True)
    return {"tensor": mean[order], "_frame": frame, "_value": "effect", "_unit": totals.measure.unit}


def _neurons(totals: _Totals) -> NeuronEffects:
    view = totals.measure.view
    layers = range(view.heads.n_layers if view.has_mlps else 0)
    width = totals.neurons.result()[0].numel() // max(len(layers), 1)
    labels = {
        "layer": [layer for layer in layers for _ in range(width)],
        "node": [name for layer in layers for name in [str(Mlp(layer))] * width],
        "neuron": list(range(width)) * len(layers),
    }
    return NeuronEffects(
        title="Effect of each neuron",
        notes=() if view.has_mlps else ("This model has no MLPs, so it has no neurons.",),
        _label="{node}.{neuron}",
        _of="neuron",
        **_table(totals, totals.neurons, labels),
    )


def _paths(totals: _Totals) -> PathEffects:
    names = {"path": [str(path) for path in totals.candidates]}
    return PathEffects(
        title="The largest paths",
        notes=("Each effect is exact, but the search, made on the first few pairs, may have missed a path.",),
        _label="{path}",
        _of="path",
        _routes={str(path): path for path in totals.candidates},
        **_table(totals, totals.paths, names, totals.n_paths),
    )


def _graph(measure: Answer | UsersMetric, corrupt: Batch, *, by_position: bool, n_paths: int) -> Graph:
    view, clean = measure.view, measure.batch
    totals = _Totals(measure, corrupt, by_position, n_paths)
    (values, value_errors), (edges, edge_errors) = totals.result(totals.values), totals.result(totals.edges)
    if not (values.isfinite().all() and edges.isfinite().all()):
        raise CircuitsError(
            f"The {measure.unit} or its gradient is NaN or infinite on these prompts. Check the metric."
        )
    nodes, node_errors = totals.result(totals.nodes)
    places: tuple[Axis, ...] = (position_axis(range(clean.length)),) if by_position else ()
    notes = tuple(dict.fromkeys(clean.notes + corrupt.notes + measure.notes))
    if view.is_half:
        notes += ("The weights are in half precision, and both runs were computed from them in float32.",)
    conventions = {"effect": "share of clean minus corrupt", "measure": measure.unit, "pairs": len(clean)}
    shared: dict[str, Any] = {"conventions": conventions, "notes": notes, "_value": "effect", "_unit": measure.unit}
    writers = view.wiring.writers()
    return Graph(
        title="Effect of each edge",
        tensor=edges,
        total=float(values[2]),
        total_error=float(value_errors[2]),
        clean=float(values[0]),
        corrupt=float(values[1]),
        nodes=NodeEffects(
            title="Effect of each node",
            tensor=nodes,
            _axes=(node_axis(view.wiring, writers), *places),
            _extras={"standard_error": node_errors},
            _nodes=tuple(writers),
            _first_row=longest_row(view, clean),
            **shared,
        ),
        neurons=_neurons(totals),
        paths=_paths(totals),
        _axes=(view.wiring.edge_columns(), *places),
        _extras={"standard_error": edge_errors},
        _wiring=view.wiring,
        **shared,
    )


@analysis
def trace(
    model: Any,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    by_position: bool = False,
    n_paths: int = 20,
) -> Graph:
    """Divide the difference between two runs exactly among all edges, with one backward pass.

    `clean`, `corrupt`, `target`, `versus` and `metric` are as in `patch`; a metric must have a gradient. The effects
    out of the embedding, and those into the logits, each sum to `.total`, the mean of clean minus corrupt. At every
    other node, what goes in comes out. This is a division of the difference, not an intervention: `patch` is that.

    The tensor is [edge], or with `by_position` [edge, position], where the position is the one at which the source
    wrote. `.nodes`, `.neurons` and `.paths`, which has the `n_paths` largest that were found, are results too.
    """
    check_count("n_paths", n_paths, minimum=0)
    view = read_for_trace(model, "trace")
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure = chosen_measure(view, clean_rows, target, versus, metric)
    return _graph(measure, corrupt_rows, by_position=by_position, n_paths=n_paths)
