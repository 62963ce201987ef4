"""The paper's findings, each measured afresh against a stated bar."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from tl_circuits.activations.head_scores import head_scores
from tl_circuits.activations.in_context import copy_losses, in_context_score
from tl_circuits.core.corpus import Corpus, as_corpus, divide
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.host.borrowing import borrowed
from tl_circuits.host.inputs import as_batch
from tl_circuits.host.support import read_linear
from tl_circuits.host.view import View
from tl_circuits.paths.importance import term_importance
from tl_circuits.paths.logits import expand_logits
from tl_circuits.results.findings import Reproduction
from tl_circuits.results.tables import columns_of
from tl_circuits.studies.bugs import skip_trigram_bugs
from tl_circuits.studies.fidelity import table_fidelity
from tl_circuits.studies.induction import induction_circuit
from tl_circuits.weights.bigrams import bigrams
from tl_circuits.weights.copying import COPYING_POSITIVITY
from tl_circuits.weights.eigenvalues import ov_eigenvalues


class _Finding(NamedTuple):
    claim: str
    paper: str
    ours: str
    bar: str
    holds: bool


def _zero_layers(model: Any, corpus: Corpus) -> Iterator[_Finding]:
    table, size = bigrams(model, corpus=corpus), View(model).vocabulary.size
    if table.loss is None or table.bigram_loss is None:
        raise CircuitsError(f"The corpus is too small to hold text out: it has {len(corpus)} tokens. Add more.")
    training, held_out = (part.counts(size).numpy() for part in divide(corpus))
    unigram = -np.average(np.log((training + 1) / (training + 1).sum()), weights=held_out)
    yield _Finding(
        "Zero layers learn bigrams",
        "the optimum is the bigram log-likelihood",
        f"loss {table.loss:.2f}; counted bigrams {table.bigram_loss:.2f}, unigrams {unigram:.2f}",
        "nearer to the bigrams' loss than to the unigrams'",
        table.loss < min(unigram, (unigram + table.bigram_loss) / 2),
    )


def _one_layer(model: Any, corpus: Corpus) -> Iterator[_Finding]:
    saved, fidelity = term_importance(model, corpus).df["reduction"], table_fidelity(model, corpus).df
    best = fidelity.loc[(fidelity["fidelity"] - fidelity["uniform"]).idxmax()]
    yield _Finding(
        "One layer is bigrams plus skip-trigrams",
        "an identity",
        f"bigrams save {saved[0]:.2f} nats and heads {saved[1]:.2f}; {best['head']}'s table explains "
        f"{best['fidelity']:.0%} of its attention, and even attention {best['uniform']:.0%}",
        "each saves 0.1 nats, and a table beats even attention",
        saved.min() > 0.1 and best["fidelity"] > best["uniform"],
    )
    copies = ov_eigenvalues(model).positivity.df["positivity"] > COPYING_POSITIVITY
    ours, bar = f"{copies.sum()} of {len(copies)}", f"over half have positivity above {COPYING_POSITIVITY}"
    yield _Finding("Most one-layer heads copy", "10 of 12", ours, bar, copies.mean() > 0.5)
    bugs = skip_trigram_bugs(model, corpus)
    yield _Finding(
        "Skip-trigram bugs exist",
        "keep ... in -> bay",
        f"{len(bugs.df)} found, costing {bugs.cost:.1e} ± {bugs.cost_error:.0e} nats; control {bugs.control_cost:.1e}",
        "their cost is two standard errors above 0, and the control's is negative",
        bugs.cost > 2 * bugs.cost_error and bugs.control_cost < 0,
    )


def _induction(one: Any, two: Any) -> Iterator[_Finding]:
    shallow, deep = (float(head_scores(model, "induction").tensor.max()) for model in (one, two))
    yield _Finding(
        "Induction appears with two layers, and not with one",
        "two layers only",
        f"best score {deep:.2f} with two, {shallow:.2f} with one",
        "0.5 or more with two, under 0.3 with one",
        deep >= 0.5 and shallow < 0.3,
    )
    first, second = copy_losses(two)
    ours = f"loss {first:.2f} on the first copy, {second:.2f} on the second"
    yield _Finding("It works on random tokens", "it does", ours, "the loss halves", second < first / 2)

    circuit = induction_circuit(two)
    claims = "It comes from K-composition with a previous-token head", "Its heads sit in the positive QK/OV corner"
    papers = "K-composition only", "all, at the extreme"
    bars = "the K edges cost over half the gain, and Q and V under a quarter", "both above 0.7 for every head"
    if not circuit.previous_token_heads:
        yield from (_Finding(c, p, "no circuit found", b, False) for c, p, b in zip(claims, papers, bars, strict=True))
        return
    loss = circuit.ablations.df.set_index("removed")["loss"]
    q, k, v = ((loss[f"{kind} edges"] - loss["nothing"]) / (first - second) for kind in "QKV")
    ours = f"cutting K loses {k:.0%} of the gain, Q {q:.0%}, V {v:.0%}"
    yield _Finding(claims[0], papers[0], ours, bars[0], first > second and k > 0.5 and max(q, v) < 0.25)
    heads = circuit.df.query("role == 'induction'")
    qk, ov = (heads[name].min(skipna=False) for name in ("qk_positivity", "ov_positivity"))
    yield _Finding(
        claims[1], papers[1], f"{len(heads)} heads; lowest QK {qk:.2f}, OV {ov:.2f}", bars[1], qk > 0.7 and ov > 0.7
    )


def _paths(one: Any, two: Any, corpus: Corpus) -> Iterator[_Finding]:
    view = View(two)
    rows = as_batch(view, corpus)[:8]
    tokens = rows.tokens
    with borrowed(two):
        logits = two(tokens)[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
    error = float((expand_logits(two, rows).tensor.sum(0) - logits).abs().max())
    yield _Finding("Paths sum to the logits", "an identity", f"largest error {error:.0e}", "under 1e-4", error < 1e-4)
    saved = term_importance(two, corpus).df["reduction"]
    yield _Finding(
        "Virtual heads matter far less than single heads",
        "about 0.3 nats against 5.2",
        f"{saved[2]:.2f} nats against {saved[1]:.2f}",
        "under a quarter as much, with single heads saving 0.1 nats",
        saved[1] > 0.1 and abs(saved[2]) < saved[1] / 4,
    )
    shallow, deep = (in_context_score(model, corpus) for model in (one, two))
    yield _Finding(
        "Two layers learn more in context than one",
        "much more",
        f"in-context score {deep.score:.2f} against {shallow.score:.2f}",
        "lower by two standard errors",
        deep.score < shallow.score - 2 * math.hypot(shallow.standard_error, deep.standard_error),
    )


def reproduce(models: Sequence[Any], corpus: Corpus | Tensor) -> Reproduction:
    """Test the paper's findings on attention-only models with zero, one and two layers.

    `corpus` should be like the text that they were trained on. `df` has each `claim`, the `paper`'s figure,
    `ours`, the `bar` that it must clear, and whether it `holds`.
    """
    if isinstance(models, str) or not isinstance(models, Iterable):
        raise CircuitsError(
            f"reproduce needs a list of three models, with 0, 1 and 2 layers; got one {type(models).__name__}. "
            "For a single model, use report(model)."
        )
    views = sorted((read_linear(model, "reproduce") for model in models), key=lambda view: view.heads.n_layers)
    if (depths := [view.heads.n_layers for view in views]) != [0, 1, 2]:
        raise CircuitsError(f"reproduce needs three models, with 0, 1 and 2 layers; these have {depths}.")
    zero, one, two = (view.model for view in views)
    text = [as_corpus(corpus, view.vocabulary) for view in views][0]
    groups = _zero_layers(zero, text), _one_layer(one, text), _induction(one, two), _paths(one, two, text)
    frame = pd.DataFrame([finding for group in progress(groups, "Reproducing") for finding in group])
    frame["holds"] = frame["holds"].astype(bool)
    return Reproduction(
        title=f"{frame['holds'].sum()} of the paper's {len(frame)} findings hold",
        tensor=columns_of(frame, "holds", views[0].unembedding.b),
        _frame=frame,
        _value="holds",
        _unit="holds",
        _label="{claim}",
        _of="claim",
        _in_order=True,
    )
