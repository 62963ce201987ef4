"""Jobs of versions 1 and 2 list no files. They resume on the files and encodings that their own rules chose."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tl_circuits.core.corpus import File, Format
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora import splits
from tl_circuits.inputs.corpora.files import Finder, matches, missing, visible_files
from tl_circuits.inputs.corpora.formats import (
    BINARY_FORMATS,
    NotText,
    format_of,
    inner_suffix,
    naming_damage,
    open_bytes,
    open_text,
)
from tl_circuits.inputs.corpora.notes import Notes

_STRAY_AS_WINDOWS = "tl_circuits.windows-1252"
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_MEDIA = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_TABLES: dict[bytes, Format] = {b"PAR1\x15": "parquet", b"ARROW1": "arrow", b"\xff" * 4: "arrow", b"\x93NUMPY": "npy"}
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in stray), error.end


codecs.register_error(_STRAY_AS_WINDOWS, _as_windows_1252)


def _guessed_encoding(path: Path, head: bytes) -> str:
    for name, marks in _MARKS.items():
        if head.startswith(marks):
            return name
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(head) / 4 and min(even_zeros, odd_zeros) <= len(head) / 100:
        name = "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
        if not _CONTROL.search(head.decode(name, "ignore").encode()):
            return name
    if head.startswith(_MEDIA) or head.count(0) > 2 or len(_CONTROL.findall(head)) > max(2, len(head) / 50):
        raise NotText(f"{path} is binary.")
    total = not_ascii = stray = 0
    with open_text(File(path, "text", "utf-8", "surrogateescape")) as stream:
        while text := stream.read(2**20):
            total += len(text)
            not_ascii += len(text) - len(text.encode("ascii", "ignore"))
            stray += len(re.findall("[\udc80-\udcff]", text))
    if stray > max(0.3 * total, 10):
        raise NotText(f"{path} is in no encoding that this job read.")
    return "cp1252" if 2 * stray > not_ascii else "utf-8"


class _Version2(Finder):
    def file(self, path: Path) -> File:
        with naming_damage(path), open_bytes(path) as stream:
            head = stream.read(8192)
        format = next((name for mark, name in _TABLES.items() if head.startswith(mark)), format_of(path))
        if format in BINARY_FORMATS:
            return File(path, format)
        if head.startswith(b"version https://git-lfs."):
            raise NotText(f"{path} is only a Git LFS pointer.")
        return self.as_rows_if_so(File(path, format, _guessed_encoding(path, head), _STRAY_AS_WINDOWS))

    def splits_of(self, folder: Path, files: list[Path], *, named: bool) -> splits.Splits | None:
        if splits.declared_config(folder):
            return splits.of_dataset(folder, files)
        is_like_the_hub = any(splits.is_paperwork(path) or format_of(path) in ("parquet", "arrow") for path in files)
        is_implied = self.split is not None or (splits.holds_only_tables(files) and is_like_the_hub)
        if not (splits.is_declared(folder) or (named and is_implied)):
            return None
        data = [path for path in files if not splits.is_paperwork(path)]
        if any(format_of(path) != "text" for path in data):
            data = [path for path in data if inner_suffix(path) not in (".md", ".py", ".sh", ".ipynb", ".yaml")]
        found: splits.Splits = defaultdict(list)
        for path in data:
            words = set(re.split(r"[^a-z]+", str(path.relative_to(folder)).lower()))
            names = [name for name, spellings in _SPLIT_WORDS.items() if words & set(spellings.split("|"))]
            found[names[0] if names else "train"].append(path)
        return found


def _every_file(names: list[Path]) -> Iterator[Path]:
    for name in names:
        if not (found := matches(name)):
            raise missing(name)
        for path in found:
            yield from visible_files(path, {"__pycache__"}) if path.is_dir() else [path]


def _version_1(names: list[Path]) -> Iterator[File]:
    """It read every text file of a folder, README and all splits included, and took `.json` for plain text."""
    finder = _Version2(None, None, None, Notes())
    for path in dict.fromkeys(_every_file(names)):
        with suppress(CircuitsError):  # If it was read then, the checkpoint will say that the corpus differs.
            file = finder.file(path)
            if file.encoding and path.suffix.lower() not in (".zst", ".zstd", ".xz", ".bz2"):
                yield file if format_of(path) in ("jsonl", "csv", "tsv") else replace(file, format="text")


def files_of(names: list[Path], version: int, column: str | None, split: str | None) -> list[File]:
    if version == 1:
        return list(_version_1(names))
    return _Version2(column, split, None, Notes()).find(names)
