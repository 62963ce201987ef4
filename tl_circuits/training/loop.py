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

from tl_circuits.core.corpus import Corpus, divide, fingerprint
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import start_token
from tl_circuits.host.parameters import architecture_of, set_weights, weights_of
from tl_circuits.host.provenance import Provenance, provenance, set_provenance
from tl_circuits.host.storage import save
from tl_circuits.host.view import View
from tl_circuits.training.checkpoint import Checkpoint
from tl_circuits.training.folder import snapshot_folder
from tl_circuits.training.limits import check_measuring, naming_lack_of_memory
from tl_circuits.training.measures import measure
from tl_circuits.training.network import Network
from tl_circuits.training.optimiser import Optimiser
from tl_circuits.training.processes import Processes, deferred_interrupt
from tl_circuits.training.recipe import Recipe

Callback = Callable[[Any, dict[str, float]], object]

_HELD_OUT_TOKENS = 2**14


@dataclass
class Outputs:
    folder: Path | None
    measure_every: int
    checkpoint_every: int
    snapshots: bool
    callback: Callback | None
    history: list[dict[str, float]] = field(default_factory=list)


class TrainingRun:
    def __init__(self, model: Any, corpus: Corpus, recipe: Recipe, outputs: Outputs, bfloat16: bool) -> None:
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
        check_measuring(architecture, self.held_out.shape[1], self.device)
        counts, known = self.text.counts(architecture.d_vocab), provenance(model)
        self.counts, self.earlier = counts if known.counts is None else counts + known.counts, known.training
        commonest = counts.argsort(descending=True, stable=True)[: int((counts > 0).sum())].numpy()
        self.pool = commonest[commonest != self.start]
        if not len(self.pool):
            raise CircuitsError("The corpus holds nothing but the start token. Check its tokenizer.")
        weights = {name: weight.to(self.device) for name, weight in weights_of(model, architecture).items()}
        self.network = Network(architecture, weights, bfloat16=bfloat16)
        self.optimiser = Optimiser(self.network)
        self.identity = asdict(architecture) | asdict(recipe) | {"corpus": fingerprint(corpus)}
        self.step, self.losses = 0, list[float]()

    def _loss(self, module: Module, processes: Processes) -> Tensor:
        """This step's loss on this process's rows, with its gradients left in the network."""
        pool = self.pool[: self.recipe.pool_size(self.step + self.earlier.get("steps_done", 0))]
        rows = self.recipe.rows(self.step, self.text, self.n_ctx, self.start, pool)
        self.network.zero_grad()
        loss: Tensor = module(torch.from_numpy(rows[processes.rank :: processes.count]).to(self.device))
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

    def publish(self) -> None:
        """Put the weights into the user's model."""
        weights, earlier = self.network.weights(), self.earlier
        dtype = getattr(torch, self.network.architecture.dtype)
        self._check_finite(all(bool(weight.to(dtype).isfinite().all()) for weight in weights.values()))
        set_weights(self.model, weights)
        repeated = sum(map(self.recipe.repeated_rows, range(self.step))) * self.n_ctx
        training = asdict(self.recipe) | {
            "curriculum": repeated > 0 or earlier.get("curriculum", False),
            "steps_done": self.step,
            "tokens": self.step * self.recipe.batch_size * self.n_ctx + earlier.get("tokens", 0),
            "repeated_tokens": repeated + earlier.get("repeated_tokens", 0),
            **({"earlier": earlier} if earlier else {}),
        }
        set_provenance(self.model, Provenance(None, self.counts, self.tokenizer, training))

    def record(self) -> dict[str, float]:
        self.publish()
        tokens = self.step * self.recipe.batch_size * self.n_ctx
        row = {"step": self.step, "tokens": tokens, "loss": float(np.mean(self.losses)) if self.losses else math.nan}
        row |= measure(self.model, self.held_out)
        self.outputs.history.append(row)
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
                    shown = {"held-out loss": row["held_out_loss"], "induction": row["induction"]}
                    bar.set_postfix({k: f"{v:.2f}" for k, v in shown.items() if math.isfinite(v)}, refresh=False)
                if processes.leads and (last or stop or self.step % outputs.checkpoint_every == 0):
                    self.checkpoint()
                if stop:
                    self.publish()
                    raise KeyboardInterrupt
        self.publish()
