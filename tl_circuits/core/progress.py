"""Progress bars that appear only once work has proved long. TQDM_DISABLE=1 turns them off."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    return tqdm(items, desc=description, **{"delay": 2, "leave": False, "mininterval": 0.5, **options})
