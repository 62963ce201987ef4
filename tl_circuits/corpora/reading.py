"""`read_corpus`: from a user's source to a `Corpus`."""

import tempfile
import warnings
from contextlib import ExitStack, suppress
from typing import IO, Any

import torch

from tl_circuits.core.corpus import Corpus
from tl_circuits.core.errors import CircuitsError
from tl_circuits.corpora.documents import Documents
from tl_circuits.corpora.notes import some
from tl_circuits.corpora.store import Store
from tl_circuits.corpora.tokenising import opens_with_ids, tokenise, train_tokenizer
from tl_circuits.host.tokenizer import own_tokenizer


def read_corpus(
    source: Any = None,
    *,
    tokenizer: Any = None,
    column: str | int | None = None,
    vocab_size: int = 4096,
    split: str | None = None,
    header: bool = True,
) -> Corpus:
    """Tokenise text as a stream. By default the text is the running Python's standard library.

    `source` is a file, folder or glob, or a list of them; a list of texts; an array of ids; or a `datasets`
    dataset or a data frame. Each row of JSON, JSON Lines, Parquet, Arrow, CSV and TSV is a document, `.npy`
    holds ids, and any other file is one document. Files may be compressed with gzip, zstd, xz or bzip2.

    `column` holds the documents: by default `text`, else `input_ids`, else the only one that could.
    `split` is the part of a dataset's folder to read, by default `train`. With `header=False`, a CSV or
    TSV file starts with a document, and its columns are numbered from 1.

    `tokenizer` is a tokenizer, a model, or the name of either. For text without one, a byte-level BPE of
    `vocab_size` tokens is trained, and becomes the result's `tokenizer`. Print the result to see what was read.

    >>> read_corpus(["A first document.", "A second."], tokenizer="mini-2l").n_documents
    2
    """
    if tokenizer is not None:
        tokenizer = own_tokenizer(tokenizer)
    documents = Documents(source, column, split, header)
    notes = documents.notes
    if tokenizer is None and not opens_with_ids(documents):
        tokenizer = train_tokenizer(documents, vocab_size)

    with ExitStack() as stack:
        store = Store(_scratch(stack), _scratch(stack), tokenizer)
        tokenise(documents, tokenizer, store)
        if store.total == 0:
            reasons = some(list(notes.everything), " ")
            raise CircuitsError(f"The corpus is empty: it holds no text. {reasons}".strip() + " Check the source.")
        tokens, starts = store.mapped()

    if tokenizer is None and store.n_documents > 1:
        notes.warn("With no tokenizer to name a start token, id 0 was put between documents. Pass tokenizer=.")
    if notes.warnings:
        warnings.warn(some(list(notes.warnings), "\n"), stacklevel=2)
    warnings_first = tuple(notes.warnings | notes.everything)
    return Corpus(torch.from_numpy(tokens), tokenizer, warnings_first, starts, tuple(documents.sources))


def _scratch(stack: ExitStack) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115

    @stack.callback
    def close() -> None:
        with suppress(OSError):  # On a full disk, closing fails too, and would hide the message that says so.
            file.close()

    return file
