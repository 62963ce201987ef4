"""`read_corpus`: from a user's source to a `Corpus`."""

import os
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import IO, Any

import pyarrow as pa
import torch

from tl_circuits.core.corpus import Corpus
from tl_circuits.core.errors import CircuitsError, CorpusWarning
from tl_circuits.inputs.corpora.documents import Documents
from tl_circuits.inputs.corpora.notes import some
from tl_circuits.inputs.corpora.store import Store
from tl_circuits.inputs.corpora.tokenising import opens_with_ids, tokenise, train_tokenizer
from tl_circuits.model.tokenizer import TokenizerSource, own_tokenizer


def read_corpus(
    source: str | os.PathLike[str] | Iterable[Any] | pa.Table | None = None,
    *,
    tokenizer: TokenizerSource | None = None,
    column: str | int | None = None,
    vocab_size: int = 4096,
    split: str | None = None,
    header: bool = True,
    encoding: str | None = None,
) -> Corpus:
    """Turn files or Python objects into tokens, for `train` and for the analyses that count or measure on text.

    The text is read as a stream, so it need not fit in memory. Each row of JSON, JSON Lines, Parquet, Arrow, CSV and
    TSV is a document, `.npy` holds ids, and any other file is one document. Files may be compressed with gzip, zstd,
    xz or bzip2. Print the result to see what was read.

    Args:
        source: A file, folder or glob, or a list of them; a list of texts; an array of ids; or a `datasets` dataset
            or a data frame. By default, the source code of the running Python's standard library.
        tokenizer: A tokenizer, a model, or the name of either. For text without one, a new tokenizer is trained, by
            byte-pair encoding (BPE) over bytes.
        column: The column that holds the documents. By default `text`, else `input_ids`, else the only one that could.
        vocab_size: How many tokens a new tokenizer has.
        split: The part of a dataset to read. For a dataset's folder, it is by default `train`.
        header: Whether a CSV or TSV file has a header. Without one, its columns are numbered from 1.
        encoding: That of the text files, such as "utf-16" or "cp1250". By default UTF-8, and any other is refused.

    Returns:
        A `Corpus`. Its `.tokens` are flat ids [token], with the start token between documents. It also has the
        `.tokenizer`, `.n_documents`, the `.sources` that were read, and `.notes` on all that was skipped or guessed.

    Example:
        >>> import tl_circuits as tlc
        >>> corpus = tlc.read_corpus(["A first document.", "A second."], tokenizer="mini-2l")
        >>> corpus.n_documents
        2
    """
    if tokenizer is not None:
        tokenizer = own_tokenizer(tokenizer)
    documents = Documents(source, column, split, header, encoding)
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
        warnings.warn(some(list(notes.warnings), "\n"), CorpusWarning, stacklevel=2)
    warnings_first = tuple(notes.warnings | notes.everything)
    return Corpus(torch.from_numpy(tokens), tokenizer, warnings_first, starts, tuple(documents.sources))


def _scratch(stack: ExitStack) -> IO[bytes]:
    """A temporary file that closes with `stack`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115

    @stack.callback
    def close() -> None:
        with suppress(OSError):  # On a full disk, closing fails too, and would hide the message that says so.
            file.close()

    return file
