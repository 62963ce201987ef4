"""Where a task's rows come from: a table of ids, or the user's function that draws them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.utils.data import TensorDataset

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.view import View

Rows = Int[Tensor, "rows seq"]
Sampler = Callable[[int, torch.Generator], Any]

_TRIAL_ROWS = 16


def is_task(corpus: Any) -> bool:
    is_nested = isinstance(corpus, list | tuple) and len(corpus) > 0 and not isinstance(corpus[0], str | int)
    return callable(corpus) or isinstance(corpus, TensorDataset) or is_nested or getattr(corpus, "ndim", 1) > 1


def _as_rows(given: Any, what: str, view: View) -> Rows:
    """Checked ids on the CPU. A row's last token is only predicted, so the model need not be able to read it."""
    expected = f"{what} must be whole-number ids shaped [rows, seq]"
    if isinstance(given, TensorDataset):
        if len(given.tensors) != 1:
            raise CircuitsError(
                f"This TensorDataset holds {len(given.tensors)} tensors. A model learns each row's next tokens, so "
                "join every input to its answer in one row of ids, and name the answers with loss_positions."
            )
        (given,) = given.tensors
    if isinstance(given, list | tuple) and given and all(isinstance(row, Tensor) for row in given):
        given = [row.tolist() for row in given]
    if not isinstance(given, Tensor):
        try:
            array = np.asarray(given)
            given = torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array)
        except (TypeError, ValueError, RuntimeError):
            raise CircuitsError(f"{expected}; got a {type(given).__name__} of uneven or other items.") from None
    if given.ndim != 2 or given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise CircuitsError(f"{expected}; got {given.dtype} shaped {list(given.shape)}.")
    if len(given) == 0 or given.shape[1] < 2:
        raise CircuitsError(f"{expected}, with two tokens or more in a row; got the shape {list(given.shape)}.")
    if given.shape[1] > view.n_ctx + 1:
        raise CircuitsError(
            f"Rows of {given.shape[1]:,} tokens are too long for this model's context of {view.n_ctx:,}. "
            f"Build it with n_ctx={given.shape[1]}."
        )
    rows = given.detach().to(CPU, torch.long)
    view.vocabulary.check_range(int(rows.min()), int(rows[:, :-1].max()))
    return rows


class Stored:
    def __init__(self, rows: Any, view: View) -> None:
        self.rows = _as_rows(rows, "A task's rows", view)
        self.width = self.rows.shape[1]


class Sampled:
    def __init__(self, sample: Sampler, view: View) -> None:
        self._sample, self._view = sample, view
        self._check_signature()
        with torch.random.fork_rng(devices=[]):
            first, second = (self._call(_TRIAL_ROWS, seed=0) for _ in range(2))
        if not torch.equal(first, second):
            raise CircuitsError(
                "The sampling function gave different rows for the same generator, so the run could not be repeated "
                "or resumed. Draw with the one that it is given, as in torch.randint(..., generator=generator)."
            )
        self.width = first.shape[1]

    def _check_signature(self) -> None:
        try:
            inspect.signature(self._sample).bind(_TRIAL_ROWS, None)
        except TypeError:
            raise CircuitsError("A sampling function takes two arguments: sample(batch_size, generator).") from None
        except ValueError:  # Some callables don't show their signature.
            pass

    def _call(self, count: int, seed: int) -> Rows:
        rows = _as_rows(self._sample(count, generator(seed)), "What the sampling function returns", self._view)
        if len(rows) != count:
            raise CircuitsError(f"The sampling function was asked for {count} rows, and returned {len(rows)}.")
        return rows.clone()  # It may fill the same buffer again.

    def draw(self, count: int, *keys: int) -> Rows:
        """The same keys always give the same rows."""
        rows = self._call(count, seed=int(np.random.SeedSequence(keys).generate_state(1)[0]))
        if rows.shape[1] != self.width:
            raise CircuitsError(
                f"The sampling function returned rows of {self.width} tokens, and then of {rows.shape[1]}. "
                "Give them all one length."
            )
        return rows


def as_source(corpus: Any, view: View) -> Stored | Sampled:
    return Sampled(corpus, view) if callable(corpus) else Stored(corpus, view)
