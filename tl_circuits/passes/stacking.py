"""Tensors that arrive one by one, and are wanted as one after each arrival.

Joining them afresh each time would copy the earlier ones again and again, which took a third of a circuit's pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _AlreadyJoined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Callable[[], Tensor], *parts: Tensor) -> Tensor:
        ctx.sizes = list(map(len, parts))
        return joined()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.sizes)


class Stack:
    """`size` is the most that its parts will add up to, along their first axis."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[Tensor] = []

    def append(self, part: Tensor) -> None:
        if not self._parts:
            self._room = part.new_empty(self._size, *part.shape[1:])
        start = sum(map(len, self._parts))
        # Through `.data`, so that autograd's saved parts stay valid.
        place = self._room.data[start : start + len(part)]
        place.copy_(part.detach())
        self._parts.append(part if part.requires_grad else place)

    def first(self, n_parts: int) -> Tensor:
        """As `torch.cat(parts[:n_parts])`."""
        parts = self._parts[:n_parts]
        return _AlreadyJoined.apply(lambda: self._room.data[: sum(map(len, parts))], *parts)
