"""What a result says to a programmer, reworded for someone who only reads a page."""

import re
from typing import Any

from tl_circuits.plots.style import short_number
from tl_circuits.results.base import Result
from tl_circuits.results.presenting import single_numbers

_NAME = r"\b[a-z]+(?:_[a-z]+)+\b"
_CODE = re.compile(rf"{_NAME}|\w=|\.\w+\(|\bTry '")
_POINTER = re.compile(r": see \S+(?=\.$)")  # To a function or an option, at the end of a sentence.
_PLAINER = {
    "ov and effect are unscaled": "OV values are unscaled",
    "There, qk says": "There, QK says",
    " (d_vocab_out)": "",
}
_HEADINGS = {
    "alone": "nats saved alone",
    "alone_error": "± alone",
    "given_others": "nats saved when added last",
    "standard_error": "± added last",
    "cost": "cost (nats a token)",
    "diagonal": "raised",
    "top_1": "raised most",
    "top_k": "in the top five",
    "suppression": "in the bottom five",
    "induction": "induction score",
    "previous_token": "previous-token score",
    "k_composition": "K-composition",
    "k_rank": "feeder's rank",
    "qk_positivity": "QK positivity",
    "ov_positivity": "OV positivity",
    "rise": "rise in loss",
    **{f"rise_without_{kind}": f"rise, {kind} edge cut" for kind in "QKV"},
}
_NUMBERS = {
    "baseline": "Random weights give",
    "cost": "Repairing all the bugs saves, in nats a token,",
    "control_cost": "The same edit to the true triples saves",
    "overlap": "From 0 to 1, the overlap of the two is",
    "score": "Late loss less early loss, in nats, is",
}
_ERROR_OF = {"cost": "cost_error", "control_cost": "control_error", "score": "standard_error"}
_EMBEDDINGS = {
    "plain": "Tokens enter as their embeddings.",
    "normed": "Tokens enter as their normalised embeddings.",
    "mlp0": "Tokens enter through the first MLP.",
    "normed in layer 0, then mlp0": "Tokens enter layer 0 as normalised embeddings, and later layers through MLP0.",
    "the real stream": "Each layer reads the real residual stream.",
}
# Conventions that are not here are told by the figure's own title or text. The CSV and the JSON have them all.
_CHOICES = {
    "frequencies": "Token frequencies were {}.",
    "tokens priced": "Priced on {:,} tokens.",
    "input": "Measured on {}.",
    "length": "Each row has {} tokens.",
    "mean over": "The mean is over {}.",
    "positions": "The positions that count are {}.",
    "loss_positions": "The positions that count are {}.",
    "threshold": "A head counts from a score of {}.",
    "unablated": "With nothing removed, the loss is {:.3f}.",
    "early": "Early is from position {0[0]} to before {0[1]}.",
    "late": "Late is from position {0[0]} to before {0[1]}.",
    "weighted": "Attention is scaled by the size of what it moves.",
    "seed": "The random seed is {}.",
}


def heading(column: str) -> str:
    return _HEADINGS.get(column, column.replace("_", " "))


def for_reader(message: str) -> str:
    """A note or a refusal, less its advice on what to call. Its first sentence is the fact, and is always kept."""
    for technical, plain in _PLAINER.items():
        message = message.replace(technical, plain)
    first, *others = (_POINTER.sub("", sentence) for sentence in re.split(r"(?<=\.) ", message))
    first = re.sub(r"^[a-z_]+(?= needs )", "This part", first)
    return " ".join([first, *(sentence for sentence in others if not _CODE.search(sentence))])


def remarks(result: Result) -> list[str]:
    """Its single numbers, and its notes."""
    numbers, sentences = single_numbers(result), []
    for name in (name for name in numbers if name in _NUMBERS):
        error = f" ± {short_number(numbers[_ERROR_OF[name]])}" if name in _ERROR_OF else ""
        sentences.append(f"{_NUMBERS[name]} {short_number(numbers[name])}{error}.")
    return [line for line in (" ".join(sentences), *map(for_reader, result.notes)) if line]


def _choice(name: str, value: Any) -> str:
    if name == "embedding":
        return _EMBEDDINGS.get(value, "")
    if name == "max_order" and value > 0:  # At 0, the page shows each head's whole effect and no paths.
        return f"Paths through {value + 1} or more heads are not listed one by one."
    if name in ("early", "late") and isinstance(value, int):
        value = value, value + 1
    return _CHOICES.get(name, "").format(value)


def choices(result: Result) -> str:
    """Its conventions, as sentences."""
    return " ".join(filter(None, (_choice(name, value) for name, value in result.conventions.items())))
