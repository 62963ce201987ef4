"""The largest end-to-end paths of a difference.

A path's effect is the embedding's difference, dotted with `g` carried back along that path alone. There are too many
paths to try, so they are grown backwards from the logits, a depth at a time. An ending is the last steps of a path, and
it carries the total effect of every path that ends so. Only the endings that carry most are extended. Each effect is
exact, though the search may miss a path.
"""

import heapq
from abc import ABC, abstractmethod
from itertools import count, groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.boundaries import AtReaders, Pulled
from tl_circuits.circuits.tracing.difference import Difference
from tl_circuits.circuits.tracing.written import FIRST_MLP
from tl_circuits.core.graph import EMBED, LOGITS, Node, Path, Reader
from tl_circuits.core.memory import rows_at_once

Steps = tuple[Reader, ...]
BySequence = Float[Tensor, " sequence"]

_EXTENSIONS_A_PATH = 3
_COPIES = 4  # Of an arrival's `g`, while its effects are found.
_SPARE_WORK, _MOST_SPARE_EXTENSIONS = 2**28, 1000  # A small model is searched further, as that costs little.
_WORTH_EXTENDING = 0.01  # Of the smallest path kept. Paths can cancel, so one may exceed the total that it is part of.


class _Ending(NamedTuple):
    """The paths that leave `node` by these steps."""

    node: Node
    steps: Steps
    g: Pulled
    size: float = 0.0


class _Arrival(NamedTuple):
    """`g` has been carried back along these steps."""

    steps: Steps
    g: Pulled


class _Walk(ABC):
    """Give `go_through` a piece's layers from the last to the first. Then `found` has each path's effects."""

    def __init__(self) -> None:
        self._endings: list[_Ending] = []
        self.found: dict[Path, BySequence] = {}

    @abstractmethod
    def _take_in(self, difference: Difference, arrivals: list[_Arrival]) -> None:
        """Completes the paths that begin at the embedding, and opens endings for other sources."""

    def go_through(self, difference: Difference) -> None:
        for _, at_one_depth in groupby(reversed(difference.nodes), key=difference.wiring.depth):
            nodes = set(at_one_depth)
            chosen = [ending for ending in self._endings if ending.node in nodes]
            self._endings = [ending for ending in self._endings if ending.node not in nodes]
            carried = difference.back_through([(ending.node, ending.g) for ending in chosen])
            arrivals = _arrivals([Reader(LOGITS)], difference.at_logits(), ()) if LOGITS in nodes else []
            for ending, (readers, g) in zip(chosen, carried, strict=True):
                arrivals += _arrivals(readers, g, ending.steps)
            if arrivals:
                self._take_in(difference, arrivals)


def _arrivals(readers: list[Reader], g: AtReaders, later: Steps) -> list[_Arrival]:
    return [_Arrival((reader, *later), {at: g[at][index] for at in g}) for index, reader in enumerate(readers)]


def _side_by_side(arrivals: list[_Arrival]) -> AtReaders:
    examples = {at: g_there for arrival in arrivals for at, g_there in arrival.g.items()}
    return {
        at: torch.stack([arrival.g[at] if at in arrival.g else torch.zeros_like(like) for arrival in arrivals])
        for at, like in examples.items()
    }


class Search(_Walk):
    """Searches long enough for `n_paths`, and keeps up to `n_kept` of those that it finds."""

    def __init__(self, n_paths: int, n_kept: int) -> None:
        super().__init__()
        self._n_paths, self._n_kept, self._serial = n_paths, n_kept, count()
        self._largest_endings: list[float] = []  # Their sizes, whether they are waiting or have been extended.
        self._largest_paths: list[tuple[float, int, Path]] = []  # A heap, with the smallest first.

    def _take_in(self, difference: Difference, arrivals: list[_Arrival]) -> None:
        wiring, written, node = difference.wiring, difference.written, arrivals[0].steps[0].node
        step = rows_at_once(len(arrivals), _COPIES * written.embedded.numel(), written.embedded)
        groups = (arrivals[first : first + step] for first in range(0, len(arrivals), step))
        n_sources = wiring.n_writers_before(node)
        effects = torch.cat([difference.effects(_side_by_side(group), len(group), n_sources) for group in groups], 1)
        through_mlp = torch.zeros_like(effects[..., :1])
        follows_first_mlp = FIRST_MLP in wiring.writer_index and wiring.feeds(FIRST_MLP, node)
        if follows_first_mlp:  # That path is completed now, and is taken out of the MLP's own ending.
            through_mlp = torch.stack([written.from_first_mlp(arrival.g) for arrival in arrivals], 1)[..., None]
            effects[..., wiring.writer_index[FIRST_MLP]] -= through_mlp[..., 0]
        sizes = torch.cat([through_mlp, effects], 2).mean(0).abs().cpu()

        for index, (steps, _) in enumerate(arrivals):
            if steps[0].node != FIRST_MLP:
                self._complete(steps, float(sizes[index, 1]), effects[:, index, 0])
            if follows_first_mlp:
                self._complete((Reader(FIRST_MLP), *steps), float(sizes[index, 0]), through_mlp[:, index, 0])

        of_endings = sizes[:, 2:]
        least = self._least_worth_extending(of_endings, written.size)
        self._endings = [ending for ending in self._endings if ending.size >= least]
        for index, source in ((of_endings >= least) & (of_endings > 0)).nonzero().tolist():
            (steps, g), size = arrivals[index], float(of_endings[index, source])
            self._endings.append(_Ending(wiring.writers[1 + source], steps, g, size))

    def _least_worth_extending(self, new_sizes: Tensor, work_of_one: int) -> float:
        most = max(_EXTENSIONS_A_PATH * self._n_paths, min(_MOST_SPARE_EXTENSIONS, _SPARE_WORK // work_of_one))
        candidates = new_sizes.flatten().topk(min(most, new_sizes.numel())).values.tolist()
        self._largest_endings = heapq.nlargest(most, self._largest_endings + candidates)
        by_endings = self._largest_endings[-1] if len(self._largest_endings) == most else 0.0
        by_paths = self._largest_paths[0][0] if len(self._largest_paths) == self._n_kept else 0.0
        return max(by_endings, _WORTH_EXTENDING * by_paths)

    def _complete(self, steps: Steps, size: float, effects: BySequence) -> None:
        path = Path(EMBED, steps)
        self.found[path] = effects.clone()
        heapq.heappush(self._largest_paths, (size, next(self._serial), path))
        if len(self._largest_paths) > self._n_kept:
            del self.found[heapq.heappop(self._largest_paths)[2]]


class Following(_Walk):
    """Follows paths that were found on other rows. Those that end alike share the work of that ending."""

    def __init__(self, paths: list[Path]) -> None:
        super().__init__()
        self._paths = paths

    def _take_in(self, difference: Difference, arrivals: list[_Arrival]) -> None:
        for steps, g in arrivals:
            sources: dict[Node, None] = {}
            for path in (path for path in self._paths if path.steps[-len(steps) :] == steps):
                steps_left = path.steps[: -len(steps)]
                if not steps_left:
                    self.found[path] = difference.written.from_embedding(g)
                elif steps_left == (Reader(FIRST_MLP),):
                    self.found[path] = difference.written.from_first_mlp(g)
                else:
                    sources[steps_left[-1].node] = None
            self._endings += [_Ending(node, steps, g) for node in sources]
