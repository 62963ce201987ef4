"""The largest end-to-end paths of a difference.

A path's effect is the embedding's difference, dotted with `g` carried back along that path alone. There are too many
paths to try, so they are grown backwards from the logits. An ending is the last steps of a path, and it carries the
total effect of every path that ends so. The endings that carry most are extended first. Each effect is exact, though
the search may miss a path.
"""

import heapq
from collections import defaultdict
from itertools import count
from math import ceil
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.difference import AtReaders, Difference
from tl_circuits.circuits.tracing.paired_run import Pulled, by_sequence
from tl_circuits.core.graph import EMBED, LOGITS, Mlp, Node, Path, Reader

Steps = tuple[Reader, ...]
BySequence = Float[Tensor, " sequence"]

_EXTENSIONS_A_PATH = 3
_SPARE_WORK, _MOST_SPARE_EXTENSIONS = 2**28, 1000  # A small model is searched further, as that costs little.
_WORTH_EXTENDING = 0.01  # Of the smallest path kept. Paths can cancel, so one may exceed the total that it is part of.
_FIRST_MLP = Mlp(0)


def _of_reader(g: AtReaders, index: int) -> Pulled:
    return {boundary: g_there[index] for boundary, g_there in g.items()}


def _via_first_mlp(difference: Difference, g: Pulled) -> BySequence:
    return by_sequence(difference.at_output(_FIRST_MLP, g) * difference.via_first_mlp)


class _Ending(NamedTuple):
    """The paths that leave `node` by these steps. In a heap, the largest comes first."""

    minus_size: float
    tie_break: int
    node: Node
    steps: Steps
    g: Pulled


class _Complete(NamedTuple):
    """In a heap, the smallest comes first."""

    size: float
    tie_break: int
    path: Path
    effects: BySequence


class _Arrival(NamedTuple):
    """`g` has been carried back along these steps. This is the effect that each source sends into them."""

    steps: Steps
    g: Pulled
    effects: Float[Tensor, "sequence 1+source"]  # First `embed -> MLP0`, which is taken out of MLP0's own.


class _Search:
    def __init__(self, difference: Difference, n_kept: int) -> None:
        self._difference, self._wiring, self._n_kept, self._serial = difference, difference.wiring, n_kept, count()
        self._endings: list[_Ending] = []
        self.complete: list[_Complete] = []
        self._take_in(self._arrivals([Reader(LOGITS)], difference.at_logits, ()))

    def extend(self, most: int) -> int:
        """One round: carries the largest endings back by a step. It gives how many were worth that."""
        chosen: list[_Ending] = []
        while len(chosen) < most and self._endings and -self._endings[0].minus_size >= self._least_worth_extending:
            chosen.append(heapq.heappop(self._endings))
        arrivals = []
        for ending in chosen:
            readers, g = self._difference.back_through(ending.node, ending.g)
            arrivals += self._arrivals(readers, g, ending.steps)
        if arrivals:
            self._take_in(arrivals)
        return len(chosen)

    @property
    def _least_worth_extending(self) -> float:
        return _WORTH_EXTENDING * self.complete[0].size if len(self.complete) == self._n_kept else 0.0

    def _follows_first_mlp(self, reader: Reader) -> bool:
        return _FIRST_MLP in self._wiring.writer_index and self._wiring.feeds(_FIRST_MLP, reader.node)

    def _arrivals(self, readers: list[Reader], g: AtReaders, later: Steps) -> list[_Arrival]:
        effects = self._difference.effects(g, len(readers), self._wiring.n_writers_before(readers[0].node))
        arrivals = []
        for index, reader in enumerate(readers):
            by_source, own_g = effects[:, index], _of_reader(g, index)
            through_mlp = by_source.new_zeros(len(by_source))
            if self._follows_first_mlp(reader):
                through_mlp = _via_first_mlp(self._difference, own_g)
                by_source[:, self._wiring.writer_index[_FIRST_MLP]] -= through_mlp
            arrivals.append(_Arrival((reader, *later), own_g, torch.cat([through_mlp[:, None], by_source], 1)))
        return arrivals

    def _take_in(self, arrivals: list[_Arrival]) -> None:
        """Completes the paths that begin at the embedding, and opens an ending for each other source."""
        sizes = torch.cat([arrival.effects.mean(0).abs() for arrival in arrivals]).cpu()
        counts = [arrival.effects.shape[1] for arrival in arrivals]
        for (steps, g, effects), own_sizes in zip(arrivals, sizes.split(counts), strict=True):
            through_mlp, from_embedding, *from_others = own_sizes.tolist()
            if steps[0].node != _FIRST_MLP:  # Otherwise this path was completed a step ago, by the next lines.
                self._complete(steps, from_embedding, effects[:, 1])
            if self._follows_first_mlp(steps[0]):
                self._complete((Reader(_FIRST_MLP), *steps), through_mlp, effects[:, 0])
            least = self._least_worth_extending
            for node, size in zip(self._wiring.writers[1:], from_others, strict=False):
                if size > least:
                    heapq.heappush(self._endings, _Ending(-size, next(self._serial), node, steps, g))

    def _complete(self, steps: Steps, size: float, effects: BySequence) -> None:
        heapq.heappush(self.complete, _Complete(size, next(self._serial), Path(EMBED, steps), effects.clone()))
        if len(self.complete) > self._n_kept:
            heapq.heappop(self.complete)


def largest_paths(difference: Difference, n_paths: int, n_candidates: int) -> dict[Path, BySequence]:
    """Searches long enough for `n_paths`, and gives up to `n_candidates` of those found, largest first."""
    spare = min(_MOST_SPARE_EXTENSIONS, _SPARE_WORK // difference.written.numel())
    extensions_left = max(_EXTENSIONS_A_PATH * n_paths, spare)
    # A round must wait for the device, so there are only as many as the longest path needs.
    n_rounds = len(set(map(difference.wiring.depth, difference.wiring.writers[1:])))
    search = _Search(difference, n_candidates)
    for rounds_left in range(n_rounds, 0, -1):
        extensions_left -= search.extend(ceil(extensions_left / rounds_left))
    return {found.path: found.effects for found in sorted(search.complete, reverse=True)}


def effects_of(difference: Difference, paths: list[Path]) -> dict[Path, BySequence]:
    """The effects of paths that were found on other rows. Paths that end alike share the work of that ending."""
    found = _follow_back(difference, _of_reader(difference.at_logits, 0), 1, paths)
    return {path: found[path] for path in paths}


def _follow_back(difference: Difference, g: Pulled, n_shared: int, paths: list[Path]) -> dict[Path, BySequence]:
    """`g` has come back through the last `n_shared` steps, which these paths have in common."""
    found = {}
    by_step_before: dict[Node, dict[Reader, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        steps_left = path.steps[:-n_shared]
        if not steps_left:
            found[path] = difference.from_embedding(g)
        elif steps_left == (Reader(_FIRST_MLP),):
            found[path] = _via_first_mlp(difference, g)
        else:
            by_step_before[steps_left[-1].node][steps_left[-1]].append(path)

    for node, by_reader in by_step_before.items():
        readers, at_readers = difference.back_through(node, g)
        for reader, sharing in by_reader.items():
            found |= _follow_back(difference, _of_reader(at_readers, readers.index(reader)), n_shared + 1, sharing)
    return found
