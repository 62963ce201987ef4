"""`skip_trigrams`: the paper's tables, ranked by the weights or by what each triple is worth on a text."""

import pandas as pd
from torch import Tensor

from tl_circuits.core.corpus import Corpus, Split, as_corpus, whole
from tl_circuits.core.errors import check_count
from tl_circuits.core.heads import HeadsLike
from tl_circuits.core.ngrams import TripleCounts, count_triples
from tl_circuits.core.vocabulary import Token, TokensLike
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.analysis import analysis
from tl_circuits.model.library import Model
from tl_circuits.model.support import EVERY_PART, read
from tl_circuits.model.view import View
from tl_circuits.paper.text_triples import EFFECT_COLUMNS, leading_triples, measured_effects
from tl_circuits.passes.runs import Run
from tl_circuits.results.display import Display
from tl_circuits.results.tables import PricedSkipTrigrams, SkipTrigrams, columns_of
from tl_circuits.weights.bases import EmbeddingName
from tl_circuits.weights.logit_effects import logit_effects
from tl_circuits.weights.skip_trigrams import TRIPLE_LABEL, TripleSearch
from tl_circuits.weights.triples import ID_COLUMNS, ROW_LENGTH

_FEWEST_PRICED = 64  # Of a head's triples. Twice as many are priced as are listed, since gains only bound the effect.
_UNSCALED = "ov and effect are unscaled: the model's norms have yet to divide them by the stream's size."


def window_of(view: View, window: int | None) -> int:
    """How many tokens back a source may be."""
    window = min(view.n_ctx, ROW_LENGTH) - 1 if window is None else window
    check_count("window", window)
    return window


def counted(view: View, triples: pd.DataFrame, text: Split, window: int) -> TripleCounts:
    return count_triples(text, triples[ID_COLUMNS].to_numpy(int), window, view.vocabulary.start)


def _title(suppressed: bool) -> str:
    return "[source] ... [destination] -> " + ("not [out]" if suppressed else "[out]")


def by_weights(search: TripleSearch, suppressed: bool = False) -> SkipTrigrams:
    frame, triples = search.strongest(suppressed)
    scale_note = _UNSCALED
    estimates = logit_effects(search.X, search.heads, triples, search.frequency.p, search.offset)
    if estimates is not None:
        frame["logit_effect"] = estimates.cpu().numpy()
        scale_note += " logit_effect is an estimate in logits, for a typical context."
    return SkipTrigrams(
        title=f"Skip-trigrams: {_title(suppressed)}",
        tensor=triples.values,
        conventions=search.conventions,
        notes=search.notes + ((scale_note,) if search.view.final_norm.rescales else ()),
        rows=frame,
        display=Display(
            "effect", "effect (unscaled)", label=TRIPLE_LABEL, of="triple", signed=suppressed or search.roles.are_named
        ),
    )


def _most_useful(search: TripleSearch, run: Run, window: int) -> pd.DataFrame:
    """Each head's best triples among those that occur."""
    n_listed = search.roles.n_triples
    leaders = leading_triples(run, search.heads, search.roles, window, max(_FEWEST_PRICED, 2 * n_listed))
    priced = leaders.join(measured_effects(run, leaders))
    best = priced.sort_values("loss_effect", ascending=False, kind="stable").groupby("head").head(n_listed)
    best = best.sort_index().reset_index(drop=True)
    return search.of_triples(best).join(best[EFFECT_COLUMNS])


def by_loss(
    search: TripleSearch, corpus: Corpus, max_tokens: int, window: int | None = None, suppressed: bool = False
) -> SkipTrigrams:
    view, text = search.view, whole(corpus)
    window = window_of(view, window)
    rows = text.rows(min(view.n_ctx, max(ROW_LENGTH, window + 1)), view.vocabulary.start, max_tokens)
    run = Run.of(view, Batch.unpadded(rows))
    is_given = suppressed or search.roles.are_named  # A triple that lowers its out is of use where it does not occur.
    if is_given:
        frame, _ = search.strongest(suppressed)
        frame = frame.join(measured_effects(run, frame))
    else:
        frame = _most_useful(search, run, window)
    frame = frame.sort_values("loss_effect", ascending=False, kind="stable", ignore_index=True)
    counts = counted(view, frame, text, window)

    notes = search.notes
    if view.heads.n_layers > 1 or view.has_mlps:
        notes += ("Only a head's direct effect on the logits is priced, and not what later layers make of it.",)
    if frame.empty:
        notes += ("In this text, these heads raise no next token by attending to these sources.",)
    return PricedSkipTrigrams(
        title=f"Skip-trigrams by the loss that they save: {_title(suppressed)}",
        tensor=columns_of(frame, ["qk", "ov"], view.unembedding.b),
        conventions=search.conventions | {"tokens priced": run.batch.targets.numel()},
        notes=notes,
        rows=frame.assign(count=counts.count, contexts=counts.contexts, lift=counts.lift),
        display=Display("loss_effect", "loss saved (nats a token)", label=TRIPLE_LABEL, of="triple", signed=is_given),
    )


