"""A small set of edges that keeps a behaviour, chosen on some pairs and tested on the others.

`trace` ranks the edges, and real patching decides how many are needed. A circuit flatters the pairs that ranked its
edges. So the choosing pairs are divided again, into folds, and each size is judged on every fold with the edges that
the other folds rank best.
"""

from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from tl_circuits.circuits.faithfulness import Pairs, Share
from tl_circuits.circuits.ranking import EdgeIndex, Evidence, Indices, Ranking
from tl_circuits.circuits.trace import differences, read_for_trace
from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Mlp, Node, Wiring
from tl_circuits.core.heads import Head
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import RowMean
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.inputs.reading import Input
from tl_circuits.model.borrowing import analysis
from tl_circuits.model.library import Model
from tl_circuits.passes.measures import Metric, chosen_measure
from tl_circuits.passes.pairs import read_pairs
from tl_circuits.results.graphs import Circuit, Curve, with_plain_kinds
from tl_circuits.results.tables import columns_of

_FEWEST_PAIRS = 4  # Two to choose on and two to test on, so that each half has a standard error.
_FOLDS = 4
_FIRST_SIZE = 64
_CLOSE_ENOUGH = 1.05  # The search stops when a size that passes is within this factor of one that fails.
_ROUNDING = 1e-4
_CURVE = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1, 3 / 2)  # The sizes that are measured, as multiples of the one chosen.


def _traced(pairs: Pairs, sign: float) -> Evidence:
    """`sign` makes an effect positive if it helps the answer."""
    effects, helpful = RowMean(), RowMean()
    for _, difference in differences(pairs.measure, pairs.corrupt):
        edges, _ = difference.backward(by_position=False)
        effects.add(sign * edges)
        helpful.add((sign * edges).clamp(min=0))
    helpful_mean, _ = helpful.result()
    mean, error, helpful_mean = torch.stack([*effects.result(), helpful_mean]).cpu().double().numpy()
    return Evidence.of_means(len(pairs), mean, error, helpful_mean)


class _Fold(NamedTuple):
    rows: slice
    pairs: Pairs
    ranking: Ranking  # By the other folds.


