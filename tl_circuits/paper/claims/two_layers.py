"""The claims about a two-layer model's paths, and what they add to one layer's."""

import math
from collections.abc import Iterator

from torch import Tensor

from tl_circuits.core.corpus import Corpus
from tl_circuits.inputs.reading import as_batch
from tl_circuits.model.analysis import set_for_analysis
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.paper.claims.finding import Measured, Verdict, untrained_like
from tl_circuits.paper.in_context import in_context_score
from tl_circuits.paths.importance import term_importance
from tl_circuits.paths.logits import expand_logits
from tl_circuits.results.findings import InContextScore


def _largest_error(terms: Tensor, logits: Tensor) -> Measured:
    error = float((terms.sum(0) - logits).abs().max())
    return Measured(f"largest error {error:.0e}", error < 1e-4)


def _path_sums(model: Model, corpus: Corpus) -> tuple[Measured, Measured]:
    """With every path, and without those through two heads."""
    rows = as_batch(View(model), corpus)[:8]
    with set_for_analysis(model):
        logits = model(rows.tokens)[:, :-1]
    of_next_token = logits.gather(-1, rows.tokens[:, 1:, None])[..., 0].detach()
    paths = expand_logits(model, rows)
    shorter = [index for index, label in enumerate(paths.labels) if "->" not in label]
    return _largest_error(paths.tensor, of_next_token), _largest_error(paths.tensor[shorter], of_next_token)


def _far_less(saved: float, than: float) -> Measured:
    return Measured(f"{saved:.2f} nats against {than:.2f}", than > 0.1 and abs(saved) < than / 4)


def _learns_more(deep: InContextScore, shallow: InContextScore) -> Measured:
    error = math.hypot(deep.standard_error, shallow.standard_error)
    return Measured(
        f"in-context score {deep.score:.2f} against {shallow.score:.2f}",
        deep.score < min(0, shallow.score) - 2 * error,
    )


def two_layers(one: Model, two: Model, corpus: Corpus) -> Iterator[Verdict]:
    ours, control = _path_sums(two, corpus)
    yield Verdict(
        claim="Paths sum to the logits",
        paper="an identity",
        bar="under 1e-4",
        ours=ours,
        control_name="without the virtual heads",
        control=control,
    )
    direct, single_heads, virtual_heads = term_importance(two, corpus).df["reduction"]
    yield Verdict(
        claim="Virtual heads matter far less than single heads",
        paper="about 0.3 nats against 5.2",
        bar="under a quarter as much, with the larger saving 0.1 nats",
        ours=_far_less(virtual_heads, single_heads),
        control_name="single heads against the direct path",
        control=_far_less(single_heads, direct),
    )
    shallow = in_context_score(one, corpus)
    yield Verdict(
        claim="Two layers learn more in context than one",
        paper="much more",
        bar="two standard errors below one layer's score, and below 0",
        ours=_learns_more(in_context_score(two, corpus), shallow),
        control_name="two untrained layers",
        control=_learns_more(in_context_score(untrained_like(two), corpus), shallow),
    )
