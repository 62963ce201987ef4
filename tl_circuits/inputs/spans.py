"""How the positions of many rows line up in a result: by index, from their ends, or by named spans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.core.vocabulary import Vocabulary
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.positions import Positions, one_for_each_row, position_mask

Spans = Mapping[str, Positions]

LAST, OTHER, ANSWER = "last", "other", "answer"


@dataclass(frozen=True)
class PositionGroups:
    """Each real token is in one group. The tokens of an answer that follow the prompt make a group of their own."""

    labels: list[int | str]
    texts: list[str | None]  # What a group spells, if that is the same in every row.
    of_token: Int[Tensor, "batch seq"]  # On the CPU, and -1 at padding.

    @classmethod
    def of(
        cls, prompts: Batch, vocabulary: Vocabulary, spans: Spans | None, is_answer: Bool[Tensor, "batch seq"]
    ) -> "PositionGroups":
        """`is_answer` is as wide as the prompts and their answers together."""
        prompts = prompts.to(CPU)
        labels, of_token = _by_index(prompts) if spans is None else _by_span(prompts, vocabulary, spans)
        texts = [
            None if label == OTHER else _shared_text(prompts, vocabulary, of_token == group)
            for group, label in enumerate(labels)
        ]
        of_token = torch.nn.functional.pad(of_token, (0, is_answer.shape[1] - prompts.length), value=-1)
        if is_answer.any():
            return cls([*labels, ANSWER], [*texts, None], of_token.masked_fill(is_answer, len(labels)))
        return cls(labels, texts, of_token)


def _by_index(prompts: Batch) -> tuple[list[int | str], Tensor]:
    lengths = prompts.lengths
    longest = int(lengths.max())
    from_the_end = torch.arange(prompts.length, device=CPU) + (longest - lengths)[:, None]
    labels = range(longest) if (lengths == longest).all() else range(-longest, 0)
    return list(labels), from_the_end.where(prompts.real, -1)


def _span_mask(name: str, span: Any, prompts: Batch, vocabulary: Vocabulary) -> Bool[Tensor, "batch seq"]:
    """Here, as many indices as there are rows are one for each."""
    items = span.tolist() if hasattr(span, "tolist") else span
    if isinstance(items, list | tuple) and len(items) == len(prompts) and all(map(is_integer, items)):
        places = one_for_each_row(name, items, prompts, vocabulary)
        return torch.arange(prompts.length, device=CPU) == places[:, None]
    return position_mask(span, prompts, vocabulary, name)


def _by_span(prompts: Batch, vocabulary: Vocabulary, spans: Any) -> tuple[list[int | str], Tensor]:
    if not isinstance(spans, Mapping) or not all(isinstance(name, str) for name in spans):
        raise CircuitsError(f"spans maps each name to its text, as in {{'subject': 'Louvre'}}; got {spans!r}.")
    if taken := spans.keys() & {LAST, OTHER, ANSWER}:
        raise CircuitsError(f"The span {min(taken)!r} is added for you. Give yours another name.")
    names = list(spans)
    of_token = torch.full_like(prompts.tokens, -1)
    for group, name in enumerate(names):
        mask = _span_mask(f"The span {name!r}", spans[name], prompts, vocabulary)
        for row, place in (mask & (of_token >= 0)).nonzero().tolist():
            other = names[of_token[row, place]]
            raise CircuitsError(f"The spans {other!r} and {name!r} share a token in row {row}. Shorten one of them.")
        of_token[mask] = group
    is_last = torch.arange(prompts.length, device=CPU) == prompts.lengths[:, None] - 1
    of_token[is_last & (of_token < 0)] = len(names)
    of_token[prompts.real & (of_token < 0)] = len(names) + 1
    return [*names, LAST, OTHER], of_token


def _shared_text(prompts: Batch, vocabulary: Vocabulary, mask: Bool[Tensor, "batch seq"]) -> str | None:
    spelled = {tuple(ids[chosen].tolist()) for ids, chosen in zip(prompts.tokens, mask, strict=True)}
    if len(spelled) > 1:
        return None
    return "".join(vocabulary.texts(spelled.pop())) or None
