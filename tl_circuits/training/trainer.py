"""`train`: its options, its folder and its history."""

import math
import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tl_circuits.core.arithmetic import without_autocast
from tl_circuits.core.corpus import Corpus
from tl_circuits.core.devices import has_fast_bfloat16
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.positions import Positions
from tl_circuits.core.vocabulary import Token
from tl_circuits.host.parameters import architecture_of
from tl_circuits.host.storage import save
from tl_circuits.host.view import View
from tl_circuits.results.findings import History
from tl_circuits.results.tables import columns_of
from tl_circuits.training.folder import RunFolder
from tl_circuits.training.limits import check_disk, check_memory
from tl_circuits.training.loop import Callback, Outputs, TrainingRun
from tl_circuits.training.processes import joined
from tl_circuits.training.recipe import DEFAULT_STEPS, Recipe, default_batch_size
from tl_circuits.training.rows import Sampler, as_source, is_task
from tl_circuits.training.task import Task
from tl_circuits.training.text import Text


@without_autocast()
@torch.inference_mode(False)
def train(
    model: Any,
    corpus: Corpus | Tensor | np.ndarray | Sampler,
    *,
    loss_positions: Positions | None = None,
    start_token: Token | None = None,
    steps: int = DEFAULT_STEPS,
    batch_size: int | None = None,
    learning_rate: float = 0.003,
    curriculum: bool = True,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    measure_every: int = 100,
    checkpoint_every: int = 100,
    snapshots: bool = False,
    callback: Callback | None = None,
    bfloat16: bool | None = None,
) -> History:
    """Train an attention-only model in place, on its device, and return the history.

    `corpus` is text, as a `Corpus` or flat ids, or a task: ids [rows, seq], or `sample(batch_size, generator)`,
    which draws such rows with that `torch.Generator`. A task's `loss_positions` (indices, a slice or a mask) are
    those whose next-token prediction counts. `start_token` states a model's start token, as `attn_only`'s does.
    Frozen weights, and all biases, keep their values.

    A step takes `batch_size` rows, by default 16 or enough for 2,048 tokens. On text, `curriculum` mixes in
    rows of repeated random tokens, which grow induction heads far sooner than text alone does.
    Every `measure_every` steps the model is measured, `callback(model, row)` is called, and with
    `snapshots` the model is saved. `bfloat16` is by default used where the device is fast at it.

    With a `folder`, the run is checkpointed there and ends by saving the model there. The same call with
    `resume=True` continues it, and `overwrite=True` replaces an earlier run's files and no others.
    Under torchrun the batch is divided among the processes.

    >>> import tl_circuits as tlc
    >>> rows = torch.randint(10, (500, 3)).repeat(1, 2)  # Three digits, and the same again.
    >>> history = train(tlc.attn_only(1, d_vocab=10, n_ctx=6), rows, loss_positions=[2, 3, 4], steps=50)
    >>> accuracy = history.df["held_out_accuracy"]
    """
    view = View(model).starting_with(start_token)
    architecture = architecture_of(model, "train")
    source = as_source(corpus, view) if is_task(corpus) else None
    if source is None and loss_positions is not None:
        raise CircuitsError("loss_positions is for rows of ids, shaped [rows, seq]. Text counts at every position.")
    length = view.n_ctx if source is None else source.width - 1
    rows = default_batch_size(length, is_task=source is not None) if batch_size is None else batch_size
    recipe = Recipe(steps, rows, learning_rate, curriculum and source is None and view.heads.n_layers > 0, seed)
    check_count("measure_every", measure_every)
    check_count("checkpoint_every", checkpoint_every)
    if folder is None and (resume or snapshots):
        raise CircuitsError("resume and snapshots need folder=, where the run is kept.")
    if resume and overwrite:
        raise CircuitsError("resume continues a run and overwrite discards it. Choose one.")
    if not (callback is None or callable(callback)):
        raise CircuitsError(f"callback is a function of the model and a row; got {type(callback).__name__}.")
    if not isinstance(folder, str | os.PathLike | None):
        raise CircuitsError(f"folder is a path; got {type(folder).__name__}.")
    path = None if folder is None else Path(folder).expanduser()
    if bfloat16 is None:
        bfloat16 = has_fast_bfloat16(view.device) and view.dtype != torch.float64
    outputs = Outputs(path, measure_every, checkpoint_every, snapshots, callback)

    with joined(view.device) as processes, ExitStack() as stack:
        if rows % processes.count:
            raise CircuitsError(f"batch_size={rows} must be a multiple of the {processes.count} processes.")
        check_memory(
            replace(architecture, n_ctx=length),
            view.device,
            batch_size=recipe.batch_size,
            n_processes=processes.count,
            bfloat16=bfloat16,
            checkpoints=path is not None,
        )
        data = Text(corpus, view, recipe) if source is None else Task(source, loss_positions, view, recipe)
        run = TrainingRun(view, data, recipe, outputs, bfloat16)
        run.rehearse(processes)

        def claim(place: RunFolder) -> None:
            """Everything that can be refused is refused before an earlier run's files go."""
            stack.enter_context(place.held())
            continues = place.check_use(resume=resume, overwrite=overwrite)
            if continues:
                run.resume(place.path)
            place.check_outputs(has_tokenizer=run.tokenizer is not None, snapshots=snapshots)
            check_disk(architecture, place, 1 + math.ceil(recipe.steps / measure_every) if snapshots else 0)
            if not continues:
                place.start()

        if path is not None:
            # The command line passes a folder that it already holds.
            processes.led(lambda: claim(folder if isinstance(folder, RunFolder) else RunFolder(path)))
            if resume and not processes.leads:
                run.resume(path)
        processes.wait()
        run.loop(processes)
        if path is not None:
            processes.led(lambda: save(model, path, overwrite=True))
    frame = pd.DataFrame(outputs.history or [{"step": steps, "held_out_loss": math.nan}])
    return History(
        title="Training",
        tensor=columns_of(frame, "held_out_loss", view.unembedding.b),
        conventions=asdict(recipe),
        notes=data.notes,
        _frame=frame,
        _value="step",
        _unit="steps",
        _label="{step}",
        _of="step",
    )
