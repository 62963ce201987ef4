"""Writes that leave either the old contents or the new, never a part of either, even if the process is killed."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tl_circuits.core.errors import CircuitsError

PARTIAL = ".tl_circuits-partial"  # Files still being written, which nothing reads.
PENDING = ".tl_circuits-pending"  # Whole files that are on their way to their places.
_REMOVAL = ".remove"


def check_writable(folder: Path) -> None:
    """Try it, since permissions don't show a read-only disk. The folder need not exist yet, and is not made."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
        with tempfile.TemporaryFile(dir=nearest):
            pass
    except OSError as error:
        raise CircuitsError(f"Cannot write in {folder} ({error.strerror}). Choose another folder.") from None


def _write_to_disk(path: Path, contents: bytes) -> None:
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def _flush_names(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network disks can't, and don't need to.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, contents: bytes) -> None:
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        path.write_bytes(contents)  # A pipe or a device must not be replaced.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
    try:
        _write_to_disk(partial, contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def leftovers(path: Path) -> list[Path]:
    """What killed calls of `write_file(path)` left behind."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.partial-[0-9a-f]{{8}}")
    return [other for other in path.parent.glob(".*.partial-*") if pattern.fullmatch(other.name)]


def create_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """A new folder that appears with all its files at once. The caller holds a lock on its name."""
    staged = folder.with_name(f".{folder.name}{PARTIAL}")
    _stage(staged, files, folder)


def replace_files(folder: Path, files: Mapping[str, bytes], obsolete: Iterable[str]) -> None:
    """Change several files as one, for whoever reads them with `read_current`. The caller holds the folder's lock.

    No single step renames several files, but one renames the folder that they were written in. That is the
    moment when the new files count. They are then moved into their places, by this call or by the next.
    """
    removals = {name + _REMOVAL: b"" for name in obsolete}
    _stage(folder / PARTIAL, {**files, **removals}, folder / PENDING)
    finish_replacing(folder)


def _stage(staged: Path, files: Mapping[str, bytes], target: Path) -> None:
    shutil.rmtree(staged, ignore_errors=True)
    try:
        staged.mkdir()
        for name, contents in files.items():
            _write_to_disk(staged / name, contents)
        _flush_names(staged)
        staged.rename(target)
        _flush_names(target.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def finish_replacing(folder: Path) -> None:
    pending = folder / PENDING
    if not pending.is_dir():
        return
    for path in sorted(pending.iterdir()):
        if path.suffix == _REMOVAL:
            (folder / path.stem).unlink(missing_ok=True)
            path.unlink()
        else:
            path.replace(folder / path.name)
    _flush_names(folder)
    pending.rmdir()


def read_current(folder: Path, name: str) -> bytes:
    try:
        return (folder / PENDING / name).read_bytes()
    except FileNotFoundError:
        return (folder / name).read_bytes()
