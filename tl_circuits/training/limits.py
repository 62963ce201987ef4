"""What a run needs in memory and on disk, so that one that can't fit is refused before it starts."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.memory import check_fits, is_shortage
from tl_circuits.model.architecture import Architecture
from tl_circuits.training.folder import RunFolder

_SMALLER_STEP = "Lower batch_size (--batch-size) or n_ctx."

_BYTES_AN_ID = 48  # Every process draws the whole batch, through several arrays of places.
_STATE_COPIES = 3  # A weight, and AdamW's two averages of its gradient.
_WORKING_COPIES = 6  # That state, a gradient, and two more while a step is taken.
_PATTERN_COPIES = 4  # TransformerLens holds scores, masked scores and patterns at once.


def _itemsize(shape: Architecture) -> int:
    return 8 if shape.dtype == "float64" else 4


def _step_bytes(shape: Architecture, rows: int, bfloat16: bool) -> int:
    """The activations that a step keeps for its backward pass, and their gradients. The factors are measured."""
    width = shape.n_heads * shape.d_head
    per_layer = 3 * shape.d_model + 4 * width
    if shape.rotary:
        per_layer += 4 * width
    if (shape.normalization_type or "").startswith("RMS"):
        per_layer += 4 * shape.d_model
    per_token = shape.n_layers * per_layer + 4 * shape.d_model + (3 * width if shape.n_layers else 0)
    itemsize = 3 if bfloat16 else _itemsize(shape)  # Norms and the stream stay in float32.
    return rows * shape.n_ctx * per_token * itemsize


def check_memory(
    shape: Architecture, device: torch.device, *, batch_size: int, n_processes: int, bfloat16: bool, checkpoints: bool
) -> None:
    weights = shape.n_weights * _itemsize(shape)
    working = _WORKING_COPIES * weights
    what, remedy = f"Training {shape.n_weights:,} weights", "Train a smaller model."
    check_fits(what, working, device, remedy)
    if checkpoints:  # Writing one copies the state twice.
        check_fits(what, 2 * _STATE_COPIES * weights + (working if device == CPU else 0), CPU, remedy)
    what = f"A training step of {batch_size:,} rows of {shape.n_ctx:,} tokens"
    check_fits(what, working + _step_bytes(shape, batch_size // n_processes, bfloat16), device, _SMALLER_STEP)
    check_fits(what, batch_size * shape.n_ctx * _BYTES_AN_ID, CPU, _SMALLER_STEP)


def check_measuring(shape: Architecture, length: int, device: torch.device) -> None:
    """A step never forms attention patterns, but measuring the model in TransformerLens does."""
    if shape.n_layers:
        patterns = _PATTERN_COPIES * shape.n_heads * length**2 * _itemsize(shape)
        check_fits(f"Measuring the model on {length:,} tokens", patterns, device, "Build it with a smaller n_ctx.")


@contextmanager
def naming_lack_of_memory(what: str) -> Iterator[None]:
    """For a run so near the limit that the estimate let it through."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_shortage(error):
            raise
        raise CircuitsError(f"{what} does not fit in memory. {_SMALLER_STEP}") from error


def check_disk(shape: Architecture, folder: RunFolder, n_snapshots: int) -> None:
    checkpoint = _STATE_COPIES * shape.n_weights * _itemsize(shape)
    # The old checkpoint stays until the new one is whole.
    needed = 2 * checkpoint + (1 + n_snapshots) * shape.n_bytes
    disk = shutil.disk_usage(folder.path)
    free = disk.free + sum(path.stat().st_size for path in folder.files())
    if disk.total and needed > free:  # Some network disks report no size at all.
        remedy = "Make room, or choose another folder."
        if n_snapshots:
            remedy = "Make room, or raise measure_every to take fewer snapshots."
        raise CircuitsError(
            f"The run needs about {needed / 1e6:,.0f} MB in {folder.path}, which has {free / 1e6:,.0f} MB free. "
            + remedy
        )
