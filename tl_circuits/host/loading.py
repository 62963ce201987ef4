"""Models by name."""

import io
import shlex
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from tl_circuits.core.atomic import PENDING
from tl_circuits.core.devices import choose_device, choose_dtype
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.host import families, library
from tl_circuits.host.own_files import CHECKPOINT_FOLDER, CONFIG, JOB, WEIGHTS
from tl_circuits.host.storage import open_saved
from tl_circuits.host.tokenizer import BUNDLED

BUNDLED_NAMES = ("mini-0l", "mini-1l", "mini-2l")


def load(
    name: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | int | None = None,
) -> Any:
    """`"mini-0l"`, `"mini-1l"`, `"mini-2l"`, a saved folder, or any name that TransformerLens loads.

    The model goes to `device`, by default a CUDA GPU if there is one. `dtype`, such as `"bfloat16"`, is its
    precision: by default float32, or what it was saved in. `revision` is a branch, tag or commit on the
    Hugging Face Hub, such as Pythia's `"step1000"`, or the number of a published training step.
    """
    if not isinstance(name, str | Path):
        raise CircuitsError(f"load takes a model's name or folder; got {type(name).__name__}.")
    chosen, path = choose_device(device), Path(name).expanduser()
    precision = None if dtype is None else choose_dtype(dtype)
    _check_revision(revision, name, is_local=name in BUNDLED_NAMES or path.is_dir())
    if name in BUNDLED_NAMES:
        return _converted(open_saved(BUNDLED / name, chosen), precision)
    if path.is_dir() and not _is_hugging_face_folder(path):
        _check_finished(path)
        return _converted(open_saved(path, chosen), precision)
    advice = f"Give one of {', '.join(BUNDLED_NAMES)}, a saved folder, or a name that TransformerLens loads."
    is_local = isinstance(name, Path) or path.is_absolute() or str(name).startswith((".", "~", "mini-"))
    if path.is_file() or (is_local and not path.is_dir()):
        raise CircuitsError(f"There is no model or folder named {str(name)!r}. {advice}")
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*HookedTransformer.*deprecated")
            return _pretrained(str(name), chosen, precision or torch.float32, revision)
    except Exception as error:  # The Hub's client alone has a dozen kinds.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        if revision is not None:
            advice = f"Check that it has the revision {revision!r}."
        raise CircuitsError(f"TransformerLens cannot load {str(name)!r}: {reason} {advice}") from error


def names_many_steps(name: str, *, is_repeated: bool) -> bool:
    """Whether a name that is given for a training step means that step of a published model."""
    if name in BUNDLED_NAMES or Path(name).exists():
        return False
    if Path(name).is_absolute() or name.startswith((".", "~")):
        return False
    return is_repeated or "revision" in families.step_option(name, 0)


def _check_finished(folder: Path) -> None:
    checkpoint = folder / CHECKPOINT_FOLDER
    has_model = (folder / CONFIG).exists() or (folder / PENDING / CONFIG).exists()
    if has_model or not checkpoint.is_dir():
        return
    if (checkpoint / JOB).exists():
        remedy = f"Finish it: tl-circuits train -o {shlex.quote(str(folder))} --resume"
    else:
        remedy = "Finish it by calling train as before, with resume=True."
    raise CircuitsError(f"{folder} holds an unfinished run. {remedy}")


def _check_revision(revision: Any, name: str | Path, *, is_local: bool) -> None:
    if revision is None:
        return
    is_step = is_integer(revision) and revision >= 0
    if not (is_step or (isinstance(revision, str) and revision)):
        raise CircuitsError(f"revision is a branch, tag or commit, or the number of a step; got {revision!r}.")
    if is_local:  # Hugging Face would ignore the revision, and load what is there.
        raise CircuitsError(f"{name} is not on the Hub, so it has no revision {revision!r}. Leave revision out.")


def _converted(model: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return model
    with redirect_stdout(io.StringIO()):  # TransformerLens announces each conversion.
        return model.to(dtype)


def _is_hugging_face_folder(folder: Path) -> bool:
    config = folder / CONFIG
    return not (folder / WEIGHTS).exists() and config.is_file() and b'"model_type"' in config.read_bytes()


def _pretrained(name: str, device: torch.device, dtype: torch.dtype, revision: str | int | None) -> Any:
    options: dict[str, Any] = {"dtype": dtype}
    if isinstance(revision, str):
        options["revision"] = revision
    elif revision is not None:
        options |= families.step_option(name, int(revision))
    if hooked_transformer := library.hooked_transformer():
        # Folding the norms in half precision would round every weight a second time.
        is_half = dtype.itemsize < 4
        loader = hooked_transformer.from_pretrained_no_processing if is_half else hooked_transformer.from_pretrained
        try:
            return loader(name, device=str(device), **options)
        except ValueError:  # A name outside its list.
            if not library.bridge():
                raise
    return library.bridge().boot_transformers(name, device=device, **options)
