"""The training loop, with its measurements and checkpoints."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.host.parameters import architecture_of, set_weights, weights_of
from tl_circuits.host.provenance import Provenance, provenance, set_provenance
from tl_circuits.host.storage import save
from tl_circuits.host.view import View
from tl_circuits.training.checkpoint import Checkpoint
from tl_circuits.training.folder import snapshot_folder
from tl_circuits.training.limits import check_measuring, naming_lack_of_memory
from tl_circuits.training.measures import best_heads
from tl_circuits.training.network import Network
from tl_circuits.training.optimiser import Optimiser
from tl_circuits.training.processes import Processes, deferred_interrupt
from tl_circuits.training.recipe import Recipe
from tl_circuits.training.setup import frozen_weights, identity_of_frozen, refuse_edits
from tl_circuits.training.task import Task
from tl_circuits.training.text import Text

Callback = Callable[[Any, dict[str, float]], object]


@dataclass
class Outputs:
    folder: Path | None
    measure_every: int
    checkpoint_every: int
    snapshots: bool
    callback: Callback | None
    history: list[dict[str, Any]] = field(default_factory=list)


class TrainingRun:
    def __init__(self, view: View, data: Text | Task, recipe: Recipe, outputs: Outputs, bfloat16: bool) -> None:
        self.model, self.data, self.recipe, self.outputs = view.model, data, recipe, outputs
        self.device, self.tokenizer, self.start_token = view.device, data.tokenizer, view.vocabulary.stated_start
        architecture, known = architecture_of(self.model, "train"), provenance(self.model)
        check_measuring(architecture, min(data.held_out.shape[1], view.n_ctx), self.device)
        self.counts = data.counts if known.counts is None else data.counts + known.counts
        self.earlier = known.training
        weights = {name: weight.to(self.device) for name, weight in weights_of(self.model, architecture).items()}
        frozen = frozen_weights(self.model, architecture)
        refuse_edits(view, data.held_out[:2, : data.length])
        self.network = Network(architecture, weights, frozen=frozen, bfloat16=bfloat16)
        if not self.network.trained:
            raise CircuitsError(
                "There is nothing to train: every weight is frozen, and train leaves biases as they are. "
                "Call requires_grad_(True) on the weights that should learn."
            )
        self.optimiser = Optimiser(self.network)
        self.identity = asdict(architecture) | asdict(recipe) | data.identity | {"start_token": self.start_token}
        self.identity |= identity_of_frozen(weights, frozen)
        self.step, self.losses = 0, list[float]()

    def _loss(self, module: Module, processes: Processes) -> Tensor:
        """This step's loss on this process's rows, with its gradients left in the network."""
        rows, counted = self.data.batch(self.step, self.earlier.get("steps_done", 0))
        own = slice(processes.rank, None, processes.count)
        self.network.zero_grad()
        if counted is None:
            loss: Tensor = module(rows[own].to(self.device))
        else:
            # Processes are averaged, so one that has more of the counted predictions must weigh more.
            weight = processes.count * int(counted[own].sum()) / int(counted.sum())
            loss = weight * module(rows[own].to(self.device), counted[own].to(self.device))
        loss.backward()
        return loss

    def rehearse(self, processes: Processes) -> None:
        """Try a step without learning from it, so that a run which can't take one replaces nothing."""
        with torch.enable_grad(), naming_lack_of_memory(f"A training step of {self.recipe.batch_size:,} rows"):
            self._loss(self.network, processes)
        self.network.zero_grad()

    def resume(self, folder: Path) -> None:
        if checkpoint := Checkpoint.read(folder, self.identity):
            with torch.no_grad():
                for name, weight in self.network.trained.items():
                    weight.copy_(checkpoint.tensors[name])
            self.optimiser.restore(checkpoint.tensors)
            self.step, self.outputs.history, self.losses = checkpoint.step, checkpoint.history, checkpoint.losses
            # The model may be the one that was interrupted, which knows of this very run.
            self.counts, self.earlier = checkpoint.tensors["counts"], checkpoint.earlier

    def _check_finite(self, finite: bool) -> None:
        if not finite:
            kept = (
                "The last good checkpoint is kept" if self.outputs.folder else "The model keeps its last good weights"
            )
            raise CircuitsError(
                f"The loss or the weights are no longer finite at step {self.step}. {kept}. Lower learning_rate."
            )

    @property
    def _n_tokens(self) -> int:
        return self.step * self.recipe.batch_size * self.data.length

    def publish(self) -> None:
        """Put the weights into the user's model."""
        weights, earlier = self.network.weights(), self.earlier
        dtype = getattr(torch, self.network.architecture.dtype)
        self._check_finite(all(bool(weight.to(dtype).isfinite().all()) for weight in weights.values()))
        set_weights(self.model, weights)
        repeated = sum(map(self.recipe.repeated_rows, range(self.step))) * self.data.length
        training = asdict(self.recipe) | {
            "curriculum": repeated > 0 or earlier.get("curriculum", False),
            "steps_done": self.step,
            "tokens": self._n_tokens + earlier.get("tokens", 0),
            "repeated_tokens": repeated + earlier.get("repeated_tokens", 0),
            **self.data.record,
            **({"earlier": earlier} if earlier else {}),
        }
        set_provenance(self.model, Provenance(None, self.counts, self.tokenizer, training, self.start_token))

    def record(self) -> dict[str, float]:
        self.publish()
        loss = float(np.mean(self.losses)) if self.losses else math.nan
        scores, names = best_heads(self.model)
        row = {"step": self.step, "tokens": self._n_tokens, "loss": loss} | self.data.measure(self.model, scores)
        self.outputs.history.append(row | names)
        self.losses = []
        if self.outputs.snapshots and self.outputs.folder:
            save(self.model, snapshot_folder(self.outputs.folder, self.step), overwrite=True)
        if self.outputs.callback:
            self.outputs.callback(self.model, dict(row))
        return row

    def checkpoint(self) -> None:
        if self.outputs.folder:
            tensors: dict[str, Tensor] = {**self.network.trained, **self.optimiser.state(), "counts": self.counts}
            self._check_finite(all(bool(tensor.isfinite().all()) for tensor in tensors.values()))
            state = Checkpoint(self.identity, self.earlier, self.step, self.outputs.history, self.losses, tensors)
            state.write(self.outputs.folder)

    def loop(self, processes: Processes) -> None:
        recipe, outputs, module = self.recipe, self.outputs, processes.wrap(self.network)
        if processes.leads and self.step == 0:
            self.record()
        quiet = {} if processes.leads else {"disable": True}
        with (
            deferred_interrupt() as interrupted,
            progress(None, "Training", total=recipe.steps, initial=self.step, leave=True, **quiet) as bar,
            torch.enable_grad(),
        ):
            while self.step < recipe.steps:
                loss = self._loss(module, processes)
                shared = torch.stack([loss.detach(), loss.new_full((), interrupted.is_set())])
                mean_loss, stop = processes.mean(shared).tolist()
                self._check_finite(math.isfinite(mean_loss))
                self.optimiser.step(recipe.rate(self.step))
                self.step += 1
                self.losses.append(mean_loss)
                bar.update()
                last = self.step == recipe.steps
                if processes.leads and (last or self.step % outputs.measure_every == 0):
                    row = self.record()
                    watched = "held_out_accuracy" if "held_out_accuracy" in row else "induction"
                    shown = {"held-out loss": row["held_out_loss"], watched.removeprefix("held_out_"): row[watched]}
                    bar.set_postfix({k: f"{v:.2f}" for k, v in shown.items() if math.isfinite(v)}, refresh=False)
                if processes.leads and (last or stop or self.step % outputs.checkpoint_every == 0):
                    self.checkpoint()
                if stop:
                    self.publish()
                    raise KeyboardInterrupt
        self.publish()
