"""Which files in a folder are ours. A name is no proof, since users have a `config.json` too: the contents are."""

import json
from collections.abc import Iterable
from pathlib import Path

from tl_circuits.core.atomic import PARTIAL, leftovers, read_current
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.locking import LOCK

FORMAT = "tl_circuits"
CONFIG, WEIGHTS, TOKENIZER, COUNTS = ("config.json", "weights.safetensors", "tokenizer.json", "counts.safetensors")
MODEL_FILES = (WEIGHTS, TOKENIZER, COUNTS, CONFIG)  # The config vouches for the rest, so it is removed last.
SIGNATURE = {"written_by": FORMAT}  # In the weights' metadata, for when the config is damaged.

CHECKPOINT_FOLDER = "checkpoint"
JOB, STATE = "job.json", "state.safetensors"


def _opens_with(path: Path, *marks: bytes) -> bool:
    """Whether one of these is near the start of the file, which outlasts most damage."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError:
        return False
    return any(mark in head for mark in marks)


def model_files(folder: Path) -> list[Path]:
    """The files of the model that `save` wrote in this folder, if it wrote one."""
    try:
        config = json.loads(read_current(folder, CONFIG))
    except (OSError, ValueError, RecursionError):
        config = None
    if isinstance(config, dict):
        listed = config.get("sha256")
        is_ours = config.get("format") == FORMAT
        names = [CONFIG, WEIGHTS, *listed] if isinstance(listed, dict) else list(MODEL_FILES)
    else:
        signature = json.dumps(SIGNATURE, separators=(",", ":")).encode()
        is_ours = _opens_with(folder / CONFIG, b'"format": "tl_circuits"') or _opens_with(folder / WEIGHTS, signature)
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
    # The metadata's three keys come in any order.
    marks = (b'{"__metadata__":{"%s":' % key for key in (b"format_version", b"record", b"sha256"))
    if _opens_with(state, *marks):
        files.append(state)
    return files + leftovers(job) + leftovers(state)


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
