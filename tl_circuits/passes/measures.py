"""What is measured on a pass: an answer's logit, the loss, or the user's own metric.

A measure is given `end`, the final stream from position `first_scored` on, and `unembed`, the function that makes
logits of it. So only the positions that are scored need be unembedded.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.devices import check_fits, tiles, vocabulary_tiles
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.parts.norms import soft_capped
from tl_circuits.model.parts.unembedding import Unembedding
from tl_circuits.model.view import View
from tl_circuits.passes.runs import Run

Metric = Callable[..., Any]
Unembed = Callable[[Tensor], Tensor]

_UNSPLIT_LOGITS = 2**26  # Up to this many, a metric sees the whole batch at once.
_TILES_A_PIECE = 32  # A tile is sized for one product. A whole forward pass may hold more.


class Measure(ABC):
    """A pass may hold only some rows of the whole batch, and `rows` always says which."""

    unit: str
    notes: tuple[str, ...] = ()
    has_errors = True  # Whether each row gets a value of its own, so that a standard error can be taken.

    def __init__(self, view: View, batch: Batch) -> None:
        self.view, self.batch = view, batch

    @abstractmethod
    def first_scored(self, rows: slice) -> int:
        """The first position that is needed."""

    @abstractmethod
    def __call__(self, end: Tensor, unembed: Unembed, rows: slice) -> Float[Tensor, "batch n"]:
        """Each row's values."""

    def counted(self, rows: slice) -> Bool[Tensor, "batch n"]:
        """Which of those values count."""
        return self.batch.real[rows, :1]

    def pieces(self, numbers_per_token: int) -> list[slice]:
        """Rows that fit together, if each token takes this much room. Each piece is spread over the whole batch."""
        row_size = self.batch.length * numbers_per_token
        count = len(list(tiles(len(self.batch), row_size // _TILES_A_PIECE, self.view.device)))
        return [slice(first, None, count) for first in range(count)]


class Answer(Measure):
    """The logit of `target`, less that of `versus`, at each row's last real position."""

    def __init__(self, view: View, batch: Batch, target: Any, versus: Any) -> None:
        super().__init__(view, batch)
        columns = [self._ids("target", target)]
        if versus is not None:
            columns.append(self._ids("versus", versus))
        self.ids: Int[Tensor, "batch token"] = torch.stack(columns, 1)
        self.signs = torch.tensor([1] if versus is None else [1, -1], dtype=view.dtype, device=view.device)
        self.unit = "logit" if versus is None else "logit difference"
        self._lengths = batch.lengths.tolist()

    def _ids(self, name: str, given: Any) -> Int[Tensor, " batch"]:
        ids = self.view.vocabulary.ids(given)
        if len(ids) not in (1, len(self.batch)):
            raise CircuitsError(f"{name} is one token, or one for each of the {len(self.batch)} rows; got {len(ids)}.")
        if max(ids) >= (n_outputs := self.view.n_outputs):
            raise CircuitsError(f"{name} has id {max(ids)}, and this model's logits run from 0 to {n_outputs - 1}.")
        return self.batch.tokens.new_tensor(ids).expand(len(self.batch))

    def for_rows(self, rows: Int[Tensor, " n"]) -> "Answer":
        target, *versus = self.ids[rows].unbind(1)
        return Answer(self.view, self.batch[rows], target, versus[0] if versus else None)

    def first_scored(self, rows: slice) -> int:
        return min(self._lengths[rows]) - 1

    def last_of(self, end: Tensor, rows: slice) -> Tensor:
        """Each row's last real position, keeping the axis."""
        n_left_out = self.batch.length - end.shape[1]
        places = self.batch[rows].lengths - 1 - n_left_out
        return end.gather(1, places[:, None, None].expand(-1, 1, end.shape[2]))

    def uncapped(self, scaled: Tensor, unembedding: Unembedding, rows: slice) -> Float[Tensor, "batch token"]:
        """The answer tokens' logits before any soft cap, from a stream that is already divided by the norm's scale."""
        ids = self.ids[rows]
        normed = unembedding.norm.affine(scaled)
        return (normed * unembedding.columns(ids)).sum(-1) + unembedding.raw_bias[ids]

    def __call__(self, end: Tensor, unembed: Unembed, rows: slice) -> Float[Tensor, "batch 1"]:
        last = self.last_of(end, rows)
        if isinstance(unembed, Unembedding):  # Two columns are enough.
            logits = soft_capped(self.uncapped(last, unembed, rows), unembed.soft_cap)
        else:
            logits = unembed(last)[:, 0].gather(1, self.ids[rows])
        return logits @ self.signs[:, None]


class Loss(Measure):
    """The next-token loss at the scored positions."""

    unit = "loss (nats)"

    def __init__(self, view: View, batch: Batch, scored: Bool[Tensor, "batch seq-1"]) -> None:
        super().__init__(view, batch)
        self.scored = scored
        self._first = int(scored.any(0).long().argmax())

    def first_scored(self, rows: slice) -> int:
        return self._first

    def counted(self, rows: slice) -> Bool[Tensor, "batch n"]:
        return self.scored[rows, self._first :]

    def __call__(self, end: Tensor, unembed: Unembed, rows: slice) -> Float[Tensor, "batch n"]:
        targets = self.batch.targets[rows, self._first :].where(self.counted(rows), 0)  # Others may have no logit.
        streams, wanted = end[:, :-1].flatten(0, 1), targets.flatten()
        losses = torch.empty_like(wanted, dtype=self.view.dtype)
        for part in vocabulary_tiles(len(streams), self.view.vocabulary.size, self.view.device):
            logits = unembed(streams[None, part])[0]
            losses[part] = torch.nn.functional.cross_entropy(logits, wanted[part], reduction="none")
        return losses.view(targets.shape)


def _wants_mask(metric: Metric) -> bool:
    """Whether it has a third argument for the mask. One with a default of its own, like `per_prompt=False`, is not."""
    try:
        parameters = list(inspect.signature(metric).parameters.values())
    except (TypeError, ValueError):
        return False
    if len(parameters) < 3:
        return False
    third = parameters[2]
    if third.kind not in (third.POSITIONAL_ONLY, third.POSITIONAL_OR_KEYWORD):
        return False
    return third.default is third.empty or (third.default is None and "mask" in third.name)


class UsersMetric(Measure):
    """`metric(logits, tokens)`, or `metric(logits, tokens, mask)`."""

    unit = "metric"

    def __init__(self, view: View, batch: Batch, metric: Any) -> None:
        if not callable(metric):
            raise CircuitsError(
                f"metric is a function of (logits, tokens) that gives one number for each row; got {metric!r}. "
                "ablation_sweep measures the loss if you leave it out."
            )
        super().__init__(view, batch)
        self.metric = metric
        self._wants_mask = _wants_mask(metric)
        self._is_padded = not bool(batch.real.all())

    def first_scored(self, rows: slice) -> int:
        return 0

    def filled(self, end: Tensor, rows: slice) -> Tensor:
        """Each row's padding takes its last real position, so that `logits[:, -1]` is right for every row."""
        if not self._is_padded:
            return end
        last_real = self.batch[rows].lengths[:, None] - 1
        places = torch.arange(end.shape[1], device=end.device).minimum(last_real)
        return end.gather(1, places[..., None].expand_as(end))

    def of_logits(self, logits: Tensor, rows: slice) -> Float[Tensor, " batch"]:
        """The metric's value for each row. A single number for the whole batch is given to every row."""
        batch = self.batch[rows]
        arguments = [logits, batch.tokens.clone()]
        if self._wants_mask:
            arguments.append(batch.real.clone())
        returned = self.metric(*arguments)
        try:
            value = torch.as_tensor(returned, device=self.view.device, dtype=self.view.dtype)
        except (TypeError, ValueError, RuntimeError):
            raise CircuitsError(f"The metric returned {type(returned).__name__}. Return a tensor of numbers.") from None
        if value.shape not in ((), (len(batch),)):
            raise CircuitsError(
                f"The metric returned shape {list(value.shape)}. Return one number for each of the "
                f"{len(batch)} sequences, or a single number."
            )
        self.has_errors = value.ndim == 1
        return value.expand(len(batch)).clone()  # A view would keep all the logits alive.

    def __call__(self, end: Tensor, unembed: Unembed, rows: slice) -> Float[Tensor, "batch 1"]:
        return self.of_logits(unembed(self.filled(end, rows)), rows)[:, None]

    def _judges_rows_alone(self, rows: slice) -> bool:
        """Whether the metric gives the same for these rows together as for each alone.

        One that closes over a list of answers does not, and must see the whole batch.
        """
        logits = self.filled(Run(self.view, self.batch, rows=rows).own_logits(), rows)
        try:
            together = self.of_logits(logits.clone(), rows)
            is_mean = not self.has_errors
            each = []
            for place, row in enumerate(range(len(self.batch))[rows]):
                each.append(self.of_logits(logits[place, None].clone(), slice(row, row + 1)))
            alone = torch.cat(each)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return False
        return torch.allclose(together, alone.mean() if is_mean else alone, rtol=1e-4, atol=1e-5)

    def for_rows(self, rows: Int[Tensor, " n"]) -> "UsersMetric":
        """A metric that must see the whole batch still does, with zeros for the other rows' logits."""
        some_rows = slice(0, None, max(1, len(self.batch) // 8))
        if len(rows) == len(self.batch) or self._judges_rows_alone(some_rows):
            return UsersMetric(self.view, self.batch[rows], self.metric)

        def within_whole_batch(logits: Tensor, tokens: Tensor) -> Tensor:
            if len(logits) != len(rows):
                raise ValueError("This metric takes all of its rows at once.")
            whole = logits.new_zeros(len(self.batch), *logits.shape[1:]).index_copy(0, rows, logits)
            values = self.of_logits(whole, slice(None))
            if not self.has_errors:
                raise CircuitsError("To hold some pairs out, the metric must return one number for each row.")
            return values[rows]

        return UsersMetric(self.view, self.batch[rows], within_whole_batch)

    def pieces(self, numbers_per_token: int) -> list[slice]:
        """The whole batch at once, unless its logits would be large and the metric can take a few rows at a time."""
        n_logits = self.batch.tokens.numel() * self.view.n_outputs
        numbers_per_token += 2 * self.view.n_outputs
        pieces = super().pieces(numbers_per_token)
        some_rows = slice(0, None, max(1, min(len(pieces), len(self.batch) // 2)))
        if len(pieces) > 1 and n_logits > _UNSPLIT_LOGITS and self._judges_rows_alone(some_rows):
            self.notes = ("The metric was called on a few rows at a time, since all the logits would be large.",)
            return pieces
        n_bytes = self.batch.tokens.numel() * numbers_per_token * self.view.dtype.itemsize
        remedy = "Use target= and versus=, or a metric that judges each row from its own logits and tokens alone."
        check_fits("This metric, which must see every row at once,", n_bytes, self.view.device, remedy)
        return [slice(None)]


def chosen_measure(view: View, batch: Batch, target: Any, versus: Any, metric: Any) -> Answer | UsersMetric:
    if metric is None and target is not None:
        return Answer(view, batch, target, versus)
    if metric is not None and target is None and versus is None:
        return UsersMetric(view, batch, metric)
    raise CircuitsError(
        "Say what to measure: either target= (and perhaps versus=), the answer's token, or metric=, a function."
    )
