"""Users' inputs as batches of ids."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from tl_circuits.core.corpus import Corpus, as_corpus
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.inputs import padding
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.chats import Chat, chat_ids, is_chat, template_opening
from tl_circuits.inputs.held_out import MEASURED_TOKENS, measured_part
from tl_circuits.model.view import View

Prompt = str | Chat | Sequence[int] | Tensor
Input = Prompt | Sequence[Prompt] | Mapping[str, Any] | Corpus | Batch

_LONGEST_TOKEN = 128  # In characters. A text with more than this for each place in the context can't fit.
_EXPECTED = "An input is a text, a chat or some ids, a list of those, or a tensor of ids shaped [batch, seq]"


def as_batch(view: View, input: Any, *, min_length: int = 1, like: Batch | None = None) -> Batch:
    """Text gets the start token if the model's config asks for it. Ids are used as they are, but for padding.

    A corpus is cut into contexts, from the part that `measured_part` chooses. Bare ids that are
    shaped `like` another batch, and are padded wherever it is, are taken to have its padding and no more.
    """
    batch = _read(view, input, like)
    if batch.length > view.n_ctx:
        raise _too_long(view, int(batch.lengths.argmax()), f"{batch.length:,} tokens")
    if (longest := int(batch.lengths.max())) < min_length:
        raise CircuitsError(
            f"The input is too short: this analysis needs {min_length} tokens or more, and got {longest}."
        )
    view.vocabulary.check_range(int(batch.tokens.min()), int(batch.tokens.max()))
    return batch.to(view.device)


def _too_long(view: View, row: int, size: str) -> CircuitsError:
    return CircuitsError(
        f"The input is too long: row {row} has {size}, and this model's context holds {view.n_ctx:,} tokens. "
        "Shorten it, or split it into a list."
    )


def _read(view: View, input: Any, like: Batch | None) -> Batch:
    if isinstance(input, Batch):
        return input
    if isinstance(input, Corpus):
        text = measured_part(view, as_corpus(input, view.vocabulary))
        rows = text.rows(min(view.n_ctx, 1024), view.vocabulary.start, MEASURED_TOKENS)
        return replace(Batch.unpadded(rows), notes=view.vocabulary.start_notes)
    if isinstance(input, Mapping):
        return _from_encoding(view, input)
    if isinstance(input, TensorDataset):
        input = input.tensors[0]
    if isinstance(input, Tensor):
        return _from_bare_ids(view, _ids(input), like)
    prompts = _prompts(input)
    if all(isinstance(prompt, str) or is_chat(prompt) for prompt in prompts):
        return Batch.of_rows(_tokenised(view, prompts), view.vocabulary.start)
    id_rows = [_row_of_ids(prompt, row) for row, prompt in enumerate(prompts)]
    batch = Batch.of_rows(id_rows, view.vocabulary.start)
    return _from_bare_ids(view, batch.tokens, like) if batch.real.all() else batch


def _prompts(input: Any) -> list[Any]:
    """One for each row. NumPy's arrays and pandas's columns are read as lists."""
    items = input.tolist() if hasattr(input, "tolist") else input
    if isinstance(items, str) or is_chat(items):
        return [items]
    if not isinstance(items, Sequence):
        raise CircuitsError(f"{_EXPECTED}; got {type(input).__name__}.")
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if not items:
        raise CircuitsError("The input is empty. Give at least one token.")
    return [items] if all(map(np.isscalar, items)) and not any(isinstance(item, str) for item in items) else items


def _tokenised(view: View, prompts: list[Any]) -> list[list[int]]:
    vocabulary, rows = view.vocabulary, []
    opening = template_opening(vocabulary)
    for row, prompt in enumerate(prompts):
        if not isinstance(prompt, str):
            rows.append(chat_ids(vocabulary, prompt, row))
            continue
        if len(prompt) > _LONGEST_TOKEN * view.n_ctx:
            raise _too_long(view, row, f"{len(prompt):,} characters")
        ids = vocabulary.encode(prompt)
        if not ids:
            raise CircuitsError(f"Row {row} of the input is an empty text. Give at least one token in each.")
        is_opened = ids[0] == vocabulary.start or (opening != "" and prompt.startswith(opening))
        rows.append([vocabulary.start, *ids] if view.cfg.default_prepend_bos and not is_opened else ids)
    return rows


def _row_of_ids(prompt: Any, row: int) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):  # As `to_tokens` gives one text.
        ids = ids[0]
    if not isinstance(ids, list | tuple) or not all(map(is_integer, ids)):
        raise CircuitsError(f"{_EXPECTED}. Row {row} is not a list of whole numbers: {str(prompt)[:40]!r}.")
    if not ids:
        raise CircuitsError(f"Row {row} of the input is empty. Give at least one token in each.")
    return list(ids)


def _from_bare_ids(view: View, tokens: Tensor, like: Batch | None) -> Batch:
    if like is not None and tokens.shape[1] == like.length and len(like) in (1, len(tokens)):
        real = like.as_given(like.real).to(tokens.device).expand_as(tokens)
        pad = padding.padding_id(view.vocabulary)
        is_pad = tokens == (view.vocabulary.start if pad is None else pad)
        if not real.all() and (is_pad | real).all() and not (is_pad & real & ~real.roll(-1, 1)).any():
            return padding.masked(view.vocabulary, tokens, real)
    return padding.found_by_token(view.vocabulary, tokens)


def _from_encoding(view: View, encoding: Mapping[str, Any]) -> Batch:
    """What a tokenizer returns."""
    if "input_ids" not in encoding:
        raise CircuitsError(f"A tokenizer's output has 'input_ids'; this mapping has {list(encoding)[:5]}.")
    ids, mask = encoding["input_ids"], encoding.get("attention_mask")
    if mask is None:
        return _read(view, ids, None)
    if not isinstance(ids, Tensor):
        batch = Batch.of_rows([_row_of_ids(item, row) for row, item in enumerate(_prompts(ids))], view.vocabulary.start)
        if not batch.real.all():  # It was not asked to pad.
            return batch
        ids = batch.tokens
    tokens = _ids(ids)
    real = torch.atleast_2d(mask if isinstance(mask, Tensor) else torch.tensor(mask, device=CPU)) != 0
    if real.shape != tokens.shape:
        raise CircuitsError(f"The attention mask is shaped {list(real.shape)}, and the ids {list(tokens.shape)}.")
    return padding.masked(view.vocabulary, tokens, real.to(tokens.device))


def _ids(input: Tensor) -> Tensor:
    if input.numel() == 0:
        raise CircuitsError("The input is empty. Give at least one token.")
    if input.ndim not in (1, 2) or input.is_floating_point() or input.dtype == torch.bool:
        raise CircuitsError(f"{_EXPECTED}; got {input.dtype} shaped {list(input.shape)}.")
    return input.detach().to(torch.long, copy=True).reshape(-1, input.shape[-1])
