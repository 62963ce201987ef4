"""The direct path, `X W_U + b_U`. With no layers, its optimum is the bigram log-probability."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.corpus import Corpus, as_corpus, divide, whole
from tl_circuits.core.devices import CPU, vocabulary_tiles
from tl_circuits.core.errors import check_choice, check_count
from tl_circuits.core.ngrams import BigramCounts
from tl_circuits.core.norms import centre
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import check_predictable, frequencies, out_tokens
from tl_circuits.host.support import read
from tl_circuits.results.tables import Bigrams
from tl_circuits.weights.omissions import OF_LOGITS, left_out

_DEFAULT_TOKENS = 50


class _DirectPath:
    def __init__(self, X: Embedding) -> None:
        self.X, self.view, self.layer = X, X.view, X.view.heads.n_layers
        self.bias = centre(self.view.unembedding.b)

    def tiles(self, count: int) -> list[slice]:
        return vocabulary_tiles(count, self.view.n_outputs, self.view.device)

    def rows(self, tokens: Int[Tensor, " n"]) -> Float[Tensor, "n vocab"]:
        return self.view.unembedding.table(self.X.rows(tokens, self.layer)).add_(self.bias)

    def columns(self, following: Int[Tensor, " n"]) -> Float[Tensor, "n vocab"]:
        directions = self.view.unembedding.directions(following) - self.view.unembedding.mean_direction
        return self.X.times(directions.T, self.layer).T + self.bias[following, None]

    def log_probabilities(self, tokens: np.ndarray, following: np.ndarray) -> np.ndarray:
        """For pairs sorted by their first token, each of whose rows is made once."""
        unique, rows = np.unique(tokens, return_inverse=True)
        ids, places, columns = (torch.tensor(a, device=CPU).to(self.view.device) for a in (unique, rows, following))
        found = []
        for part in progress(self.tiles(len(unique)), "Bigrams"):
            pairs = slice(*np.searchsorted(rows, [part.start, part.stop]))
            found.append(self.rows(ids[part]).log_softmax(1)[places[pairs] - part.start, columns[pairs]])
        return torch.cat(found).cpu().double().numpy()


def _fit(path: _DirectPath, corpus: Corpus, counts: BigramCounts) -> dict[str, float]:
    counted = np.log(counts.counts / counts.totals[counts.pairs[0]])
    fit = {"divergence": np.average(counted - path.log_probabilities(*counts.pairs), weights=counts.counts)}
    training, held_out = (BigramCounts.of(part, counts.size) for part in divide(corpus))
    if len(held_out.keys):
        fit["loss"] = -np.average(path.log_probabilities(*held_out.pairs), weights=held_out.counts)
        fit["bigram_loss"] = -np.average(np.log(training.smoothed(*held_out.pairs)), weights=held_out.counts)
    return {name: float(value) for name, value in fit.items()}


@analysis
def bigrams(
    model: Any,
    tokens: TokensLike | None = None,
    *,
    k: int = 10,
    corpus: Corpus | Tensor | None = None,
    direction: str = "forward",
    embedding: str = "auto",
) -> Bigrams:
    """The `k` tokens that the direct path puts after each of `tokens`, by default the 50 commonest.

    `direction="backward"` gives the tokens that most raise each of them instead. Either way a row is a
    `token`, the `next` one, and the table's `logit` and `probability`. A `corpus` adds the bigram's `count`
    and `counted_probability`, and the table's fit (see `Bigrams`).
    """
    view = read(model, "embed", "unembed")
    check_count("k", k)
    check_choice("direction", direction, ("forward", "backward"))
    path = _DirectPath(Embedding(view, embedding))
    text = None if corpus is None else as_corpus(corpus, view.vocabulary)
    if text is not None:
        check_predictable(view, text, "bigrams with a corpus")
    known = frequencies(view, text)
    given = known.p.argsort(descending=True, stable=True)[: min(_DEFAULT_TOKENS, len(known.commonest()))]
    if direction == "forward":
        vocabulary, candidates = view.vocabulary, out_tokens(view, known.commonest())
    else:
        vocabulary, candidates, given = view.outputs, known.commonest(), out_tokens(view, given)[:_DEFAULT_TOKENS]
    if tokens is not None:
        given = given.new_tensor(vocabulary.ids(tokens))

    table = path.rows if direction == "forward" else path.columns
    best = [table(given[part])[:, candidates].topk(min(k, len(candidates))) for part in path.tiles(len(given))]
    logits, found = (torch.cat([top.values for top in best]), candidates[torch.cat([top.indices for top in best])])
    pair = given[:, None].expand_as(found).flatten().cpu().numpy(), found.flatten().cpu().numpy()
    first, second = pair if direction == "forward" else pair[::-1]
    order = np.argsort(first, kind="stable")
    frame = pd.DataFrame(
        {
            "token": view.vocabulary.texts(first),
            "next": view.vocabulary.texts(second),
            "token_id": first,
            "next_id": second,
            "logit": logits.flatten().cpu().numpy(),
            "probability": np.exp(path.log_probabilities(first[order], second[order]))[np.argsort(order)],
        }
    )
    fit = {}
    if text is not None:
        counts = BigramCounts.of(whole(text), max(view.vocabulary.size, view.n_outputs))
        frame["count"] = counts.count(first, second)
        frame["counted_probability"] = frame["count"] / np.where(counts.totals > 0, counts.totals, np.nan)[first]
        fit = _fit(path, text, counts)
    shared = "With attention layers, the direct path holds only the bigram statistics that they leave out."
    return Bigrams(
        title="Bigrams of the direct path",
        tensor=logits,
        conventions={"direction": direction, "embedding": path.X.label(path.layer), "frequencies": known.origin},
        notes=path.X.notes + left_out(view, *OF_LOGITS) + (shared,) * (view.heads.n_layers > 0),
        divergence=fit.get("divergence"),
        loss=fit.get("loss"),
        bigram_loss=fit.get("bigram_loss"),
        _frame=frame,
        _value="logit",
        _unit="logit",
        _label="{token} → {next}",
        _of="bigram",
    )
