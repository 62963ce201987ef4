"""A run from the command line: its corpus, its model, and enough on disk to resume with no arguments."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from tl_circuits.core.atomic import write_file
from tl_circuits.core.devices import choose_device
from tl_circuits.core.errors import CircuitsError
from tl_circuits.host.build import attn_only, attn_only_config
from tl_circuits.host.loading import CHECKPOINT_FOLDER
from tl_circuits.host.storage import check_vacant, check_version
from tl_circuits.host.tokenizer import assemble, describe
from tl_circuits.results.findings import History
from tl_circuits.training.checkpoint import FORMAT_VERSION
from tl_circuits.training.processes import joined, own_device
from tl_circuits.training.reading import read_corpus
from tl_circuits.training.trainer import OCCUPIED, claim, train

_READING = ("tokenizer", "column", "vocab_size")
_MODEL = ("n_layers", "preset", "seed", "n_ctx", "d_model", "n_heads", "d_head")
_RECIPE = ("steps", "batch_size", "learning_rate", "curriculum", "seed")
_OUTPUTS = ("measure_every", "checkpoint_every", "snapshots", "bfloat16")


def _pick(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _stored(path: Path, given: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The options and the tokenizer that a run was started with."""
    try:
        job = json.loads(path.read_bytes())
        check_version(job["format_version"], FORMAT_VERSION, path)
        options, tokenizer = dict(job["options"]), assemble(*job["tokenizer"])
    except CircuitsError:
        raise
    except FileNotFoundError:
        raise CircuitsError(f"There is no run to resume in {path.parent.parent}. Leave --resume out.") from None
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise CircuitsError(f"{path} is damaged ({error}). Restore it, or start again with --overwrite.") from error
    # The corpus may have moved: the checkpoint checks its contents.
    for name in given.keys() & options.keys() - {"corpus", *_OUTPUTS}:
        if given[name] != options[name]:
            raise CircuitsError(
                f"This run was started with {name}={options[name]!r}, not {given[name]!r}. Leave that out."
            )
    return options | given, tokenizer


def run_job(folder: Path, given: dict[str, Any], device: str | None, resume: bool, overwrite: bool) -> History | None:
    """`given` holds only the options that the user set. Under torchrun, only the first process returns a history."""
    if resume and overwrite:
        raise CircuitsError("--resume continues a run and --overwrite discards it. Choose one.")
    if "corpus" in given:
        given["corpus"] = [os.path.abspath(path.expanduser()) for path in given["corpus"]]  # noqa: PTH100
    place, path = own_device(choose_device(device)), folder / CHECKPOINT_FOLDER / "job.json"

    def read(options: dict[str, Any]) -> Any:
        source = list(map(Path, options["corpus"])) if "corpus" in options else None
        return read_corpus(source, **_pick(options, *_READING))

    with joined(place) as processes:
        corpus, fresh = None, not resume and not folder.exists()
        if processes.leads and not resume:
            check_vacant(folder, overwrite, OCCUPIED)
            attn_only_config(**_pick(given, *_MODEL))
            corpus = read(given)
            claim(folder, overwrite)
            job = {"format_version": FORMAT_VERSION, "options": given, "tokenizer": describe(corpus.tokenizer)}
            write_file(path, json.dumps(job).encode())
        processes.wait()
        options, tokenizer = _stored(path, given)
        corpus = read(options | {"tokenizer": tokenizer}) if corpus is None else corpus
        model = attn_only(tokenizer=tokenizer, device=place, **_pick(options, *_MODEL))
        try:
            history = train(model, corpus, folder=folder, resume=True, **_pick(options, *_RECIPE, *_OUTPUTS))
        except CircuitsError:
            if fresh and processes.leads and [*folder.rglob("*")] == [path.parent, path]:
                shutil.rmtree(folder)  # Refused before it began, so it must not block the corrected command.
            raise
    return history if processes.leads else None
