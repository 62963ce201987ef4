"""A small set of edges that keeps a behaviour, chosen on some pairs and tested on the others.

    faithfulness = (kept - corrupt) / (clean - corrupt)

`kept` is the measure when every other edge carries its corrupt value. `trace` ranks the edges, and real patching
decides how many are needed.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.activations.measures import Answer, Metric, UsersMetric, chosen_measure
from tl_circuits.activations.pairs import read_pairs
from tl_circuits.core.batch import Batch
from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Edge, Mlp
from tl_circuits.core.heads import Head
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.interventions.ablation import ablate_except, all_but
from tl_circuits.interventions.replacements import Replacement
from tl_circuits.interventions.sweeper import Case, Sweeper
from tl_circuits.paths.trace import read_for_trace, traced
from tl_circuits.results.graphs import Circuit, Curve, with_plain_kinds
from tl_circuits.results.tables import columns_of
from tl_circuits.studies.circuit_ranking import Indices, Ranking

_FEWEST_PAIRS = 4  # Two to choose on and two to test on, so that each half has a standard error.
_MARGIN = 2  # Standard errors by which the choosing pairs must pass, so that other pairs are likely to.
_FIRST_SIZE, _CLOSE_ENOUGH = 8, 1.05


class _Share(NamedTuple):
    value: float
    error: float


class _Pairs:
    """Some of the pairs, and the faithfulness of sets of edges on them."""

    def __init__(self, measure: Answer | UsersMetric, corrupt: Batch, rows: Int[Tensor, " n"]) -> None:
        self.measure, self.corrupt = measure.for_rows(rows), corrupt[rows]
        self.clean_values = Sweeper(self.measure, Replacement()).by_row([])[0]
        self.corrupt_values = Sweeper(self.measure, Replacement(), inputs=self.corrupt).by_row([])[0]
        self.gap = float((self.clean_values - self.corrupt_values).mean())
        if not abs(self.gap) > 1e-5 * float(self.clean_values.abs().mean()):
            raise CircuitsError(
                f"The {measure.unit} is the same on clean and corrupt, so there is no behaviour for a circuit to "
                "keep. Corrupt the part of the prompts that the answer depends on."
            )

    def _share(self, kept: Float[Tensor, " row"]) -> _Share:
        """A ratio of two means, with its error to first order."""
        gained, gaps = kept - self.corrupt_values, self.clean_values - self.corrupt_values
        share = float(gained.mean()) / self.gap
        if len(kept) < 2 or not self.measure.has_errors:
            return _Share(share, np.nan)
        return _Share(share, float((gained - share * gaps).std()) / abs(self.gap) / len(kept) ** 0.5)

    def shares(self, circuits: list[list[Edge]]) -> list[_Share]:
        cases = [Case(all_but(self.measure.view.wiring, edges)) for edges in circuits]
        return [self._share(values) for values in Sweeper(self.measure, self.corrupt).by_row(cases)[1:]]

    def share_in_the_model(self, edges: list[Edge]) -> _Share:
        """The same through `ablate_except` and the model's own forward pass, as a user would check it."""
        measure, view = self.measure, self.measure.view
        kept = torch.empty_like(self.clean_values)
        for rows in measure.pieces(view.n_outputs + 8 * view.heads.n_layers * view.d_model):
            with ablate_except(view.model, edges, reference=self.corrupt[rows]):
                logits = view.run(measure.batch.tokens[rows])
            kept[rows] = measure(logits[:, measure.first_scored(rows) :], view.take, rows)[:, 0].to(kept)
        return self._share(kept)


@dataclass(frozen=True)
class _Trial:
    kept: Indices
    share: _Share


def _search(ranking: Ranking, pairs: _Pairs, wanted: float) -> tuple[_Trial, list[_Trial]]:
    """Double the number of edges until there are enough, then halve the gap. Gives the best, and the doublings."""
    trials: dict[bytes, _Trial] = {}

    def attempt(count: int) -> _Trial:
        kept = ranking.best(count)
        if kept.tobytes() not in trials:
            trials[kept.tobytes()] = _Trial(kept, pairs.shares([[ranking.edges[i] for i in kept]])[0])
            bar.update()
        return trials[kept.tobytes()]

    def passes(count: int) -> bool:
        share = attempt(count).share
        return count == n_edges or share.value >= min(1.0, wanted + _MARGIN * np.nan_to_num(share.error))

    n_edges = len(ranking.edges)
    with progress(None, "Trying circuits") as bar:
        low, high = 0, min(_FIRST_SIZE, n_edges)
        while not passes(high):
            low, high = high, min(2 * high, n_edges)
        doublings = list(trials.values())
        while high - low > 1 and high > _CLOSE_ENOUGH * low:
            middle = (low + high) // 2
            low, high = (low, middle) if passes(middle) else (middle, high)
        return attempt(high), doublings


