"""Names of attention heads."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from tl_circuits.core.errors import CircuitsError, is_integer


class Head(NamedTuple):
    """An attention head. It equals the tuple `(layer, head)`, and prints as `L5H1`: layer 5, head 1, counting from 0.

    Wherever a head is asked for, `"L5H1"`, `"5.1"` and `(5, 1)` will do as well.

    Example:
        >>> import tl_circuits as tlc
        >>> head = tlc.Head(5, 1)
        >>> head, head.layer, head == (5, 1)
        (L5H1, 5, True)
    """

    layer: int
    head: int

    def __repr__(self) -> str:
        return f"L{self.layer}H{self.head}"


HeadLike = str | tuple[int, int]
HeadsLike = HeadLike | Iterable[HeadLike]

_NAME = re.compile(r"L(\d+)H(\d+)|(\d+)\.(\d+)", re.IGNORECASE)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_integer, value))


def is_one_name(value: Any) -> bool:
    """Whether this names one node, rather than several."""
    return isinstance(value, str) or _is_pair(value) or not isinstance(value, Iterable)


def parse_head(head: Any, or_else: str = "") -> Head:
    if isinstance(head, str) and (match := _NAME.fullmatch(head.strip())):
        return Head(*(int(group) for group in match.groups() if group is not None))
    if _is_pair(head):
        return Head(int(head[0]), int(head[1]))
    raise CircuitsError(f"{head!r} does not name a head. Write 'L5H1', '5.1' or (5, 1).{or_else}")


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    """Each layer that has any of these heads, with their numbers within it."""
    layers: dict[int, list[int]] = {}
    for head in sorted(heads):
        layers.setdefault(head.layer, []).append(head.head)
    return layers


@dataclass(frozen=True)
class HeadGrid:
    """The heads that a model has."""

    n_layers: int
    n_heads: int

    def all(self) -> list[Head]:
        return [Head(layer, head) for layer in range(self.n_layers) for head in range(self.n_heads)]

    def one(self, head: Any, or_else: str = "") -> Head:
        parsed = parse_head(head, or_else)
        if not (0 <= parsed.layer < self.n_layers and 0 <= parsed.head < self.n_heads):
            has = f"heads L0H0 to {self.all()[-1]}" if self.n_layers else "no attention layers"
            raise CircuitsError(f"Unknown head {parsed}: this model has {has}.")
        return parsed

    def many(self, heads: Any) -> list[Head]:
        """One head or several, without repeats; None is every head."""
        if heads is None:
            return self.all()
        if is_one_name(heads):
            heads = [heads]
        return list(dict.fromkeys(map(self.one, heads)))

    def chain(self, *parts: Any) -> tuple[Head, ...]:
        """Heads that each feed the next, from parts that are each None, heads, or a label like `L0H7 -> L1H2`."""
        heads: list[Head] = []
        for part in parts:
            if part is not None and part != "direct":
                heads += self.many(part.split("->") if isinstance(part, str) else part)
        for earlier, later in pairwise(heads):
            if earlier.layer >= later.layer:
                raise CircuitsError(f"{earlier} cannot feed {later}: a head reads only what earlier layers wrote.")
        return tuple(heads)

    def need_layers(self, count: int, analysis: str) -> None:
        if self.n_layers < count:
            layers = "layer" if count == 1 else "layers"
            raise CircuitsError(
                f"{analysis} needs a model with at least {count} attention {layers}, "
                f"and this one has {self.n_layers}. Try 'code-{count}l'."
            )
