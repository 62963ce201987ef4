"""The numbers of an explanation as results, so that they print, plot and save like any other."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from tl_circuits.inputs.task import Task
from tl_circuits.results.display import Display
from tl_circuits.results.tables import Table, columns_of


class _Kind(NamedTuple):
    title: str
    names: tuple[str, ...]  # The columns that say which row is which.
    value: str = "effect"
    unit: str | None = None  # By default, the task's measure.


_EDGE = ("source", "position", "target", "kind")
_KINDS = {
    "predictions": _Kind("The next token", ("token",), "probability", "probability"),
    "answer": _Kind("The answer, token by token", ("place", "token"), "probability", "probability"),
    "tokens": _Kind("Effect of each token", ("position", "token")),
    "moves": _Kind("The largest moves between positions", ("head",)),
    "nodes": _Kind("Effect of each node", ("node",)),
    "patched": _Kind("Patching the largest nodes", ("node",)),
    "patched_direct": _Kind("Patching the largest nodes into the logits", ("node",)),
    "edges": _Kind("Effect of each edge", ("source", "target", "kind")),
    "diagram": _Kind("The diagram's edges", _EDGE),
    "places": _Kind("The diagram's nodes", ("node", "position")),
    "writers": _Kind("The largest edges into each drawn node", _EDGE),
    "neurons": _Kind("The largest neurons of each drawn MLP", ("neuron",)),
    "sources": _Kind("What each drawn head takes from each token", ("head", "position")),
    "heads": _Kind("Each drawn head's main source", ("head",)),
    "ov_eigenvalues": _Kind("OV positivity of each drawn head", ("head",), "positivity", "positivity"),
    "token_effects": _Kind("OV rows", ("head", "out"), "ov", "unscaled logit"),
    "feeders": _Kind("The heads that feed each drawn head", ("head", "feeder", "kind")),
}


def _as_table(task: Task, frame: pd.DataFrame, kind: _Kind) -> Table:
    label, unit = " ".join(f"{{{name}}}" for name in kind.names), kind.unit or task.measure.name
    return Table(
        title=kind.title,
        tensor=columns_of(frame, kind.value, task.view.empty),
        rows=frame.reset_index(drop=True),
        display=Display(kind.value, unit, label=label, of=" and ".join(kind.names), signed=True),
        conventions={} if kind.unit else {"measure": unit, "pairs": len(task)},
    )


def as_results(task: Task, frames: Mapping[str, pd.DataFrame]) -> dict[str, Table]:
    return {name: _as_table(task, frames[name], kind) for name, kind in _KINDS.items() if name in frames}
