"""The tokens of an input, for results to name its positions by."""

from typing import Any

from tl_circuits.core.batch import Batch
from tl_circuits.host.runs import Run
from tl_circuits.host.view import View


def token_labels(run: Run) -> dict[str, Any]:
    tokens, length = run.batch.tokens.cpu(), run.batch.length
    texts = run.view.vocabulary.texts(tokens.flatten().tolist())
    return {"_tokens": [texts[at : at + length] for at in range(0, len(texts), length)], "_ids": tokens.clone()}


def longest_row(view: View, batch: Batch) -> list[str]:
    """Its tokens stand for every row's, in a result that is a mean over rows."""
    return view.vocabulary.texts(batch.tokens[int(batch.lengths.argmax())].tolist())
