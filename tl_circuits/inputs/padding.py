"""Padding in a tensor of ids, found from its attention mask or from the tokenizer's padding token."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.vocabulary import Vocabulary
from tl_circuits.inputs.batch import Batch, rolled
from tl_circuits.inputs.chats import has_template

Ids = Int[Tensor, "batch seq"]

_SAY_WHICH = "Pass the texts or chats themselves, or {'input_ids': ..., 'attention_mask': ...}."


def padding_id(vocabulary: Vocabulary) -> int | None:
    return getattr(vocabulary.tokenizer, "pad_token_id", None)


def _opening_run(flags: Bool[Tensor, "batch seq"]) -> Int[Tensor, " batch"]:
    """How many of each row's first places are true."""
    return flags.long().cumprod(1).sum(1)


def masked(vocabulary: Vocabulary, tokens: Ids, real: Bool[Tensor, "batch seq"]) -> Batch:
    """The real tokens of each row moved to its left, so that the batch is the same as one made from texts."""
    shifts = _opening_run(~real)
    moved = rolled(real, shifts, 1)
    is_one_stretch = moved[:, 0] & (_opening_run(moved) == moved.sum(1))
    if not is_one_stretch.all():
        raise CircuitsError(
            f"Row {int(is_one_stretch.long().argmin())} of the attention mask is empty or has a gap. "
            "Give each row one unbroken stretch of real tokens."
        )
    tokens = rolled(tokens, shifts, 1).where(moved, vocabulary.start)
    return Batch(tokens, moved, shifts if shifts.any() else None)


def _surplus(runs: Int[Tensor, " batch"], may_be_real: bool) -> Int[Tensor, " batch"]:
    """How much of each row's run of padding tokens is padding. One in every row can be a start or an end token."""
    return runs - 1 if may_be_real and bool((runs > 0).all()) else runs


def _leaves_rows_alike(tokens: Ids, run: Int[Tensor, " batch"]) -> bool:
    """Whether every row opens with one same token once this much is taken off, as a template's rows do."""
    first = tokens.gather(1, run[:, None])
    return len(tokens) > 1 and bool((first == first[0]).all())


def found_by_token(vocabulary: Vocabulary, tokens: Ids) -> Batch:
    """`model.to_tokens(texts)` pads without saying where, often with the token that also starts and ends texts."""
    pad = padding_id(vocabulary)
    if pad is None:
        return Batch.unpadded(tokens)
    is_pad = tokens == pad
    if is_pad.all(1).any():  # No row is all padding, so here the token means something else.
        return Batch.unpadded(tokens)
    leading, trailing = _opening_run(is_pad), _opening_run(is_pad.flip(1))
    is_end_token = pad == vocabulary.tokenizer.eos_token_id
    left = _surplus(leading, may_be_real=pad == vocabulary.start)
    right = _surplus(trailing, may_be_real=is_end_token and bool(trailing.min() == 1))
    most_left, most_right = int(left.max()), int(right.max())
    if most_left == most_right == 0:
        return Batch.unpadded(tokens)

    # Where the same token also ends a turn or a document, it may be at the end of a row in its own right.
    is_also_inside = bool((is_pad.sum(1) > leading + trailing).any())
    in_chats = is_also_inside and has_template(vocabulary)
    if in_chats or (is_also_inside and max(most_left, most_right) == 1):
        is_sure = _leaves_rows_alike(tokens.flip(1), right) if most_right else _leaves_rows_alike(tokens, left)
        if not is_sure:
            row = int((left + right).argmax())
            doubt = f"Row {row} has token {pad} at an end, and ids alone can't say if that is padding. {_SAY_WHICH}"
            if in_chats:
                raise CircuitsError(doubt)
            return replace(Batch.unpadded(tokens), doubt=doubt)  # One token more barely moves a mean over a corpus.

    places = torch.arange(tokens.shape[1], device=tokens.device)
    real = (places >= left[:, None]) & (places < tokens.shape[1] - right[:, None])
    note = (
        f"{int((~real).sum()):,} tokens of id {pad} at the ends of rows were taken for padding, and count nowhere. "
        "To say otherwise, pass {'input_ids': ..., 'attention_mask': ...}."
    )
    return replace(masked(vocabulary, tokens, real), notes=(note,))
