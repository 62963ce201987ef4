"""`train`: its options, its folder and its history."""

import math
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.core.corpus import Corpus, as_corpus
from tl_circuits.core.devices import has_fast_bfloat16
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.host.loading import CHECKPOINT_FOLDER
from tl_circuits.host.parameters import architecture_of
from tl_circuits.host.storage import check_vacant, save
from tl_circuits.host.view import View
from tl_circuits.results.findings import History
from tl_circuits.results.tables import columns_of
from tl_circuits.training.loop import Callback, Outputs, TrainingRun
from tl_circuits.training.processes import joined
from tl_circuits.training.recipe import DEFAULT_STEPS, Recipe

OCCUPIED = "Continue its run with resume (--resume), replace it with overwrite (--overwrite), or choose another."


def train(
    model: Any,
    corpus: Corpus | Tensor,
    *,
    steps: int = DEFAULT_STEPS,
    batch_size: int | None = None,
    learning_rate: float = 0.003,
    curriculum: bool = True,
    seed: int = 0,
    folder: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    measure_every: int = 100,
    checkpoint_every: int = 100,
    snapshots: bool = False,
    callback: Callback | None = None,
    bfloat16: bool | None = None,
) -> History:
    """Train an attention-only model in place, on its device, and return the history.

    A step takes `batch_size` rows of one context each, by default 16 or enough for 2,048 tokens.
    `curriculum` mixes in rows of repeated random tokens, which grow induction heads far sooner than text.
    Every `measure_every` steps the model is measured, `callback(model, row)` is called, and with
    `snapshots` the model is saved. `bfloat16` is by default used where the device is fast at it.

    With a `folder`, the run is checkpointed there and ends by saving the model there. The same call with
    `resume=True` continues it. Under torchrun the batch is divided among the processes.
    """
    view = View(model)
    architecture_of(model, "train")
    rows = max(16, 2048 // view.n_ctx) if batch_size is None else batch_size
    recipe = Recipe(steps, rows, learning_rate, curriculum and view.heads.n_layers > 0, seed)
    check_count("measure_every", measure_every)
    check_count("checkpoint_every", checkpoint_every)
    if folder is None and (resume or snapshots):
        raise CircuitsError("resume and snapshots need folder=, where the run is kept.")
    if resume and overwrite:
        raise CircuitsError("resume continues a run and overwrite discards it. Choose one.")
    path = None if folder is None else Path(folder).expanduser()
    if bfloat16 is None:
        bfloat16 = has_fast_bfloat16(view.device) and view.dtype != torch.float64
    outputs = Outputs(path, measure_every, checkpoint_every, snapshots, callback)
    run = TrainingRun(model, as_corpus(corpus, view.vocabulary), recipe, outputs, bfloat16)

    with joined(view.device) as processes:
        if rows % processes.count:
            raise CircuitsError(f"batch_size={rows} must be a multiple of the {processes.count} processes.")
        if path and resume and (path / CHECKPOINT_FOLDER).is_dir():
            run.resume(path)
        elif path and processes.leads:
            claim(path, overwrite)
        processes.wait()
        run.loop(processes)
        if path and processes.leads:
            save(model, path, overwrite=True)
        processes.wait()
    frame = pd.DataFrame(outputs.history or [{"step": steps, "held_out_loss": math.nan}])
    return History(
        title="Training",
        tensor=columns_of(frame, "held_out_loss", view.unembedding.b),
        conventions=asdict(recipe),
        _frame=frame,
        _value="step",
        _unit="steps",
        _label="{step}",
        _of="step",
    )


def claim(folder: Path, overwrite: bool) -> None:
    """Make `folder` ready for a new run. A model saved there stays until the new one replaces it."""
    check_vacant(folder, overwrite, OCCUPIED)
    for stale in (folder / CHECKPOINT_FOLDER, *folder.glob("snapshots/step-[0-9]*")):
        shutil.rmtree(stale, ignore_errors=True)
    (folder / CHECKPOINT_FOLDER).mkdir(parents=True)
