"""One layer's heads in a paired run: what each writes, and how its `g` divides among its three readers.

Autograd adds up a layer's heads wherever they share a matrix. So they are carried across those matrices here, each by
its own part of the weights. Where the weights are not all that acts, autograd is asked about one head at a time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.boundaries import AtReaders, Boundary, Pulled
from tl_circuits.circuits.tracing.paired_run import PairedRun
from tl_circuits.core.graph import KINDS
from tl_circuits.model.anatomy import Layer
from tl_circuits.model.hooks import hook_name
from tl_circuits.model.parts.attention import HeadsOutput
from tl_circuits.passes.rules import NormRule

AtOneHead = Float[Tensor, "sequence seq d_head"]

_PROJECTIONS = ("q", "k", "v")


def _output_norm(output: HeadsOutput, z: Boundary) -> NormRule:
    runs = z.value.detach(), z.twin
    if output.output_norm.rescales:
        runs = output.summed(runs[0].transpose(1, 2)), output.summed(runs[1].transpose(1, 2))
    return NormRule(output.output_norm, runs)


def written_by_heads(run: PairedRun, layer: Layer) -> Callable[[], Float[Tensor, "head sequence seq d_model"]]:
    """What makes the difference in what each head adds to the stream. It outlives the run, and holds little."""
    z, output, adapter = run.at[hook_name("z", layer.index)], run.at[str(layer.mixer_out)], run.plan.view.adapter
    if layer.index in run.plan.read_heads:
        moved, norm = z.delta, _output_norm(adapter.heads_output(layer.index), z)
        return lambda: norm.forward(adapter.heads_output(layer.index).of_each_head(moved))
    written = output.twin.new_zeros(layer.n_heads, *output.twin.shape)
    with torch.enable_grad():  # The way back is linear in `g`, so its own gradient runs forwards.
        g = torch.zeros_like(output.twin).requires_grad_()
        if z in (pulled := output.pull(g, create_graph=True)):
            for head, effect in enumerate((pulled[z] * z.delta).sum((0, 1, 3))):
                written[head] = torch.autograd.grad(effect, g, retain_graph=True)[0]
    return lambda: written


class HeadsOfLayer:
    def __init__(self, run: PairedRun, layer: Layer) -> None:
        self._view, self._layer, self.n_heads = run.plan.view, layer.index, layer.n_heads
        self._stream, self._z = (run.at[hook_name(name, layer.index)] for name in ("resid_pre", "z"))
        self._output = run.at[str(layer.mixer_out)]
        self._projections = [run.at.get(hook_name(kind, layer.index)) for kind in _PROJECTIONS]
        reads_only_the_stream = all(
            known is not None and [*known.pulled] == [self._stream] for known in self._projections
        )
        is_plain = reads_only_the_stream and set(self._z.pulled) == set(self._projections)
        self._is_read = is_plain and layer.index in run.plan.read_heads

    @cached_property
    def _input_norm(self) -> NormRule:
        return NormRule(self._view.adapter.mixer_norm(self._layer), (self._stream.value.detach(), self._stream.twin))

    @cached_property
    def _output_norm(self) -> NormRule:
        return _output_norm(self._view.attention(self._layer), self._z)

    @cached_property
    def _group_size(self) -> int:
        """Of heads that would be added up if they went back together, as those that share a key would."""
        keys = self._projections[1]
        return self.n_heads // keys.value.shape[2] if self._is_read and keys is not None else self.n_heads

    @cached_property
    def _is_copied(self) -> bool:
        """Whether shared keys and values are copied for each head. Then one way back through attention serves all."""
        counts = [copies.count for copies in self._z.copies if copies.original.ndim == copies.value.ndim]
        return self._is_read and counts == [self._group_size] * len(self._z.copies) and len(counts) == 2

    def _past_copies(self, g: Sequence[Any], number: int) -> Pulled:
        """From `g` at the queries and at the copies, that of the heads which have this number in their groups."""
        queries, keys, values = cast(list[Boundary], self._projections)
        originals = [copies.original for copies in self._z.copies]
        theirs = [copies.of_one(g_there, number) for copies, g_there in zip(self._z.copies, g[1:], strict=True)]
        g_keys, g_values = torch.autograd.grad(originals, [keys.value, values.value], theirs, retain_graph=True)
        return {queries: g[0], keys: g_keys, values: g_values}

    def _pull(self, g_z: Tensor) -> Callable[[int], Pulled]:
        """It gives what `g` becomes at the projections, for any head whose `g` was not added to another's."""
        if not self._is_copied:
            pulled = self._z.pull(g_z)
            return lambda head: pulled
        inputs = [cast(Boundary, self._projections[0]).value, *(copies.value for copies in self._z.copies)]
        g = torch.autograd.grad(cast(Tensor, self._z.computed), inputs, g_z, retain_graph=True)
        return lambda head: self._past_copies(g, head % self._group_size)

    def at_z(self, g: Float[Tensor, "sequence seq d_model"], head: int) -> AtOneHead:
        """From `g` at the layer's output."""
        if not self._is_read:
            return self._output.pull(g).get(self._z, torch.zeros_like(self._z.twin))[:, :, head]
        return self._output_norm.back(g[None].clone())[0] @ self._view.attention(self._layer).raw_W_O[head].T

    def rounds(self) -> list[slice]:
        """Sets of heads that can go back together."""
        return [slice(first, None, self._group_size) for first in range(self._group_size)]

    def at_readers(self, heads: slice) -> AtReaders:
        """The layer's own `g`, at the inputs of one round's heads: all their queries', then keys', then values'."""
        assert self._z.g is not None
        if self._group_size == 1:
            return self._among_kinds(self._z.pulled, heads)
        if self._is_copied:
            g = [self._z.pulled[cast(Boundary, self._projections[0])], *(copies.g for copies in self._z.copies)]
            return self._among_kinds(self._past_copies(g, heads.start), heads)
        only_theirs = torch.zeros_like(self._z.g)
        only_theirs[:, :, heads] = self._z.g[:, :, heads]
        return self._among_kinds(self._z.pull(only_theirs), heads)

    def at_readers_of_each(self, asked: Sequence[tuple[int, AtOneHead]]) -> list[AtReaders]:
        """The same for any `g` at single heads. As many as can go back together do."""
        found: dict[int, AtReaders] = {}
        n_added_up = 1 if self._is_copied else self._group_size
        while len(found) < len(asked):
            waiting = (place for place in range(len(asked)) if place not in found)
            together = {asked[place][0] // n_added_up: place for place in waiting}.values()
            g_z = torch.zeros_like(self._z.twin)
            for head, g in map(asked.__getitem__, together):
                g_z[:, :, head] = g
            pulled_for = self._pull(g_z)
            for place in together:
                head = asked[place][0]
                found[place] = self._among_kinds(pulled_for(head), slice(head, head + 1))
        return [found[place] for place in range(len(asked))]

    def _among_kinds(self, pulled: Pulled, heads: slice) -> AtReaders:
        if self._is_read:
            return {self._stream: self._through_weights(pulled, heads)}
        # All that a head takes by neither keys nor values, such as a gate on its output, counts with its queries.
        kinds = {"q": [role for role in {source.role for source in pulled} if role not in "kv"], "k": ["k"], "v": ["v"]}
        by_kind = [self.past_projections({at: g for at, g in pulled.items() if at.role in kinds[k]}) for k in kinds]
        sources = dict.fromkeys(source for found in by_kind for source in found)
        return {at: torch.stack([found.get(at, torch.zeros_like(at.delta)) for found in by_kind]) for at in sources}

    def _through_weights(self, pulled: Pulled, heads: slice) -> Tensor:
        numbers, (n_sequences, length, d_model) = range(self.n_heads)[heads], self._stream.twin.shape
        at_inputs = self._stream.twin.new_empty(len(KINDS), len(numbers), n_sequences * length, d_model)
        for kind, boundary, out in zip(KINDS, self._projections, at_inputs, strict=True):
            g, weights = pulled[cast(Boundary, boundary)], self._view.attention(self._layer).projection(kind).stored
            g = g[:, :, _shared_by(numbers, g.shape[2], self.n_heads)]
            weights = weights[_shared_by(numbers, len(weights), self.n_heads)]
            torch.bmm(g.flatten(0, 1).transpose(0, 1), weights.mT, out=out)
        return self._input_norm.back(at_inputs.view(-1, n_sequences, length, d_model))

    @staticmethod
    def past_projections(pulled: Pulled) -> Pulled:
        """Any `g` that has stopped at queries, keys or values, carried on to what they were computed from."""
        found: Pulled = {}
        for boundary, g in pulled.items():
            further = (
                HeadsOfLayer.past_projections(boundary.pull(g)) if boundary.role in _PROJECTIONS else {boundary: g}
            )
            for source, g_there in further.items():
                found[source] = found[source] + g_there if source in found else g_there
        return found


def _shared_by(heads: range, n_shared: int, n_heads: int) -> slice:
    """Which of a layer's `n_shared` keys or values these heads read."""
    group_size = n_heads // n_shared
    return slice(heads[0] // group_size, heads[-1] // group_size + 1, max(1, heads.step // group_size))
