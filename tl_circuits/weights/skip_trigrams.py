"""Skip-trigrams `[source] ... [destination] -> [out]`.

    qk = (X[destination] W_Q + b_Q) . (X[source] - X[start]) W_K / scale
    ov = X[source] W_V W_O W_U[out]

A destination's scores mean nothing up to a constant, so they are taken against the start token's.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.attention import Attention
from tl_circuits.core.corpus import Corpus, Split, as_corpus, whole
from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import check_count
from tl_circuits.core.heads import Head, HeadsLike, by_layer
from tl_circuits.core.ngrams import TripleCounts, count_triples
from tl_circuits.core.progress import progress
from tl_circuits.core.search import Product, best_rows
from tl_circuits.core.vocabulary import Token, TokensLike, Vocabulary
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import frequencies, out_tokens
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.results.tables import SkipTrigrams
from tl_circuits.weights.circuits import offset_convention
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, left_out
from tl_circuits.weights.typical import Typical

ROLES = ("source", "destination", "out")
TRIPLE_LABEL = "{head}: {source} … {destination} → {out}"

_FREQUENCY_POWER = 0.1  # Without it, rare tokens with noisy embeddings fill the tables.


@dataclass(frozen=True)
class _Candidates:
    """The tokens that may take a role, and how many to list; None lists them all, as they were named."""

    ids: Int[Tensor, " n"]
    listed: int | None

    def best(self, scores: Float[Tensor, "source n"]) -> Int[Tensor, "source listed"]:
        if self.listed is None:
            return torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        return scores.topk(min(self.listed, scores.shape[1])).indices


def _head_rows(
    qk: Product, ov: Product, weights: Float[Tensor, " vocab"], roles: list[_Candidates]
) -> tuple[Int[Tensor, "row 3"], Float[Tensor, "row 2"]]:
    """Each triple's ids, and its qk and ov."""
    sources, destinations, outs = roles
    chosen = torch.arange(len(sources.ids), device=weights.device)
    if sources.listed is not None:
        chosen = best_rows(qk, ov, weights[sources.ids], min(sources.listed, len(chosen)))
    triples, values = [], []
    for part in chosen.split(128):
        attends, adds = qk.rows[part] @ qk.columns.T, ov.rows[part] @ ov.columns.T
        to, out = destinations.best(attends * weights[destinations.ids]), outs.best(adds)
        found = sources.ids[part, None, None], destinations.ids[to, None], outs.ids[out][:, None]
        sizes = attends.gather(1, to)[..., None], adds.gather(1, out)[:, None]
        triples.append(torch.stack(torch.broadcast_tensors(*found), -1).flatten(0, 2))
        values.append(torch.stack(torch.broadcast_tensors(*sizes), -1).flatten(0, 2))
    return torch.cat(triples), torch.cat(values)


def _products(
    view: View, attention: Attention, head: int, X: Tensor, ids: Tensor, roles: list[_Candidates], offset: int
) -> tuple[Product, Product]:
    """The head's QK and OV tables, a row for each source. `X` has a row for each of `ids`, which rise but for
    the last, the start token.
    """
    sources, destinations = (torch.searchsorted(ids[:-1], role.ids) for role in roles[:2])
    queries, keys, values = (X @ torch.cat([attention.projection(kind).W[head] for kind in "QKV"], 1)).chunk(3, 1)
    queries = queries + attention.Q.b[head]
    if attention.Q.head_norm.rescales:  # A token alone has its own scale, so a table can have QK norm whole.
        queries, keys = attention.Q.vectors(X, head), attention.K.vectors(X, head)
    queries = attention.at_offset(queries[destinations], offset) / attention.divisor
    written = view.unembedding.table(attention.W_O[head]).T[roles[2].ids]
    return Product(keys[sources] - keys[-1], queries), Product(values[sources], written)


def triple_kind(source: str, destination: str, out: str, same_id: bool, has_text: bool) -> str:
    if same_id or not has_text:
        return "copying" if same_id else "other"
    word, start, rest = (token.strip().casefold() for token in (source, destination, out))
    if word and word == rest:
        return "variant"
    joined = out[:1].strip() and start and word.isalnum()
    return "split word" if joined and word.startswith(start + rest) else "other"


def _kind(kind: str, ov: float) -> str:
    """A head that lowers the token it attends to does the opposite of copying it."""
    if ov >= 0:
        return kind
    return "suppression" if kind in ("copying", "variant") else "other"


def _scale_notes(view: View, frame: pd.DataFrame) -> tuple[str, ...]:
    if not view.final_norm.rescales:
        return ()
    note = "ov and effect are unscaled: the model's norms have yet to divide them by the stream's size."
    return (f"{note} logit_effect is an estimate in logits." if "logit_effect" in frame else note,)


