"""Documents into a memory-mapped store of token ids."""

import re
import tempfile
import warnings
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import numpy as np
import torch

from tl_circuits.core.corpus import Corpus
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.progress import progress
from tl_circuits.core.text import printable
from tl_circuits.core.vocabulary import start_token
from tl_circuits.host.tokenizer import START, assemble, describe, own_tokenizer
from tl_circuits.training.documents import Document, Documents

_WORD_END = re.compile(r"(?<=\S)\s")
_SEAM = 256
_BATCH_CHARACTERS = 2**18
_NOTES_SHOWN = 5


def train_tokenizer(documents: Documents, vocab_size: int) -> Any:
    """A byte-level BPE whose id 0 is the start token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    check_count("vocab_size", vocab_size, minimum=257)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[START],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    failure: list[Exception] = []

    def pieces() -> Iterator[str]:
        try:
            for document in progress(documents, "Training the tokenizer", unit=" documents"):
                yield from document
        except Exception as error:  # The library would wrap it, and lose its type.
            failure.append(error)

    tokenizer.train_from_iterator(pieces(), trainer)
    if failure:
        raise failure[0]
    return assemble(tokenizer.to_str(), {})


def _segments(document: Document, encoder: Any) -> Iterator[str]:
    """A long document in parts, cut only where the cut changes no token."""

    def ids(text: str) -> list[int]:
        return list(encoder.encode(text, add_special_tokens=False).ids)

    pending = ""
    for piece in document:
        seam, pending = len(pending), pending + piece
        for match in islice(_WORD_END.finditer(pending, seam, len(pending) - _SEAM), 8 if seam else 0):
            cut = match.start()
            left, right = pending[max(0, cut - _SEAM) : cut], pending[cut : cut + _SEAM]
            if ids(left) + ids(right) == ids(left + right):
                yield pending[:cut]
                pending = pending[cut:]
                break
    if pending and (not pending.isspace() or len(pending) > _SEAM or seam):
        yield pending


def _batches(documents: Documents, encoder: Any) -> Iterator[list[tuple[bool, str]]]:
    """Segments, each marked if it opens a document, in batches for the tokenizer's threads."""
    batch, size = [], 0
    for document in progress(documents, "Tokenising", unit=" documents"):
        for number, segment in enumerate(_segments(document, encoder)):
            batch.append((number == 0, segment))
            if (size := size + len(segment)) > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


def _write(store: IO[bytes], documents: Documents, tokenizer: Any) -> tuple[int, "array[int]"]:
    from tokenizers import Tokenizer

    encoder, total, starts = Tokenizer.from_str(describe(tokenizer)[0]), 0, array("q")
    for batch in _batches(documents, encoder):
        encodings = encoder.encode_batch([text for _, text in batch], add_special_tokens=False)
        for (opens, _), encoding in zip(batch, encodings, strict=True):
            ids = array("q", [start_token(tokenizer)] * (opens and total > 0) + encoding.ids)
            if opens:
                starts.append(total)
            store.write(ids.tobytes())
            total += len(ids)
    store.flush()
    return total, starts


def read_corpus(
    source: Any = None, *, tokenizer: Any = None, column: str | None = None, vocab_size: int = 4096
) -> Corpus:
    """Tokenise text as a stream. By default the text is the running Python's standard library.

    `source` is a file, folder or glob, or a list of them; a list of texts; or a `datasets` dataset or a
    data frame. Files may be gzipped. Each row of `.jsonl`, `.csv` and `.tsv` is a document, taken from
    `column`, which is by default `text` or the only one. Any other file is one document.

    `tokenizer` is a tokenizer, a model, or the name of either. Without one, a byte-level BPE of
    `vocab_size` tokens is trained on the text, and becomes the result's `tokenizer`.
    """
    documents = Documents(source, column)
    tokenizer = train_tokenizer(documents, vocab_size) if tokenizer is None else own_tokenizer(tokenizer)
    with tempfile.TemporaryFile() as store:
        total, starts = _write(store, documents, tokenizer)
        notes = documents.notes
        if total == 0:
            raise CircuitsError(
                " ".join(["The corpus is empty: it holds no text.", *notes[:_NOTES_SHOWN], "Check the source."])
            )
        tokens = np.memmap(store, dtype=np.int64, mode="r+", shape=(total,))
    if notes:
        more = [f"... and {len(notes) - _NOTES_SHOWN} more, in the corpus's .notes."] * (len(notes) > _NOTES_SHOWN)
        warnings.warn(printable("\n".join(notes[:_NOTES_SHOWN] + more)), stacklevel=2)
    return Corpus(torch.from_numpy(tokens), tokenizer, tuple(notes), np.asarray(starts, dtype=np.int64))
