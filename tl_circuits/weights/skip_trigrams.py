"""Skip-trigrams `[source] ... [destination] -> [out]`.

    qk = (X[destination] W_Q + b_Q) . (X[source] - X[start]) W_K / scale
    ov = X[source] W_V W_O W_U[out]

`X` has a row for each token. Adding a constant to all of a destination's scores would not change its attention, so
they are taken against the start token's.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from tl_circuits.core.corpus import Corpus, Split, as_corpus, whole
from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import check_count
from tl_circuits.core.heads import Head, HeadsLike, by_layer
from tl_circuits.core.ngrams import TripleCounts, count_triples
from tl_circuits.core.vocabulary import Token, TokensLike, Vocabulary
from tl_circuits.model.borrowing import analysis
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.frequencies import frequencies, out_tokens
from tl_circuits.model.library import Model
from tl_circuits.model.support import EVERY_PART, read
from tl_circuits.model.view import View
from tl_circuits.results.tables import SkipTrigrams
from tl_circuits.weights.bases import EmbeddingName
from tl_circuits.weights.circuits import offset_convention
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, left_out
from tl_circuits.weights.triples import Candidates, Roles, Triples, find_triples
from tl_circuits.weights.typical import Typical

ROLES = ("source", "destination", "out")
TRIPLE_LABEL = "{head}: {source} … {destination} → {out}"

_FREQUENCY_POWER = 0.1  # Without it, rare tokens with noisy embeddings fill the tables.
_BYTES_A_ROW = 400  # Of the data frame.


def triple_kind(source: str, destination: str, out: str, same_id: bool, has_text: bool) -> str:
    """How the out is related to the source.

    `copying`: it is the source. `variant`: it is that but for case and spaces. `split word`: the destination and
    the out spell the start of the source, as in " Ralph" ... " R" -> "ALPH".
    """
    if same_id:
        return "copying"
    if not has_text:
        return "other"
    word, start, rest = (token.strip().casefold() for token in (source, destination, out))
    if word and word == rest:
        return "variant"
    out_continues_a_word = bool(start) and bool(out[:1].strip())
    if out_continues_a_word and word.isalnum() and word.startswith(start + rest):
        return "split word"
    return "other"


def _kind_with_sign(kind: str, ov: float) -> str:
    """A head that lowers the token it attends to does the opposite of copying it."""
    if ov >= 0:
        return kind
    return "suppression" if kind in ("copying", "variant") else "other"


def _frame(vocabulary: Vocabulary, row_heads: list[Head], triples: Triples) -> pd.DataFrame:
    ids = dict(zip(ROLES, triples.ids.cpu().numpy().T, strict=True))
    texts = {role: vocabulary.texts(ids[role]) for role in ROLES}
    qk, ov = triples.values.cpu().numpy().T
    attention = np.exp(-np.logaddexp(0, -qk))  # sigmoid(qk), which is the softmax against the start token alone.

    kinds = []
    has_text = vocabulary.tokenizer is not None
    for row, is_same in enumerate(ids["source"] == ids["out"]):
        kind = triple_kind(texts["source"][row], texts["destination"][row], texts["out"][row], is_same, has_text)
        kinds.append(_kind_with_sign(kind, ov[row]))
    return pd.DataFrame(
        {
            "head": [str(head) for head in row_heads],
            **texts,
            **{f"{role}_id": ids[role] for role in ROLES},
            "qk": qk,
            "ov": ov,
            "effect": ov * attention,
            "kind": kinds,
        }
    )


def _scale_notes(view: View, frame: pd.DataFrame) -> tuple[str, ...]:
    if not view.final_norm.rescales:
        return ()
    note = "ov and effect are unscaled: the model's norms have yet to divide them by the stream's size."
    return (f"{note} logit_effect is an estimate in logits." if "logit_effect" in frame else note,)


def _named_ids(vocabulary: Vocabulary, tokens: TokensLike | None) -> list[int] | None:
    return None if tokens is None else list(dict.fromkeys(vocabulary.ids(tokens)))


def _candidates(named: list[int] | None, searched: Int[Tensor, " n"], wanted: int) -> Candidates:
    """The tokens that the user named, or else the best of those searched."""
    return Candidates(searched, wanted) if named is None else Candidates(searched.new_tensor(named), None)


def counted(view: View, frame: pd.DataFrame, text: Split, window: int | None) -> TripleCounts:
    """How often each of the frame's triples occurs, with its source at most `window` tokens back."""
    if window is None:
        window = min(view.n_ctx, 128) - 1
    check_count("window", window)
    triples = frame[[f"{role}_id" for role in ROLES]].to_numpy()
    return count_triples(text, triples, window, view.vocabulary.start)


