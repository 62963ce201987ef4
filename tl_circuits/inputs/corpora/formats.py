"""Which format a file is in, from its first bytes and its name."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.columns import named_column
from tl_circuits.inputs.corpora.compression import inner_suffix, naming_damage, open_bytes
from tl_circuits.inputs.corpora.decoding import NotText, encoding_of, open_text
from tl_circuits.inputs.corpora.notes import Notes, shown

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "npy"]

_BY_SUFFIX: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
}
_BY_SIGNATURE: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\x93NUMPY": "npy",
}
_ARROW_STREAM = re.compile(rb"\xff{4}...\x00\x10\x00\x00\x00", re.DOTALL)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LONGEST_FIRST_LINE = 2**22


@dataclass(frozen=True)
class File:
    path: Path
    format: Format
    encoding: str = ""  # Binary formats have none.

    def open_text(self) -> IO[str]:
        return open_text(self.path, self.encoding)


def holds_rows(path: Path) -> bool:
    """Whether its name says that it is a table or an array, and not one document."""
    return inner_suffix(path) in _BY_SUFFIX


def identify(path: Path, column: str | None, notes: Notes) -> File:
    """Raises `NotText` for a file that a folder's reading may skip. A damaged part of a dataset is never skipped."""
    claimed = _BY_SUFFIX.get(inner_suffix(path), "text")
    refusal = NotText if claimed == "text" else CircuitsError
    with naming_damage(path):
        with open_bytes(path) as stream:
            head = stream.read(64)
        if head.startswith(_LFS_POINTER):
            raise refusal(f"{shown(path)} is only a Git LFS pointer to the data. Fetch that with: git lfs pull")
        for signature, format in _BY_SIGNATURE.items():
            if head.startswith(signature):
                return File(path, format)
        if _ARROW_STREAM.match(head):
            return File(path, "arrow")
        if claimed in ("parquet", "arrow", "npy"):
            return File(path, claimed)  # Its library will say what is wrong with it.
        try:
            file = File(path, claimed, encoding_of(path, notes))
        except NotText as error:
            raise refusal(str(error)) from None
        if claimed == "text" and _opens_with_a_row(file, column):
            notes.warn(f"{path} was read as JSON Lines, since its first line is such a row.")
            return File(path, "jsonl", file.encoding)
    return file


def _opens_with_a_row(file: File, column: str | None) -> bool:
    with file.open_text() as text:
        if text.read(1) != "{":
            return False
        line = "{" + text.readline(_LONGEST_FIRST_LINE)
    try:
        names = list(json.loads(line))
    except (ValueError, RecursionError):
        return False
    return named_column(names, column) is not None
