"""A survey as one self-contained HTML page."""

from dataclasses import dataclass
from typing import Any

from tl_circuits.core.heads import parse_head
from tl_circuits.core.positions import Positions
from tl_circuits.core.vocabulary import Token
from tl_circuits.corpora.reading import read_corpus
from tl_circuits.host.inputs import Input
from tl_circuits.host.provenance import provenance
from tl_circuits.host.view import View
from tl_circuits.pictures.paper import composition_diagram
from tl_circuits.reporting.contents import SECTIONS, Form, Part
from tl_circuits.reporting.findings import findings
from tl_circuits.reporting.frame import Finding, Report, render
from tl_circuits.results.base import Result
from tl_circuits.results.presenting import bigrams_by_token, shown_rows, skip_trigrams_by_source
from tl_circuits.studies.survey import Survey, survey

_EDGES = 20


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
            return {"figure": result.plot(), "rows": result}
        case "diagram":
            return {"figure": _diagram(results), "rows": None}
        case "ablations":
            return {"figure": result.plot(), "rows": result.ablations} if result else None
        case "browser":
            return {
                "triples": skip_trigrams_by_source(result),
                "heads": list(result.df["head"].unique()),
                "rows": result,
            }
        case "bigrams":
            return {"bigrams": bigrams_by_token(result), "rows": result}
        case "attention":
            return {"view": result}
    table = result.split if form == "split" else result
    return {"shown": shown_rows(table), "rows": table} if table is not None and len(table.df) else None


@dataclass(frozen=True)
class _SurveyPage:
    survey: Survey

    @property
    def title(self) -> str:
        return f"Report on {self.survey.name}"

    @property
    def results(self) -> dict[str, Result]:
        return self.survey.results

    @property
    def findings(self) -> list[Finding]:
        return list(map(Finding, findings(self.survey.results)))

    def about(self) -> dict[str, Any]:
        found = self.survey
        return {"model": found.name, "shape": found.shape, "text": found.text, "not_applicable": found.refusals}

    def _part(self, part: Part) -> dict[str, Any]:
        results, refusals = self.survey.results, self.survey.refusals
        if part.result in refusals:
            return {"refusal": refusals[part.result]}
        blocks = [block for form in part.forms if (block := _block(form, results[part.result], results))]
        if not blocks:  # An empty result's last note says why.
            return {"refusal": results[part.result].notes[-1]}
        return {"reading": part.reading, "blocks": blocks, "remarks": results[part.result].notes}

    def html(self) -> str:
        sections = {title: list(map(self._part, parts)) for title, parts in SECTIONS.items()}
        return render("page.html", survey=self.survey, findings=self.findings, sections=sections)


def report(
    model: Any, input: Input | None = None, *, positions: Positions | None = None, start_token: Token | None = None
) -> Report:
    """Run every analysis that applies to `model`. Parts that don't apply say why.

    `input` is the text to measure on, by default the running Python's standard library. For a toy model, pass
    rows of its task: `positions`, those whose next-token prediction counts, are by default the ones that it was
    trained on. `start_token` is as in `skip_trigrams`.
    """
    if input is not None:
        return Report(_SurveyPage(survey(model, input, "your text", positions, start_token)))
    view = View(model)
    if view.vocabulary.tokenizer is None or "task" in provenance(view.model).training:
        return Report(_SurveyPage(survey(model, None, "none", positions, start_token)))
    return Report(
        _SurveyPage(survey(model, read_corpus(tokenizer=model), "Python's standard library", positions, start_token))
    )
