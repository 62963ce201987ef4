"""Training a tokenizer on documents, and tokenising them into a store, in pieces of bounded size."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tl_circuits.core.corpus import Source
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.memory import check_fits
from tl_circuits.core.progress import progress
from tl_circuits.inputs.corpora.cells import Text, Tokens
from tl_circuits.inputs.corpora.documents import Documents
from tl_circuits.inputs.corpora.store import Store
from tl_circuits.model.tokenizer import START, assemble, describe

_WORD_END = re.compile(r"(?<=\S)\s")
_SEAM = 256  # Characters on each side of a cut, which are tokenised to see that it changes nothing.
_CUTS_TRIED = 8
_BATCH_CHARACTERS = 2**18
_BATCH_SEGMENTS = 2**12
_BYTES_A_CHARACTER = 400  # What the tokenizers library holds while it works on one stretch of text.
_BYTES_A_TOKEN = 100  # What its trainer reserves, whether or not the text has that many.


def _mixed(source: Source) -> CircuitsError:
    return CircuitsError(
        f"The corpus has both text and ids ({source.name} differs from what came before it). "
        "Pass the tokenizer that made the ids, with tokenizer= (--tokenizer)."
    )


def opens_with_ids(documents: Documents) -> bool:
    """Whether the first document that is not empty is already tokenised."""
    for _, document in documents:
        if not isinstance(document, Text):
            return True
        if any(document.pieces):
            return False
    return False


def train_tokenizer(documents: Documents, vocab_size: int) -> Any:
    """A byte-level BPE whose id 0 is the start token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    check_count("vocab_size", vocab_size, minimum=257)
    check_fits(f"A tokenizer of {vocab_size:,} tokens", vocab_size * _BYTES_A_TOKEN, CPU, "Lower vocab_size.")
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
            for source, document in progress(documents, "Training the tokenizer", unit=" documents"):
                if not isinstance(document, Text):
                    raise _mixed(source)
                yield from document.pieces
        except Exception as error:  # The library would wrap it, and lose its type.
            failure.append(error)

    tokenizer.train_from_iterator(pieces(), trainer)
    if failure:
        raise failure[0]
    return assemble(tokenizer.to_str(), {})


def _segments(pieces: Iterable[str], encoder: Any, source: Source) -> Iterator[str]:
    """A long document in parts, cut only where the cut changes no token."""

    def ids(text: str) -> list[int]:
        return list(encoder.encode(text, add_special_tokens=False).ids)

    pending = ""
    for piece in pieces:
        n_earlier = len(pending)
        pending += piece
        word_ends = _WORD_END.finditer(pending, n_earlier, len(pending) - _SEAM)
        for match in islice(word_ends, _CUTS_TRIED if n_earlier else 0):  # A first piece may be the whole document.
            cut = match.start()
            left, right = pending[max(0, cut - _SEAM) : cut], pending[cut : cut + _SEAM]
            if ids(left) + ids(right) == ids(left + right):
                yield pending[:cut]
                pending = pending[cut:]
                break
        if len(pending) > 4 * _BATCH_CHARACTERS:
            what = f"Tokenising {len(pending):,} characters of {source.name} with no break between words"
            check_fits(what, len(pending) * _BYTES_A_CHARACTER, CPU, "Divide the text into lines or documents.")
    # A short document of nothing but spaces counts as empty.
    if pending and (not pending.isspace() or len(pending) > _SEAM or n_earlier):
        yield pending


class _Batch:
    """Segments that wait to be tokenised together, so that the tokenizer's threads all have work."""

    def __init__(self, encoder: Any, store: Store) -> None:
        self.encoder, self.store = encoder, store
        self.texts: list[str] = []
        self.opens: list[Source | None] = []  # For a document's first segment, its source.
        self.size = 0

    def add(self, document: Text, source: Source) -> None:
        is_first = True
        for segment in _segments(document.pieces, self.encoder, source):
            self.texts.append(segment)
            self.opens.append(source if is_first else None)
            self.size += len(segment)
            is_first = False
            if self.size > _BATCH_CHARACTERS or len(self.texts) >= _BATCH_SEGMENTS:
                self.flush()
        if is_first:
            source.n_empty += 1

    def flush(self) -> None:
        if not self.texts:
            return
        encodings = self.encoder.encode_batch(self.texts, add_special_tokens=False)
        for source, encoding in zip(self.opens, encodings, strict=True):
            if source is not None:
                self.store.begin(source)
            self.store.extend(encoding.ids)
        self.texts, self.opens, self.size = [], [], 0


def tokenise(documents: Documents, tokenizer: Any, store: Store) -> None:
    from tokenizers import Tokenizer

    encoder = None if tokenizer is None else Tokenizer.from_str(describe(tokenizer)[0])
    batch = _Batch(encoder, store)
    for source, document in progress(documents, "Tokenising", unit=" documents"):
        if isinstance(document, Text):
            if encoder is None and any(document.pieces):
                raise _mixed(source)
            batch.add(document, source)
            continue
        batch.flush()
        if isinstance(document, Tokens):
            store.add_tokens(document, source)
        else:
            store.add_stream(document, source)
    batch.flush()
