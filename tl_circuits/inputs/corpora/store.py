"""Token ids on disk, with the start token between documents, and where each document begins."""

import tempfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from tl_circuits.core.corpus import Ids, Source
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.vocabulary import start_token
from tl_circuits.inputs.corpora.cells import Tokens, TokenStream


def out_of_room(error: OSError, n_tokens: int) -> CircuitsError:
    return CircuitsError(
        f"The corpus's tokens need {8 * n_tokens / 1e9:,.2f} GB or more in {tempfile.gettempdir()}, as a file mapped "
        f"into memory ({error.strerror}). Set TMPDIR to a larger disk, raise any ulimit, or read less."
    )


class Store:
    def __init__(self, tokens: IO[bytes], starts: IO[bytes], tokenizer: Any) -> None:
        self._tokens, self._starts = tokens, starts
        self.start = start_token(tokenizer)
        self.size = None if tokenizer is None else len(tokenizer)
        self.total = self.n_documents = 0

    def _write(self, file: IO[bytes], numbers: Iterable[int] | Ids) -> None:
        try:
            file.write(np.asarray(numbers, dtype=np.int64).tobytes())
        except OSError as error:
            raise out_of_room(error, self.total) from None

    def _mark(self, places: list[int], source: Source) -> None:
        self._write(self._starts, places)
        self.n_documents += len(places)
        source.n_documents += len(places)

    def begin(self, source: Source) -> None:
        """Open a new document."""
        self._mark([self.total], source)
        if self.total > 0:
            self.extend([self.start])

    def extend(self, ids: list[int] | Ids) -> None:
        self._write(self._tokens, ids)
        self.total += len(ids)

    def _check(self, ids: Ids, where: str) -> None:
        low, high = int(ids.min()), int(ids.max())
        if low < 0:
            raise CircuitsError(f"{where} holds {low}, which is no token's id. Remove any padding or ignored labels.")
        if self.size is not None and high >= self.size:
            raise CircuitsError(
                f"{where} holds the id {high}, and the tokenizer has only {self.size:,} tokens. "
                "Pass the tokenizer that made the ids."
            )

    def add_tokens(self, document: Tokens, source: Source) -> None:
        ids = document.ids
        if self.size is not None:
            # Tokenizers add start tokens at the ends, and pad with them. The store puts in its own.
            content = np.flatnonzero(ids != self.start)
            ids = ids[content[0] : content[-1] + 1] if len(content) else ids[:0]
        if not len(ids):
            source.n_empty += 1
            return
        self._check(ids, document.where)
        self.begin(source)
        self.extend(ids)

    def add_stream(self, stream: TokenStream, source: Source) -> None:
        """The ids are kept as they are. With a tokenizer, a start token among them opens a document."""
        last = None
        for ids in stream.pieces:
            self._check(ids, stream.where)
            if last is None:
                self.begin(source)
                first_place = self.total
            if self.size is not None:
                before = np.concatenate([[-1 if last is None else last], ids[:-1]])
                follows_start_token = (before == self.start) & (ids != self.start)
                places = self.total - 1 + np.flatnonzero(follows_start_token)
                self._mark(places[places > first_place].tolist(), source)
            self.extend(ids)
            last = ids[-1]

    def mapped(self) -> tuple[Ids, Ids]:
        """The tokens and the documents' starts. The maps outlive the files' names and handles."""
        try:
            self._tokens.flush()
            self._starts.flush()
            tokens = np.memmap(self._tokens, dtype=np.int64, mode="r+", shape=(self.total,))
            starts = np.memmap(self._starts, dtype=np.int64, mode="r+", shape=(self.n_documents,))
        except OSError as error:
            raise out_of_room(error, self.total) from None
        return tokens, np.asarray(starts)
