"""What was found, in sentences made from the results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tl_circuits.weights.copying import COPYING_POSITIVITY

_MOST_NAMED = 5


def _names(heads: Sequence[Any]) -> str:
    names = [str(head) for head in heads[:_MOST_NAMED]]
    names += [f"{len(heads) - _MOST_NAMED} more"] * (len(heads) > _MOST_NAMED)
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _induction(circuit: Any) -> Iterator[str]:
    if not circuit:
        yield f"There is no induction circuit. {circuit.reason}"
        return
    one, loss = len(circuit.heads) == 1, circuit.ablations.df.set_index("removed")["loss"]
    rise = loss - loss["nothing"]
    fed = f", fed by {_names(circuit.previous_token_heads)}" if circuit.previous_token_heads else ""
    control = f", against {rise['control heads']:.2f} for the control heads" if "control heads" in rise else ""
    yield (
        f"{_names(circuit.heads)} {'is an induction head' if one else 'are induction heads'}{fed}; removing "
        f"{'it' if one else 'them'} costs {rise['induction heads']:.2f} nats on repeated tokens{control}."
    )
    if fed:
        yield (
            f"Cutting that link costs {rise['K edges']:.2f} nats at the keys, {rise['Q edges']:.2f} at the queries "
            f"and {rise['V edges']:.2f} at the values."
        )
    if circuit.suppressors:
        yield f"Attending in the same way, but lowering the token found: {_names(circuit.suppressors)}."


def findings(results: Mapping[str, Any]) -> Iterator[str]:
    if (circuit := results.get("induction_circuit")) is not None:
        yield from _induction(circuit)
    if (spectrum := results.get("ov_eigenvalues")) is not None:
        copies = spectrum.positivity.df["positivity"] > COPYING_POSITIVITY
        yield f"Heads that copy, with OV positivity over {COPYING_POSITIVITY}: {copies.sum()} of {len(copies)}."
    if (preferences := results.get("position_preferences")) is not None:
        heads = preferences.top(10_000).query("mostly_positional and attention > 0.5 and offset == 1")
        if len(heads):
            yield f"On random tokens, attention goes to the previous token in {_names(list(heads['head']))}."
    if (importance := results.get("term_importance")) is not None:
        names = ["the direct path", "single heads", "virtual heads"]
        saved = importance.df.assign(order=lambda df: df["order"].clip(upper=2)).groupby("order")["reduction"].sum()
        parts = [f"{nats:.2f} by {name}" for name, nats in zip(names, saved, strict=False)]
        positions = importance.conventions.get("positions")
        where = "on text" if positions is None else f"at positions {positions}"
        yield f"Nats a token saved {where}, against even guessing: {_names(parts)}."
    if (bugs := results.get("skip_trigram_bugs")) is not None and len(bugs.df):
        cost = f"{bugs.cost:.1e} ± {bugs.cost_error:.0e}"
        yield f"Skip-trigram bugs: {len(bugs.df):,} found, costing {cost} nats a token."
