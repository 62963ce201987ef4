"""The induction circuit, `[a][b] ... [a] -> [b]`, found and then tested.

A previous-token head writes `a` at the position of `b`. A later head's keys read that (K-composition), its
QK term matches like tokens, and its OV circuit copies.
"""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.activations.head_scores import head_scores
from tl_circuits.activations.measures import Loss
from tl_circuits.activations.probes import copies, repeated_tokens, run_or_probe
from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Reader
from tl_circuits.core.heads import Head, HeadLike
from tl_circuits.core.vocabulary import Token
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.runs import Run
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.interventions.ablation import edges_between
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.replacements import Replacement, sites_of
from tl_circuits.interventions.sweeper import Case, Sweeper
from tl_circuits.results.findings import InductionCircuit, PositivityPlane
from tl_circuits.results.tables import Table, columns_of
from tl_circuits.weights.composition import composition
from tl_circuits.weights.eigenvalues import ov_eigenvalues, qk_eigenvalues
from tl_circuits.weights.omissions import OF_OV, OF_QK, left_out

_SUPPRESSES = -0.5  # OV positivity under which a head that attends like an induction head undoes its work.
_RIVAL = 0.75  # A second feeder must come this near to the first, in K-composition times previous-token score.
_COLUMNS = [
    *("head", "role", "induction", "previous_token", "fed_by", "k_composition", "k_rank"),
    *("qk_positivity", "ov_positivity", "loss", "loss_without_Q", "loss_without_K", "loss_without_V"),
]


@dataclass(frozen=True)
class _Case:
    """Mean ablation of some heads, or of one kind of edge from them into others."""

    heads: tuple[Head, ...] = ()
    targets: tuple[Head, ...] = ()
    kind: str = ""


def _second_copy_losses(run: Run, cases: list[_Case]) -> dict[_Case, tuple[float, float]]:
    view, cases = run.view, list(dict.fromkeys(cases))

    def changes(case: _Case) -> list[Change]:
        if not case.kind:
            return [Change(case.heads)] if case.heads else []
        readers = [Reader(head, case.kind) for head in case.targets]
        return edges_between(view.wiring, list(case.heads), readers, freeze_scale=True)

    measure = Loss(view, run.batch, copies(run.batch.tokens)[1])
    sweeper = Sweeper(measure, Replacement.mean(run, sites_of(view.heads.all())))
    swept = sweeper.sweep([Case(changes(case)) for case in cases], "Testing the circuit")
    return dict(zip(cases, zip(swept.values.tolist(), swept.value_errors.tolist(), strict=True), strict=True))


def _controls(view: View, circuit: list[Head], like: list[Head], seed: int) -> list[Head]:
    """As many heads as `like`, from the same layers while those last."""
    heads = view.heads.all()
    free = [
        heads[i] for i in torch.randperm(len(heads), generator=generator(seed), device=CPU) if heads[i] not in circuit
    ]
    chosen = []
    for head in like:
        if match := next((other for other in free if other.layer == head.layer), None):
            free.remove(match)
            chosen.append(match)
    return sorted(chosen or free[: len(like)])


def _ablation_table(view: View, rows: list[tuple[str, float, float]]) -> Table:
    frame = pd.DataFrame(rows, columns=["removed", "loss", "standard_error"])
    return Table(
        title="Second-copy loss after mean ablation",
        tensor=columns_of(frame, "loss", view.unembedding.b),
        conventions={"mean over": "the repeated tokens"},
        _frame=frame,
        _value="loss",
        _unit="loss (nats)",
        _label="{removed}",
        _of="removed",
        _in_order=True,
    )


def _result(view: View, rows: list[dict[str, Any]], scores: Tensor, **fields: Any) -> InductionCircuit:
    empty: dict[str, Any] = {name: [] for name in ("heads", "previous_token_heads", "suppressors", "control_heads")}
    empty["ablations"] = _ablation_table(view, [])
    fields["notes"] = view.vocabulary.start_notes + fields["notes"]
    return InductionCircuit(
        title="Induction circuit",
        tensor=scores,
        **(empty | fields),
        _frame=pd.DataFrame(rows, columns=_COLUMNS),
        _value="induction",
        _unit="attention",
        _label="{head}",
        _of="head",
        _in_order=True,
    )


