"""Rough products in bfloat16, which some CPUs make twice as fast, and a proven limit on their error.

A search uses them only to rule entries out. Whatever it returns is computed again in full precision.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.devices import has_fast_bfloat16

# Rounding to bfloat16 errs by at most u = 2^-8, once for each factor and once for the sum. With
# Cauchy-Schwarz an entry errs by at most ((1 + u)^3 - 1) |a| |b|, under 3.02 u |a| |b|. The rest of the
# allowance covers float32 accumulation up to rank 4,096, in the screening and in the rescoring.
RELATIVE_ERROR = 3.25 * 2**-8
_HIGHEST_RANK = 4096

ABSOLUTE_ERROR = 2**-100  # Tiny numbers may be flushed to 0.


def is_used_for(factor: Float[Tensor, "n rank"], wanted: bool | None) -> bool:
    """Whether to screen a product of this factor. If `wanted` is None, that is done where it is quicker."""
    if wanted is None:
        wanted = factor.device.type == "cpu" and has_fast_bfloat16(factor.device)
    return wanted and factor.dtype == torch.float32 and factor.shape[1] <= _HIGHEST_RANK


def positive_maxima(product: Float[Tensor, "n m"]) -> Float[Tensor, " m"]:
    """Each column's largest entry, or 0 if none is positive."""
    if product.dtype != torch.bfloat16:
        return product.amax(0).clamp(min=0)
    # Read as whole numbers, floats keep their signs, and positive ones their order. Those compare five times as fast.
    bits = product.view(torch.int16)
    return bits.amax(0).clamp(min=0).view(torch.bfloat16)
