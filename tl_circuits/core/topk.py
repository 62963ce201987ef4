"""The largest entries in each row of a product `A B` that is too large to form.

A row's k best entries lie in the k blocks of columns with the highest maxima. So the product is made a
tile at a time and reduced to block maxima while still in cache, and only the best blocks are made again.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.devices import has_fast_bfloat16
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
    return (256, 512 * min(torch.get_num_threads(), 8)) if device.type == "cpu" else (1024, 2**15)


def _padded(columns: Columns) -> Columns:
    """Whole groups, filled out with copies of the last column, which move no maximum up."""
    return torch.cat([columns, columns[-1:].expand(-len(columns) % _SPAN, -1)])


def _block_maxima(rows: Rows, columns: Columns) -> Float[Tensor, "blocks rows"]:
    # Rows run along the last axis, so that the maximum is taken over whole vectors at a time.
    step, across = _tile(rows.device)[1], rows.T.contiguous()
    maxima = rows.new_empty(len(columns) // _BLOCK, len(rows))
    blocks = rows.new_empty(min(step, len(columns)) // _BLOCK, _BLOCK, len(rows))
    product = blocks.flatten(0, 1)
    for part, out in zip(columns.split(step), maxima.split(step // _BLOCK), strict=True):
        if part.shape[0] < product.shape[0]:
            product, blocks = product[: len(part)], blocks[: len(out)]
        torch.mm(part, across, out=product)
        torch.amax(blocks, 1, out=out)
    return maxima


def _spread(chosen: Int[Tensor, "rows k"], size: int) -> Int[Tensor, "rows k*size"]:
    return (chosen[..., None] * size + torch.arange(size, device=chosen.device)).flatten(1)


def _best_blocks(maxima: Float[Tensor, "blocks rows"], k: int) -> Top:
    groups = maxima.view(-1, _GROUP, maxima.shape[1]).amax(1).T
    blocks = _spread(groups.topk(min(k, groups.shape[1]), sorted=False).indices, _GROUP)
    values, best = maxima.T.gather(1, blocks).topk(min(k, blocks.shape[1]))
    return values, blocks.gather(1, best)


def _rescore(rows: Rows, columns: Columns, blocks: Int[Tensor, "rows n"], width: int, k: int) -> Top:
    rank = rows.shape[1]
    candidates = columns.view(-1, _BLOCK * rank).index_select(0, blocks.flatten()).view(len(rows), -1, rank)
    ids = _spread(blocks, _BLOCK)
    values, best = (rows[:, None] @ candidates.mT)[:, 0].masked_fill_(ids >= width, -torch.inf).topk(k)
    return values, ids.gather(1, best)


def _exact(rows: Rows, columns: Columns, width: int, k: int) -> Top:
    maxima = _block_maxima(rows, columns)
    maxima[-(-width // _BLOCK) :] = -torch.inf
    return _rescore(rows, columns, _best_blocks(maxima, k)[1], width, k)


class _Screen:
    """Choose blocks in bfloat16, and say for which rows the choice is provably right."""

    def __init__(self, columns: Columns, width: int) -> None:
        self.columns, self.width, self.coarse = columns, width, columns.bfloat16()
        self.block_error = columns.norm(dim=1).view(-1, _BLOCK).amax(1, keepdim=True) * _BFLOAT16_ERROR

    def top(self, rows: Rows, k: int) -> tuple[Top, Bool[Tensor, " rows"]]:
        ceilings = _block_maxima(rows.bfloat16(), self.coarse).float()
        ceilings.addcmul_(self.block_error, rows.norm(dim=1))[-(-self.width // _BLOCK) :] = -torch.inf
        bounds, blocks = _best_blocks(ceilings, 2 * k + 4)
        values, ids = _rescore(rows, self.columns, blocks, self.width, k)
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
    padded = _padded(columns)
    screen = screen and rows.dtype == torch.float32 and rank <= _SCREENED_RANK
    screening = _Screen(padded, width) if screen else None
    proven = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    for start in starts:
        part = slice(start, start + step)
        if screening:
            (values[part], ids[part]), proven[part] = screening.top(rows[part], k)
        else:
            values[part], ids[part] = _exact(rows[part], padded, width, k)
    if screening and len(doubtful := (~proven).nonzero()[:, 0]):
        values[doubtful], ids[doubtful] = top_k(rows[doubtful], columns, k, screen=False)
    return values, ids


def row_maxima(rows: Rows, columns: Columns) -> Float[Tensor, " rows"]:
    """`(rows @ columns.T).amax(1)`."""
    row_step, column_step = _tile(rows.device)
    maxima = rows.new_full((len(rows),), -torch.inf)
    for part, best in zip(rows.split(row_step), maxima.split(row_step), strict=True):
        for piece in columns.split(column_step):
            torch.maximum(best, (part @ piece.T).amax(1), out=best)
    return maxima
