"""Users' inputs as batches of ids."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tl_circuits.core.corpus import Corpus, as_corpus
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs import padding
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.held_out import MEASURED_TOKENS, measured_part
from tl_circuits.model.view import View

Input = str | list[str] | Tensor | Mapping[str, Any] | Corpus | Batch


def as_batch(view: View, input: Any, *, min_length: int = 1) -> Batch:
    """Text gets the start token if the model's config asks for it. Ids are used as they are, but for padding.

    A corpus is cut into contexts, from the part that `measured_part` chooses.
    """
    batch = _read(view, input)
    if batch.length > view.n_ctx:
        raise CircuitsError(
            f"The input is too long: it has {batch.length:,} tokens, and this model's context holds "
            f"{view.n_ctx:,}. Shorten it, or split it into a list."
        )
    if (longest := int(batch.lengths.max())) < min_length:
        raise CircuitsError(
            f"The input is too short: this analysis needs {min_length} tokens or more, and got {longest}."
        )
    view.vocabulary.check_range(int(batch.tokens.min()), int(batch.tokens.max()))
    return batch.to(view.device)


def _read(view: View, input: Any) -> Batch:
    if isinstance(input, Batch):
        return input
    if isinstance(input, Corpus):
        text = measured_part(view, as_corpus(input, view.vocabulary))
        rows = text.rows(min(view.n_ctx, 1024), view.vocabulary.start, MEASURED_TOKENS)
        return replace(Batch.unpadded(rows), notes=view.vocabulary.start_notes)
    if isinstance(input, Mapping):
        return _from_encoding(view, input)
    if isinstance(input, str):
        input = [input]
    if isinstance(input, list | tuple) and input and all(isinstance(text, str) for text in input):
        return _from_texts(view, input)
    return padding.found_by_token(view, _ids(input))


def _from_rows(view: View, rows: Iterable[Tensor]) -> Batch:
    rows = list(rows)
    real = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True)
    return Batch(pad_sequence(rows, batch_first=True, padding_value=view.vocabulary.start), real)


def _from_texts(view: View, texts: Iterable[str]) -> Batch:
    start = [view.vocabulary.start] if view.cfg.default_prepend_bos else []
    rows = [view.vocabulary.encode(text) for text in texts]
    if not all(rows):
        raise CircuitsError("The input holds an empty text. Give at least one token in each.")
    return _from_rows(view, (torch.tensor(start + ids, device=CPU) for ids in rows))


def _from_encoding(view: View, encoding: Mapping[str, Any]) -> Batch:
    """What a tokenizer returns."""
    if "input_ids" not in encoding:
        raise CircuitsError(f"A tokenizer's output has 'input_ids'; this mapping has {list(encoding)[:5]}.")
    ids, mask = encoding["input_ids"], encoding.get("attention_mask")
    if isinstance(ids, list) and len({len(row) for row in ids if isinstance(row, list)}) > 1:
        return _from_rows(view, (_ids(row)[0] for row in ids))  # It was not asked to pad.
    tokens = _ids(ids)
    if mask is None:
        return padding.found_by_token(view, tokens)
    real = torch.atleast_2d(torch.as_tensor(mask, device=tokens.device)) != 0
    if real.shape != tokens.shape:
        raise CircuitsError(f"The attention mask is shaped {list(real.shape)}, and the ids {list(tokens.shape)}.")
    return padding.masked(view, tokens, real)


def _ids(input: Any) -> Tensor:
    expected = "An input is a string, a list of strings, or a tensor of ids shaped [seq] or [batch, seq]"
    if isinstance(input, list | tuple | np.ndarray):
        try:
            input = torch.tensor(input, device=CPU)
        except (TypeError, ValueError, RuntimeError):
            raise CircuitsError(f"{expected}; got a list of uneven or mixed items.") from None
    if not isinstance(input, Tensor):
        raise CircuitsError(f"{expected}; got {type(input).__name__}.")
    if input.numel() == 0:
        raise CircuitsError("The input is empty. Give at least one token.")
    if input.ndim not in (1, 2) or input.is_floating_point() or input.dtype == torch.bool:
        raise CircuitsError(f"{expected}; got {input.dtype} shaped {list(input.shape)}.")
    return input.detach().to(torch.long, copy=True).reshape(-1, input.shape[-1])
