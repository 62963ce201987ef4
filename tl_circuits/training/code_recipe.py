"""The `code` recipe: induction heads from text alone, on text that every user already has.

Source code repeats its own names, so looking back for them pays from the start. docs/model-card.md has the rest.
"""

import hashlib
from importlib.util import find_spec
from pathlib import Path

from tl_circuits.core.errors import CircuitsError

_OPTIONS: dict[str, object] = {
    "vocab_size": 1024,
    "n_heads": 4,
    "d_head": 64,
    "n_ctx": 256,
    "steps": 2500,
    "batch_size": 8,
    "learning_rate": 0.008,
    "curriculum": False,
    "single_pass": True,
    "measure_every": 250,
    "checkpoint_every": 250,
}

# At the higher rate, the previous-token head can settle in the last layer, where no head can read it.
_DEEP_LEARNING_RATE = 0.005

# All of them are installed with this package or with TransformerLens.
PACKAGES = ("torch", "sympy", "networkx", "numpy", "pandas", "datasets", "rich")

# Smaller files are mostly imports, and larger ones mostly tables.
_FEWEST_BYTES, _MOST_BYTES = 2_000, 60_000


def options(n_layers: int) -> dict[str, object]:
    """The recipe, as options of the `train` command."""
    if n_layers < 2:
        return dict(_OPTIONS)
    return _OPTIONS | {"learning_rate": _DEEP_LEARNING_RATE}


def _python_files(package: str) -> list[Path]:
    found = find_spec(package)
    if found is None or found.origin is None:
        raise CircuitsError(f"The code recipe reads {package}'s source, which is missing. Run: pip install {package}")
    return sorted(Path(found.origin).parent.rglob("*.py"))


def source_files() -> list[Path]:
    """The packages' Python files of middling size, with no file's text twice."""
    by_text: dict[bytes, Path] = {}
    for package in PACKAGES:
        for path in _python_files(package):
            if _FEWEST_BYTES <= path.stat().st_size <= _MOST_BYTES:
                by_text.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)
    return list(by_text.values())