def search(
    view: View,
    head: HeadsLike | None,
    tokens: tuple[TokensLike | None, ...],
    text: Corpus | None,
    *,
    k: int,
    n_sources: int,
    max_vocabulary: int | None = None,
    embedding: str = "auto",
    offset: int = 0,
    suppressed: bool = False,
) -> SkipTrigrams:
    """The table without counts. `tokens` holds the named sources, destinations and outs."""
    view.heads.need_layers(1, "skip_trigrams")
    heads = view.heads.many(head)
    check_count("The number of heads", len(heads))
    check_count("k", k)
    check_count("n_sources", n_sources)
    X = Embedding(view, embedding)
    offset_used = offset_convention(view, offset)
    sources, destinations, outs = map(_named_ids, (view.vocabulary, view.vocabulary, view.outputs), tokens)

    frequency = frequencies(view, text)
    searched = frequency.commonest(max_vocabulary)
    roles = Roles(
        _candidates(sources, searched, n_sources),
        _candidates(destinations, searched, k),
        _candidates(outs, out_tokens(view, searched), k),
    )
    n_rows = len(heads) * roles.n_triples
    check_fits(f"A table of {n_rows:,} rows", _BYTES_A_ROW * n_rows, CPU, "Name fewer tokens or heads, or lower k.")
    triples = find_triples(X, heads, roles, frequency.p**_FREQUENCY_POWER, offset, suppressed)

    row_heads = [head for head in heads for _ in range(roles.n_triples)]
    frame = _frame(view.vocabulary, row_heads, triples)
    layers = list(by_layer(heads))
    typical = Typical.of(X, layers)
    if typical.logit_factors is not None:
        frame["logit_effect"] = frame["effect"] * [typical.logit_factors[layer][index] for layer, index in row_heads]

    notes = X.notes + left_out(view, "score cap", "window", "ALiBi", *OF_OV, *OF_LOGITS)
    if len(searched) < int((frequency.p > 0).sum()):
        notes += (f"Only the {len(searched):,} commonest tokens were searched.",)
    notes += typical.position_notes(heads) + view.vocabulary.start_notes + _scale_notes(view, frame)
    return SkipTrigrams(
        title="Skip-trigrams: [source] ... [destination] -> " + ("not [out]" if suppressed else "[out]"),
        tensor=triples.values,
        conventions={"embedding": X.label(*layers), "frequencies": frequency.origin, **offset_used},
        notes=notes,
        _frame=frame,
        _value="effect",
        _unit="effect (unscaled)",
        _signed=suppressed or None not in (sources, destinations, outs),
        _label=TRIPLE_LABEL,
        _of="triple",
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
    max_vocabulary: int | None = None,
    start_token: Token | None = None,
    embedding: EmbeddingName = "auto",
    offset: int = 0,
) -> SkipTrigrams:
    """Which patterns `[source] ... [destination] -> [out]` a head's weights hold.

    At the destination token, the head attends back to the source token and raises the logit of the out token.
    Sources are ranked by their best `qk` times their best `ov`, with a slight preference for common tokens.
    Name `sources`, `destinations` or `outs` to look tokens up, or all three for one triple, head by head.

    Args:
        model: A TransformerLens model.
        head: One head, such as "L0H3", or several. By default, all.
        sources: The tokens that are attended to, by text or id. By default, the best `n_sources`.
        destinations: The tokens that attend. By default, each source's best `k`.
        outs: The tokens that are predicted. By default, each source's best `k`.
        k: How many destinations, and how many outs, to list for each source.
        n_sources: How many sources to list for each head.
        suppressed: List the outs that a head lowers most instead.
        corpus: Text, as a `Corpus` or flat ids. It gives the token frequencies, and each triple is counted in it.
        window: In counting, how many tokens back the source may be. By default 127, or what the context allows.
        max_vocabulary: Search only this many of the commonest tokens, which is quicker.
        start_token: The token that opens every input, for a model that has no tokenizer to name one and was not
            given one by `attn_only`.
        embedding: What stands for a token, as in `qk_circuit`.
        offset: With rotary positions, how many places back the source is.

    Returns:
        `SkipTrigrams`, whose `.tensor` is [triple, (qk, ov)]. `.df` has a row for each triple: `qk`, the attention
        score less the start token's; `ov`, what full attention adds to the out; `effect`, what the triple adds when
        the source competes with the start token alone; and `kind`, such as "copying". `ov` and `effect` come before
        the model's norms divide them, so `logit_effect` estimates the effect in logits, at the norms' typical scales
        on random tokens. A corpus adds `contexts`, how often the destination has the source before it; `count`, how
        often the out then follows; and `lift`, that rate over the rate after the destination anywhere.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-1l")
        >>> table = tlc.skip_trigrams(model, "L0H3", sources=" try", k=1)
        >>> table.df["out"].tolist()  # What this head predicts once it has seen " try".
        [' except']
    """
    view = read(model, *EVERY_PART).starting_with(start_token)
    text = None if corpus is None else as_corpus(corpus, view.vocabulary)
    table = search(
        view,
        head,
        (sources, destinations, outs),
        text,
        k=k,
        n_sources=n_sources,
        max_vocabulary=max_vocabulary,
        embedding=embedding,
        offset=offset,
        suppressed=suppressed,
    )
    if text is None:
        return table
    counts = counted(view, table.df, whole(text), window)
    return replace(table, _frame=table.df.assign(count=counts.count, contexts=counts.contexts, lift=counts.lift))
