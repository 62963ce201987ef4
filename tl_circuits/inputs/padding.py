"""Padding in a tensor of ids, found from its attention mask or from the tokenizer's padding token."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.batch import Batch, rolled
from tl_circuits.model.view import View


def _opening_run(flags: Bool[Tensor, "batch seq"]) -> Int[Tensor, " batch"]:
    """How many of each row's first places are true."""
    return flags.long().cumprod(1).sum(1)


def masked(view: View, tokens: Int[Tensor, "batch seq"], real: Bool[Tensor, "batch seq"], *notes: str) -> Batch:
    """The real tokens of each row moved to its left, so that the batch is the same as one made from texts."""
    shifts = _opening_run(~real)
    moved = rolled(real, shifts, 1)
    is_one_stretch = moved[:, 0] & (_opening_run(moved) == moved.sum(1))
    if not is_one_stretch.all():
        raise CircuitsError(
            f"Row {int(is_one_stretch.long().argmin())} of the attention mask is empty or has a gap. "
            "Give each row one unbroken stretch of real tokens."
        )
    tokens = rolled(tokens, shifts, 1).where(moved, view.vocabulary.start)
    return Batch(tokens, moved, shifts if shifts.any() else None, notes)


def _surplus(runs: Int[Tensor, " batch"], may_be_real: bool) -> Int[Tensor, " batch"]:
    """How much of each row's run of padding tokens is padding. One in every row can be a start or an end token."""
    return runs - 1 if may_be_real and bool((runs > 0).all()) else runs


def found_by_token(view: View, tokens: Int[Tensor, "batch seq"]) -> Batch:
    """`model.to_tokens(texts)` pads without saying where, often with the token that also starts and ends texts."""
    tokenizer = view.vocabulary.tokenizer
    pad = getattr(tokenizer, "pad_token_id", None)
    if pad is None:
        return Batch.unpadded(tokens)
    is_pad = tokens == pad
    if is_pad.all(1).any():  # No row is all padding, so here the token means something else.
        return Batch.unpadded(tokens)
    leading, trailing = _opening_run(is_pad), _opening_run(is_pad.flip(1))
    starts_texts = pad == view.vocabulary.start
    lone_end = pad == tokenizer.eos_token_id and bool(trailing.min() == 1)
    left, right = _surplus(leading, starts_texts), _surplus(trailing, lone_end)
    # In text cut from a corpus the same token separates documents, and may fall at the end of a row by chance.
    separates_documents = (is_pad.sum(1) > leading + trailing).any()
    there_by_chance = 1 if separates_documents else 0
    if left.maximum(right).max() <= there_by_chance:
        return Batch.unpadded(tokens)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    real = (places >= left[:, None]) & (places < tokens.shape[1] - right[:, None])
    note = (
        f"{int((~real).sum()):,} tokens of id {pad} at the ends of rows were taken for padding, and count nowhere. "
        "To say otherwise, pass {'input_ids': ..., 'attention_mask': ...}."
    )
    return masked(view, tokens, real, note)
