"""The difference in what each node adds to the stream.

Every head's is as wide as the stream, so a long prompt's may not fit. Then only the difference in `z` is kept, and a
layer's heads are widened whenever they are read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.boundaries import Boundary, Pulled, by_sequence
from tl_circuits.circuits.tracing.heads import written_by_heads
from tl_circuits.circuits.tracing.paired_run import PairedRun
from tl_circuits.circuits.tracing.plan import Check, Plan
from tl_circuits.core.graph import EMBED, Added, Mlp, Node
from tl_circuits.core.memory import may_hold
from tl_circuits.model.anatomy import EMBEDDING
from tl_circuits.passes.rules import carried_forwards

ByWriter = Float[Tensor, "writer sequence seq d_model"]

FIRST_MLP = Mlp(0)


class Written:
    """It is made from the run of the first layers. Any later ones are then given to `add`, in order."""

    def __init__(self, plan: Plan, run: PairedRun, *, for_paths: bool) -> None:
        self._plan, self._wiring = plan, plan.wiring
        self.embedded = run.at[EMBEDDING.hook].delta
        self._makers: list[tuple[slice, Callable[[], ByWriter]]] = []
        self._held: ByWriter | None = None
        self.size = len(self._wiring.writers) * self.embedded.numel()
        if plan.is_on_one_device and plan.view.has_stream and may_hold(self.size, self.embedded):
            self._held = self.embedded.new_empty(len(self._wiring.writers), *self.embedded.shape)
        self.add(run)
        if for_paths and FIRST_MLP in self._wiring.writer_index:
            self.via_first_mlp = self._through(run.at[plan.view.site(FIRST_MLP).hook])

    def add(self, run: PairedRun) -> None:
        for boundary in run.boundaries:
            if boundary.writers is None or boundary is run.entry:
                continue
            layer = self._plan.view.reading.layers[boundary.layer]
            if boundary.role != "written":
                self._add_stream(run, boundary)
            elif layer.n_heads and boundary is run.at[str(layer.mixer_out)]:
                self._keep(boundary.writers, written_by_heads(run, layer))
            else:
                self._keep_one(boundary.writers.start, boundary.delta)

    def _add_stream(self, run: PairedRun, stream: Boundary) -> None:
        node = Added(stream.layer, stream.role)
        if not stream.summands:
            self._keep_one(cast(slice, stream.writers).start, stream.delta)
        elif node in self._wiring.writer_index:
            added = stream.delta - sum(summand.delta.to(stream.delta) for summand in stream.summands)
            self._keep_one(self._wiring.writer_index[node], added)
        else:
            points = (stream, *stream.summands)
            runs = [torch.stack([point.value.detach(), point.twin]).to(stream.twin) for point in points]
            size = sum(both.norm(dim=-1) for both in runs)
            has_more = (runs[0] - sum(runs[1:])).norm(dim=-1) > 1e-5 * size
            run.checks.append(Check(has_more.any(), partial(self._plan.add_node, node), ""))

    def _keep_one(self, writer: int, written: Tensor) -> None:
        self._keep(slice(writer, writer + 1), lambda: written[None])

    def _keep(self, writers: slice, make: Callable[[], ByWriter]) -> None:
        if self._held is None:
            self._makers.append((writers, make))
        else:
            self._held[writers] = make()

    def among(self, writers: slice) -> Iterator[tuple[slice, ByWriter]]:
        """These writers, some at a time."""
        if self._held is not None:
            yield writers, self._held[writers]
        yield from ((some, make()) for some, make in self._makers if writers.start <= some.start < writers.stop)

    def reaching(self, node: Node, g: Pulled, like: Tensor) -> Tensor:
        """The part of one reader's `g` that reaches what this node adds to the stream, on the device of `like`."""
        index = self._wiring.writer_index[node]
        holding = [at for at in g if at.writers is not None and at.writers.start <= index < at.writers.stop]
        parts = [g[boundary].to(like) for boundary in holding] or [torch.zeros_like(like)]
        return sum(parts[1:], start=parts[0])

    def from_embedding(self, g: Pulled) -> Float[Tensor, " sequence"]:
        """The effect of the edge from the embedding into one reader."""
        looked_up = [by_sequence(g[source] * source.delta) for source in g if source.role == "lookup"]
        return sum(looked_up, start=by_sequence(self.reaching(EMBED, g, self.embedded) * self.embedded))

    def from_first_mlp(self, g: Pulled) -> Float[Tensor, " sequence"]:
        """The effect of the path from the embedding through the first MLP into one reader. Most large ones begin so."""
        return by_sequence(self.reaching(FIRST_MLP, g, self.embedded) * self.via_first_mlp)

    def _through(self, output: Boundary) -> Tensor:
        """What the embedding's difference becomes there."""
        return carried_forwards(lambda g: self.from_embedding(output.pull(g, create_graph=True)), output.twin)
