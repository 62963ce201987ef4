"""Bigram and skip-trigram counts, in one pass over text and in memory that does not grow with it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tl_circuits.core.corpus import Ids, Split
from tl_circuits.core.progress import progress


@dataclass(frozen=True)
class BigramCounts:
    """Only the pairs that occur, as sorted keys `token * size + next`."""

    size: int
    keys: Ids
    counts: Ids

    @classmethod
    def of(cls, text: Split, size: int) -> "BigramCounts":
        keys = counts = np.zeros(0, dtype=np.int64)
        for chunk, _ in text.chunks(overlap=1):
            new_keys, new_counts = np.unique(chunk[:-1] * size + chunk[1:], return_counts=True)
            keys, places = np.unique(np.concatenate([keys, new_keys]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, new_counts]), len(keys)).astype(np.int64)
        return cls(size, keys, counts)

    @property
    def pairs(self) -> tuple[Ids, Ids]:
        return self.keys // self.size, self.keys % self.size

    @property
    def totals(self) -> Ids:
        """How often each token is followed by anything."""
        return np.bincount(self.pairs[0], self.counts, self.size).astype(np.int64)

    def count(self, tokens: Ids, following: Ids) -> Ids:
        wanted = tokens * self.size + following
        places = np.searchsorted(self.keys, wanted)
        keys, counts = np.append(self.keys, -1), np.append(self.counts, 0)  # For a place past the last key.
        return np.where(keys[places] == wanted, counts[places], 0)

    def smoothed(self, tokens: Ids, following: Ids, discount: float = 0.75) -> NDArray[np.float64]:
        """The probability of each `following` token, by interpolated Kneser-Ney smoothing.

        That takes `discount` from each pair's count, and shares it among all tokens by how many different tokens
        each has followed, plus one. So a pair that never occurred still has some probability.
        """
        first, second = self.pairs
        backoff = (np.bincount(second, minlength=self.size) + 1) / (len(self.keys) + self.size)
        totals, variety = self.totals[tokens], np.bincount(first, minlength=self.size)[tokens]
        kept = np.maximum(self.count(tokens, following) - discount, 0)
        mixed = (kept + discount * variety * backoff[following]) / np.maximum(totals, 1)
        return np.where(totals > 0, mixed, backoff[following])


@dataclass(frozen=True)
class TripleCounts:
    count: Ids  # The destination with the source before it, then the out.
    contexts: Ids  # The destination with the source before it.
    bigram_rate: NDArray[np.float64]  # How often the out follows the destination, source or no source.

    @property
    def expected(self) -> NDArray[np.float64]:
        return self.contexts * self.bigram_rate

    @property
    def lift(self) -> NDArray[np.float64]:
        """How many times more often the out follows than its bigram rate predicts. NaN where nothing is expected."""
        return self.count / np.where(self.expected > 0, self.expected, np.nan)


def _places_of(tokens: Ids, chunk: Ids) -> dict[int, Ids]:
    """Where each of these tokens occurs, in rising order."""
    order = np.argsort(chunk, kind="stable")
    starts, stops = np.searchsorted(chunk[order], [tokens, tokens + 1])
    return {token: order[start:stop] for token, start, stop in zip(tokens.tolist(), starts, stops, strict=True)}


def count_triples(text: Split, triples: Ids, window: int, boundary: int) -> TripleCounts:
    """Count rows of (source, destination, out). The source is at most `window` back, with no `boundary` between."""
    rows_of: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, (source, destination, _) in enumerate(triples.tolist()):
        rows_of[destination][source].append(row)
    count, contexts, bigrams, totals = np.zeros((4, len(triples)), dtype=np.int64)
    with progress(None, "Counting", total=len(text), unit_scale=True) as bar:
        for chunk, lead in text.chunks(overlap=window + 1):
            places = _places_of(np.unique(triples[:, :2]), chunk)
            document_start = np.maximum.accumulate(np.where(chunk == boundary, np.arange(len(chunk)), 0))
            for destination, sources in rows_of.items():
                # The last place of a chunk is counted in the next, where its successor is known.
                at = places[destination]
                at = at[(at >= lead - 1) & (at < len(chunk) - 1)]
                earliest, following = np.maximum(at - window, document_start[at]), chunk[at + 1]
                for source, rows in sources.items():
                    nearest = np.append(-1, places[source])[np.searchsorted(places[source], at)]
                    has_source = nearest >= earliest
                    matches = following == triples[rows, 2][:, None]
                    count[rows] += (matches & has_source).sum(1)
                    contexts[rows] += np.count_nonzero(has_source)
                    bigrams[rows] += matches.sum(1)
                    totals[rows] += len(at)
            bar.update(len(chunk) - lead)
    return TripleCounts(count, contexts, bigrams / np.maximum(totals, 1))