class _Chooser:
    """Ranks the edges on the choosing pairs, and finds how many of them are enough."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.index = EdgeIndex(pairs.measure.view.wiring)
        self.sign = float(np.sign(pairs.difference))
        n_folds = min(_FOLDS, len(pairs))
        all_rows = [slice(first, None, n_folds) for first in range(n_folds)]
        parts = [pairs.part(rows) for rows in all_rows]
        evidence = [_traced(part, self.sign) for part in parts]
        self.evidence = Evidence.pooled(evidence)
        self.ranking = Ranking(self.index, self.evidence)

        self._folds = []
        for fold in range(n_folds):
            others = evidence[:fold] + evidence[fold + 1 :]
            ranking = Ranking(self.index, Evidence.pooled(others or evidence))  # A lone pair must judge itself.
            self._folds.append(_Fold(all_rows[fold], parts[fold], ranking))

    def _passes(self, count: int, wanted: float) -> bool:
        """Whether the best `count` edges keep enough, by one standard error, so that other pairs should pass too."""
        if count == len(self.index.edges):
            return True
        kept = torch.empty_like(self.pairs.clean_values)
        for fold in self._folds:
            edges = self.index.named(fold.ranking.best(count))
            kept[fold.rows] = fold.pairs.kept_values([edges])[0]
        share = self.pairs.share(kept)
        return share.value >= min(1.0, wanted + np.nan_to_num(share.error))

    def enough(self, wanted: float) -> int:
        """How far down the ranking to go: double until there are enough edges, then halve the interval."""
        n_edges = len(self.index.edges)
        too_few, enough = 0, min(_FIRST_SIZE, n_edges)
        with progress(None, "Trying circuits") as bar:
            while not self._passes(enough, wanted):
                too_few, enough = enough, min(2 * enough, n_edges)
                bar.update()
            while enough - too_few > 1 and enough > _CLOSE_ENOUGH * too_few:
                middle = (too_few + enough) // 2
                if self._passes(middle, wanted):
                    enough = middle
                else:
                    too_few = middle
                bar.update()
        return enough


def _halves(pairs: Pairs, random: torch.Generator) -> tuple[Pairs, Pairs]:
    """The pairs that choose the edges, and those that are held out to test them."""
    shuffled = torch.randperm(len(pairs), generator=random, device=CPU)
    if len(pairs) < _FEWEST_PAIRS:
        choosing = held_out = pairs
    else:
        choosing, held_out = (pairs.part(rows) for rows in shuffled.chunk(2))
    choosing.check_they_differ()
    held_out.check_they_differ()
    return choosing, held_out


def _control(index: EdgeIndex, kept: Indices, held_out: Pairs, random: torch.Generator) -> float:
    """The faithfulness of as many edges drawn at random. They are from outside the circuit, while those last."""
    shuffled = torch.randperm(len(index.edges), generator=random, device=CPU).numpy()
    is_kept = np.isin(shuffled, kept)
    drawn = np.concatenate([shuffled[~is_kept], shuffled[is_kept]])[: len(kept)]
    return held_out.share(held_out.kept_values([index.named(drawn)])[0]).value


def _edge_table(chooser: _Chooser, wiring: Wiring, kept: Indices) -> pd.DataFrame:
    frame = pd.DataFrame({name: [column[edge] for edge in kept] for name, column in wiring.edge_columns().items()})
    frame["effect"] = chooser.sign * chooser.ranking.effects[kept]
    frame["standard_error"] = chooser.evidence.standard_error[kept]
    return with_plain_kinds(frame)


def _nodes(chooser: _Chooser, wiring: Wiring, kept: Indices) -> list[Node]:
    """The sources of these edges, largest first."""
    writers, used = wiring.writers(), set(chooser.index.sources[kept])
    largest_first = np.argsort(-np.abs(chooser.ranking.node_effects), kind="stable")
    return [writers[number] for number in largest_first if number in used]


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
    if share.value < wanted - _ROUNDING:
        notes.append(
            f"This circuit does not reach the {wanted:g} that was asked: it keeps {share.value:.2f}. "
            "Give more pairs, or ask for a higher faithfulness."
        )
    if share.value > 1.05 + 2 * share.error:
        notes.append(
            "The circuit gives more than the whole difference, because it leaves out small edges that work against "
            "the answer. The curve shows what smaller circuits keep."
        )
    return tuple(notes)


@analysis
def find_circuit(
    model: Model,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    faithfulness: float = 0.85,
    seed: int = 0,
) -> Circuit:
    """The circuit for a task: few edges that keep most of the difference between two sets of prompts.

    A random half of the pairs chooses the edges, and the other half tests them, by ablating every other edge as
    `ablate_except` does. Faithfulness is then `(kept - corrupt) / (clean - corrupt)`: 1 if the circuit does all that
    the model does, and 0 if it does nothing. Nodes that work strongly against the answer are kept.

    Args:
        model: A TransformerLens model.
        clean: Prompts on which the model shows the behaviour: a list of texts, or token ids. Give four or more.
        corrupt: The same prompts with the cause of the behaviour changed. Rows pair up, with equal lengths in each
            pair.
        target: The token whose logit is measured, at each row's last real position: one, or one for each row.
        versus: A token whose logit is subtracted, given in the same way.
        metric: In place of `target`, a function of `(logits, tokens)`, as in `patch`. It must have a gradient.
        faithfulness: The share of the difference to keep, above 0 and at most 1.
        seed: Draws the halves, and the control's edges.

    Returns:
        A `Circuit`, which is true if it keeps what was asked. `.tensor` is [edge], the traced effects of its `.edges`,
        and `.heads` and `.mlps` are its nodes. `.faithfulness` is on the held-out pairs, `.control` is the same for as
        many random edges, and `.curve` is the same for other sizes.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> tokens = tlc.repeated_tokens(model, length=5)
        >>> clean, answers = tokens[:, :-1], tokens[:, -1]
        >>> corrupt = clean.clone()
        >>> corrupt[:, 5] = clean[:, 5].roll(1)  # The first copy now ends with another token.
        >>> circuit = tlc.find_circuit(model, clean, corrupt, target=answers)
        >>> sorted(circuit.heads[:2])  # The induction heads.
        [L1H0, L1H7]
    """
    if isinstance(faithfulness, bool) or not isinstance(faithfulness, Real) or not 0 < float(faithfulness) <= 1:
        raise CircuitsError(f"faithfulness is a share, above 0 and at most 1; got {faithfulness!r}.")
    view = read_for_trace(model, "find_circuit")
    random = generator(seed)
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure = chosen_measure(view, clean_rows, target, versus, metric)
    choosing, held_out = _halves(Pairs(measure, corrupt_rows), random)

    chooser = _Chooser(choosing)
    count = chooser.enough(faithfulness)
    kept = chooser.ranking.best(count)
    edges = chooser.index.named(kept)
    share = held_out.share(held_out.kept_values_in_the_model(edges))

    frame = _edge_table(chooser, view.wiring, kept)
    nodes = _nodes(chooser, view.wiring, kept)
    n_pairs = len(clean_rows)
    conventions = {
        "asked": faithfulness,
        "measure": measure.unit,
        "choosing pairs": len(choosing),
        "held-out pairs": n_pairs - len(choosing),
        "seed": seed,
    }
    return Circuit(
        title=f"A circuit of {len(edges):,} of the {len(chooser.index.edges):,} edges",
        tensor=columns_of(frame, "effect", view.unembedding.raw_bias),
        edges=edges,
        heads=[node for node in nodes if isinstance(node, Head)],
        mlps=[node for node in nodes if isinstance(node, Mlp)],
        faithfulness=share.value,
        standard_error=share.error,
        control=_control(chooser.index, kept, held_out, random),
        curve=_curve(chooser, count, held_out),
        conventions=conventions,
        notes=tuple(dict.fromkeys(clean_rows.notes + corrupt_rows.notes)) + _notes(n_pairs, share, faithfulness),
        _frame=frame,
        _value="effect",
        _unit=measure.unit,
        _label="{source} → {target}",
        _of="edge",
        _wiring=view.wiring,
        _is_faithful=share.value >= faithfulness - _ROUNDING,
    )
