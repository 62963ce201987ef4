"""The largest entries in each row of a product `A B` that is too large to form.

A row's k best entries lie in the k blocks of columns with the highest maxima. So the product is made a
tile at a time and reduced to block maxima while still in cache, and only the best blocks are made again.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.devices import has_fast_bfloat16, tiles
from tl_circuits.core.progress import progress

_BLOCK = 16
_GROUP = 16  # Blocks are chosen by the same argument, one level up.
_SPAN = _BLOCK * _GROUP

# Rounding to bfloat16 errs by at most u = 2^-8, once for each factor and once for the sum. With
# Cauchy-Schwarz an entry errs by at most ((1 + u)^3 - 1) |a| |b|, under 3.02 u |a| |b|. The rest of the
# allowance covers float32 accumulation up to rank 4,096, in the screening and in the rescoring.
_BFLOAT16_ERROR = 3.25 * 2**-8
_SCREENED_RANK = 4096

Rows = Float[Tensor, "rows rank"]
Columns = Float[Tensor, "columns rank"]
Top = tuple[Float[Tensor, "rows k"], Int[Tensor, "rows k"]]


def _tile(device: torch.device) -> tuple[int, int]:
    """Rows and columns of one product: on a CPU, about what the cores' caches hold."""
    return (512, 1024 * min(torch.get_num_threads(), 4)) if device.type == "cpu" else (1024, 2**15)


def _spread(chosen: Int[Tensor, "rows k"], size: int) -> Int[Tensor, "rows k*size"]:
    return (chosen[..., None] * size + torch.arange(size, device=chosen.device)).flatten(1)


def _best_blocks(maxima: Float[Tensor, "blocks rows"], k: int) -> Top:
    groups = maxima.view(-1, _GROUP, maxima.shape[1]).amax(1).T
    blocks = _spread(groups.topk(min(k, groups.shape[1]), sorted=False).indices, _GROUP)
    values, best = maxima.T.gather(1, blocks).topk(min(k, blocks.shape[1]))
    return values, blocks.gather(1, best)


class _Blocks:
    """The columns in blocks, with buffers that outlast each tile of rows, since fresh memory is slow to touch."""

    def __init__(self, columns: Columns, n_rows: int) -> None:
        self.width, self.rank = columns.shape
        # Whole groups, filled out with copies of the last column, which move no maximum up.
        self.columns = torch.cat([columns, columns[-1:].expand(-self.width % _SPAN, -1)])
        self._pieces = self.columns.split(_tile(columns.device)[1])
        self._product = columns.new_empty(len(self._pieces[0]) * n_rows)
        self._maxima = columns.new_empty(len(self.columns) // _BLOCK * n_rows)

    def maxima(self, rows: Rows) -> Float[Tensor, "blocks rows"]:
        # Rows run along the last axis, so that the maximum is taken over whole vectors at a time.
        n, across = len(rows), rows.T.contiguous()
        maxima = self._maxima[: len(self.columns) // _BLOCK * n].view(-1, n)
        for piece, out in zip(self._pieces, maxima.split(len(self._pieces[0]) // _BLOCK), strict=True):
            product = torch.mm(piece, across, out=self._product[: piece.shape[0] * n].view(-1, n))
            torch.amax(product.view(-1, _BLOCK, n), 1, out=out)
        maxima[-(-self.width // _BLOCK) :] = -torch.inf
        return maxima

    def rescore(self, rows: Rows, blocks: Int[Tensor, "rows n"], k: int) -> Top:
        """The best entries within each row's chosen blocks."""
        table, ids = self.columns.view(-1, _BLOCK * self.rank), _spread(blocks, _BLOCK)
        scores = rows.new_empty(len(rows), 1, ids.shape[1])
        for part in tiles(len(rows), 4 * ids.shape[1] * self.rank, rows.device):
            candidates = table.index_select(0, blocks[part].flatten()).view(-1, ids.shape[1], self.rank)
            torch.bmm(rows[part, None], candidates.mT, out=scores[part])
        values, best = scores[:, 0].masked_fill_(ids >= self.width, -torch.inf).topk(k)
        return values, ids.gather(1, best)

    def top(self, rows: Rows, k: int) -> Top:
        return self.rescore(rows, _best_blocks(self.maxima(rows), k)[1], k)


class _Screen:
    """Choose blocks in bfloat16, and say for which rows the choice is provably right."""

    def __init__(self, exact: _Blocks, n_rows: int) -> None:
        self.exact, self.coarse = exact, _Blocks(exact.columns[: exact.width].bfloat16(), n_rows)
        self.block_error = exact.columns.norm(dim=1).view(-1, _BLOCK).amax(1, keepdim=True) * _BFLOAT16_ERROR

    def top(self, rows: Rows, k: int) -> tuple[Top, Bool[Tensor, " rows"]]:
        ceilings = self.coarse.maxima(rows.bfloat16()).float().addcmul_(self.block_error, rows.norm(dim=1))
        bounds, blocks = _best_blocks(ceilings, 2 * k + 4)
        values, ids = self.exact.rescore(rows, blocks, k)
        # No block left out can hold more than the lowest ceiling taken. Tiny numbers may be flushed to 0.
        return (values, ids), values[:, -1] >= bounds[:, -1] + 2**-100


def top_k(rows: Rows, columns: Columns, k: int, *, screen: bool | None = None) -> Top:
    """`(rows @ columns.T).topk(k)`. `screen` forces the bfloat16 path on or off."""
    width, rank = columns.shape
    step = _tile(rows.device)[0]
    values = rows.new_empty(len(rows), k)
    ids = torch.empty(len(rows), k, dtype=torch.long, device=rows.device)
    starts = progress(range(0, len(rows), step), "Searching the circuit")
    if k * _BLOCK * rank > 4 * width:  # Making the best blocks again would cost more than it saves.
        for start in starts:
            part = slice(start, start + step)
            values[part], ids[part] = (rows[part] @ columns.T).topk(k)
        return values, ids

    if screen is None:
        screen = rows.device.type == "cpu" and has_fast_bfloat16(rows.device)
    exact = _Blocks(columns, min(step, len(rows)))
    screen = screen and rows.dtype == torch.float32 and rank <= _SCREENED_RANK
    screening = _Screen(exact, min(step, len(rows))) if screen else None
    proven = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    for start in starts:
        part = slice(start, start + step)
        if screening:
            (values[part], ids[part]), proven[part] = screening.top(rows[part], k)
        else:
            values[part], ids[part] = exact.top(rows[part], k)
    if screening and len(doubtful := (~proven).nonzero()[:, 0]):
        values[doubtful], ids[doubtful] = top_k(rows[doubtful], columns, k, screen=False)
    return values, ids


def row_maxima(rows: Rows, columns: Columns) -> Float[Tensor, " rows"]:
    """`(rows @ columns.T).amax(1)`, or minus infinity where there are no columns."""
    row_step, column_step = _tile(rows.device)
    maxima = rows.new_full((len(rows),), -torch.inf)
    if len(rows) and len(columns):
        pieces = columns.split(column_step)
        row_step *= column_step // len(pieces[0])
        scratch = rows.new_empty(len(pieces[0]) * min(len(rows), row_step))
        for part, best in zip(rows.split(row_step), maxima.split(row_step), strict=True):
            n, across = len(part), part.T.contiguous()
            for piece in pieces:
                product = torch.mm(piece, across, out=scratch[: piece.shape[0] * n].view(-1, n))
                torch.maximum(best, product.amax(0), out=best)
    return maxima
