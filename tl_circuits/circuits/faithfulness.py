"""How much of the difference between clean and corrupt a set of edges keeps.

    faithfulness = (kept - corrupt) / (clean - corrupt)

`kept` is the measure when every other edge carries its corrupt value.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Edge
from tl_circuits.inputs.batch import Batch
from tl_circuits.passes.edges import all_but
from tl_circuits.passes.measures import Answer, UsersMetric
from tl_circuits.passes.replacements import Replacement
from tl_circuits.passes.sweeper import Case, Sweeper

Values = Float[Tensor, " pair"]


class Share(NamedTuple):
    """A faithfulness, and its standard error."""

    value: float
    error: float


class Pairs:
    """Clean rows, which are the measure's, and their corrupt twins. Values are in float64 on the CPU."""

    def __init__(self, measure: Answer | UsersMetric, corrupt: Batch) -> None:
        self.measure, self.corrupt = measure, corrupt
        self._sweeper = Sweeper(measure, corrupt)

    def __len__(self) -> int:
        return len(self.corrupt)

    def part(self, rows: slice | Int[Tensor, " n"]) -> "Pairs":
        chosen = torch.arange(len(self), device=CPU)[rows].to(self.measure.view.device)
        return Pairs(self.measure.for_rows(chosen), self.corrupt[chosen])

    @cached_property
    def clean_values(self) -> Values:
        return Sweeper(self.measure, Replacement()).by_row([])[0]

    @cached_property
    def corrupt_values(self) -> Values:
        return Sweeper(self.measure, Replacement(), inputs=self.corrupt).by_row([])[0]

    @property
    def difference(self) -> float:
        """The mean of clean minus corrupt, which is what a circuit should keep."""
        return float((self.clean_values - self.corrupt_values).mean())

    def check_they_differ(self) -> None:
        rounding = 1e-5 * float(self.clean_values.abs().mean())
        if not abs(self.difference) > rounding:
            raise CircuitsError(
                f"The {self.measure.unit} is the same on clean and corrupt, so there is no behaviour for a circuit to "
                "keep. Corrupt the part of the prompts that the answer depends on."
            )

    def share(self, kept: Values) -> Share:
        """A ratio of two means, with its error to first order."""
        gained = kept - self.corrupt_values
        share = float(gained.mean()) / self.difference
        if len(kept) < 2 or not self.measure.has_errors:
            return Share(share, math.nan)
        residuals = gained - share * (self.clean_values - self.corrupt_values)
        return Share(share, float(residuals.std()) / abs(self.difference) / math.sqrt(len(kept)))

    def _case(self, edges: list[Edge]) -> Case:
        return Case(all_but(self.measure.view.wiring, edges))

    def kept_values(self, circuits: list[list[Edge]]) -> Float[Tensor, "circuit pair"]:
        return self._sweeper.by_row([self._case(edges) for edges in circuits])[1:]

    def kept_values_in_the_model(self, edges: list[Edge]) -> Values:
        """The same through the hooks of `ablate_except` and the model's own forward pass, as a user would check it."""
        return Sweeper(self.measure, self.corrupt, whole_passes=True).by_row([self._case(edges)])[1]
