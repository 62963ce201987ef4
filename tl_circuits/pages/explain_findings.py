"""The explanation of one prediction, in sentences made from its results."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from tl_circuits.circuits.explaining.explanation import Explanation
from tl_circuits.core.graph import EMBED, LOGITS
from tl_circuits.core.heads import parse_head
from tl_circuits.pages.frame import Finding
from tl_circuits.weights.copying import MOSTLY_POSITIVE

_BIASES = "biases"
_MOST_NAMED = 3
_MOST_DECIMALS = 6


def signed(value: float, beside: float | None = None) -> str:
    """Two decimals, or as many as it takes to show the first figure of this number, or of the one `beside` it."""
    size = abs(value if beside is None else beside)
    decimals = min(max(2, -math.floor(math.log10(size))), _MOST_DECIMALS) if size else 2
    if round(value, decimals) == 0:
        return f"{0:.{decimals}f}"
    return f"{value:+.{decimals}f}".replace("-", "−")


def percent(share: float) -> str:
    if share < 0.001:
        return "under 0.1%"
    if share > 0.99:
        return "over 99%"
    return f"{share:.1%}" if share < 0.095 else f"{share:.0%}"


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


class _Names:
    """Nodes in words. The first of each sort is explained."""

    def __init__(self) -> None:
        self._explained: set[str] = set()

    def __call__(self, node: str) -> str:
        if node == EMBED:
            sort, name, meaning = node, "the embedding", "the tokens as they enter the model"
        elif node == _BIASES:
            sort, name, meaning = node, "the sum of the biases", "constants that are added whatever the prompt"
        elif node.startswith("MLP"):
            sort, name, meaning = "MLP", node, f"the neurons of layer {node.removeprefix('MLP')}"
        else:
            sort, name, meaning = "head", node, "layer {}, attention head {}".format(*parse_head(node))
        is_first = sort not in self._explained
        self._explained.add(sort)
        return f"{name} ({meaning})" if is_first else name


def model_name(found: Explanation) -> str:
    return "this model" if found.name == "This model" else found.name


def rows_of(found: Explanation, result: str, head: str) -> pd.DataFrame:
    """One head's rows of a table that holds every head's."""
    frame = found.results[result].df
    return frame[frame["head"] == head]


def target_row(found: Explanation) -> Any:
    predictions = found.results["predictions"].df
    return predictions[predictions["token_id"] == found.target_id].iloc[0]


def _prediction(found: Explanation) -> str:
    top, target = found.results["predictions"].df.iloc[0], target_row(found)
    opening = f"The top prediction of {model_name(found)} is {top['token']!r}"
    sentence = f"{opening}, with probability {percent(top['probability'])}."
    if target["rank"] == 1:
        return sentence
    return f"{sentence} {found.target!r} ranks {target['rank']:,}, with probability {percent(target['probability'])}."


def _measure(found: Explanation) -> str:
    def lead(value: float) -> str:
        return f"{signed(abs(value)).removeprefix('+')} {'above' if value >= 0 else 'below'}"

    rival = "the average token's" if found.versus is None else f"that of {found.versus!r}"
    subject = f"The logit of {found.target!r}, its score before it becomes a probability,"
    sentence = f"{subject} is {lead(found.value)} {rival}."
    if found.corrupt_value is not None:
        sentence += f" On the corrupt prompt it is {lead(found.corrupt_value)}, which leaves {signed(found.total)}"
        sentence += " to explain."
    elif found.caps_logits:
        uncapped = found.results["nodes"].df["direct"].sum() + found.of_biases
        sentence += f" Before the model caps its logits, it is {lead(uncapped)}."
    return sentence


def _source_clause(found: Explanation, head: str, effect: float) -> str:
    """Only if one token gives over half of the head's effect, and of all that pulls the same way."""
    sources = rows_of(found, "sources", head)
    shares = sources["direct"] / effect
    if shares.max() <= 0.5 * max(1, shares.clip(lower=0).sum()):
        return ""
    source = sources.loc[shares.idxmax()]
    return f", taking it mainly from {source['token']!r} at position {source['position']}"