@analysis
def induction_circuit(
    model: Any, *, threshold: float = 0.3, start_token: Token | None = None, seed: int = 0, cache: Any = None
) -> InductionCircuit:
    """Find the induction heads and the previous-token heads that feed them, with the evidence.

    A head counts if it scores `threshold` or more on repeats of two different lengths, so a head with a
    fixed offset does not pass; `tensor` is the lower score. Heads that attend so but lower the token are
    `suppressors`. `loss` is on the second copy with the head mean-ablated, and `loss_without_K` with only
    the K edges from its feeders cut. `cache` may hold the run of `repeated_tokens(model, seed=seed)`,
    and `start_token` is as there.
    """
    if not 0 < threshold <= 1:
        raise CircuitsError(f"threshold must be above 0 and at most 1; got {threshold!r}.")
    view = read(model, *EVERY_PART).starting_with(start_token)
    conventions = {"threshold": threshold, "seed": seed}

    def nothing(reason: str, scores: Tensor) -> InductionCircuit:
        return _result(view, [], scores, reason=reason, notes=(reason,), conventions=conventions)

    if view.heads.n_layers == 0:
        return nothing("This model has no attention layers.", view.unembedding.b.new_zeros(0, view.heads.n_heads))
    run = run_or_probe(view, None, cache, seed=seed)
    length = run.batch.length // 2
    if length < 3:
        raise CircuitsError(f"induction_circuit needs a context of 7 tokens or more, and this model has {view.n_ctx}.")
    shorter = repeated_tokens(
        model, length=min(length - 1, round(0.6 * length)), start_token=start_token, seed=seed + 1
    )
    scores = head_scores(model, "induction", run.batch.tokens, cache=cache).tensor
    scores = scores.minimum(head_scores(model, "induction", shorter).tensor)
    induction = scores.cpu()
    if view.heads.n_layers == 1:
        best = f"(the best induction score is {induction.max():.2f})"
        return nothing(f"With one layer, no head can read a previous-token head {best}.", scores)
    found = sorted((h for h in view.heads.all() if h.layer and induction[h] >= threshold), key=lambda h: -induction[h])
    if not found:
        return nothing(
            f"No head after layer 0 has an induction score of {threshold}: the best is {induction[1:].max():.2f}.",
            scores,
        )

    previous = head_scores(model, "previous_token", run.batch.tokens, cache=cache).tensor.cpu()
    view.need_square("Telling induction heads from suppressors", "head_scores finds the heads that attend so.")
    copying, keys = (ov_eigenvalues(model).positivity.tensor.cpu(), composition(model, "K", seed=seed).tensor.cpu())
    suppressors = [head for head in found if copying[head] < _SUPPRESSES]
    if not (heads := [head for head in found if head not in suppressors]):
        reason = f"{suppressors} attend like induction heads, but lower the token that they find."
        return _result(
            view, [], scores, suppressors=suppressors, reason=reason, notes=(reason,), conventions=conventions
        )

    looks_back = [head for head in view.heads.all() if previous[head] >= threshold]

    def feeders_of(head: Head) -> tuple[Head, ...]:
        strength = {
            other: float(keys[other][head] * previous[other]) for other in looks_back if other.layer < head.layer
        }
        floor = max(0.0, _RIVAL * max(strength.values(), default=0))
        return tuple(sorted((h for h in strength if strength[h] > floor), key=lambda h: -strength[h]))

    feeders = {head: feeders_of(head) for head in found}
    fed = [feeder for head in heads for feeder in feeders[head]]
    sources = sorted(dict.fromkeys(fed), key=lambda head: -fed.count(head))
    controls = _controls(view, found + sources, heads, seed)
    matching = {
        via: qk_eigenvalues(model, key_via=via).positivity.tensor.cpu() for via in {f[0] for f in feeders.values() if f}
    }

    roles = {"induction": heads, "previous token": sources, "suppressor": suppressors, "control": controls}
    groups = {"nothing": _Case()} | {
        f"{r} heads": _Case(tuple(roles[r])) for r in roles if roles[r] and r != "suppressor"
    }
    if sources:
        readers = tuple(head for head in heads if feeders[head])
        groups |= {f"{kind} edges": _Case(tuple(sources), readers, kind) for kind in "QKV"}
    own = {head: {"loss": _Case((head,))} for members in roles.values() for head in members}
    for head in heads:
        own[head] |= {f"loss_without_{kind}": _Case(feeders[head], (head,), kind) for kind in "QKV" if feeders[head]}
    losses = _second_copy_losses(run, [*groups.values(), *(case for cases in own.values() for case in cases.values())])

    def evidence(head: Head, role: str) -> dict[str, Any]:
        row = {"induction": induction[head], "previous_token": previous[head], "ov_positivity": copying[head]}
        if feeding := feeders.get(head):
            reads = keys[:, :, head.layer, head.head]
            row |= {"k_composition": reads[feeding[0]], "qk_positivity": matching[feeding[0]][head]}
            row["k_rank"] = (reads > reads[feeding[0]]).sum() + 1
        names = {"head": str(head), "role": role, "fed_by": ", ".join(map(str, feeding or ()))}
        return names | {k: v.item() for k, v in row.items()} | {k: losses[case][0] for k, case in own[head].items()}

    return _result(
        view,
        [evidence(head, role) for role, members in roles.items() for head in members],
        scores,
        heads=heads,
        previous_token_heads=sources,
        suppressors=suppressors,
        control_heads=controls,
        ablations=_ablation_table(view, [(name, *losses[case]) for name, case in groups.items()]),
        conventions=conventions | {"embedding": Embedding(view).label(*range(view.heads.n_layers))},
        notes=(
            *left_out(view, *OF_QK, *OF_OV),
            f"With nothing removed, the second-copy loss is {losses[_Case()][0]:.3f}.",
        ),
    )


