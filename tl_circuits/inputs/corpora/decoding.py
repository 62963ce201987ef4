"""Files as text, whichever way they were saved."""

import codecs
import io
import re
from pathlib import Path
from typing import IO

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.compression import open_bytes
from tl_circuits.inputs.corpora.notes import Notes, shown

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


def _declared_or_wide(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, or else UTF-16 if every other byte tends to be zero."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(head) / 4 and min(even_zeros, odd_zeros) <= len(head) / 100:
        name = "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
        if not _CONTROL.search(head.decode(name, "ignore").encode()):
            return name
    return None


def _is_binary(head: bytes) -> bool:
    n_controls = len(_CONTROL.findall(head))
    return head.startswith(_SIGNATURES) or head.count(0) > 2 or n_controls > max(2, len(head) / 50)


def _count_as_utf8(head: bytes, rest: IO[bytes]) -> tuple[int, int, int]:
    """How many characters there are, how many are not ASCII, and how many of those are stray bytes, not UTF-8."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    total = not_ascii = stray = 0
    block = head
    while True:
        text = decoder.decode(block, final=not block)
        total += len(text)
        if not text.isascii():
            not_ascii += len(text) - len(text.encode("ascii", "ignore"))
            stray += len(_STRAY_BYTE.findall(text))
        if not block:
            return total, not_ascii, stray
        block = rest.read(_BLOCK)


def encoding_of(path: Path, notes: Notes) -> str:
    """The file's encoding, with a warning if that was a guess."""
    with open_bytes(path) as file:
        head = file.read(8192)
        if name := _declared_or_wide(head):
            return name
        if _is_binary(head):
            raise NotText(f"{shown(path)} is binary, not text.")
        total, not_ascii, stray = _count_as_utf8(head, file)
    if not stray:
        return "utf-8"
    if stray > max(0.3 * total, 10):
        raise NotText(f"{shown(path)} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if 2 * stray > not_ascii:
        notes.warn(f"{path} is not UTF-8, and was read as Windows-1252.")
        return "cp1252"
    notes.warn(f"{path} has {stray} bytes that are not UTF-8, which were read as Windows-1252.")
    return "utf-8"


def open_text(path: Path, encoding: str) -> IO[str]:
    """Decompressed, decoded, and with every kind of line end as a newline."""
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else _FALLBACK
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors)
