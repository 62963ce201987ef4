"""A trace's effects as means over its pairs, gathered a piece at a time."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.difference import Difference
from tl_circuits.circuits.tracing.differences import Pieces, on_differences
from tl_circuits.circuits.tracing.flows import flows
from tl_circuits.circuits.tracing.largest import effects_of, largest_paths
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Path
from tl_circuits.core.statistics import RowMean
from tl_circuits.inputs.task import Task
from tl_circuits.model.hooks import hook_name


class Totals:
    """`means` has `"values"`, `"edges"`, `"nodes"`, `"neurons"` and `"paths"`, and each of the `at` by its name.

    With `by_position` it also has `"positions"` and `"flows"`, and the edges have a last axis of positions. So do the
    neurons, with `neurons_by_position`.
    """

    def __init__(
        self,
        task: Task,
        *,
        rows: list[int] | None = None,
        by_position: bool = False,
        neurons_by_position: bool = False,
        n_paths: int = 0,
        at: Sequence[str] = (),
    ) -> None:
        self.task, self.by_position, self.n_paths, self.at = task, by_position, n_paths, at
        self._neurons_by_position = neurons_by_position
        if by_position or at:
            groups = torch.arange(len(task.groups.labels), device=task.view.device)
            self._in_group = (task.groups.of_token.to(task.view.device)[..., None] == groups).to(task.view.dtype)
        self._neuron_hooks = {
            layer.index: hook_name("post", layer.index) for layer in task.view.reading.layers if layer.n_neurons
        }
        watched = dict.fromkeys([*self._neuron_hooks.values(), *at])
        on_differences(task, self._gather, rows=rows, by_position=by_position, watched=watched)

    def _gather(self, pieces: Pieces) -> None:
        self.means: dict[str, RowMean] = defaultdict(RowMean)
        self.paths: list[Path] = []
        for number, (values, difference) in enumerate(pieces):
            if number == 0:
                self._begin(difference)
            self._piece, self._start = difference.run.piece, difference.run.start
            self.means["values"].add(torch.stack([*values, values[0] - values[1]], 1))
            self._add_edges(difference)
            self._add_units(difference)
            if self.by_position and difference.heads:
                by_group = self._grouped(torch.cat([flows(difference.run, layer) for layer in difference.heads], 1))
                self._add("flows", self._grouped(by_group.mT).mT)
            if self.n_paths > 0:
                self._add_paths(difference)

    def _begin(self, difference: Difference) -> None:
        run, self.wiring = difference.run, difference.wiring
        self._source_of_each_edge = self.wiring.edge_ends()[0].to(self.task.view.device)
        seen = {layer: run.watched[hook] for layer, hook in self._neuron_hooks.items() if hook in run.watched}
        self.sample = run.piece, {layer: point.value.detach() for layer, point in seen.items()}  # Neurons' activations.
        for hook in self.at:
            if hook not in run.watched:
                raise CircuitsError(
                    f"{hook!r} never fires, or lies inside a part that is taken as a whole, such as a mixture of "
                    "experts. So its units have no effects of their own. Name a hook at that part's input or output."
                )
            if run.watched[hook].value.shape[:2] != difference.written[:, 0].shape[:2]:
                raise CircuitsError(f"{hook!r} is not laid out as [batch, position, ...], so it has no such units.")

    def _add(self, name: str, by_sequence: Tensor) -> None:
        self.means[name].add(self._piece.by_row(by_sequence).sum(1))

    def _grouped(self, effects: Float[Tensor, "sequence ... seq"]) -> Float[Tensor, "sequence ... group"]:
        in_group = self._piece.of(self._in_group)[:, self._start :]
        return (effects.flatten(1, -2) @ in_group).view(*effects.shape[:-1], -1)

    def _add_edges(self, difference: Difference) -> None:
        edges = difference.edges(by_position=self.by_position)
        if self.by_position:
            edges = self._grouped(edges)
        self._add("edges", edges)
        # A node's effect is the sum of the edges that leave it.
        nodes = edges.new_zeros(len(edges), len(self.wiring.writers), *edges.shape[2:])
        nodes.index_add_(1, self._source_of_each_edge, edges)
        self._add("nodes", nodes.sum(2) if self.by_position else nodes)
        if self.by_position:
            self._add("positions", nodes)

    def _add_units(self, difference: Difference) -> None:
        def effects(hook: str) -> Float[Tensor, "sequence unit seq"]:
            point = difference.run.watched[hook]
            return (point.delta * (0 if point.g is None else point.g)).flatten(2).mT

        reduce = self._grouped if self._neurons_by_position else lambda by_position: by_position.sum(2)
        if layers := [reduce(effects(self._neuron_hooks[layer])) for layer in self.sample[1]]:
            self._add("neurons", torch.cat(layers, 1))
        for hook in self.at:
            self._add(hook, self._grouped(effects(hook)).mT)

    def _add_paths(self, difference: Difference) -> None:
        """Only the first piece is searched. It finds some paths to spare, if later pairs may change their order."""
        if self.paths:
            found = effects_of(difference, self.paths)
        else:
            has_every_pair = len(self._piece.indices) == len(self.task)
            found = largest_paths(difference, self.n_paths, self.n_paths if has_every_pair else 2 * self.n_paths)
            self.paths = list(found)
        self._add("paths", torch.stack(list(found.values()), 1))

    def result(self, name: str) -> tuple[Tensor, Tensor]:
        """The means, and their standard errors if the measure has a value for each row."""
        if name not in self.means:
            return self.task.view.empty, self.task.view.empty
        mean, error = self.means[name].result()
        return mean, error if self.task.measure.has_errors else torch.full_like(error, torch.nan)
