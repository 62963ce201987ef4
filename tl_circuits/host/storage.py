"""The saved format: a folder of JSON and safetensors. docs/saved-format.md describes it."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tl_circuits.core.architecture import Architecture
from tl_circuits.core.atomic import staged_folder, write_file
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.host.build import build
from tl_circuits.host.parameters import architecture_of, weights_of
from tl_circuits.host.provenance import Provenance, provenance, set_provenance
from tl_circuits.host.tokenizer import assemble, describe, tokenizer_of

FORMAT = "tl_circuits"
FORMAT_VERSION = 1
CONFIG, WEIGHTS, TOKENIZER, COUNTS = ("config.json", "weights.safetensors", "tokenizer.json", "counts.safetensors")
FILES = (CONFIG, WEIGHTS, TOKENIZER, COUNTS)


def check_vacant(folder: Path, overwrite: bool, remedy: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise CircuitsError(f"{folder} exists and is a file. Name a folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise CircuitsError(f"{folder} already exists and is not empty. {remedy}")


def save(model: Any, folder: str | Path, *, overwrite: bool = False) -> Path:
    """Write an attention-only model, its tokenizer and its token counts to a folder that any host opens.

    The folder appears whole or not at all. One that is not empty needs `overwrite=True`, which replaces
    the model's files and keeps any others.
    """
    folder = Path(folder).expanduser()
    architecture = architecture_of(model, "save")
    check_vacant(folder, overwrite, "Choose another folder, or pass overwrite=True.")
    known, tokenizer = provenance(model), tokenizer_of(model)
    files = {WEIGHTS: safetensors.torch.save({n: w.cpu() for n, w in weights_of(model, architecture).items()})}
    roles: dict[str, str] = {}
    if tokenizer is not None:
        definition, roles = describe(tokenizer)
        files[TOKENIZER] = definition.encode()
    if known.counts is not None:
        files[COUNTS] = safetensors.torch.save({"counts": known.counts.cpu()})
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": asdict(architecture),
        "special_tokens": roles,
        "training": known.training,
        "sha256": {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()},
    }
    files[CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
    with staged_folder(folder) as staged:
        for name in FILES:
            (staged / name).unlink(missing_ok=True)
        for name, contents in files.items():
            write_file(staged / name, contents)
    return folder


def check_version(version: Any, supported: int, what: Path) -> None:
    if not is_integer(version) or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > supported:
        raise CircuitsError(
            f"{what} is in a newer format (version {version}) than this tl_circuits reads (up to {supported}). "
            "Upgrade tl_circuits."
        )


def open_saved(folder: Path, device: torch.device) -> Any:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        check_version(config["format_version"], FORMAT_VERSION, folder)
        names = [WEIGHTS, *(name for name in (TOKENIZER, COUNTS) if name in config["sha256"])]
        files = {name: (folder / name).read_bytes() for name in names}
        for name, contents in files.items():
            if hashlib.sha256(contents).hexdigest() != config["sha256"][name]:
                raise ValueError(f"{name} does not match its checksum")
        weights = safetensors.torch.load(files[WEIGHTS])
        try:
            architecture = Architecture(**config["architecture"])
        except CircuitsError as error:
            raise ValueError(error) from None
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        if architecture.n_layers > len(weights) or shapes != architecture.shapes():
            raise ValueError(f"{WEIGHTS} does not have the shapes that {CONFIG} describes")
        tokenizer = assemble(files[TOKENIZER].decode(), config["special_tokens"]) if TOKENIZER in files else None
        counts = safetensors.torch.load(files[COUNTS])["counts"] if COUNTS in files else None
        known = Provenance(folder.resolve().name, counts, training=dict(config["training"]))
    except CircuitsError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        reason = {
            FileNotFoundError: f"{Path(getattr(error, 'filename', '')).name} is missing",
            KeyError: f"{CONFIG} lacks {error}",
            json.JSONDecodeError: f"{CONFIG} is not valid JSON",
        }.get(type(error), str(error).rstrip("."))
        raise CircuitsError(
            f"{folder} is damaged or is not a saved model: {reason}. Copy it or save it again."
        ) from error
    model = build(architecture, weights, tokenizer, device)
    set_provenance(model, known)
    return model
