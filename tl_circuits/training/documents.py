"""Whatever a user calls a corpus, as a stream of documents."""

import glob
import os
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Mapping
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

from tl_circuits.core.errors import CircuitsError
from tl_circuits.training import records
from tl_circuits.training.decoding import NotText, open_text

Document = Iterable[str]  # Consecutive pieces of one text, to be read before the next document is asked for.

_PIECE = 2**16
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
_FILE_NAME = re.compile(r"[^\n]*\.(txt|md|rst|py|csv|tsv|jsonl|ndjson|gz)", re.IGNORECASE)


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return [path for path in _walk(root, _NOT_LIBRARY) if path.suffix == ".py" and "_sysconfigdata" not in path.name]


def _walk(folder: Path, ignored: Iterable[str] = ("__pycache__",)) -> Iterator[Path]:
    """Files in a fixed order, without hidden ones."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in ignored)
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def _matches(name: str | os.PathLike[str]) -> list[Path]:
    if not str(name) or "\n" in str(name) or len(str(name)) > 1024:
        return []
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for an unknown ~user)
    found = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207
    return list(map(Path, found))


def _names_files(items: list[Any]) -> bool:
    """A list of strings is text, unless each item is a path that exists or looks like a file's name."""
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    return bool(items) and all(
        isinstance(item, str) and (_FILE_NAME.fullmatch(item) or (len(item) > 1 and _matches(item))) for item in items
    )


def _clean(text: str) -> Document:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))


class Documents:
    """It can be read more than once: to train a tokenizer, and then to tokenise."""

    def __init__(self, source: Any, column: str | None) -> None:
        self.column, self.notes = column, list[str]()
        self.files: dict[Path, bool] = {}  # Whether the user named the file itself.
        self.rows: Iterable[Any] = ()
        if isinstance(source, Mapping):
            raise CircuitsError(f"The source has several parts, {list(source)}. Pass one, such as source['train'].")
        if source is None:
            self.files = dict.fromkeys(_standard_library(), False)
        elif isinstance(source, str | os.PathLike):
            self._add_files([source])
        elif hasattr(source, "to_dict") and hasattr(source, "columns"):
            self.rows = source.astype(object).where(source.notna(), None).to_dict("records")
        elif isinstance(source, Iterable) and not isinstance(source, bytes):
            self.rows = list(source) if isinstance(source, Iterator) else source
            if isinstance(self.rows, list | tuple) and _names_files(list(self.rows)):
                self._add_files(self.rows)
                self.rows = ()
        else:
            raise CircuitsError(
                f"A source is a path, a list of paths or of texts, or a dataset; got {type(source).__name__}."
            )

    def _add_files(self, names: Iterable[Any]) -> None:
        for name in names:
            if not (matches := _matches(name)):
                raise CircuitsError(
                    f"No file or folder matches {str(name)[:80]!r}. Check the path. Text itself goes in a list."
                )
            for path in matches:
                named = path == Path(name).expanduser()
                self.files |= dict.fromkeys(_walk(path), False) if path.is_dir() else {path: named}

    def __iter__(self) -> Iterator[Document]:
        self.notes = []
        numbered = ((f"Row {number}", row) for number, row in enumerate(self.rows))
        yield from map(_clean, records.from_mappings(numbered, self.column))
        for path, named in self.files.items():
            try:
                yield from self._read(path)
            except NotText as error:
                if named:
                    raise
                self.notes.append(f"Skipped: {error}")
            except (EOFError, BadGzipFile, zlib.error, UnicodeError) as error:
                raise _damaged(path, error) from None

    def _read(self, path: Path) -> Iterator[Document]:
        kind = Path(path.name.lower().removesuffix(".gz")).suffix
        with open_text(path, self.notes) as file:
            if kind in (".jsonl", ".ndjson"):
                yield from map(_clean, records.from_json_lines(file, path, self.column))
            elif kind in (".csv", ".tsv"):
                yield from map(_clean, records.from_table(file, path, self.column, "," if kind == ".csv" else "\t"))
            else:
                yield _pieces(file, path)


def _pieces(file: Any, path: Path) -> Document:
    try:
        while piece := file.read(_PIECE):
            yield piece
    except (EOFError, BadGzipFile, zlib.error, UnicodeError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> CircuitsError:
    return CircuitsError(f"{path} is damaged or cut short ({error}). Copy it again, or remove it.")
