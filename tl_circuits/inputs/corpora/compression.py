"""A file's bytes, however they were compressed. The first bytes say how, since names often don't."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.notes import shown

_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")


def _open_zstd(path: Path) -> IO[bytes]:
    return io.BufferedReader(pa.CompressedInputStream(path.open("rb"), "zstd"))


_CODECS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # Parallel zstd opens with a frame to skip.
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
}


def _codec(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        head = file.read(10)
    for signature, codec in _CODECS.items():
        if re.match(signature, head):
            return codec
    return None


def inner_suffix(path: Path) -> str:
    """`.jsonl` for `part.JSONL.zst`."""
    name = Path(path.name.lower())
    if name.suffix in _SUFFIXES:
        name = Path(name.stem)
    return name.suffix


def open_bytes(path: Path) -> IO[bytes]:
    codec = _codec(path)
    return path.open("rb") if codec is None else codec(path)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The file itself, or a decompressed copy on disk, for formats that can't be read from front to back."""
    if _codec(path) is None:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "unpacked")
        with open_bytes(path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn each library's own kind of failure into one message that names the file."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno is not None:
            problem = f"cannot be read ({error.strerror}). Put that right, or leave it out."
        else:
            problem = f"is damaged or cut short ({shown(error)}). Copy it again, or remove it."
        raise CircuitsError(f"{shown(path)} {problem}") from None
