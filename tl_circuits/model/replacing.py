"""Replacing a saved model's files as one. The config has the others' checksums, so writing it is what counts.

New files wait in a hidden folder, and so do old ones that have no successor. The config that counts says which of
those belong to the model. Whoever changes a folder holds its lock.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tl_circuits.core.atomic import PARTIAL, flush_names, write_file

CONFIG = "config.json"
PENDING = ".tl_circuits-pending"


def checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def read_config(folder: Path) -> bytes:
    try:
        return (folder / PENDING / CONFIG).read_bytes()
    except FileNotFoundError:
        return (folder / CONFIG).read_bytes()


def read_checked(folder: Path, name: str, expected: str) -> bytes:
    """The file with this checksum, whether it is waiting or in its place."""
    with suppress(FileNotFoundError):
        if checksum(contents := (folder / PENDING / name).read_bytes()) == expected:
            return contents
    if checksum(contents := (folder / name).read_bytes()) != expected:
        raise ValueError(f"{name} does not match its checksum")
    return contents


def create_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """A new folder is written beside its place, so that it appears whole or not at all."""
    staged = folder.with_name(f".{folder.name}{PARTIAL}")
    shutil.rmtree(staged, ignore_errors=True)
    try:
        for name, contents in files.items():
            write_file(staged / name, contents)
        staged.replace(folder)
        flush_names(folder.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def replace_files(folder: Path, files: Mapping[str, bytes], obsolete: Iterable[Path]) -> None:
    pending = folder / PENDING
    pending.mkdir()
    try:
        for path in obsolete:
            path.replace(pending / path.name)
        for name in sorted(files, key=lambda name: name == CONFIG):
            write_file(pending / name, files[name], mode_of=folder / name)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Finish a save that wrote its config, or undo one that did not."""
    shutil.rmtree(folder / PARTIAL, ignore_errors=True)
    pending = folder / PENDING
    if not pending.is_dir():
        return
    if (pending / CONFIG).exists():
        (pending / CONFIG).replace(folder / CONFIG)
    checksums = {}
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # With no whole config, there is no model.
        checksums = dict(json.loads(read_config(folder))["sha256"])
    for path in sorted(pending.iterdir()):
        if path.name in checksums and checksum(path.read_bytes()) == checksums[path.name]:
            path.replace(folder / path.name)
        elif path.suffix == ".remove":  # Folders stored half moved may mark a file with no successor like this.
            (folder / path.stem).unlink(missing_ok=True)
    flush_names(folder)
    shutil.rmtree(pending)
