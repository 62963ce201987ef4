"""The face that every result shares."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd
from torch import Tensor

from tl_circuits.core.errors import check_count
from tl_circuits.core.text import printable, visible

_ROWS_SHOWN = 10


def token_columns(frame: pd.DataFrame) -> list[str]:
    return [column for column in frame.columns if f"{column}_id" in frame.columns]


def readable(frame: pd.DataFrame) -> pd.DataFrame:
    """A frame to show: tokens made visible, and their ids left out."""
    tokens = token_columns(frame)
    shown = frame.assign(**{column: frame[column].map(visible) for column in tokens})
    return shown.drop(columns=[f"{column}_id" for column in tokens])


def _number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"


def _formatted(frame: pd.DataFrame) -> pd.DataFrame:
    """Three decimals, unless that would show a whole column as zeros."""

    def column(values: pd.Series) -> list[str]:
        whole = values.name.endswith("rank")
        form = "{:.0f}" if whole else "{:.1e}" if 0 < values.abs().max() < 0.01 else "{:.3f}"
        return ["" if pd.isna(value) else form.format(value).replace("0.0e+00", "0") for value in values]

    return frame.assign(**{name: column(frame[name]) for name in frame.select_dtypes("floating")})


def table_html(frame: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        return str(_formatted(frame).to_html(index=False, border=0, escape=True))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """An answer, holding no model.

    `tensor` is detached and in TransformerLens's axis order, with NaN in impossible cells. `df` is the
    same as a tidy table without them. `conventions` records the choices behind the numbers, and `notes`
    what limits them.
    """

    title: str
    tensor: Tensor
    conventions: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def df(self) -> pd.DataFrame:
        raise NotImplementedError

    def plot(self) -> Any:
        """A plotly figure, returned rather than shown."""
        raise NotImplementedError

    def top(self, k: int = 10) -> pd.DataFrame:
        """The `k` highest rows."""
        check_count("k", k)
        return self._best(k)[0].reset_index(drop=True)

    def _ranked(self) -> pd.DataFrame:
        raise NotImplementedError

    def _best(self, k: int) -> tuple[pd.DataFrame, int]:
        """The first `k` of the ranked rows, and how many there are in all."""
        ranked = self._ranked()
        return ranked.head(k), len(ranked)

    def _shown(self) -> pd.DataFrame:
        """What the `repr` lists, best first and ready to print."""
        return readable(self._ranked())

    def _remarks(self) -> list[str]:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        figures = [f"{name} = {_number(v)}" for name, v in values.items() if isinstance(v, float)]
        conventions = [f"{name}: {value}" for name, value in self.conventions.items()]
        return [line for line in (", ".join(figures), *self.notes, "; ".join(conventions)) if line]

    def _preview(self) -> tuple[pd.DataFrame, list[str]]:
        shown, count = self._first_shown(_ROWS_SHOWN)
        more = [f"... {count - _ROWS_SHOWN:,} more; see .df"] if count > _ROWS_SHOWN else []
        return shown, more + self._remarks()

    def _first_shown(self, k: int) -> tuple[pd.DataFrame, int]:
        best, count = self._best(k)
        return readable(best), count

    def __repr__(self) -> str:
        shown, remarks = self._preview()
        table = [_formatted(shown).to_string(index=False)] if len(shown) else []
        return printable("\n".join([self.title, *table, *remarks]))

    def _repr_html_(self) -> str:
        shown, remarks = self._preview()
        small = "".join(f"<div><small>{html.escape(remark)}</small></div>" for remark in remarks)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>'
            f"{table_html(shown) if len(shown) else ''}{small}</div>"
        )
