"""A question put to a model: its prompts, their corrupt twins, the positions that it is about, and the measure."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.memory import check_fits, fewest_tokens, rows_at_once
from tl_circuits.inputs.answers import read_answers, spacing_notes
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.measures import LogitDifference, Logits, LogProbability, Measure, MinusKL, Rows, Values
from tl_circuits.inputs.metrics import UsersMetric
from tl_circuits.inputs.positions import position_mask
from tl_circuits.inputs.reading import as_batch
from tl_circuits.inputs.scrambling import N_DRAWS, scramble
from tl_circuits.inputs.spans import PositionGroups, Spans
from tl_circuits.model.footprint import Footprint
from tl_circuits.model.view import View

Ids = Int[Tensor, "sequence seq"]

_SAMPLE = 8


@dataclass(frozen=True, eq=False)
class Piece:
    """The rows of a task that go through the model together. A row's sequences are next to one another."""

    task: "Task"
    indices: list[int]
    rows: Rows  # The same, on the model's device.
    width: int
    opening: int  # How many of the first positions are alike in every pair, and come before any that is scored.
    first_scored: int

    def of(self, values: Tensor) -> Tensor:
        """This piece's part of a tensor [row, seq, ...], for each of its sequences."""
        return values[self.rows, : self.width].repeat_interleave(self.task.n_sequences, 0)

    @cached_property
    def clean(self) -> Ids:
        return self.task.sequences[0][self.rows, :, : self.width].flatten(0, 1)

    @cached_property
    def corrupt(self) -> Ids:
        return self.task.sequences[1][self.rows, :, : self.width].flatten(0, 1)

    @cached_property
    def places(self) -> Int[Tensor, "sequence place"]:
        return self.task.measure.places[self.rows].flatten(0, 1)

    @cached_property
    def columns(self) -> Int[Tensor, "sequence column"] | None:
        columns = self.task.measure.columns
        return None if columns is None else columns[self.rows]

    def repeated(self, n_copies: int) -> "Piece":
        return replace(self, indices=self.indices * n_copies, rows=self.rows.repeat(n_copies))

    def by_row(self, values: Tensor) -> Tensor:
        """[sequence, ...] as [row, sequence, ...]."""
        return values.unflatten(0, (len(self.indices), -1))

    def measured(self, logits: Logits, clean_logits: Logits) -> Values:
        return self.task.measure(logits, self.rows, clean_logits)