def _curve(ranking: Ranking, trials: list[_Trial], held_out: _Pairs) -> Curve:
    by_size = dict(sorted({len(trial.kept): trial for trial in trials if len(trial.kept)}.items()))
    shares = held_out.shares([[ranking.edges[i] for i in trial.kept] for trial in by_size.values()])
    frame = pd.DataFrame(shares, columns=["faithfulness", "standard_error"])
    frame.insert(0, "edges", list(by_size))
    frame["when_choosing"] = [trial.share.value for trial in by_size.values()]
    return Curve(
        title="Faithfulness by the size of the circuit",
        tensor=columns_of(frame, "faithfulness", held_out.measure.view.unembedding.raw_bias),
        _frame=frame,
        _value="faithfulness",
        _unit="faithfulness",
        _label="{edges}",
        _of="edges",
        _in_order=True,
    )


def _notes(n_pairs: int, share: _Share, wanted: float) -> tuple[str, ...]:
    notes = []
    if n_pairs < _FEWEST_PAIRS:
        notes.append(
            f"There are too few pairs to hold any out, so the faithfulness is on the {n_pairs} that chose the edges, "
            f"and is too high. Give {_FEWEST_PAIRS} or more."
        )
    if share.value < wanted - 1e-4:
        notes.append(
            f"This circuit does not reach the {wanted:g} that was asked: it keeps {share.value:.2f}. "
            "Give more pairs, or ask for more."
        )
    return tuple(notes)


@analysis
def find_circuit(
    model: Any,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    faithfulness: float = 0.85,
    seed: int = 0,
) -> Circuit:
    """The smallest set of edges found that keeps this share of the difference between `clean` and `corrupt`.

    The inputs and what is measured are as in `trace`. A random half of the pairs chooses the edges, and the rest
    measure them, by real patching with `ablate_except`. Nodes that work strongly against the answer are kept.
    `seed` draws the halves, and the random edges that are the control. See `Circuit` for the result.
    """
    if isinstance(faithfulness, bool) or not isinstance(faithfulness, Real) or not 0 < float(faithfulness) <= 1:
        raise CircuitsError(f"faithfulness is a share, above 0 and at most 1; got {faithfulness!r}.")
    view, random = read_for_trace(model, "find_circuit"), generator(seed)
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure, n_pairs = chosen_measure(view, clean_rows, target, versus, metric), len(clean_rows)
    order = torch.randperm(n_pairs, generator=random, device=CPU).to(view.device)
    halves = [order] if n_pairs < _FEWEST_PAIRS else order.chunk(2)
    parts = [_Pairs(measure, corrupt_rows, rows.sort().values) for rows in halves]
    choosing, held_out = parts[0], parts[-1]

    graph = traced(choosing.measure, choosing.corrupt)
    ranking = Ranking(view.wiring, graph.tensor.cpu().double().numpy() * np.sign(choosing.gap))
    best, doublings = _search(ranking, choosing, faithfulness)
    edges = [ranking.edges[index] for index in best.kept]
    share = held_out.share_in_the_model(edges)
    drawn = torch.randperm(len(ranking.edges), generator=random, device=CPU)[: len(edges)].tolist()
    control = held_out.shares([[ranking.edges[index] for index in drawn]])[0]

    frame = with_plain_kinds(graph.df.iloc[best.kept].reset_index(drop=True))
    writers, used = view.wiring.writers(), set(ranking.sources[best.kept])
    nodes = [writers[index] for index in np.argsort(-np.abs(ranking.node_effects), kind="stable") if index in used]
    conventions = {"asked": faithfulness, "measure": measure.unit, "choosing pairs": len(choosing.corrupt)}
    return Circuit(
        title=f"A circuit of {len(edges):,} of the {len(ranking.edges):,} edges",
        tensor=columns_of(frame, "effect", graph.tensor),
        edges=edges,
        heads=[node for node in nodes if isinstance(node, Head)],
        mlps=[node for node in nodes if isinstance(node, Mlp)],
        faithfulness=share.value,
        standard_error=share.error,
        control=control.value,
        curve=_curve(ranking, [*doublings, best], held_out),
        conventions=conventions | {"held-out pairs": n_pairs - len(choosing.corrupt), "seed": seed},
        notes=tuple(dict.fromkeys(clean_rows.notes + corrupt_rows.notes + graph.notes))
        + _notes(n_pairs, share, faithfulness),
        _frame=frame,
        _value="effect",
        _unit=measure.unit,
        _label="{source} → {target}",
        _of="edge",
        _wiring=view.wiring,
        _is_faithful=share.value >= faithfulness - 1e-4,
    )
