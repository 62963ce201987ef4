"""The token matrix, kept while several analyses of one model are run together.

Passing the whole vocabulary through the first MLP is most of the cost of an eigenvalue analysis. `Embedding.rows` asks
here, so inside `token_matrix_held()` it is done once. The weights must not change meanwhile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from tl_circuits.model.view import View

_MOST_HELD = 2**28  # Numbers: 1 GB in float32. Tiles beyond that are made afresh.

_TILES: ContextVar[dict[tuple[int, int, int], Tensor] | None] = ContextVar("token_matrix", default=None)


@contextmanager
def token_matrix_held() -> Iterator[None]:
    held = _TILES.get()
    earlier = _TILES.set({} if held is None else held)
    try:
        yield
    finally:
        _TILES.reset(earlier)


def held_tile(view: View, tokens: slice, make: Callable[[], Tensor]) -> Tensor:
    """`make()`, which gives these tokens' rows through the first MLP, or a copy of what it gave before."""
    held, key = _TILES.get(), (id(view.model), tokens.start, tokens.stop)
    if held is None:
        return make()
    if key not in held:
        if sum(tile.numel() for tile in held.values()) >= _MOST_HELD:
            return make()
        held[key] = make()
    return held[key].clone()
