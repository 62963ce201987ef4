"""Writes that leave either the old contents or the new, never a part of either."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}-{secrets.token_hex(4)}")


def write_file(path: Path, contents: bytes) -> None:
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        path.write_bytes(contents)  # A pipe or a device must not be replaced.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _beside(path, "partial")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """A twin of `folder` that takes its place once the block succeeds.

    The twin's files may be links to the originals, so change them with `write_file` only.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    staged, old = _beside(folder, "partial"), _beside(folder, "previous")
    here = Path.cwd()
    try:
        if folder.exists():
            shutil.copytree(folder, staged, symlinks=True, copy_function=_link_or_copy)
        else:
            staged.mkdir()
        yield staged
        if folder.exists():
            folder.rename(old)
        try:
            staged.rename(folder)
        except BaseException:
            if old.exists():
                old.rename(folder)
            raise
        if here.is_relative_to(folder):
            os.chdir(here)  # The working directory went with the old folder.
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
