"""One writer at a time in a folder. The operating system holds the lock, and lets go when its process dies."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tl_circuits.core.atomic import check_writable
from tl_circuits.core.errors import CircuitsError

LOCK = ".tl_circuits-lock"

_holders: dict[Path, tuple[int, int]] = {}


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def holds(lock: Path) -> bool:
    return _holders.get(lock.resolve()) == _this_thread()


@contextmanager
def locked(lock: Path, busy: str, wait: float = 0) -> Iterator[None]:
    """Refuses with `busy` after `wait` seconds. Folders that were made for the lock go again if they stay empty."""
    check_writable(lock.parent)
    lock = lock.resolve()
    made = [folder for folder in lock.parents if not folder.exists()]
    lock.parent.mkdir(parents=True, exist_ok=True)
    file_lock = FileLock(lock, timeout=wait)
    try:
        file_lock.acquire()
    except Timeout:
        raise CircuitsError(busy) from None
    _holders[lock] = _this_thread()
    try:
        yield
    finally:
        del _holders[lock]
        with suppress(OSError):  # Windows refuses while it is open, and filelock removes it there.
            lock.unlink()
        file_lock.release()
        for folder in made:
            with suppress(OSError):
                folder.rmdir()
