"""Users' inputs as batches of ids, and their activations from a run or from the user's cache."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tl_circuits.core.batch import Batch
from tl_circuits.core.corpus import Corpus, as_corpus, divide, whole
from tl_circuits.core.devices import CPU, tiles
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.host.hooks import EMBED, hook_name, record
from tl_circuits.host.view import View

Input = str | list[str] | Tensor | Corpus

_CORPUS_TOKENS = 2**16


def as_batch(view: View, input: Any, *, min_length: int = 1) -> Batch:
    """Text gets the start token if the model's config asks for it. Ids are used as they are.

    A corpus is cut into contexts: all of a small one, and a sample of a large one's held-out part.
    """
    if isinstance(input, Corpus):
        corpus = as_corpus(input, view.vocabulary)
        text = whole(corpus) if len(corpus) <= _CORPUS_TOKENS else divide(corpus)[1]
        input = text.rows(min(view.n_ctx, 1024), view.vocabulary.start, _CORPUS_TOKENS)
    if isinstance(input, str):
        input = [input]
    if isinstance(input, list | tuple) and input and all(isinstance(text, str) for text in input):
        batch = _from_texts(view, input)
    else:
        batch = Batch.unpadded(_ids(input))
    if batch.length > view.n_ctx:
        raise CircuitsError(
            f"The input is too long: it has {batch.length:,} tokens, and this model's context holds "
            f"{view.n_ctx:,}. Shorten it, or split it into a list."
        )
    if batch.length < min_length:
        raise CircuitsError(
            f"The input is too short: this analysis needs {min_length} tokens or more, and got {batch.length}."
        )
    view.vocabulary.check_range(int(batch.tokens.min()), int(batch.tokens.max()))
    return Batch(batch.tokens.to(view.device), batch.real.to(view.device))


def _from_texts(view: View, texts: Iterable[str]) -> Batch:
    start = [view.vocabulary.start] if view.cfg.default_prepend_bos else []
    rows = []
    for text in texts:
        if not (ids := view.vocabulary.encode(text)):
            raise CircuitsError("The input holds an empty text. Give at least one token in each.")
        rows.append(torch.tensor(start + ids, device=CPU))
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1)
    return Batch(tokens.where(tokens >= 0, view.vocabulary.start), tokens >= 0)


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
    return input.detach().long().reshape(-1, input.shape[-1])


class Run:
    """One batch, whose activations come from the user's cache if there is one, or else from the model."""

    def __init__(self, view: View, batch: Batch, cache: Any = None, rows: slice = slice(None)) -> None:
        self.view, self.entire, self.batch, self.cache, self.rows = view, batch, batch[rows], cache, rows

    @classmethod
    def of(cls, view: View, input: Any, cache: Any = None, *, min_length: int = 1) -> "Run":
        run = cls(view, as_batch(view, input, min_length=min_length), cache)
        if cache is not None:
            run._check_cache()
        return run

    def pieces(self, description: str) -> Iterator["Run"]:
        """A few rows at a time, so that memory does not grow with the input."""
        view, length = self.view, self.entire.length
        per_row = length * max(view.d_model, view.heads.n_heads * length)
        for rows in progress(list(tiles(len(self.entire), per_row, view.device)), description):
            yield Run(view, self.entire, self.cache, rows)

    def has(self, name: str) -> bool:
        return self.cache is None or name in self.cache

    def get(
        self, names: Iterable[str], reduce: Callable[[Tensor], Tensor] = lambda activation: activation
    ) -> list[Tensor]:
        """These activations in working precision, each passed through `reduce`."""
        names = list(names)
        if self.cache is not None:
            return [reduce(self.view.take(self._cached(name)[self.rows])) for name in names]
        seen = record(self.view.model, self.batch.tokens, names, lambda x: reduce(self.view.take(x)))
        return [seen[name] for name in names]

    def final_stream(self) -> Tensor:
        """The residual stream before the final norm."""
        if self.view.heads.n_layers == 0:
            return self.view.embed(self.batch.tokens)
        return self.get([hook_name("resid_post", self.view.heads.n_layers - 1)])[0]

    def _cached(self, name: str) -> Tensor:
        if name not in self.cache:
            raise CircuitsError(f"The cache lacks {name!r}. Include it in names_filter, or leave cache= out.")
        value = self.cache[name] if getattr(self.cache, "has_batch_dim", True) else self.cache[name][None]
        found = [len(value), value.shape[-1 if name.endswith("pattern") else 1]]
        if found != list(self.entire.tokens.shape):
            raise CircuitsError(
                f"The cache is of a run shaped {found}, and the input is shaped {list(self.entire.tokens.shape)}. "
                "Pass the input that the cache was made from."
            )
        return value

    def _check_cache(self) -> None:
        if not hasattr(self.cache, "keys"):
            raise CircuitsError(
                f"cache= takes an ActivationCache; got {type(self.cache).__name__}. "
                "It is the second item that run_with_cache returns."
            )
        if EMBED in self.cache:
            theirs, ours = self.get([EMBED])[0], self.view.take(self.view.raw_W_E[self.batch.tokens])
            differs = (torch.cosine_similarity(theirs, ours, dim=-1) < 0.99) & ours.any(-1)
            if (differs & self.batch.real).any():
                raise CircuitsError(
                    "The cache was made from other tokens or another model. "
                    "Pass the input that it was made from, padded on the right."
                )
