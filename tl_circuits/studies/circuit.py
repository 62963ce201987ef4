"""A small set of edges that keeps a behaviour, chosen on some pairs and tested on the others.

`trace` ranks the edges, and real patching decides how many are needed.
"""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from tl_circuits.activations.measures import Metric, chosen_measure
from tl_circuits.activations.pairs import read_pairs
from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Mlp
from tl_circuits.core.heads import Head
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.interventions.faithfulness import Pairs, Share
from tl_circuits.paths.trace import differences, read_for_trace
from tl_circuits.results.graphs import Circuit, Curve, with_plain_kinds
from tl_circuits.results.tables import columns_of
from tl_circuits.studies.circuit_ranking import EdgeIndex, Evidence, Ranking

_FEWEST_PAIRS = 4  # Two to choose on and two to test on, so that each half has a standard error.
_FOLDS = 4
_FIRST_SIZE, _CLOSE_ENOUGH = 64, 1.05
_CURVE = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 3 / 2)  # The sizes that are measured, as multiples of the one chosen.


class _Chooser:
    """A circuit flatters the pairs that ranked its edges. So each size is judged on a fold of the choosing pairs with
    the edges that the other folds rank best."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.index = pairs, EdgeIndex(pairs.measure.view.wiring)
        n_folds = min(_FOLDS, len(pairs))
        self._rows = [slice(first, None, n_folds) for first in range(n_folds)]
        self._folds = [pairs.part(rows) for rows in self._rows]
        evidence = [self._evidence(fold) for fold in self._folds]
        self.evidence = sum(evidence[1:], start=evidence[0])
        self.ranking = Ranking(self.index, self.evidence)
        others = [[part for part in evidence if part is not own] or evidence for own in evidence]
        self._rankings = [Ranking(self.index, sum(parts[1:], start=parts[0])) for parts in others]

    def _evidence(self, fold: Pairs) -> Evidence:
        total, sign = None, np.sign(self.pairs.gap)
        for _, difference in differences(fold.measure, fold.corrupt):
            piece = Evidence.of(sign * difference.backward(by_position=False)[0].cpu().double().numpy())
            total = piece if total is None else total + piece
        assert total is not None
        return total

    def _passes(self, count: int, wanted: float) -> bool:
        """By one standard error, so that other pairs are likely to pass too."""
        if count == len(self.index.edges):
            return True
        kept = torch.empty_like(self.pairs.clean_values)
        for rows, fold, ranking in zip(self._rows, self._folds, self._rankings, strict=True):
            kept[rows] = fold.kept_values([self.index.named(ranking.best(count))])[0]
        share = self.pairs.share(kept)
        return share.value >= min(1.0, wanted + np.nan_to_num(share.error))

    def enough(self, wanted: float) -> int:
        """How far down the ranking to go: double until there are enough edges, then halve the gap."""
        n_edges = len(self.index.edges)
        low, high = 0, min(_FIRST_SIZE, n_edges)
        with progress(None, "Trying circuits") as bar:
            while not self._passes(high, wanted):
                low, high = high, min(2 * high, n_edges)
                bar.update()
            while high - low > 1 and high > _CLOSE_ENOUGH * low:
                middle = (low + high) // 2
                low, high = (low, middle) if self._passes(middle, wanted) else (middle, high)
                bar.update()
        return high


def _curve(chooser: _Chooser, count: int, held_out: Pairs) -> Curve:
    circuits = [chooser.index.named(chooser.ranking.best(round(count * times))) for times in _CURVE]
    by_size = {len(edges): edges for edges in circuits}
    shares = [held_out.share(kept) for kept in held_out.kept_values(list(by_size.values()))]
    frame = pd.DataFrame(shares, columns=["faithfulness", "standard_error"])
    frame.insert(0, "edges", list(by_size))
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


def _notes(n_pairs: int, share: Share, wanted: float) -> tuple[str, ...]:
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
    if share.value > 1.05 + 2 * share.error:
        notes.append(
            "The circuit gives more than the whole difference, because it leaves out small edges that work against "
            "the answer. The curve shows what smaller circuits keep."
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
    order, pairs = torch.randperm(n_pairs, generator=random, device=CPU), Pairs(measure, corrupt_rows)
    halves = [pairs] if n_pairs < _FEWEST_PAIRS else [pairs.part(rows) for rows in order.chunk(2)]
    choosing, held_out = halves[0].with_behaviour(), halves[-1].with_behaviour()

    chooser = _Chooser(choosing)
    count, index, ranking = chooser.enough(faithfulness), chooser.index, chooser.ranking
    kept = ranking.best(count)
    edges = index.named(kept)
    share = held_out.share(held_out.kept_values_in_the_model(edges))
    shuffled = torch.randperm(len(index.edges), generator=random, device=CPU).numpy()
    drawn = shuffled[np.isin(shuffled, kept).argsort(kind="stable")][: len(edges)]  # Other edges, while they last.
    control = held_out.share(held_out.kept_values([index.named(drawn)])[0])

    columns = {name: [column[i] for i in kept] for name, column in view.wiring.edge_columns().items()}
    effects = np.sign(choosing.gap) * ranking.effects[kept], chooser.evidence.standard_error[kept]
    frame = with_plain_kinds(pd.DataFrame(columns).assign(effect=effects[0], standard_error=effects[1]))
    writers, used = view.wiring.writers(), set(index.sources[kept])
    nodes = [writers[i] for i in np.argsort(-np.abs(ranking.node_effects), kind="stable") if i in used]
    conventions = {"asked": faithfulness, "measure": measure.unit, "choosing pairs": len(choosing)}
    return Circuit(
        title=f"A circuit of {len(edges):,} of the {len(index.edges):,} edges",
        tensor=columns_of(frame, "effect", view.unembedding.raw_bias),
        edges=edges,
        heads=[node for node in nodes if isinstance(node, Head)],
        mlps=[node for node in nodes if isinstance(node, Mlp)],
        faithfulness=share.value,
        standard_error=share.error,
        control=control.value,
        curve=_curve(chooser, count, held_out),
        conventions=conventions | {"held-out pairs": n_pairs - len(choosing), "seed": seed},
        notes=tuple(dict.fromkeys(clean_rows.notes + corrupt_rows.notes)) + _notes(n_pairs, share, faithfulness),
        _frame=frame,
        _value="effect",
        _unit=measure.unit,
        _label="{source} → {target}",
        _of="edge",
        _wiring=view.wiring,
        _is_faithful=share.value >= faithfulness - 1e-4,
    )
