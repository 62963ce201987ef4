"""The claims about models with no layer and with one."""

from collections.abc import Iterator

import numpy as np

from tl_circuits.core.corpus import Corpus, divide
from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.paper.bugs import skip_trigram_bugs
from tl_circuits.paper.claims.finding import Measured, Verdict, untrained_like
from tl_circuits.paper.fidelity import table_fidelity
from tl_circuits.paths.importance import term_importance
from tl_circuits.weights.bigrams import bigrams
from tl_circuits.weights.copying import MOSTLY_POSITIVE, copies, copying_scores, is_positive

_RANDOM_SETS = 1000


def _bigram_loss(model: Model, corpus: Corpus) -> Measured:
    table = bigrams(model, corpus=corpus)
    if table.loss is None or table.bigram_loss is None:
        raise CircuitsError(f"The corpus is too small to hold text out: it has {len(corpus)} tokens. Add more.")
    training, held_out = (part.counts(View(model).vocabulary.size).numpy() for part in divide(corpus))
    frequencies = (training + 1) / (training + 1).sum()
    unigram_loss = -np.average(np.log(frequencies), weights=held_out)
    halfway = (unigram_loss + table.bigram_loss) / 2
    return Measured(
        f"loss {table.loss:.2f}; counted bigrams {table.bigram_loss:.2f}, unigrams {unigram_loss:.2f}",
        table.loss < min(unigram_loss, halfway),
    )


def zero_layers(model: Model, corpus: Corpus) -> Iterator[Verdict]:
    yield Verdict(
        claim="Zero layers learn bigrams",
        paper="the optimum is the bigram log-likelihood",
        bar="nearer to the bigrams' loss than to the unigrams'",
        ours=_bigram_loss(model, corpus),
        control_name="untrained",
        control=_bigram_loss(untrained_like(model), corpus),
    )


def _tables(model: Model, corpus: Corpus) -> tuple[str, tuple[bool, bool]]:
    """The figures, and whether they clear each half of the bar."""
    saved = term_importance(model, corpus).df["reduction"]
    heads = table_fidelity(model, corpus).df
    lead = heads["fidelity"] - heads["uniform"]
    best = heads.loc[lead.idxmax()]
    figures = (
        f"bigrams save {saved[0]:.2f} nats and heads {saved[1]:.2f}; {best['head']}'s table explains "
        f"{best['fidelity']:.0%} of its attention, and even attention {best['uniform']:.0%}"
    )
    return figures, (saved.min() > 0.1, lead.max() > 0.1)


def _copying_heads(model: Model) -> Measured:
    heads = copying_scores(model).df
    figures = f"{copies(heads).sum()} of {len(heads)}; by eigenvalues alone, {is_positive(heads).sum()}"
    return Measured(figures, copies(heads).mean() > 0.5)


def _bugs(model: Model, corpus: Corpus) -> tuple[Measured, Measured]:
    """The bugs, and a typical random set of as many uncrossed triples."""
    bugs = skip_trigram_bugs(model, corpus, n_random_sets=_RANDOM_SETS)
    if not bugs.random_costs:
        return Measured(f"{len(bugs.df)} found, with nothing to compare", False), Measured("none", False)
    typical, high = np.quantile(bugs.random_costs, [0.5, 0.95])
    bar = max(high, 2 * bugs.cost_error)
    # A random set's cost is the sum of its triples' own, so the bugs' is taken in the same way.
    cost = bugs.df["cost"].sum()
    return (
        Measured(f"{len(bugs.df)} found, costing {cost:.1e} ± {bugs.cost_error:.0e} nats", cost > bar),
        Measured(f"the median costs {typical:.1e}, and one in twenty over {high:.1e}", typical > bar),
    )


def one_layer(model: Model, corpus: Corpus) -> Iterator[Verdict]:
    untrained = untrained_like(model)
    figures, halves = _tables(model, corpus)
    control_figures, control_halves = _tables(untrained, corpus)
    yield Verdict(
        claim="One layer is bigrams plus skip-trigrams",
        paper="an identity",
        bar="each saves 0.1 nats, and a table beats even attention by 10 points; the control must do neither",
        ours=Measured(figures, all(halves)),
        control_name="untrained",
        control=Measured(control_figures, any(control_halves)),
    )
    yield Verdict(
        claim="Most one-layer heads copy",
        paper="10 of 12, by eigenvalues",
        bar=f"over half have positivity above {MOSTLY_POSITIVE}, and a quarter of tokens in their own top five",
        ours=_copying_heads(model),
        control_name="untrained",
        control=_copying_heads(untrained),
    )
    bugs, uncrossed = _bugs(model, corpus)
    yield Verdict(
        claim="Skip-trigram bugs exist",
        paper="keep ... in -> bay",
        bar="they cost two standard errors above 0, and more than 19 in 20 of the random sets",
        ours=bugs,
        control_name="random sets of as many boosted, rarely seen triples that are not crossed",
        control=uncrossed,
    )