@analysis
def positivity_plane(
    model: Any, key_via: HeadLike | None = None, *, start_token: Token | None = None, embedding: str = "auto"
) -> PositivityPlane:
    """Each later head's QK positivity, with keys through `key_via`, against its OV positivity.

    By default `key_via` is the head with the highest previous-token score, outside the last layer, on
    `repeated_tokens` with this `start_token`.
    """
    view = read(model, *EVERY_PART)
    view.heads.need_layers(2, "positivity_plane")
    view.need_square("positivity_plane", "qk_eigenvalues gives the QK side alone.")
    notes: tuple[str, ...] = ()
    if key_via is None:
        scores = head_scores(model, "previous_token", start_token=start_token)
        key_via, notes = divmod(int(scores.tensor[:-1].argmax()), view.heads.n_heads), scores.notes
    via = view.heads.one(key_via)
    qk, ov = (qk_eigenvalues(model, key_via=via, embedding=embedding), ov_eigenvalues(model, embedding=embedding))
    frame = qk.positivity.df.merge(ov.positivity.df, on=["layer", "head"])
    frame.columns = ["layer", "head", "qk_positivity", "ov_positivity"]
    return PositivityPlane(
        title=f"QK and OV positivity, with keys through {via}",
        tensor=columns_of(frame, ["qk_positivity", "ov_positivity"], view.unembedding.b),
        conventions=qk.conventions,
        notes=tuple(dict.fromkeys(notes + qk.notes + ov.notes)),
        _frame=frame.assign(corner=frame[["qk_positivity", "ov_positivity"]].min(axis=1)),
        _value="corner",
        _unit="positivity",
        _label="{head}",
        _of="head",
    )
