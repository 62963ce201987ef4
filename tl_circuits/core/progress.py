"""Progress bars that appear only once work has proved long, and only in a terminal or a notebook.

TQDM_DISABLE=1 turns them off there too.
"""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

_NOTEBOOKS = ("ipykernel", "google.colab", "marimo")


def _is_watched(stream: Any) -> bool:
    """In a log file or a pipe, a bar can't redraw itself, and leaves a line for every step."""
    if type(stream).__module__.startswith(_NOTEBOOKS):
        return True
    return hasattr(stream, "isatty") and bool(stream.isatty())


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """`options` are tqdm's. `disable=True` hides the bar anywhere; `disable=False` does not bring it into a log."""
    is_hidden = options.pop("disable", False) or not _is_watched(options.get("file", sys.stderr))
    if is_hidden:  # Otherwise it is left unset, for TQDM_DISABLE to decide.
        options["disable"] = True
    return tqdm(items, desc=description, **{"delay": 2, "leave": False, "mininterval": 0.5, **options})