@analysis
def skip_trigrams(
    model: Model,
    head: HeadsLike | None = None,
    *,
    sources: TokensLike | None = None,
    destinations: TokensLike | None = None,
    outs: TokensLike | None = None,
    k: int = 5,
    n_sources: int = 10,
    suppressed: bool = False,
    corpus: Corpus | Tensor | None = None,
    window: int | None = None,
    max_tokens: int = 100_000,
    max_vocabulary: int | None = None,
    start_token: Token | None = None,
    embedding: EmbeddingName = "auto",
    offset: int = 0,
) -> SkipTrigrams:
    """Which patterns `[source] ... [destination] -> [out]` a head holds, and with a corpus, which of them matter.

    At the destination token, the head attends back to the source token and raises the logit of the out token.
    Without a corpus, sources are ranked as in the paper, by their best `qk` times their best `ov`, with a slight
    preference for common tokens. Most such triples are too rare to matter. With a corpus, the table has the triples
    that occur in it, ranked by the loss that each saves: for each head, up to `n_sources * k * k` of them.
    Name `sources`, `destinations` or `outs` to look tokens up. Name all three for just those triples, head by head.

    Args:
        model: A TransformerLens model.
        head: One head, such as "L0H3", or several. By default, all.
        sources: The tokens that are attended to, by text or id. By default, the best `n_sources`.
        destinations: The tokens that attend. By default, each source's best `k`.
        outs: The tokens that are predicted. By default, each source's best `k`.
        k: How many destinations, and how many outs, to list for each source.
        n_sources: How many sources to list for each head.
        suppressed: List the outs that a head's weights lower most instead. A corpus then prices those.
        corpus: Text, as a `Corpus` or flat ids.
        window: How many tokens back the source may be, for a triple to occur. By default 127, or what the context
            allows.
        max_tokens: The most tokens to run the model on, in rows spread evenly over the corpus. Counts are of it all.
        max_vocabulary: Search only this many of the commonest tokens, which is quicker without a corpus.
        start_token: The token that opens every input, for a model that has no tokenizer to name one and was not
            given one by `attn_only`.
        embedding: What stands for a token in `qk` and `ov`, as in `qk_circuit`.
        offset: With rotary positions, how many places back the source is in `qk`.

    Returns:
        `SkipTrigrams`, whose `.tensor` is [triple, (qk, ov)]. `.df` has a row for each triple: `qk`, the attention
        score less the start token's; `ov`, what full attention adds to the out; `effect`, what the triple adds when
        the source competes with the start token alone; and `kind`, such as "copying". `ov` and `effect` come before
        the model's norms divide them. `logit_effect` is what the triple adds to the out's logit, on average where the
        destination has the source before it: measured in the corpus, or else estimated for a typical context.
        A corpus adds `loss_effect`, the rise in loss, in nats a token, when that is taken away, with its
        `standard_error`; `contexts`, how often the destination has the source before it; `count`, how often the out
        then follows; and `lift`, that rate over the rate after the destination anywhere.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("code-1l")
        >>> corpus = tlc.read_corpus(["try:\\n    run()\\nexcept OSError:\\n    stop()\\n" * 9], tokenizer=model)
        >>> best = tlc.skip_trigrams(model, corpus=corpus, outs="Error").top(1)
        >>> best[["source", "destination", "out"]].values.tolist()
        [[' O', 'S', 'Error']]
    """
    view = read(model, *EVERY_PART).starting_with(start_token)
    check_count("max_tokens", max_tokens)
    text = None if corpus is None else as_corpus(corpus, view.vocabulary)
    search = TripleSearch(
        view,
        head,
        (sources, destinations, outs),
        text,
        k=k,
        n_sources=n_sources,
        max_vocabulary=max_vocabulary,
        embedding=embedding,
        offset=offset,
    )
    if text is None:
        return by_weights(search, suppressed)
    return by_loss(search, text, max_tokens, window, suppressed)
