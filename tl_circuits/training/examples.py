"""What one step learns from, and its way to the device.

Anything that would make a GPU wait, such as finding which predictions count, is done here on the CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor


class Examples(NamedTuple):
    tokens: Int[Tensor, "batch seq"]
    targets: Int[Tensor, " counted"]  # The next token of each prediction that counts.
    places: Int[Tensor, " n"] | None = None  # The positions that count in some row. None if all do.
    picked: Int[Tensor, " counted"] | None = None  # Which of the batch * n predictions count. None if all do.

    @classmethod
    def of(cls, rows: Int[Tensor, "batch seq+1"], counted: Bool[Tensor, "batch seq"] | None = None) -> "Examples":
        tokens, targets = rows[:, :-1], rows[:, 1:]
        if counted is None:
            return cls(tokens, targets.flatten())
        is_needed = counted.any(0)
        places = None if is_needed.all() else is_needed.nonzero()[:, 0]
        picked = counted[:, is_needed].flatten().nonzero()[:, 0]
        return cls(tokens, targets[counted], places, picked)


def sent_together(steps: Sequence[Examples], device: torch.device) -> list[Examples]:
    """Many steps' examples on the device, in one transfer."""
    parts = [part for examples in steps for part in examples if part is not None]
    joined = torch.cat([part.flatten() for part in parts]).to(device)
    arrived = iter(joined.split([part.numel() for part in parts]))
    return [
        Examples._make(None if part is None else next(arrived).view(part.shape) for part in examples)
        for examples in steps
    ]