@dataclass(frozen=True, eq=False)
class Task:
    """`corrupt` has the shape and the padding of `clean`."""

    view: View
    clean: Batch
    corrupt: Batch
    measure: Measure
    positions: Any = None
    spans: Spans | None = None

    @classmethod
    def of(
        cls, view: View, clean: Any, corrupt: Any, target: Any, versus: Any, metric: Any, seed: int = 0, **where: Any
    ) -> "Task":
        """With no `corrupt`, the twins are scrambled. `where` has the `positions` and the `spans`."""
        prompts = as_batch(view, clean)
        twins = (
            scramble(view, prompts, None, N_DRAWS, seed) if corrupt is None else as_batch(view, corrupt, like=prompts)
        )
        if len(prompts) == 1:
            every_row = prompts.tokens.new_zeros(len(twins))
            prompts = replace(prompts[every_row], notes=prompts.notes, doubt=prompts.doubt)
        twins = paired_with(view, prompts, twins, ("clean", "corrupt"))
        return cls(view, prompts, twins, chosen_measure(view, prompts, target, versus, metric), **where)

    def __len__(self) -> int:
        return len(self.clean)

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.clean.notes + self.corrupt.notes + self.measure.notes))

    @property
    def n_sequences(self) -> int:
        """For each row."""
        return self.measure.places.shape[1]

    @cached_property
    def _prompts(self) -> tuple[list[list[int]], list[list[int]]]:
        return self.clean.rows(), self.corrupt.rows()

    @cached_property
    def _continuations(self) -> list[list[list[int]]]:
        return self.measure.continuations or [[[]]] * len(self)

    @cached_property
    def _lengths(self) -> list[int]:
        """Of each row's longest sequence."""
        pairs = zip(self._prompts[0], self._continuations, strict=True)
        return [len(prompt) + max(map(len, continuations)) for prompt, continuations in pairs]

    @property
    def width(self) -> int:
        return max(self.clean.length, *self._lengths)

    @cached_property
    def sequences(self) -> Int[Tensor, "2 row sequence seq"]:
        """The clean prompts and then the corrupt ones, each followed by all but the last token of an answer."""
        rows = []
        for prompts in self._prompts:
            for prompt, continuations in zip(prompts, self._continuations, strict=True):
                rows += [prompt + continuation for continuation in continuations]
        start = self.view.vocabulary.start
        tokens = Batch.of_rows(rows, start).tokens
        tokens = torch.nn.functional.pad(tokens, (0, self.width - tokens.shape[1]), value=start)
        return tokens.view(2, len(self), self.n_sequences, -1).to(self.view.device)

    @cached_property
    def _is_answer(self) -> Bool[Tensor, "row seq"]:
        places = torch.arange(self.width, device=CPU)
        prompt_ends = places.new_tensor([len(prompt) for prompt in self._prompts[0]])
        return (places >= prompt_ends[:, None]) & (places < places.new_tensor(self._lengths)[:, None])

    @cached_property
    def covered(self) -> Bool[Tensor, "row seq"]:
        """On the CPU, the `positions`. By default they include an answer's tokens, and otherwise only the prompt's."""
        mask = position_mask(self.positions, self.clean, self.view.vocabulary).to(CPU)
        if not mask.any():
            raise CircuitsError("positions holds no real token, so there is nothing to patch or ablate.")
        mask = torch.nn.functional.pad(mask, (0, self.width - self.clean.length))
        return mask | self._is_answer if self.positions is None else mask

    @cached_property
    def groups(self) -> PositionGroups:
        return PositionGroups.of(self.clean, self.view.vocabulary, self.spans, self._is_answer)

    @cached_property
    def distinct(self) -> list[list[int]]:
        """A row for each pair, however many copies it has. A pair and its mirror image are put together."""
        rows: dict[frozenset[tuple[int, ...]], dict[tuple[int, ...], int]] = {}
        for row, pair in enumerate(zip(*self._prompts, strict=True)):
            rows.setdefault(frozenset(map(tuple, pair)), {}).setdefault(tuple(pair[0]), row)
        return [list(mirrored.values()) for mirrored in rows.values()]

    # Dividing the rows among passes.

    @cached_property
    def _first_scored(self) -> list[int]:
        return list(self.measure.places.flatten(1).amin(1).tolist())

    @cached_property
    def _openings(self) -> list[int]:
        shared = (len(commonprefix(pair)) for pair in zip(*self._prompts, strict=True))
        return [min(pair) for pair in zip(shared, self._first_scored, strict=True)]

    def by_opening(self, rows: Iterable[int]) -> list[int]:
        return sorted(rows, key=lambda row: (self._openings[row], self._lengths[row], row))

    def pieces_of(self, groups: list[list[int]], *, crops: bool = True) -> list[Piece]:
        """All the rows go to the device together, so that no piece has to wait."""
        on_device = self.clean.tokens.new_tensor([row for group in groups for row in group])
        pieces = []
        for group, rows in zip(groups, on_device.split(list(map(len, groups))), strict=True):
            width = max(self._lengths[row] for row in group) if crops else self.width
            opening = min(self._openings[row] for row in group)
            pieces.append(Piece(self, group, rows, width, opening, min(self._first_scored[row] for row in group)))
        return pieces

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.view, self.width, self.measure.places.shape[2])

    def pieces(
        self, numbers_per_token: int, *, skips: bool, whole: bool = False, rows: list[int] | None = None
    ) -> list[Piece]:
        """As many rows in each as fit, or with `whole` all of them.

        If the passes skip an opening, rows whose openings are alike in length go together. The first piece is then
        a sample of them all. Otherwise the rows keep their order and their width, which a user's hook may rely on.
        """
        view, rows = self.view, list(range(len(self))) if rows is None else rows
        row_size = self.n_sequences * self.width * numbers_per_token
        if whole:
            what, remedy = "A metric, which must see every row at once,", "Use target= and versus=, or fewer rows."
            check_fits(what, len(rows) * row_size * view.dtype.itemsize, view.device, remedy)
        most = len(rows) if whole else rows_at_once(len(rows), row_size, view.empty)
        if whole or not skips or len({self._openings[row] for row in rows}) == 1:
            count = -(-len(rows) // most)
            return self.pieces_of([rows[first::count] for first in range(count)], crops=skips and not whole)

        sample = rows[:: -(-len(rows) // min(most, _SAMPLE))]
        groups: list[list[int]] = [sample]
        is_full = True
        for opening, alike in groupby(self.by_opening(set(rows) - set(sample)), key=self._openings.__getitem__):
            for row in alike:
                n_run = self.width - (opening if is_full else self._openings[groups[-1][0]])
                if is_full or (len(groups[-1]) + 1) * n_run > most * self.width:
                    groups.append([])
                groups[-1].append(row)
                is_full = False
            is_full = len(groups[-1]) * (self._lengths[groups[-1][-1]] - opening) >= fewest_tokens(view.device)
        return self.pieces_of(groups)


def need_corrupt(corrupt: Any, analysis: str) -> None:
    """For an analysis that has no scrambled twins by default."""
    if corrupt is None:
        raise CircuitsError(f"{analysis} needs corrupt prompts. scrambled(model, clean) makes some.")


def paired_with(
    view: View, batch: Batch, other: Batch, names: tuple[str, str], *, may_be_longer: bool = False
) -> Batch:
    """`other` with the shape of `batch`, or a refusal that calls the two by their `names`.

    One row of `other` may stand for all. With `may_be_longer`, its rows may have tokens where `batch` has padding.
    """
    if len(other) not in (1, len(batch)):
        raise CircuitsError(
            f"{names[0]} has {len(batch)} rows and {names[1]} has {len(other)}. Give as many, or one for all."
        )
    lengths, other_lengths = batch.lengths, other.lengths.expand(len(batch))
    only_shorter_is_wrong = may_be_longer and other.length == batch.length
    is_misfit = other_lengths < lengths if only_shorter_is_wrong else other_lengths != lengths
    if is_misfit.any():
        row = int(is_misfit.long().argmax())
        ours, theirs = batch.rows()[row], other.rows()[row % len(other)]
        first, second = (view.vocabulary.texts(ids[:20]) for ids in _differing(ours, theirs))
        raise CircuitsError(
            f"Row {row} has {len(ours)} tokens in {names[0]} and {len(theirs)} in {names[1]}: {first!r} against "
            f"{second!r}. A pair must have the same length, so that its positions line up. Choose other words, or "
            "make a twin with scrambled(model, prompt, span)."
        )
    width = min(batch.length, other.length)
    tokens = batch.tokens.clone()
    tokens[:, :width] = other.tokens[:, :width]
    return Batch(tokens, batch.real, notes=other.notes)


def _differing(first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
    """What is left of each between their shared opening and their shared ending."""
    n_before = len(commonprefix([first, second]))
    first, second = first[n_before:], second[n_before:]
    n_after = len(commonprefix([first[::-1], second[::-1]]))
    return first[: len(first) - n_after], second[: len(second) - n_after]


def chosen_measure(view: View, prompts: Batch, target: Any, versus: Any, metric: Any) -> Measure:
    if (metric is None) == (target is None) or (metric is not None and versus is not None):
        raise CircuitsError(
            "Say what to measure: either target= (and perhaps versus=), the answer, or metric=, 'kl' or a function."
        )
    if metric is not None:
        return MinusKL(prompts) if isinstance(metric, str) and metric == "kl" else UsersMetric(prompts, metric)
    given = {"target": target} if versus is None else {"target": target, "versus": versus}
    by_name = [read_answers(view, prompts, name, answers) for name, answers in given.items()]
    answers = [list(row) for row in zip(*by_name, strict=True)]
    measure: Measure
    if versus is not None and all(len(answer) == 1 for row in answers for answer in row):
        measure = LogitDifference(prompts, [[answer[0] for answer in row] for row in answers])
    else:
        measure = LogProbability(prompts, answers)
    measure.notes = tuple(note for name in given for note in spacing_notes(view, prompts, name, given[name]))
    return measure
