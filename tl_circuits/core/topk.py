"""The largest entries in each row of a product `A B` that is too large to form.

A row's k best entries lie in the k blocks of columns with the highest maxima. So the product is made a
tile at a time and reduced to block maxima while still in cache, and only the best blocks are made again.
"""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.memory import tiles
from tl_circuits.core.progress import progress

_BLOCK = 16  # Columns in a block.
_GROUP = 16  # Blocks in a group. The best blocks are found by the same argument, one level up.

Rows = Float[Tensor, "rows rank"]
Columns = Float[Tensor, "columns rank"]
Top = tuple[Float[Tensor, "rows k"], Int[Tensor, "rows k"]]


def _tile(device: torch.device) -> tuple[int, int]:
    """Rows and columns of one product: on a CPU, about what the cores' caches hold."""
    if device.type == "cpu":
        return 512, 1024 * min(torch.get_num_threads(), 4)
    return 1024, 2**15


def _members(chosen: Int[Tensor, "rows k"], size: int) -> Int[Tensor, "rows k*size"]:
    """The columns of these blocks, or the blocks of these groups."""
    return (chosen[..., None] * size + torch.arange(size, device=chosen.device)).flatten(1)


def _best_blocks(maxima: Float[Tensor, "blocks rows"], k: int) -> Top:
    """Each row's `k` highest block maxima, and their blocks."""
    group_maxima = maxima.view(-1, _GROUP, maxima.shape[1]).amax(1).T
    best_groups = group_maxima.topk(min(k, group_maxima.shape[1]), sorted=False).indices
    blocks = _members(best_groups, _GROUP)
    values, best = maxima.T.gather(1, blocks).topk(min(k, blocks.shape[1]))
    return values, blocks.gather(1, best)


class _Blocks:
    """The columns in blocks, with buffers that outlast each tile of rows, since fresh memory is slow to touch."""

    def __init__(self, columns: Columns, n_rows: int) -> None:
        self.width, self.rank = columns.shape
        # Whole groups, filled out with copies of the last column, which move no maximum up.
        n_copies = -self.width % (_BLOCK * _GROUP)
        self.columns = torch.cat([columns, columns[-1:].expand(n_copies, -1)])
        self._pieces = self.columns.split(_tile(columns.device)[1])
        self._product = columns.new_empty(len(self._pieces[0]) * n_rows)
        self._maxima = columns.new_empty(len(self.columns) // _BLOCK * n_rows)

    def maxima(self, rows: Rows) -> Float[Tensor, "blocks rows"]:
        # Rows run along the last axis, so that the maximum is taken over whole vectors at a time.
        n, across = len(rows), rows.T.contiguous()
        n_blocks = len(self.columns) // _BLOCK
        maxima = self._maxima[: n_blocks * n].view(n_blocks, n)
        for piece, out in zip(self._pieces, maxima.split(len(self._pieces[0]) // _BLOCK), strict=True):
            product = torch.mm(piece, across, out=self._product[: len(piece) * n].view(-1, n))
            torch.amax(product.view(-1, _BLOCK, n), 1, out=out)
        n_real_blocks = math.ceil(self.width / _BLOCK)
        maxima[n_real_blocks:] = -torch.inf
        return maxima

    def rescore(self, rows: Rows, blocks: Int[Tensor, "rows n"], k: int) -> Top:
        """The best entries within each row's chosen blocks."""
        by_block = self.columns.view(-1, _BLOCK * self.rank)
        ids = _members(blocks, _BLOCK)
        scores = rows.new_empty(len(rows), 1, ids.shape[1])
        for part in tiles(len(rows), 4 * ids.shape[1] * self.rank, rows.device):
            candidates = by_block.index_select(0, blocks[part].flatten()).view(-1, ids.shape[1], self.rank)
            torch.bmm(rows[part, None], candidates.mT, out=scores[part])
        is_filler = ids >= self.width
        values, best = scores[:, 0].masked_fill_(is_filler, -torch.inf).topk(k)
        return values, ids.gather(1, best)

    def top(self, rows: Rows, k: int) -> Top:
        _, blocks = _best_blocks(self.maxima(rows), k)
        return self.rescore(rows, blocks, k)


def top_k(rows: Rows, columns: Columns, k: int) -> Top:
    """`(rows @ columns.T).topk(k)`."""
    width, rank = columns.shape
    step = min(_tile(rows.device)[0], len(rows))
    parts = progress([slice(start, start + step) for start in range(0, len(rows), step)], "Searching the circuit")
    values = rows.new_empty(len(rows), k)
    ids = torch.empty(len(rows), k, dtype=torch.long, device=rows.device)
    if k * _BLOCK * rank > 4 * width:  # Making the best blocks again would cost more than it saves.
        for part in parts:
            values[part], ids[part] = (rows[part] @ columns.T).topk(k)
        return values, ids

    blocks = _Blocks(columns, step)
    for part in parts:
        values[part], ids[part] = blocks.top(rows[part], k)
    return values, ids


def row_maxima(rows: Rows, columns: Columns) -> Float[Tensor, " rows"]:
    """Each row's largest entry in `rows @ columns.T`, or 0 if none is positive."""
    maxima = rows.new_zeros(len(rows))
    if len(rows) == 0 or len(columns) == 0:
        return maxima
    row_step, column_step = _tile(rows.device)
    pieces = columns.split(column_step)
    row_step *= column_step // len(pieces[0])  # With few columns, a tile has room for more rows.
    scratch = rows.new_empty(len(pieces[0]) * min(len(rows), row_step))
    for part, best in zip(rows.split(row_step), maxima.split(row_step), strict=True):
        for piece in pieces:
            product = scratch[: len(piece) * len(part)].view(len(piece), len(part))
            torch.mm(piece, part.T, out=product)
            torch.maximum(best, product.amax(0), out=best)
    return maxima
