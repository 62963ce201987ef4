"""What a run needs in memory and on disk, so that one that can't fit is refused before it starts."""

import shutil

import torch

from tl_circuits.core.architecture import Architecture
from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import CircuitsError
from tl_circuits.training.folder import RunFolder

_STATE_COPIES = 3  # A weight, and AdamW's two averages of its gradient.
_WORKING_COPIES = 6  # That state, a gradient, and two more while a step is taken.
_PATTERN_COPIES = 4  # TransformerLens holds scores, masked scores and patterns at once.


def _itemsize(shape: Architecture) -> int:
    return 8 if shape.dtype == "float64" else 4


def step_bytes(shape: Architecture, rows: int, bfloat16: bool) -> int:
    """The activations that a step keeps for its backward pass, and their gradients."""
    width = shape.n_heads * shape.d_head
    kept = shape.n_layers * (3 * shape.d_model + 4 * width)
    passing = 5 * shape.d_model + (2 * width if shape.n_layers else 0)
    itemsize = 3 if bfloat16 else _itemsize(shape)  # Norms and the stream stay in float32.
    return rows * shape.n_ctx * (kept + passing) * itemsize


def check_memory(shape: Architecture, batch_size: int, n_processes: int, device: torch.device, bfloat16: bool) -> None:
    weights = shape.n_weights * _itemsize(shape)
    what = f"Training {shape.n_weights:,} weights"
    check_fits(what, _WORKING_COPIES * weights, device, "Train a smaller model.")
    if shape.n_layers:
        patterns = _PATTERN_COPIES * shape.n_heads * shape.n_ctx**2 * _itemsize(shape)
        what = f"Measuring the model on one context of {shape.n_ctx:,} tokens"
        check_fits(what, _WORKING_COPIES * weights + patterns, device, "Build it with a smaller n_ctx.")
    what = f"A training step of {batch_size:,} rows of {shape.n_ctx:,} tokens"
    step = step_bytes(shape, batch_size // n_processes, bfloat16)
    remedy = "Lower batch_size (--batch-size)."
    check_fits(what, _WORKING_COPIES * weights + step, device, remedy)
    check_fits(what, batch_size * shape.n_ctx * 48, CPU, remedy)  # Every process draws all the rows' ids.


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
