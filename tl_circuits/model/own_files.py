"""Which files in a folder are ours. A name is no proof, since users have a `config.json` too: the contents are."""

import json
from collections.abc import Iterable
from pathlib import Path

import safetensors

from tl_circuits.core.atomic import PARTIAL
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.locking import LOCK
from tl_circuits.model.replacing import CONFIG, read_config

FORMAT = "tl_circuits"
WEIGHTS, TOKENIZER, COUNTS = "weights.safetensors", "tokenizer.json", "counts.safetensors"
MODEL_FILES = (WEIGHTS, TOKENIZER, COUNTS, CONFIG)  # The config vouches for the rest, so it is removed last.
SIGNATURE = {"written_by": FORMAT}  # In the weights' metadata, for when the config is damaged.

CHECKPOINT_FOLDER = "checkpoint"
JOB, STATE = "job.json", "state.safetensors"


def _opens_with(path: Path, mark: bytes) -> bool:
    """Whether it is near the start of a JSON file, which outlasts most damage."""
    try:
        with path.open("rb") as file:
            return mark in file.read(256)
    except OSError:
        return False


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "np") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def model_files(folder: Path) -> list[Path]:
    """The files of the model that `save` wrote in this folder, if it wrote one."""
    try:
        config = json.loads(read_config(folder))
    except (OSError, ValueError, RecursionError):
        config = None
    if isinstance(config, dict):
        listed = config.get("sha256")
        is_ours = config.get("format") == FORMAT
        names = [CONFIG, WEIGHTS, *listed] if isinstance(listed, dict) else list(MODEL_FILES)
    else:
        is_ours = _opens_with(folder / CONFIG, b'"format": "tl_circuits"') or _metadata(folder / WEIGHTS) == SIGNATURE
        names = list(MODEL_FILES)
    if not is_ours:
        return []
    return [folder / name for name in MODEL_FILES if name in names and (folder / name).is_file()]


def run_files(checkpoint: Path) -> list[Path]:
    """The files that the trainer wrote, if this is a run's checkpoint folder."""
    if checkpoint.name != CHECKPOINT_FOLDER:
        return []
    job, state = checkpoint / JOB, checkpoint / STATE
    files = [job] if _opens_with(job, b'{"format_version": ') else []
    if _metadata(state).keys() == {"format_version", "record", "sha256"}:
        files.append(state)
    return files


def contents(folder: Path) -> list[Path]:
    """What a folder holds, less what a killed save leaves and what an empty disk comes with."""
    if not folder.is_dir():
        return []
    return [path for path in folder.iterdir() if not path.name.endswith((LOCK, PARTIAL, "lost+found"))]


def check_folder(folder: Path) -> None:
    if folder.is_file():
        raise CircuitsError(f"{folder} exists and is a file. Name a folder.")


def check_replaceable(paths: Iterable[Path], ours: list[Path]) -> None:
    for path in paths:
        if (path.exists() or path.is_symlink()) and path not in ours:
            raise CircuitsError(
                f"{path} is in the way, and does not look like a file that tl_circuits wrote, so it won't be "
                "replaced. Move it, or choose another folder."
            )
