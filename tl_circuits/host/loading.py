"""Models by name."""

import warnings
from pathlib import Path
from typing import Any

import torch

from tl_circuits.core.devices import choose_device
from tl_circuits.core.errors import CircuitsError
from tl_circuits.host import library
from tl_circuits.host.storage import CONFIG, WEIGHTS, open_saved
from tl_circuits.host.tokenizer import BUNDLED

BUNDLED_NAMES = ("mini-0l", "mini-1l", "mini-2l")
CHECKPOINT_FOLDER = "checkpoint"


def load(name: str | Path, *, device: str | torch.device | None = None) -> Any:
    """`"mini-0l"`, `"mini-1l"`, `"mini-2l"`, a saved folder, or any name that TransformerLens loads.

    The model goes to `device`, by default a CUDA GPU if there is one.
    """
    if not isinstance(name, str | Path):
        raise CircuitsError(f"load takes a model's name or folder; got {type(name).__name__}.")
    chosen, path = choose_device(device), Path(name).expanduser()
    if name in BUNDLED_NAMES:
        return open_saved(BUNDLED / name, chosen)
    if path.is_dir() and not _is_hugging_face_folder(path):
        if (path / CHECKPOINT_FOLDER).is_dir() and not (path / CONFIG).exists():
            raise CircuitsError(f"{path} holds an unfinished run. Finish it: tl-circuits train -o {path} --resume")
        return open_saved(path, chosen)
    advice = f"Give one of {', '.join(BUNDLED_NAMES)}, a saved folder, or a name that TransformerLens loads."
    is_local = isinstance(name, Path) or path.is_absolute() or str(name).startswith((".", "~", "mini-"))
    if path.is_file() or (is_local and not path.is_dir()):
        raise CircuitsError(f"There is no model or folder named {str(name)!r}. {advice}")
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*HookedTransformer.*deprecated")
            return _pretrained(str(name), chosen)
    except Exception as error:  # The Hub's client alone has a dozen kinds.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise CircuitsError(f"TransformerLens cannot load {str(name)!r}: {reason} {advice}") from error


def _is_hugging_face_folder(folder: Path) -> bool:
    config = folder / CONFIG
    return not (folder / WEIGHTS).exists() and config.is_file() and b'"model_type"' in config.read_bytes()


def _pretrained(name: str, device: torch.device) -> Any:
    if hooked_transformer := library.hooked_transformer():
        try:
            return hooked_transformer.from_pretrained(name, device=str(device))
        except ValueError:  # A name outside its list.
            if not library.bridge():
                raise
    return library.bridge().boot_transformers(name, device=device)
