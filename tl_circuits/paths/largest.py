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

_EXTENSIONS_A_PATH = 4
_SPARE_WORK, _MOST_SPARE_EXTENSIONS = 2**28, 1000  # A small model is searched further, as that costs little.
_WORTH_EXTENDING = 0.1  # Of the smallest path kept. Paths can cancel, so one may exceed the total that it is part of.


def largest_paths(difference: Difference, n_paths: int, n_candidates: int) -> RowEffects:
    """Searches for `n_paths`, and gives up to `n_candidates` of those found."""
    writers, ties = difference.wiring.writers(), count()
    budget = max(_EXTENSIONS_A_PATH * n_paths, min(_MOST_SPARE_EXTENSIONS, _SPARE_WORK // difference.written.numel()))
    open_ends: list[tuple[float, int, Head | Mlp, Steps, Stream]] = []
    complete: list[tuple[float, int, Path, Tensor]] = []  # The smallest is first.

    def arrive(readers: list[Reader], g: AtReaders, later: Steps) -> None:
        effects = difference.effects_into(readers[0].node, g)
        for index, sizes in enumerate(effects.mean(0).abs().tolist()):
            steps = (readers[index], *later)
            heapq.heappush(complete, (sizes[0], next(ties), Path(EMBED, steps), effects[:, index, 0].clone()))
            if len(complete) > n_candidates:
                heapq.heappop(complete)
            floor, carried = _WORTH_EXTENDING * complete[0][0] * (len(complete) == n_candidates), g[:, index]
            for writer, size in zip(writers, sizes, strict=False):
                if size > floor and isinstance(writer, Head | Mlp):
                    heapq.heappush(open_ends, (-size, next(ties), writer, steps, carried))

    arrive([Reader(LOGITS)], difference.at_logits[:, None], ())
    for _ in range(budget):
        if not open_ends:
            break
        negative_size, _, node, steps, g = heapq.heappop(open_ends)
        if len(complete) == n_candidates and -negative_size < _WORTH_EXTENDING * complete[0][0]:
            break
        arrive(*difference.back_through(node, g), steps)
    return {path: effects for _, _, path, effects in sorted(complete, reverse=True)}


def effects_of(difference: Difference, paths: list[Path]) -> RowEffects:
    """For other rows. Paths that end alike share the work of that ending."""
    found: RowEffects = {}

    def follow(g: Stream, depth: int, alike: list[Path]) -> None:
        """`g` has come back through the last `depth` steps, which these paths share."""
        onwards: dict[Head | Mlp, dict[Reader, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in alike:
            if len(path.steps) == depth:
                found[path] = torch.linalg.vecdot(g.flatten(1), difference.written[:, 0].flatten(1))
            elif isinstance((step := path.steps[-depth - 1]).node, Head | Mlp):
                onwards[step.node][step].append(path)
        for node, by_reader in onwards.items():
            readers, carried = difference.back_through(node, g)
            for reader, sharing in by_reader.items():
                follow(carried[:, readers.index(reader)], depth + 1, sharing)

    follow(difference.at_logits, 1, paths)
    return {path: found[path] for path in paths}
