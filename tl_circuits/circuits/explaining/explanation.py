"""Every analysis that the page of one prediction shows, run once."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

from tl_circuits.circuits.explaining.edges import drawing_order, edge_frame, leading_edges, node_frame
from tl_circuits.circuits.explaining.heads import read_heads
from tl_circuits.circuits.explaining.one_run import Effects, OneRun
from tl_circuits.circuits.explaining.question import Prompt, Question, ask
from tl_circuits.circuits.explaining.tables import as_table
from tl_circuits.circuits.explaining.weights import feeders, token_effects
from tl_circuits.circuits.patching import patch
from tl_circuits.circuits.tracing.trace import trace
from tl_circuits.core.graph import EMBED, KINDS, LOGITS
from tl_circuits.core.vocabulary import Token
from tl_circuits.model.analysis import analysis
from tl_circuits.model.library import Model
from tl_circuits.model.support import EVERY_PART, read
from tl_circuits.model.view import View
from tl_circuits.results.base import Result
from tl_circuits.results.effects import Patching
from tl_circuits.results.scores import Composition
from tl_circuits.weights.composition import composition
from tl_circuits.weights.eigenvalues import ov_eigenvalues

_PREDICTIONS = 5
_PATCHED = 10


@dataclass(frozen=True)
class Explanation:
    """`value` is the measure, as `Question` defines it. `results` lacks those that don't apply to the model."""

    name: str
    tokens: list[str]
    corrupt_tokens: list[str] | None
    changed: list[int]  # The positions at which the corrupt prompt differs.
    target: str
    target_id: int
    versus: str | None
    value: float
    corrupt_value: float | None
    n_leading: int  # How many of the diagram's first edges are those of `leading_edges`.
    of_biases: float  # The part of this run's measure that no node writes.
    n_outputs: int
    has_mlps: bool
    caps_logits: bool
    results: dict[str, Result]
    refusals: dict[str, str]  # Why a part of the heads' panels is missing.
    notes: tuple[str, ...]

    @property
    def total(self) -> float:
        """What the diagram divides."""
        return self.value - (self.corrupt_value or 0.0)


def _predictions(question: Question) -> Result:
    """The likeliest tokens, and the two that are being compared wherever they come."""
    logits = question.logits.cpu()
    in_order = logits.argsort(descending=True, stable=True).tolist()
    listed = {*in_order[:_PREDICTIONS], question.target, question.versus}
    ranks, ids = zip(*((rank, id) for rank, id in enumerate(in_order, 1) if id in listed), strict=True)
    frame = pd.DataFrame({"rank": ranks, "token": question.view.outputs.texts(ids), "token_id": ids})
    frame["probability"] = logits.softmax(-1).numpy()[list(ids)]
    if question.corrupt_logits is not None:
        frame["corrupt_probability"] = question.corrupt_logits.softmax(-1).cpu().numpy()[list(ids)]
    return as_table(question.view, frame, "The next token", value="probability", unit="probability", names=["token"])


def _traced(question: Question) -> Effects:
    view = question.view
    assert question.corrupt is not None and question.corrupt_value is not None
    if view.heads.n_layers == 0:  # There is one edge, and only the last position's token reaches it.
        writers = question.logits.new_zeros(1, question.prompt.length)
        writers[0, -1] = question.value - question.corrupt_value
        return Effects(writers[:, -1], writers)
    graph = trace(view.model, question.prompt, question.corrupt, by_position=True, n_paths=0, **question.as_options())
    return Effects(graph.tensor.sum(1), graph.positions.tensor)


def _patched(question: Question, nodes: pd.DataFrame) -> dict[str, Patching]:
    """The largest nodes, patched as every reader sees them, and then as only the logits do."""
    assert question.corrupt is not None
    largest = nodes["node"][nodes["node"] != EMBED].head(_PATCHED).tolist()
    patch_largest = partial(patch, question.view.model, question.prompt, question.corrupt, nodes=largest)
    return {
        "patched": patch_largest(**question.as_options()),
        "patched_direct": patch_largest(**question.as_options(), into=LOGITS),
    }


def _with_verdicts(nodes: pd.DataFrame, patchings: dict[str, Patching]) -> pd.DataFrame:
    """A node is `confirmed` if patching it loses at least half of its traced effect.

    It is `made_up_for` if that fails, though that much is lost when only the logits see the patch.
    """
    losses = {name: nodes["node"].map(found.df.set_index("node")["effect"]) for name, found in patchings.items()}
    traced = nodes["effect"].where(nodes["effect"] != 0)
    is_confirmed = losses["patched"] / traced >= 0.5
    holds_directly = losses["patched_direct"] / traced >= 0.5
    return nodes.assign(**losses, confirmed=is_confirmed, made_up_for=holds_directly & ~is_confirmed)


