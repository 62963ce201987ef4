"""The explanation of one prediction as a page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_circuits.circuits.explaining.explanation import Explanation, explanation
from tl_circuits.circuits.explaining.question import Prompt
from tl_circuits.core.heads import parse_head
from tl_circuits.core.text import visible
from tl_circuits.core.vocabulary import Token
from tl_circuits.model.library import Model
from tl_circuits.pages import explain_findings as words
from tl_circuits.pages.frame import Finding, Report, render
from tl_circuits.results.base import Result

_WIDEST_TOKEN = 24  # Characters of a token in a drawing, where text can't wrap.


def _shortened(token: str) -> str:
    text = visible(token)
    return text if len(text) <= _WIDEST_TOKEN else f"{text[: _WIDEST_TOKEN - 1]}…"


@dataclass(frozen=True)
class _ExplanationPage:
    found: Explanation

    @property
    def title(self) -> str:
        found, model = self.found, words.model_name(self.found)
        if words.target_row(found)["rank"] == 1:
            rival = "" if found.versus is None else f" rather than {found.versus!r}"
            return f"Why {model} predicts {found.target!r}{rival}"
        rival = "" if found.versus is None else f" against {found.versus!r}"
        return f"How {model} scores {found.target!r}{rival}"

    @property
    def results(self) -> dict[str, Result]:
        return self.found.results

    @property
    def findings(self) -> list[Finding]:
        return list(words.findings(self.found))

    def about(self) -> dict[str, Any]:
        found = self.found
        return {
            "model": found.name,
            "prompt": found.tokens,
            "corrupt": found.corrupt_tokens,
            "target": found.target,
            "versus": found.versus,
            "value": found.value,
            "corrupt_value": found.corrupt_value,
            "of_biases": found.of_biases,
            "notes": found.notes,
            "not_applicable": found.refusals,
        }

    def _panel(self, summary: dict[str, Any]) -> dict[str, Any]:
        found, head = self.found, summary["head"]
        names = [name for name in ("sources", "writers", "token_effects", "feeders") if name in self.results]
        tables: dict[str, Any] = {name: words.rows_of(found, name, head) for name in names}
        sentences = {"copying": words.copying_sentence(found, head), "with_token": words.token_sentence(found, head)}
        return {**summary, **tables, **sentences, "place": parse_head(head)}

    def _for_script(self, nodes: pd.DataFrame, panels: list[dict[str, Any]]) -> dict[str, Any]:
        found, edges = self.found, self.results["diagram"].df
        rival = "the average token" if found.versus is None else _shortened(found.versus)
        attention = {panel["head"]: panel["sources"]["attention"] for panel in panels}
        return {
            "edges": edges,
            "nodes": nodes[nodes["node"].isin(edges["source"])],
            "isDifference": found.corrupt_value is not None,
            "answer": f"{_shortened(found.target)} against {rival}",
            "tokens": list(map(_shortened, found.tokens)),
            "attention": {head: shares.astype(float).round(3).tolist() for head, shares in attention.items()},
        }

    def html(self) -> str:
        heads = self.results["heads"].df.to_dict("records") if "heads" in self.results else []
        nodes, panels = self.results["nodes"].df, list(map(self._panel, heads))
        if self.found.corrupt_value is None:  # There the sum of a node's edges counts some effects twice.
            nodes = nodes.sort_values("direct", key=abs, ascending=False, kind="stable")
        return render(
            "explain.html",
            page=self,
            found=self.found,
            nodes=nodes,
            panels=panels,
            for_script=self._for_script(nodes, panels),
            signed=words.signed,
            percent=words.percent,
        )


def explain(
    model: Model,
    prompt: Prompt,
    *,
    corrupt: Prompt | None = None,
    target: Token | None = None,
    versus: Token | None = None,
) -> Report:
    """Explain one prediction on one page: the circuit behind it, and what the weights of its heads say.

    What is explained is the logit of `target` after the prompt, less that of `versus`. The page opens with sentences
    made from the results, and has a diagram in which each head opens a panel. With a corrupt prompt, the diagram
    divides the difference between the two runs, as `trace` does, and its largest nodes are checked with `patch`.
    Without one, it divides the one run, as `expand_logits` and `expand_attention` do.

    Args:
        model: A TransformerLens model.
        prompt: One text, or one row of ids, of at most 1,024 tokens.
        corrupt: A prompt of as many tokens, in which what gives the answer away has been changed.
        target: The token to explain, by its text or id. By default it is the model's top prediction.
        versus: A token to compare it with. By default the mean of all the logits is subtracted, since adding the
            same to every logit changes no probability.

    Returns:
        A `Report`, which shows itself in a notebook. `.save(path)` writes the page, `.findings` are its sentences,
        and `.results` its tables, such as `"edges"`, `"nodes"` and `"heads"`.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> page = tlc.explain(model, "import zipfile, shutil\\nimport zipfile, sh")
        >>> page.findings[0]
        "The top prediction of mini-2l is 'util', with probability ..."
    """
    return Report(_ExplanationPage(explanation(model, prompt, corrupt, target, versus)))