def _frame(vocabulary: Vocabulary, heads: list[str], ids: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    texts = [vocabulary.texts(column) for column in ids.T]
    kinds = [
        _kind(triple_kind(source, destination, out, same, vocabulary.tokenizer is not None), ov)
        for source, destination, out, same, ov in zip(*texts, ids[:, 0] == ids[:, 2], values[:, 1], strict=True)
    ]
    qk, ov = values.T
    return pd.DataFrame(
        {"head": heads}
        | dict(zip(ROLES, texts, strict=True))
        | {f"{role}_id": column for role, column in zip(ROLES, ids.T, strict=True)}
        | {"qk": qk, "ov": ov, "effect": ov * np.exp(-np.logaddexp(0, -qk)), "kind": kinds}
    )


def counted(view: View, frame: pd.DataFrame, text: Split, window: int | None) -> TripleCounts:
    window = min(view.n_ctx, 128) - 1 if window is None else window
    check_count("window", window)
    return count_triples(text, frame[[f"{role}_id" for role in ROLES]].to_numpy(), window, view.vocabulary.start)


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
    X, conventions = Embedding(view, embedding), offset_convention(view, offset)
    named = [
        None if given is None else list(dict.fromkeys(vocabulary.ids(given)))
        for given, vocabulary in zip(tokens, (view.vocabulary, view.vocabulary, view.outputs), strict=True)
    ]
    known = frequencies(view, text)

    common = known.commonest(max_vocabulary)
    pools = common, common, out_tokens(view, common)
    roles = [
        _Candidates(pool, listed) if ids is None else _Candidates(common.new_tensor(ids), None)
        for pool, ids, listed in zip(pools, named, (n_sources, k, k), strict=True)
    ]
    in_play = torch.cat([torch.cat([roles[0].ids, roles[1].ids]).unique(), common.new_tensor([view.vocabulary.start])])
    n_rows = len(heads) * int(np.prod([min(role.listed or len(role.ids), len(role.ids)) for role in roles]))
    check_fits(f"A table of {n_rows:,} rows", 400 * n_rows, CPU, "Name fewer tokens or heads, or lower k.")
    weights = known.p**_FREQUENCY_POWER

    found: dict[Head, tuple[Tensor, Tensor]] = {}
    layers = by_layer(heads)
    with progress(None, "Skip-trigrams", total=len(heads)) as bar:
        for layer, rows in X.by_layer(layers, in_play):
            attention = view.attention(layer)
            for index in layers[layer]:
                qk, ov = _products(view, attention, index, rows, in_play, roles, offset)
                if suppressed:  # The outs that are lowered most are those that the opposite circuit raises most.
                    ov = Product(-ov.rows, ov.columns)
                found[Head(layer, index)] = _head_rows(qk, ov, weights, roles)
                bar.update()

    triples, values = (torch.cat(parts) for parts in zip(*(found[head] for head in heads), strict=True))
    if suppressed:
        values[:, 1] *= -1
    row_heads = [head for head in heads for _ in range(len(found[head][0]))]
    frame = _frame(view.vocabulary, list(map(str, row_heads)), triples.cpu().numpy(), values.cpu().numpy())
    typical = Typical.of(X, layers)
    if typical.logit_factors is not None:
        factors = [typical.logit_factors[layer][index] for layer, index in row_heads]
        frame["logit_effect"] = frame["effect"] * factors
    is_limited = len(common) < int((known.p > 0).sum())
    searched = (f"Only the {len(common):,} commonest tokens were searched.",) if is_limited else ()
    omitted = left_out(view, "score cap", "window", "ALiBi", *OF_OV, *OF_LOGITS)
    warnings = typical.position_notes(heads) + view.vocabulary.start_notes + _scale_notes(view, frame)
    return SkipTrigrams(
        title="Skip-trigrams: [source] ... [destination] -> " + ("not [out]" if suppressed else "[out]"),
        tensor=values,
        conventions={"embedding": X.label(*layers), "frequencies": known.origin, **conventions},
        notes=X.notes + omitted + searched + warnings,
        _frame=frame,
        _value="effect",
        _unit="effect (unscaled)",
        _signed=suppressed or all(ids is not None for ids in named),
        _label=TRIPLE_LABEL,
        _of="triple",
    )


@analysis
def skip_trigrams(
    model: Any,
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
    embedding: str = "auto",
    offset: int = 0,
) -> SkipTrigrams:
    """For one head, several or all: the best `n_sources` sources, each with `k` destinations and `k` outs.

    Name `sources`, `destinations` or `outs` to look tokens up, or all three for one triple, head by head.
    `suppressed` lists the outs that a head lowers most instead.

    `effect` is what the triple adds to the out when the source competes with the start token alone, before the
    model's norms divide it. `logit_effect` estimates that in logits, at the norms' typical scales on random tokens.
    `start_token` is for a model that has no tokenizer to name one, and was not given one by `attn_only`.

    A `corpus` gives the token frequencies, and each triple's `count`, `contexts` and `lift` over the bigram
    rate, with the source at most `window` tokens back (127, or what the context allows).
    `max_vocabulary` searches only that many of the commonest tokens.
    """
    view = read(model, *EVERY_PART).starting_with(start_token)
    text = None if corpus is None else as_corpus(corpus, view.vocabulary)
    options: dict[str, Any] = {"max_vocabulary": max_vocabulary, "embedding": embedding, "offset": offset}
    table = search(
        view, head, (sources, destinations, outs), text, k=k, n_sources=n_sources, suppressed=suppressed, **options
    )
    if text is None:
        return table
    counts = counted(view, table.df, whole(text), window)
    return replace(table, _frame=table.df.assign(count=counts.count, contexts=counts.contexts, lift=counts.lift))
