"""Norms and eigenvalues of low-rank products, without forming them."""

from itertools import combinations_with_replacement

import torch
from jaxtyping import Complex, Float
from torch import Tensor

from tl_circuits.core.devices import CPU, factorise
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.memory import tiles

Thin = Float[Tensor, "head rank d_model"]  # A matrix for each head, with far fewer rows than columns.

_QUICK = 10**9  # Multiplications too few to be worth saving.


def _triangular_root(outer: Float[Tensor, "... n d_head"]) -> Float[Tensor, "... d_head d_head"]:
    """`R` with `R^T R = outer^T outer`. In float64, Cholesky is as good as QR here, and quicker."""
    wide = outer.double()
    gram = wide.mT @ wide
    trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    gram = gram / trace.where(trace > 0, 1)
    gram.diagonal(dim1=-2, dim2=-1).add_(1e-14)  # A head may have less than full rank.
    root, _ = torch.linalg.cholesky_ex(gram, upper=True)
    return (root * trace.sqrt()).to(outer.dtype)


def reduce_outer(
    inner: Float[Tensor, "... d_model d_head"], outer: Float[Tensor, "... n d_head"]
) -> Float[Tensor, "... rank d_model"]:
    """A thin `T` with `norm(A T^T) = norm(A inner outer^T)` for every `A`.

    A Frobenius norm, unlike a spectrum, changes when factors are cycled. It does ignore an orthogonal
    factor on the outside, so only a triangular root of `outer` is kept.
    """
    return factorise(_triangular_root, outer) @ inner.mT


def pair_products(left: Thin, right: Thin) -> Float[Tensor, "a rank b rank"]:
    """`L R^T` for every pair."""
    products = left.flatten(0, 1) @ right.flatten(0, 1).T
    return products.view(*left.shape[:2], *right.shape[:2])


def _gram_overlaps(left: Thin, right: Thin) -> Float[Tensor, "a b"]:
    """`norm(L R^T)^2`, as `sum(L^T L * R^T R)`, a tile of those two Gram matrices at a time.

    Both are symmetric, so a tile off the diagonal stands for its mirror image too.
    """
    side = 96 if left.device.type == "cpu" else 256
    total = left.new_zeros(len(left), len(right))
    lefts, rights = left.split(side, 2), right.split(side, 2)
    for row, column in combinations_with_replacement(range(len(lefts)), 2):
        left_tile = (lefts[row].mT @ lefts[column]).flatten(1)
        right_tile = (rights[row].mT @ rights[column]).flatten(1)
        total.addmm_(left_tile, right_tile.T, alpha=1 if row == column else 2)
    return total.clamp(min=0)


def pair_norms(left: Thin, right: Thin) -> Float[Tensor, "a b"]:
    """`norm(L R^T)` for every pair.

    With many heads it is far cheaper to go through each one's Gram matrix. That sum can cancel and lose precision,
    so it is kept for large work.
    """
    n_left, rank, d_model = left.shape
    n_right = len(right)
    direct_cost = n_left * n_right * rank**2 * d_model
    gram_cost = (n_left * n_right + (n_left + n_right) * rank) * d_model**2
    if direct_cost > max(_QUICK, gram_cost):
        return _gram_overlaps(left, right).sqrt()
    squares = []
    for part in tiles(n_left, n_right * rank**2, left.device):
        squares.append(pair_products(left[part], right).square_().sum(1).sum(-1))
    return torch.cat(squares).sqrt()


def unit(matrices: Float[Tensor, "... m n"]) -> Float[Tensor, "... m n"]:
    """Each matrix over its Frobenius norm; zero stays zero."""
    size = torch.linalg.matrix_norm(matrices, keepdim=True)
    return matrices / size.where(size > 0, 1)


def eigenvalues(matrices: Float[Tensor, "... n n"]) -> Complex[Tensor, "... n"]:
    """Largest first. Small unsymmetric eigenproblems are quickest on the CPU, in one batch."""
    on_cpu = matrices.to(CPU)
    if not on_cpu.isfinite().all():
        raise CircuitsError("The weights hold NaN or infinity, so they have no eigenvalues. Load the model again.")
    values = torch.linalg.eigvals(on_cpu)
    order = values.abs().argsort(dim=-1, descending=True, stable=True)
    return values.gather(-1, order).to(matrices.device)


def positivity(values: Complex[Tensor, "... n"]) -> Float[Tensor, "..."]:
    """`Re sum(lambda) / sum(abs(lambda))`: 1 when all are positive, and 0 for a dead head."""
    total = values.abs().sum(-1)
    return values.real.sum(-1) / total.where(total != 0, 1)
