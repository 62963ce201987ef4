"""The training loop."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tl_circuits.core.corpus import Corpus, as_corpus, divide, fingerprint
from tl_circuits.core.devices import has_fast_bfloat16
from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import start_token
from tl_circuits.host.loading import CHECKPOINT_FOLDER
from tl_circuits.host.parameters import architecture_of, set_weights, weights_of
from tl_circuits.host.provenance import Provenance, provenance, set_provenance
from tl_circuits.host.storage import check_vacant, save
from tl_circuits.host.view import View
from tl_circuits.results.findings import History
from tl_circuits.results.tables import columns_of
from tl_circuits.training.checkpoint import Checkpoint
from tl_circuits.training.measures import measure
from tl_circuits.training.network import Network
from tl_circuits.training.optimiser import Optimiser
from tl_circuits.training.processes import Processes, deferred_interrupt, joined
from tl_circuits.training.recipe import DEFAULT_STEPS, Recipe

Callback = Callable[[Any, dict[str, float]], object]

OCCUPIED = "Continue its run with resume (--resume), replace it with overwrite (--overwrite), or choose another."
_HELD_OUT_TOKENS = 2**14


@dataclass
class _Outputs:
    folder: Path | None
    measure_every: int
    checkpoint_every: int
    snapshots: bool
    callback: Callback | None
    history: list[dict[str, float]] = field(default_factory=list)


class _Run:
    def __init__(self, model: Any, corpus: Corpus, recipe: Recipe, outputs: _Outputs, bfloat16: bool) -> None:
        self.model, self.recipe, self.outputs = model, recipe, outputs
        view, architecture = View(model), architecture_of(model, "train")
        self.device, self.n_ctx = view.device, view.n_ctx
        self.tokenizer = corpus.tokenizer if view.vocabulary.tokenizer is None else view.vocabulary.tokenizer
        self.start = start_token(self.tokenizer)
        self.text, held_out = divide(corpus)
        if len(self.text) < self.n_ctx:
            raise CircuitsError(
                f"The corpus is too small: it has {len(self.text)} tokens to train on, and one context takes "
                f"{self.n_ctx}. Add text, or build the model with a smaller n_ctx."
            )
        self.held_out = held_out.rows(self.n_ctx, self.start, _HELD_OUT_TOKENS)
        self.counts, self.earlier = self.text.counts(architecture.d_vocab), provenance(model)
        commonest = self.counts.argsort(descending=True, stable=True)[: int((self.counts > 0).sum())].numpy()
        self.pool = commonest[commonest != self.start]
        if not len(self.pool):
            raise CircuitsError("The corpus holds nothing but the start token. Check its tokenizer.")
        weights = {name: weight.to(self.device) for name, weight in weights_of(model, architecture).items()}
        self.network = Network(architecture, weights, bfloat16=bfloat16)
        self.optimiser = Optimiser(self.network)
        self.identity = asdict(architecture) | asdict(recipe) | {"corpus": fingerprint(corpus)}
        self.step, self.losses = 0, list[float]()

    def resume(self, folder: Path) -> None:
        if checkpoint := Checkpoint.read(folder, self.identity):
            with torch.no_grad():
                for name, weight in self.network.trained.items():
                    weight.copy_(checkpoint.tensors[name])
            self.optimiser.restore(checkpoint.tensors)
            self.step, self.outputs.history, self.losses = (
                checkpoint.step,
                checkpoint.history,
                checkpoint.losses,
            )

    def _check_finite(self, finite: bool) -> None:
        if not finite:
            kept = (
                "The last good checkpoint is kept" if self.outputs.folder else "The model keeps its last good weights"
            )
            raise CircuitsError(
                f"The loss or the weights are no longer finite at step {self.step}. {kept}. Lower learning_rate."
            )

    def publish(self) -> None:
        """Put the weights into the user's model."""
        weights, earlier = self.network.weights(), self.earlier
        dtype = getattr(torch, self.network.architecture.dtype)
        self._check_finite(all(bool(weight.to(dtype).isfinite().all()) for weight in weights.values()))
        set_weights(self.model, weights)
        repeated = sum(map(self.recipe.repeated_rows, range(self.step))) * self.n_ctx
        training = asdict(self.recipe) | {
            "curriculum": repeated > 0 or earlier.training.get("curriculum", False),
            "steps_done": self.step,
            "tokens": self.step * self.recipe.batch_size * self.n_ctx + earlier.training.get("tokens", 0),
            "repeated_tokens": repeated + earlier.training.get("repeated_tokens", 0),
            **({"earlier": earlier.training} if earlier.training else {}),
        }
        counts = self.counts if earlier.counts is None else self.counts + earlier.counts
        set_provenance(self.model, Provenance(None, counts, self.tokenizer, training))

    def record(self) -> dict[str, float]:
        self.publish()
        tokens = self.step * self.recipe.batch_size * self.n_ctx
        row = {
            "step": self.step,
            "tokens": tokens,
            "loss": float(np.mean(self.losses)) if self.losses else math.nan,
        }
        row |= measure(self.model, self.held_out)
        self.outputs.history.append(row)
        self.losses = []
        if self.outputs.snapshots and self.outputs.folder:
            save(self.model, self.outputs.folder / "snapshots" / f"step-{self.step:06}", overwrite=True)
        if self.outputs.callback:
            self.outputs.callback(self.model, dict(row))
        return row

    def checkpoint(self) -> None:
        if self.outputs.folder:
            tensors: dict[str, Tensor] = {**self.network.trained, **self.optimiser.state()}
            self._check_finite(all(bool(tensor.isfinite().all()) for tensor in tensors.values()))
            Checkpoint(self.identity, self.step, self.outputs.history, self.losses, tensors).write(self.outputs.folder)

    def loop(self, processes: Processes) -> None:
        recipe, outputs, module = self.recipe, self.outputs, processes.wrap(self.network)
        if processes.leads and self.step == 0:
            self.record()
        options = {"total": recipe.steps, "initial": self.step, "leave": True} | (
            {} if processes.leads else {"disable": True}
        )
        with (
            deferred_interrupt() as interrupted,
            progress(None, "Training", **options) as bar,
            torch.enable_grad(),
        ):
            while self.step < recipe.steps:
                pool = self.pool if self.earlier.training else self.pool[: recipe.pool_size(self.step)]
                rows = recipe.rows(self.step, self.text, self.n_ctx, self.start, pool)
                self.network.zero_grad()
                loss = module(torch.from_numpy(rows[processes.rank :: processes.count]).to(self.device))
                loss.backward()
                mean_loss, stop = processes.mean(
                    torch.stack([loss.detach(), loss.new_full((), interrupted.is_set())])
                ).tolist()
                self._check_finite(math.isfinite(mean_loss))
                self.optimiser.step(recipe.rate(self.step))
                self.step += 1
                self.losses.append(mean_loss)
                bar.update()
                last = self.step == recipe.steps
                if processes.leads and (last or self.step % outputs.measure_every == 0):
                    row = self.record()
                    shown = {"held-out loss": row["held_out_loss"], "induction": row["induction"]}
                    bar.set_postfix({k: f"{v:.2f}" for k, v in shown.items() if math.isfinite(v)}, refresh=False)
                if processes.leads and (last or stop or self.step % outputs.checkpoint_every == 0):
                    self.checkpoint()
                if stop:
                    self.publish()
                    raise KeyboardInterrupt
        self.publish()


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
    outputs = _Outputs(path, measure_every, checkpoint_every, snapshots, callback)
    run = _Run(model, as_corpus(corpus, view.vocabulary), recipe, outputs, bfloat16)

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