def _panels(run: OneRun, edges: pd.DataFrame, nodes: pd.DataFrame, drawn: pd.DataFrame) -> dict[str, Result]:
    """For each head that the diagram can draw."""
    view, names = run.view, set(drawn["source"])
    chosen = [head for head in view.heads.all() if str(head) in names]
    if not chosen:
        return {}
    heads, sources, writers = read_heads(run, chosen, edges, nodes)
    outs = token_effects(view, heads)
    results: dict[str, Result] = {
        "heads": as_table(view, heads, "Each head's main source", value="attention", unit="attention", names=["head"]),
        "sources": as_table(view, sources, "What heads move", value="moved", unit="share", names=["head", "position"]),
        "writers": as_table(view, writers, "What steers heads", value="query", unit="score", names=["head", "writer"]),
        "token_effects": as_table(view, outs, "OV rows", value="ov", unit="unscaled logit", names=["head", "out"]),
    }
    if view.n_outputs == view.vocabulary.size:
        results["ov_eigenvalues"] = ov_eigenvalues(view.model)
    if chosen[-1].layer > 0:
        scores: dict[str, Composition] = {kind: composition(view.model, kind) for kind in KINDS}
        results |= {f"{kind.lower()}_composition": score for kind, score in scores.items()}
        fed, which = feeders(view, heads, edges, scores), ["head", "feeder", "kind"]
        results["feeders"] = as_table(view, fed, "The heads that feed each", value="effect", unit="logit", names=which)
    return results


def _refusals(view: View) -> dict[str, str]:
    if view.n_outputs == view.vocabulary.size:
        return {}
    sizes = f"{view.vocabulary.size:,} input tokens and {view.n_outputs:,} output tokens"
    return {"ov_eigenvalues": f"A copying score needs the same tokens in and out, and this model has {sizes}."}


def _notes(question: Question, results: dict[str, Result]) -> tuple[str, ...]:
    view, notes = question.view, list(question.notes)
    if view.unembedding.soft_cap is not None:
        notes.append("This model caps its logits. Effects within one run add up to what enters the cap.")
    if view.is_half:
        notes.append("The weights are in half precision, so effects add up only to within its rounding.")
    if view.positions == "rotary" and "q_composition" in results:
        notes.append("Composition scores take the query and the key to be at one position.")
    for name, about in (("ov_eigenvalues", "Copying and raised tokens"), ("q_composition", "Composition")):
        if name in results and results[name].notes:
            notes.append(f"{about}: {' '.join(results[name].notes)}")
    return tuple(notes)


def _circuit(question: Question, run: OneRun) -> tuple[dict[str, Result], int]:
    """The results behind the diagram and its panels, and how many of its edges lead."""
    view = question.view
    effects = run.effects() if question.corrupt is None else _traced(question)
    edges, nodes = edge_frame(view.wiring, effects), node_frame(view.wiring, effects)
    patchings = {}
    if question.corrupt is not None and view.heads.n_layers:
        patchings = _patched(question, nodes)
        nodes = _with_verdicts(nodes, patchings)
    leading = leading_edges(view.wiring, edges, question.value - (question.corrupt_value or 0.0))
    drawn, edge = drawing_order(view.wiring, edges, leading), ["source", "target", "kind"]
    results: dict[str, Result] = {
        "edges": as_table(view, edges, "Effect of each edge", value="effect", unit="logit", names=edge),
        "diagram": as_table(view, drawn, "The diagram's edges", value="effect", unit="logit", names=edge),
        "nodes": as_table(view, nodes, "Effect of each node", value="effect", unit="logit", names=["node"]),
    }
    return {**results, **patchings, **_panels(run, edges, nodes, drawn)}, len(leading)


@analysis
def explanation(
    model: Model, prompt: Prompt, corrupt: Prompt | None, target: Token | None, versus: Token | None
) -> Explanation:
    view = read(model, *EVERY_PART)
    question = ask(view, prompt, corrupt, target, versus)
    run = OneRun(question)
    results, n_leading = _circuit(question, run)

    ids = question.prompt.tokens[0]
    corrupt_ids = ids if question.corrupt is None else question.corrupt.tokens[0]
    return Explanation(
        name=view.name,
        tokens=view.vocabulary.texts(ids.tolist()),
        corrupt_tokens=None if question.corrupt is None else view.vocabulary.texts(corrupt_ids.tolist()),
        changed=torch.nonzero(ids != corrupt_ids)[:, 0].tolist(),
        target=view.outputs.text(question.target),
        target_id=question.target,
        versus=None if question.versus is None else view.outputs.text(question.versus),
        value=question.value,
        corrupt_value=question.corrupt_value,
        n_leading=n_leading,
        of_biases=float(run.of_biases),
        n_outputs=view.n_outputs,
        has_mlps=view.has_mlps,
        caps_logits=view.unembedding.soft_cap is not None,
        results={"predictions": _predictions(question), **results},
        refusals=_refusals(view),
        notes=_notes(question, results),
    )
