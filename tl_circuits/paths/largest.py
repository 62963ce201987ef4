"""The largest end-to-end paths of a difference.

A path's effect is the embedding's difference against `g` carried back along that path alone. Paths are grown from the
logits, always by extending the one that carries most. Each effect is exact, though the search may miss a path.
"""

import heapq
from collections import defaultdict
from itertools import count

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.graph import EMBED, LOGITS, Mlp, Path, Reader
from tl_circuits.core.heads import Head
from tl_circuits.core.norms import Stream
from tl_circuits.paths.difference import AtReaders, Difference

Steps = tuple[Reader, ...]
RowEffects = dict[Path, Float[Tensor, " batch"]]

_EXTENSIONS_A_PATH = 3
_SPARE_WORK, _MOST_SPARE_EXTENSIONS = 2**28, 1000  # A small model is searched further, as that costs little.
_WORTH_EXTENDING = 0.01  # Of the smallest path kept. Paths can cancel, so one may exceed the total that it is part of.
_FIRST_MLP = Mlp(0)


def _along(g: Stream, difference: Stream) -> Float[Tensor, " batch"]:
    return torch.linalg.vecdot(g.flatten(1), difference.flatten(1))


class _Search:
    def __init__(self, difference: Difference, n_kept: int) -> None:
        self.difference, self.n_kept = difference, n_kept
        self._writers, self._ties = difference.wiring.writers(), count()
        self._open_ends: list[tuple[float, int, Head | Mlp, Steps, Stream]] = []  # The largest is first.
        self.complete: list[tuple[float, int, Path, Tensor]] = []  # The smallest is first.
        self._arrive([Reader(LOGITS)], difference.at_logits[:, None], ())

    @property
    def _floor(self) -> float:
        return _WORTH_EXTENDING * self.complete[0][0] if len(self.complete) == self.n_kept else 0.0

    def _finish(self, steps: Steps, effects: Float[Tensor, " batch"]) -> None:
        heapq.heappush(
            self.complete, (abs(float(effects.mean())), next(self._ties), Path(EMBED, steps), effects.clone())
        )
        if len(self.complete) > self.n_kept:
            heapq.heappop(self.complete)

    def _arrive(self, readers: list[Reader], g: AtReaders, later: Steps) -> None:
        """Finish each reader's paths from the embedding, and open those from its other sources."""
        difference = self.difference
        effects = difference.effects_into(readers[0].node, g)
        for index, reader in enumerate(readers):
            steps, by_source = (reader, *later), effects[:, index]
            if reader.node != _FIRST_MLP:  # Its paths were finished a step ago, just below.
                self._finish(steps, by_source[:, 0])
            if difference.via_first_mlp is not None and difference.wiring.feeds(_FIRST_MLP, reader.node):
                share = _along(g[:, index], difference.via_first_mlp)
                self._finish((Reader(_FIRST_MLP), *steps), share)
                by_source[:, self._writers.index(_FIRST_MLP)] -= share
            for writer, size in zip(self._writers, by_source.mean(0).abs().tolist(), strict=False):
                if size > self._floor and isinstance(writer, Head | Mlp):
                    heapq.heappush(self._open_ends, (-size, next(self._ties), writer, steps, g[:, index]))

    def extend(self) -> bool:
        """Whether there was an end worth extending."""
        if not self._open_ends or -self._open_ends[0][0] < self._floor:
            return False
        _, _, node, steps, g = heapq.heappop(self._open_ends)
        self._arrive(*self.difference.back_through(node, g), steps)
        return True


def largest_paths(difference: Difference, n_paths: int, n_candidates: int) -> RowEffects:
    """Searches for `n_paths`, and gives up to `n_candidates` of those found."""
    spare = min(_MOST_SPARE_EXTENSIONS, _SPARE_WORK // difference.written.numel())
    search = _Search(difference, n_candidates)
    for _ in range(max(_EXTENSIONS_A_PATH * n_paths, spare)):
        if not search.extend():
            break
    return {path: effects for _, _, path, effects in sorted(search.complete, reverse=True)}


def effects_of(difference: Difference, paths: list[Path]) -> RowEffects:
    """For other rows. Paths that end alike share the work of that ending."""
    found: RowEffects = {}

    def follow(g: Stream, depth: int, alike: list[Path]) -> None:
        """`g` has come back through the last `depth` steps, which these paths share."""
        onwards: dict[Head | Mlp, dict[Reader, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in alike:
            if len(path.steps) == depth:
                found[path] = _along(g, difference.written[:, 0])
            elif path.steps[:-depth] == (Reader(_FIRST_MLP),) and difference.via_first_mlp is not None:
                found[path] = _along(g, difference.via_first_mlp)
            elif isinstance((step := path.steps[-depth - 1]).node, Head | Mlp):
                onwards[step.node][step].append(path)
        for node, by_reader in onwards.items():
            readers, carried = difference.back_through(node, g)
            for reader, sharing in by_reader.items():
                follow(carried[:, readers.index(reader)], depth + 1, sharing)

    follow(difference.at_logits, 1, paths)
    return {path: found[path] for path in paths}
