"""A survey as one self-contained HTML page."""

import html
import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from tl_circuits.core.atomic import write_file
from tl_circuits.core.heads import parse_head
from tl_circuits.core.positions import Positions
from tl_circuits.core.text import printable
from tl_circuits.core.vocabulary import Token
from tl_circuits.corpora.reading import read_corpus
from tl_circuits.host.inputs import Input
from tl_circuits.host.provenance import provenance
from tl_circuits.host.view import View
from tl_circuits.pictures.attention import circuitsvis_library
from tl_circuits.pictures.paper import composition_diagram
from tl_circuits.pictures.style import for_page, plotly_library
from tl_circuits.reporting.contents import SECTIONS, Form, Part
from tl_circuits.reporting.findings import findings
from tl_circuits.results.attention import AttentionView
from tl_circuits.results.base import Result
from tl_circuits.results.display import table_html
from tl_circuits.results.expansion import Expansion
from tl_circuits.studies.survey import Survey, survey

_TABLE_ROWS = 50
_EDGES = 20


def _figure(figure: Any) -> dict[str, Any]:
    caption, data = for_page(figure)
    return {"caption": caption, "figure": data.replace("<", r"\u003c"), "height": figure.layout.height}


def _diagram(results: dict[str, Any]) -> Any:
    """The strongest edges of each kind, down to a fifth of the strongest of all."""
    best = {kind: results[f"{kind.lower()}_composition"].top(_EDGES) for kind in "QKV"}
    floor = max(0, *(rows["score"].max() / 5 for rows in best.values()))
    edges = [
        (kind, parse_head(row.source), parse_head(row.target), row.score)
        for kind, rows in best.items()
        for row in rows[rows["score"] > floor].itertuples()
    ]
    n_layers, n_heads = results["k_composition"].tensor.shape[:2]
    return composition_diagram(n_layers, n_heads, edges, title="The strongest Q-, K- and V-composition")


def _block(form: Form, result: Any, results: dict[str, Any]) -> dict[str, Any] | None:
    match form:
        case "figure":
            return _figure(result.plot())
        case "diagram":
            return _figure(_diagram(results))
        case "ablations":
            return _figure(result.plot()) if result else None
        case "browser":
            return {"triples": result._by_source(), "heads": list(result.df["head"].unique())}
        case "bigrams":
            return {"bigrams": result._by_token()}
        case "attention":
            return {"markup": result._html(0, with_library=False)}
    table = result.split if form == "split" else result
    rows = () if table is None else table._shown()
    return {"table": table_html(rows.head(_TABLE_ROWS))} if isinstance(rows, pd.DataFrame) and len(rows) else None


def _plain(value: Any) -> Any:
    """A result, or one of its fields, for JSON. Results with a value for every position give their summary."""
    if isinstance(value, Result):
        rows = value.top(len(value.tensor)) if isinstance(value, Expansion) else value.df
        names = [f.name for f in fields(value) if not f.name.startswith("_") and f.name not in ("tensor", "positional")]
        extra = {"positivity": _plain(value.positivity.df)} if hasattr(value, "positivity") else {}
        return {name: _plain(getattr(value, name)) for name in names} | extra | {"rows": _plain(rows)}
    if isinstance(value, pd.DataFrame):
        named = value.reset_index(names="name") if pd.api.types.is_string_dtype(value.index) else value
        return json.loads(named.to_json(orient="records"))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(str, value))
    return None if isinstance(value, float) and value != value else value


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A page of a model's circuits. It shows itself in a notebook."""

    _survey: Survey

    @property
    def results(self) -> dict[str, Result]:
        """The results behind the page, by name. Those that don't apply to the model are absent."""
        return dict(self._survey.results)

    @cached_property
    def findings(self) -> list[str]:
        """The sentences that open the page."""
        return list(findings(self._survey.results))

    def _part(self, part: Part) -> dict[str, Any]:
        results, refusals = self._survey.results, self._survey.refusals
        if part.result in refusals:
            return {"refusal": refusals[part.result]}
        blocks = [block for form in part.forms if (block := _block(form, results[part.result], results))]
        if not blocks:  # An empty result's last note says why.
            return {"refusal": results[part.result].notes[-1]}
        remarks = [] if "diagram" in part.forms else results[part.result]._remarks()  # It draws on three results.
        return {"reading": part.reading, "blocks": blocks, "remarks": remarks}

    def html(self) -> str:
        """The page, which makes no network request."""
        sections = {}
        for title, parts in SECTIONS.items():
            built = list(map(self._part, parts))
            sections[title] = [part for number, part in enumerate(built) if part not in built[:number]]
        loader = jinja2.PackageLoader("tl_circuits.reporting", ".")
        template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")
        libraries = [plotly_library(), circuitsvis_library()]
        return template.render(survey=self._survey, findings=self.findings, sections=sections, libraries=libraries)

    def json(self) -> str:
        """The numbers behind the page, but for the attention patterns."""
        found = self._survey
        results = {name: _plain(r) for name, r in found.results.items() if not isinstance(r, AttentionView)}
        about = {"model": found.name, "shape": found.shape, "text": found.text, "findings": self.findings}
        return json.dumps(about | {"results": results, "not_applicable": found.refusals}, allow_nan=False)

    def save(self, path: str | Path) -> Path:
        """Write the page, atomically."""
        path = Path(path).expanduser()
        write_file(path, self.html().encode())
        return path

    def __repr__(self) -> str:
        return printable("\n".join([f"Report on {self._survey.name}", *self.findings]))

    def _repr_html_(self) -> str:
        return (
            f'<div><iframe srcdoc="{html.escape(self.html())}" style="width:100%;height:720px;border:0"></iframe></div>'
        )


def report(
    model: Any, input: Input | None = None, *, positions: Positions | None = None, start_token: Token | None = None
) -> Report:
    """Run every analysis that applies to `model`. Parts that don't apply say why.

    `input` is the text to measure on, by default the running Python's standard library. For a toy model, pass
    rows of its task: `positions`, those whose next-token prediction counts, are by default the ones that it was
    trained on. `start_token` is as in `skip_trigrams`.
    """
    if input is not None:
        return Report(survey(model, input, "your text", positions, start_token))
    view = View(model)
    if view.vocabulary.tokenizer is None or "task" in provenance(view.model).training:
        return Report(survey(model, None, "none", positions, start_token))
    return Report(survey(model, read_corpus(tokenizer=model), "Python's standard library", positions, start_token))
