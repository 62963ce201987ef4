"""Norms and eigenvalues of low-rank products, without forming them."""

from itertools import combinations_with_replacement

import torch
from jaxtyping import Complex, Float
from torch import Tensor

from tl_circuits.core.devices import CPU, factorise, tiles
from tl_circuits.core.errors import CircuitsError

Thin = Float[Tensor, "head rank d_model"]

_QUICK = 10**9  # Multiplications too few to be worth saving.


def _triangular_root(outer: Float[Tensor, "... n d_head"]) -> Float[Tensor, "... d_head d_head"]:
    """`R` with `R^T R = outer^T outer`. In float64, Cholesky is as good as QR here, and quicker."""
    wide = outer.double()
    gram = wide.mT @ wide
    size = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    gram = gram / size.where(size > 0, 1)
    gram.diagonal(dim1=-2, dim2=-1).add_(1e-14)  # A head may have less than full rank.
    return (torch.linalg.cholesky_ex(gram, upper=True).L * size.sqrt()).to(outer.dtype)


def reduce_outer(
    inner: Float[Tensor, "... d_model d_head"], outer: Float[Tensor, "... n d_head"]
) -> Float[Tensor, "... rank d_model"]:
    """A thin `T` with `norm(A T^T) = norm(A inner outer^T)` for every `A`.

    A Frobenius norm, unlike a spectrum, changes when factors are cycled. It does ignore an orthogonal
    factor on the outside, so only a triangular root of `outer` is kept.
    """
    return factorise(_triangular_root, outer) @ inner.mT


def pair_products(left: Thin, right: Thin) -> Float[Tensor, "a rank b rank"]:
    return (left.flatten(0, 1) @ right.flatten(0, 1).T).view(*left.shape[:2], *right.shape[:2])


def _gram_overlaps(left: Thin, right: Thin) -> Float[Tensor, "a b"]:
    """`sum(L^T L * R^T R)`, a tile at a time. Both are symmetric, so half of the tiles are enough."""
    total, side = left.new_zeros(len(left), len(right)), 96 if left.device.type == "cpu" else 256
    strips = list(zip(left.split(side, 2), right.split(side, 2), strict=True))
    for rows, columns in combinations_with_replacement(strips, 2):
        a, b = ((row.mT @ column).flatten(1) for row, column in zip(rows, columns, strict=True))
        total.addmm_(a, b.T, alpha=1 if rows is columns else 2)
    return total.clamp(min=0)


def pair_norms(left: Thin, right: Thin) -> Float[Tensor, "a b"]:
    """`norm(L R^T)` for every pair.

    With many heads it is far cheaper to square each once. That sum can cancel, so it is kept for large work.
    """
    (a, rank, d_model), b = left.shape, len(right)
    if a * b * rank**2 * d_model > max(_QUICK, (a * b + (a + b) * rank) * d_model**2):
        return _gram_overlaps(left, right).sqrt()
    parts = tiles(a, b * rank**2, left.device)
    return torch.cat([pair_products(left[part], right).square_().sum(1).sum(-1) for part in parts]).sqrt()


def unit(matrices: Float[Tensor, "... m n"]) -> Float[Tensor, "... m n"]:
    """Each matrix over its Frobenius norm; zero stays zero."""
    size = torch.linalg.matrix_norm(matrices, keepdim=True)
    return matrices / size.where(size > 0, 1)


def eigenvalues(matrices: Float[Tensor, "... n n"]) -> Complex[Tensor, "... n"]:
    """Largest first. Small unsymmetric eigenproblems are quickest on the CPU, in one batch."""
    on_cpu = matrices.to(CPU)
    if not on_cpu.isfinite().all():
        raise CircuitsError("The weights hold NaN or infinity, so they have no eigenvalues.")
    values = torch.linalg.eigvals(on_cpu)
    return values.gather(-1, values.abs().argsort(dim=-1, descending=True, stable=True)).to(matrices.device)


def positivity(values: Complex[Tensor, "... n"]) -> Float[Tensor, "..."]:
    """`Re sum(lambda) / sum(abs(lambda))`: 1 when all are positive, and 0 for a dead head."""
    total = values.abs().sum(-1)
    return values.real.sum(-1) / total.where(total != 0, 1)
