"""Files as text, whichever way they were saved."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO

from tl_circuits.core.errors import CircuitsError

_BLOCK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_FALLBACK = "tl_circuits.windows-1252"


class NotText(CircuitsError):
    """A file that a folder may hold but a corpus cannot."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in stray), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path, "rb") if compressed else path.open("rb")  # type: ignore[return-value]


def _encoding(path: Path) -> tuple[str, str | None]:
    """The file's encoding, and a note if that was a guess."""
    with _open_bytes(path) as file:
        head = file.read(8192)
        for mark, name in _MARKS:
            if head.startswith(mark):
                return name, None
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
            name = "utf-16-be" if even > odd else "utf-16-le"
            if not _CONTROL.search(head.decode(name, "ignore").encode()):
                return name, None
        if head.startswith(_SIGNATURES) or head.count(0) > 2 or len(_CONTROL.findall(head)) > max(2, len(head) / 50):
            raise NotText(f"{path} is binary, not text.")
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        total = foreign = stray = 0
        while True:
            text = decoder.decode(head, final=not head)
            total += len(text)
            if not text.isascii():
                foreign += len(text) - len(text.encode("ascii", "ignore"))
                stray += len(_STRAY_BYTE.findall(text))
            if not head:
                break
            head = file.read(_BLOCK)
    if not stray:
        return "utf-8", None
    if stray > max(0.3 * total, 10):
        raise NotText(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if 2 * stray > foreign:
        return "cp1252", f"{path} is not UTF-8, and was read as Windows-1252."
    return "utf-8", f"{path} has {stray} bytes that are not UTF-8, which were read as Windows-1252."


def open_text(path: Path, notes: list[str]) -> IO[str]:
    """Decompressed, decoded, and with every kind of line end as a newline."""
    encoding, note = _encoding(path)
    if note:
        notes.append(note)
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else _FALLBACK
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding, errors=errors)
