"""A task's rows, divided into those to train on and those to hold out. Copies of a row all fall on one side."""

import hashlib

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.training.recipe import Recipe
from tl_circuits.training.rows import Rows, Sampled, Stored

Counted = Bool[Tensor, "#rows seq-1"]

_ONE_IN = 20  # The share of rows that is held out.
_COUNTED_TOKENS = 2**18  # How many of a sampling function's are drawn to find each token's frequency.
_MOST_DRAWS = 1000  # For one batch.
_TRAINING, _HELD_OUT, _COUNTING = range(3)  # Separate streams of random numbers.

_TOO_FEW = "The task has too few different rows to hold any out, so it has no held-out figures."
_NOT_APART = "This run began before held-out rows were kept apart, so some of them may also be trained on."


def _examples(rows: Rows, counted: Counted) -> np.ndarray:
    """The rows up to their last answer. What follows that can't tell two of them apart."""
    last = int(counted.any(0).nonzero().max())
    return rows[:, : last + 2].numpy().astype("<i8")


def _notes(n_held_out: int, recipe: Recipe) -> tuple[str, ...]:
    if not recipe.keeps_apart:
        return (_NOT_APART,)
    return (f"{n_held_out:,} rows are held out, and no copy of them is trained on." if n_held_out else _TOO_FEW,)


class DividedRows:
    """Stored rows. A twentieth of the different ones are held out, and the seed plays no part."""

    def __init__(self, source: Stored, counted: Counted, most_held_out: int, recipe: Recipe) -> None:
        self._rows, self._counted, self._recipe = source.rows, counted, recipe
        usable = counted.any(1).nonzero()[:, 0].numpy()
        if len(usable) < 2:
            raise CircuitsError("A task needs two rows or more, as some are held out. For text, pass flat ids.")
        originals = usable  # For each row, the first that is like it.
        if recipe.keeps_apart:
            examples = _examples(source.rows, counted)[usable]
            _, firsts, kinds = np.unique(examples, axis=0, return_index=True, return_inverse=True)
            originals = usable[firsts[kinds.ravel()]]
        different = np.random.default_rng(0).permutation(usable[originals == usable])
        n_held_out = min(most_held_out, max(1, len(different) // _ONE_IN), len(different) - 1)
        held, kept = different[:n_held_out], different[n_held_out:]
        copies = usable[(originals != usable) & ~np.isin(originals, held)]
        self._training = torch.from_numpy(np.concatenate([kept, copies]))

        self.held_out = source.rows[torch.from_numpy(held)], counted[torch.from_numpy(held)]
        self.seen, self.signature, self.notes = source.rows[self._training], source.rows, _notes(n_held_out, recipe)

    def batch(self, step: int) -> tuple[Rows, Counted]:
        random = np.random.default_rng([self._recipe.seed, step])
        chosen = self._training[torch.from_numpy(random.integers(len(self._training), size=self._recipe.batch_size))]
        return self._rows[chosen], self._counted[chosen]


class DividedDraws:
    """A sampling function's rows. One in twenty is held out by its hash, and skipped whenever training draws it."""

    def __init__(self, source: Sampled, counted: Counted, most_held_out: int, recipe: Recipe) -> None:
        self._source, self._counted, self._recipe = source, counted, recipe
        held = self.signature = self._many(most_held_out, _HELD_OUT)
        self._skips = False
        if recipe.keeps_apart:
            drawn = self._many(_ONE_IN * most_held_out, _HELD_OUT)
            held = drawn[self._is_held_out(drawn)]
            # With only a few different rows, the hash may pick none of them, or most.
            self._skips = 0 < 2 * len(held) < len(drawn)
            held = held[: most_held_out if self._skips else 0]
        self.held_out = held, counted.expand(len(held), -1)
        self.seen = self._trainable(self._many(max(1, _COUNTED_TOKENS // source.width), _COUNTING))
        self.notes = _notes(len(held), recipe)

    def _many(self, count: int, stream: int) -> Rows:
        """Drawn in several calls, since a function may make one random choice for a whole batch."""
        size = min(count, 256)
        return torch.cat([self._source.draw(size, self._recipe.seed, stream, call) for call in range(count // size)])

    def _is_held_out(self, rows: Rows) -> Bool[Tensor, " rows"]:
        digests = (hashlib.sha256(row.tobytes()).digest() for row in _examples(rows, self._counted))
        return torch.from_numpy(np.array([int.from_bytes(digest, "big") % _ONE_IN == 0 for digest in digests]))

    def _trainable(self, rows: Rows) -> Rows:
        return rows[~self._is_held_out(rows)] if self._skips else rows

    def batch(self, step: int) -> tuple[Rows, Counted]:
        size, keys = self._recipe.batch_size, (self._recipe.seed, _TRAINING, step)
        rows = self._trainable(self._source.draw(size, *keys))
        for attempt in range(1, _MOST_DRAWS):
            if len(rows) >= size:
                return rows[:size], self._counted.expand(size, -1)
            rows = torch.cat([rows, self._trainable(self._source.draw(size, *keys, attempt))])
        raise CircuitsError(
            f"Asked for {size} rows, the sampling function gives only held-out ones, again and again. "
            "Let it draw in the same way whatever the batch size."
        )
