"""Circuits from files: our own JSON, of any version, or MIB's. docs/saved-format.md describes them."""

import gzip
import json
import math
import os
import re
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, first_line
from tl_circuits.results.circuit import FORMAT_VERSION, Circuit, curve_of, ranking_of
from tl_circuits.results.effects import by_size
from tl_circuits.results.mib import ModelShape, read_mib

_NUMBERS = [field.name for field in fields(Circuit) if field.type is float]
_UNVERSIONED = "Its control is the faithfulness of random edges that need not be connected. evaluate has a fairer one."


def _table(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """JSON has null for NaN, and no columns for a table without rows."""
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns)
    numbers = [name for name in frame if name.endswith(("effect", "error", "score")) or name in _NUMBERS]
    return frame[[*columns, *frame.columns.drop(columns)]].astype(dict.fromkeys(numbers, float))


def _ours(contents: dict[str, Any], like: torch.Tensor) -> Circuit:
    version = contents.get("format_version", 0)
    if version > FORMAT_VERSION:
        raise CircuitsError(f"it has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it")
    if version == 0:  # It has only edges, and knows its model only by how many that has.
        is_held_out = contents["conventions"]["held-out pairs"] > 0
        contents = contents | {
            "parts": "edges",
            "n_edges": int(re.findall(r"[\d,]+", contents["title"])[-1].replace(",", "")),
            "is_good_enough": is_held_out and contents["faithfulness"] >= contents["conventions"]["asked"] - 1e-4,
            "notes": [*contents["notes"], _UNVERSIONED],
        }
    names = ["source", "target", "kind"] if contents["parts"] == "edges" else ["node"]
    curve, ranking, model = (contents.get(name) for name in ("curve", "ranking", "model"))
    return Circuit.of(
        _table(contents["rows"], names if contents["rows"] else [*names, "effect"]),
        {name: name for name in ("edges", "nodes", "neurons")}[contents["parts"]],
        like,
        title=str(contents["title"]),
        conventions=dict(contents["conventions"]),
        notes=tuple(contents["notes"]),
        model=model and ModelShape(**model),
        is_good_enough=bool(contents["is_good_enough"]),
        curve=curve and curve_of(_table(curve["rows"], []), like),
        ranking=ranking and ranking_of(_table(ranking["rows"], names), like),
        n_edges=contents["n_edges"],
        **{name: math.nan if contents.get(name) is None else float(contents[name]) for name in _NUMBERS},
    )


def _mibs(contents: dict[str, Any], like: torch.Tensor) -> Circuit:
    shape, edges = read_mib(contents)
    kept = edges[edges.pop("in_graph")].rename(columns={"score": "effect"})
    title = f"A circuit of {len(kept):,} of the {len(edges):,} edges, with MIB's scores"
    ranking = ranking_of(by_size(edges, "score"), like)
    return Circuit.of(kept, "edges", like, title=title, model=shape, is_good_enough=len(kept) > 0, ranking=ranking)


def load_circuit(path: str | os.PathLike[str]) -> Circuit:
    """Open a circuit's JSON, from `Circuit.save` or in the Mechanistic Interpretability Benchmark's format.

    Args:
        path: The file, which may be compressed, as `.json.gz`.

    Returns:
        A `Circuit`, for `evaluate` or `ablate_except`. From MIB's format it has the edges that are `in_graph`, and its
        `.ranking` has them all, by the size of their scores.

    Example:
        >>> import tempfile
        >>> import tl_circuits as tlc
        >>> graph = tlc.trace(tlc.load("mini-2l"), "a red tree, a red", target=" tree")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     circuit = tlc.load_circuit(graph.save(f"{folder}/graph.json", format="mib"))
        >>> len(circuit.edges) == len(graph.df)
        True
    """
    if not isinstance(path, str | os.PathLike):
        raise CircuitsError(f"load_circuit takes the path of a file; got {type(path).__name__}.")
    file, like = Path(path).expanduser(), torch.zeros(0, device=CPU)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise CircuitsError(f"Cannot read the circuit {file} ({error.strerror}). Check its path.") from None
    try:
        contents = json.loads(gzip.decompress(data) if file.suffix == ".gz" else data)
        return _mibs(contents, like) if "cfg" in contents else _ours(contents, like)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, OSError, EOFError, zlib.error) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
        raise CircuitsError(f"{file} is damaged, or is not a circuit in our JSON or MIB's: {reason}.") from None
