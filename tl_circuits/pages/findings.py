"""What was found, in sentences made from the results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tl_circuits.core.text import listed
from tl_circuits.pages.frame import Finding
from tl_circuits.results.base import Result
from tl_circuits.results.findings import InductionCircuit, TermImportance
from tl_circuits.results.presenting import shown_rows
from tl_circuits.results.scores import PositionPreferences
from tl_circuits.results.tables import CopyingScores, PricedSkipTrigrams, SkipTrigramBugs, SkipTrigrams
from tl_circuits.weights.copying import copies, is_positive

_MOST_NAMED = 5


def _induction(circuit: InductionCircuit) -> Iterator[Finding]:
    if not circuit:
        yield Finding(f"There is no induction circuit. {circuit.reason}", "induction-scores-part")
        return
    loss = circuit.ablations.df.set_index("removed")["loss"]
    rise = loss - loss["nothing"]
    are, them = ("is an induction head", "it") if len(circuit.heads) == 1 else ("are induction heads", "them")
    fed = f", fed by {listed(circuit.previous_token_heads, _MOST_NAMED)}" if circuit.previous_token_heads else ""
    heads = listed(circuit.heads, _MOST_NAMED)
    control = f", against {rise['control heads']:.2f} for the control heads" if "control heads" in rise else ""
    yield Finding(
        f"{heads} {are}{fed}; removing {them} costs {rise['induction heads']:.2f} nats on repeated tokens{control}.",
        "induction-circuit-part",
    )
    if fed:
        yield Finding(
            f"Cutting that link costs {rise['K edges']:.2f} nats at the keys, {rise['Q edges']:.2f} at the queries "
            f"and {rise['V edges']:.2f} at the values.",
            "induction-circuit-part",
        )
    if circuit.suppressors:
        text = f"Attending in the same way, but lowering the token found: {listed(circuit.suppressors, _MOST_NAMED)}."
        yield Finding(text, "induction-circuit-diagram")


def _copying(scores: CopyingScores) -> Iterator[Finding]:
    heads = scores.df
    yield Finding(
        f"Heads that copy, judged token by token: {copies(heads).sum()} of {len(heads)}. "
        f"By the eigenvalues alone, it would be {is_positive(heads).sum()}.",
        "copying-scores-part",
    )


def _previous_token(preferences: PositionPreferences) -> Iterator[Finding]:
    favourites = preferences.top(preferences.positional.numel())
    heads = list(favourites.query("mostly_positional and attention > 0.5 and offset == 1")["head"])
    if heads:
        text = f"On random tokens, attention goes to the previous token in {listed(heads, _MOST_NAMED)}."
        yield Finding(text, "position-preferences-part")


def _importance(importance: TermImportance) -> Iterator[Finding]:
    rows, names = importance.df, ["the direct path", "single heads", "virtual heads"]
    saved = rows["reduction"].groupby(rows["order"].clip(upper=2)).sum()
    parts = [f"{nats:.2f} by {name}" for name, nats in zip(names, saved, strict=False)]
    positions = importance.conventions.get("positions")
    where = "on text" if positions is None else f"at positions {positions}"
    yield Finding(f"Nats a token saved {where}, against even guessing: {listed(parts)}.", "term-importance-part")


def _skip_trigrams(table: SkipTrigrams) -> Iterator[Finding]:
    if isinstance(table, PricedSkipTrigrams) and len(table.df):
        best = shown_rows(table).iloc[0]
        yield Finding(
            f"The skip-trigram that saves most is {best['head']}'s [{best['source']}] … [{best['destination']}] → "
            f"[{best['out']}], with {best['loss_effect']:.1e} nats a token.",
            "skip-trigrams-part",
        )


def _bugs(bugs: SkipTrigramBugs) -> Iterator[Finding]:
    if count := len(bugs.df):
        cost = f"{bugs.cost:.1e} ± {bugs.cost_error:.0e}"
        yield Finding(f"Skip-trigram bugs: {count:,} found, costing {cost} nats a token.", "skip-trigram-bugs-part")


_READERS: dict[str, Callable[[Any], Iterator[Finding]]] = {
    "induction_circuit": _induction,
    "copying_scores": _copying,
    "position_preferences": _previous_token,
    "term_importance": _importance,
    "skip_trigrams": _skip_trigrams,
    "skip_trigram_bugs": _bugs,
}


def findings(results: Mapping[str, Result]) -> list[Finding]:
    return [finding for name, read in _READERS.items() if name in results for finding in read(results[name])]
