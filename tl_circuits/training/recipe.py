"""What the trainer sees at each step, and how fast it learns. Both depend on the step alone, so a resumed
run, or one spread over several processes, needs no other state to match an unbroken one.
"""

import math
from dataclasses import asdict, dataclass
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from tl_circuits.core.corpus import Ids, Split
from tl_circuits.core.errors import CircuitsError, check_count

DEFAULT_STEPS = 1950

_WARM_UP = 40
_COOLING = 0.3

# Repeats teach induction only once text has grown a previous-token head. Afterwards a few keep it sharp.
_REPEATS_FROM, _REPEATS_UNTIL = 400, 1600
_REPEAT_SHARE, _LATE_REPEAT_SHARE = 1 / 2, 1 / 16

# Among thousands of tokens, guessing any that came before pays so well that it can take over a young
# previous-token head. Among a few dozen, only induction pays.
_FIRST_POOL, _POOL_DOUBLES_EVERY = 64, 150


def default_batch_size(length: int, *, is_task: bool) -> int:
    """Rows of this length a step, for about 2,048 tokens. A task's are a multiple of 16, to divide among processes."""
    if is_task:
        return 16 * min(16, math.ceil(2048 / length / 16))
    return max(16, 2048 // length)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int) -> Ids:
    return np.random.default_rng(seed).permutation(count)


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    learning_rate: float
    curriculum: bool
    seed: int
    single_pass: bool = False
    keeps_apart: bool = False  # Whether no copy of a task's held-out rows is trained on. Older runs did not see to it.

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, minimum=0)
        if not (isinstance(self.learning_rate, Real) and 0 < self.learning_rate < math.inf):
            raise CircuitsError(f"learning_rate must be a positive number; got {self.learning_rate!r}.")
        # A checkpoint records these as JSON, which has no place for NumPy's numbers.
        for name, plain in (("steps", int), ("batch_size", int), ("seed", int), ("learning_rate", float)):
            object.__setattr__(self, name, plain(getattr(self, name)))
        for name in ("curriculum", "single_pass"):
            object.__setattr__(self, name, bool(getattr(self, name)))

    @property
    def settings(self) -> dict[str, Any]:
        """As a checkpoint records them. Older ones lack the last two, so those are left out unless they are on."""
        return {
            name: value for name, value in asdict(self).items() if value or name not in ("single_pass", "keeps_apart")
        }

    def check_enough(self, n_tokens: int, n_ctx: int) -> None:
        most_steps = n_tokens // n_ctx // self.batch_size
        if self.single_pass and self.steps > most_steps:
            raise CircuitsError(
                f"A single pass over this corpus lasts {most_steps:,} steps, not {self.steps:,}. Add text, "
                "lower steps (--steps), or let text be seen again with single_pass=False (--no-single-pass)."
            )

    def rate(self, step: int) -> float:
        warm_up = min(_WARM_UP, self.steps / 4)
        rising = (step + 1) / warm_up
        falling = (self.steps - step) / (_COOLING * self.steps)
        return self.learning_rate * min(1, rising, falling)

    def repeated_rows(self, step: int) -> int:
        if not self.curriculum or step < _REPEATS_FROM:
            return 0
        share = _REPEAT_SHARE if step < _REPEATS_UNTIL else _LATE_REPEAT_SHARE
        # A fraction of a row is carried over to the next step.
        rows_a_step = share * self.batch_size
        return math.floor(rows_a_step * (step + 1)) - math.floor(rows_a_step * step)

    @staticmethod
    def pool_size(step: int) -> int:
        """How many of the commonest tokens repeats are drawn from, after this many steps in all."""
        doublings = max(0, step - _REPEATS_FROM) / _POOL_DOUBLES_EVERY
        return int(_FIRST_POOL * 2 ** min(doublings, 32))

    def rows(self, step: int, text: Split, n_ctx: int, start: int, pool: Ids) -> Ids:
        """[batch_size, n_ctx + 1]: the start token, then text or a short run from `pool` over and over."""
        random = np.random.default_rng([self.seed, step])
        if self.single_pass:
            windows = _shuffled(len(text) // n_ctx, self.seed)
            firsts = n_ctx * windows[step * self.batch_size : (step + 1) * self.batch_size, None]
        else:
            firsts = random.integers(len(text) - n_ctx + 1, size=(self.batch_size, 1))
        rows = text.take(firsts + np.arange(n_ctx))

        count, longest = self.repeated_rows(step), max(1, n_ctx // 3)
        periods = random.integers(min(4, longest), longest + 1, size=(count, 1))
        runs = random.choice(pool, (count, longest))
        rows[:count] = np.take_along_axis(runs, np.arange(n_ctx) % periods, axis=1)
        return np.pad(rows, ((0, 0), (1, 0)), constant_values=start)
