"""A run's whole state in one file, replaced atomically. docs/saved-format.md describes it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tl_circuits.core.atomic import write_file
from tl_circuits.core.errors import CircuitsError, WriteError
from tl_circuits.model.own_files import CHECKPOINT_FOLDER, STATE
from tl_circuits.model.storage import check_version

FORMAT_VERSION = 1

# What differs, for the parts of a run that are recorded only as a hash.
_DIGESTS = {
    "corpus": "another corpus",
    "counted": "other loss_positions",
    "frozen_values": "other values in its frozen weights",
}


def _digest(tensors: dict[str, Tensor], record: str) -> str:
    digest = hashlib.sha256(record.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    run: dict[str, Any]  # Everything that must be the same for the run to continue.
    earlier: dict[str, Any]  # The record of the model's training before this run.
    step: int
    history: list[dict[str, Any]]
    losses: list[float]  # Since the last measurement.
    tensors: dict[str, Tensor]

    @staticmethod
    def path(folder: Path) -> Path:
        return folder / CHECKPOINT_FOLDER / STATE

    def write(self, folder: Path) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        record = json.dumps({name: value for name, value in vars(self).items() if name != "tensors"})
        metadata = {"format_version": str(FORMAT_VERSION), "record": record, "sha256": _digest(tensors, record)}
        try:
            write_file(self.path(folder), safetensors.torch.save(tensors, metadata))
        except WriteError as error:
            raise WriteError(f"{error} The last checkpoint is whole, so the run can be resumed.") from error

    @classmethod
    def _open(cls, folder: Path) -> "Checkpoint | None":
        if not (path := cls.path(folder)).exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
                check_version(int(metadata["format_version"]), FORMAT_VERSION, path)
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if _digest(tensors, metadata["record"]) != metadata["sha256"]:
                raise ValueError("it does not match its checksum")
            return cls(**json.loads(metadata["record"]), tensors=tensors)
        except CircuitsError:
            raise
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise CircuitsError(f"{path} is damaged ({error}). Restore it, or delete it to start again.") from error

    @classmethod
    def options_of(cls, folder: Path) -> dict[str, Any] | None:
        """What the run in this folder was started with, if there is one."""
        checkpoint = cls._open(folder)
        return None if checkpoint is None else checkpoint.run

    @classmethod
    def read(cls, folder: Path, run: dict[str, Any]) -> "Checkpoint | None":
        if (checkpoint := cls._open(folder)) is None:
            return None
        # An option that a checkpoint does not record was not in use.
        for name in (*checkpoint.run, *run):
            if run.get(name) != (value := checkpoint.run.get(name)):
                detail = _DIGESTS.get(name, f"{name}={value!r}, not {run.get(name)!r}")
                raise CircuitsError(f"The run in {folder} was started with {detail}. Resume it as it was started.")
        return checkpoint