def _writers(found: Explanation, name: _Names) -> Iterator[Finding]:
    direct = found.results["nodes"].df.set_index("node")["direct"].astype(float)
    if found.corrupt_value is None:
        direct[_BIASES] = found.of_biases
    along = (direct if found.total >= 0 else -direct).sort_values(ascending=False, kind="stable")
    helping, opposing = along[along > 0], along[along < 0]
    if helping.empty:
        yield Finding("No part of the model writes anything towards that.", "nodes")
        return

    first, *others = helping.index[:_MOST_NAMED]
    head = found.results["diagram"].df["source"][0] if found.n_leading else None
    part = "all" if len(along) == 1 else "most" if helping.iloc[0] > helping.sum() / 2 else "the largest part"
    sentence = f"{_capitalised(name(first))} writes {part} of that, {signed(direct[first])}"
    sentence += f"{_source_clause(found, first, direct[first])}." if first == head else "."
    if others:
        following = _listed([f"{name(node)} with {signed(direct[node])}" for node in others])
        sentence += f" Next {'come' if len(others) > 1 else 'comes'} {following}."
    if len(opposing):
        strongest = opposing.index[-1]
        sentence += f" {_capitalised(name(strongest))} pulls hardest the other way, with {signed(direct[strongest])}."
    yield Finding(sentence, "nodes")
    if head is not None and head != first:
        clause = _source_clause(found, head, direct[head])
        yield Finding(f"Of the heads, {name(head)} writes the most, {signed(direct[head])}{clause}.", "circuit")


def _steering(found: Explanation, into_head: pd.DataFrame, name: _Names) -> str:
    parts = {"Q": "query, which is what it looks for", "K": "keys, which are what the tokens offer"}
    verb = "steer" if found.corrupt_value is None else "change"
    head = into_head["target"].iloc[0]
    clauses: list[str] = []
    for edge in into_head.itertuples():
        owner = "its" if clauses else f"does most to {verb} {head}'s"
        clauses.append(f"{name(edge.source)} {owner} {parts[edge.kind]} ({signed(edge.effect)})")
    return f"Of the earlier writers, {', and '.join(clauses)}."


def copying_sentence(found: Explanation, head: str) -> str:
    if "ov_eigenvalues" in found.refusals:
        return found.refusals["ov_eigenvalues"]
    spectrum: Any = found.results["ov_eigenvalues"]
    score = float(spectrum.positivity.tensor[parse_head(head)])
    signs = "mostly positive" if score > MOSTLY_POSITIVE else "mostly negative" if score < -MOSTLY_POSITIVE else "mixed"
    return f"The eigenvalues of {head}'s OV circuit are {signs} ({signed(score)}, on a scale from −1 to +1)."


def token_sentence(found: Explanation, head: str) -> str:
    outs = rows_of(found, "token_effects", head)
    first, own = outs.iloc[0], outs[outs["out_id"] == outs["token_id"]]
    opening = f"Attending to {first['token']!r}"
    if not outs["ov"].any():
        return f"{opening} changes no logit directly."
    if first["out_id"] == first["token_id"]:
        return f"{opening} raises that token more than any other."
    if own.empty:  # It is a token that the model only reads.
        return f"{opening} raises {first['out']!r} most."
    if own.index[0] == outs.index[-1]:
        return f"{opening} lowers that token more than any other."
    rank = f"{own['rank'].iloc[0]:,} of {found.n_outputs:,}"
    return f"{opening} raises {first['out']!r} most; the token itself ranks {rank}."


def _some(nodes: pd.DataFrame, name: _Names) -> str:
    named = [name(node) for node in nodes["node"].head(_MOST_NAMED)]
    return _listed(named if len(nodes) <= _MOST_NAMED else [*named, f"{len(nodes) - _MOST_NAMED} more"])


def _patching(found: Explanation, name: _Names) -> str:
    patched = found.results["nodes"].df.dropna(subset="patched")
    sentence = (
        "Patching, which gives a part the output that it had on the corrupt prompt, confirms "
        f"{patched['confirmed'].sum()} of the {len(patched)} largest heads{' and MLPs' if found.has_mlps else ''}."
    )
    if len(made_up_for := patched[patched["made_up_for"]]):
        sentence += f" For {_some(made_up_for, name)} the direct effect holds, but later parts make up for its loss."
    if len(doubtful := patched[~patched["confirmed"] & ~patched["made_up_for"]]):
        sentence += f" For {_some(doubtful, name)} it finds under half of the effect."
    return sentence


def findings(found: Explanation) -> Iterator[Finding]:
    name = _Names()
    yield Finding(f"{_prediction(found)} {_measure(found)}", "predictions")
    yield from _writers(found, name)
    leading = found.results["diagram"].df.head(found.n_leading)
    if len(into_head := leading[leading["target"] != LOGITS]):
        yield Finding(_steering(found, into_head, name), "circuit")
    if len(leading):
        head = leading["source"][0]
        yield Finding(f"{copying_sentence(found, head)} {token_sentence(found, head)}", "circuit")
    if "patched" in found.results:
        yield Finding(_patching(found, name), "nodes")
