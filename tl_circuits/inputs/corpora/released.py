"""The files that version 0.1 took from the same paths, so that a run which it started resumes on its own corpus.

It read every file of a folder, README and all splits included, took `.json` for text, and skipped all that was binary.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.files import matches, missing, visible_files
from tl_circuits.inputs.corpora.formats import File, identify
from tl_circuits.inputs.corpora.notes import Notes

_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv")
_NEW_CODECS = (".zst", ".zstd", ".xz", ".bz2")


def _paths(names: Iterable[Path]) -> Iterator[Path]:
    for name in names:
        if not (found := matches(name)):
            raise missing(name)
        for path in found:
            yield from visible_files(path, {"__pycache__"}) if path.is_dir() else [path]


def released_files(names: Iterable[Path]) -> list[File]:
    files = []
    for path in dict.fromkeys(_paths(names)):
        try:
            file = identify(path, None, Notes())
        except CircuitsError:
            continue  # If it was read then, the checkpoint will say that the corpus differs.
        if not file.encoding or path.suffix.lower() in _NEW_CODECS:
            continue
        is_table = Path(path.name.lower().removesuffix(".gz")).suffix in _TABLES
        files.append(file if is_table else replace(file, format="text"))
    return files
