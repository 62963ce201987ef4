"""The verdicts on the paper's findings."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_circuits.core.errors import CircuitsError
from tl_circuits.results.tables import Table

_ENTRY = """\
{verdict}  {claim}
       paper:   {paper}
       ours:    {ours}
       bar:     {bar}
       control: {control} ({control_verdict})"""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reproduction(Table):
    """The paper's findings, measured afresh. It is true if all of them hold."""

    def __bool__(self) -> bool:
        return bool(self.rows["holds"].all())

    def _difference(self, other: Any) -> dict[str, Any]:
        raise CircuitsError("Verdicts have no difference. Compare the two .df, or subtract the analyses behind them.")

    def _preview(self) -> tuple[pd.DataFrame, list[str]]:
        return self.rows, self._remarks()

    def __repr__(self) -> str:
        entries = []
        for row in self.rows.to_dict("records"):
            verdict = "holds" if row["holds"] else "FAILS"
            control_verdict = "fails, as it should" if row["control_fails"] else "CLEARS THE BAR TOO"
            entries.append(_ENTRY.format(verdict=verdict, control_verdict=control_verdict, **row))
        return "\n".join([*entries, "", self.title, *self.notes])
