"""The user's `target` and `versus`, as the ids that follow each prompt."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.vocabulary import Token
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.hooks import suspended
from tl_circuits.model.view import View

Answers = Token | Sequence[Token | Sequence[int]] | Tensor

_FAR_LIKELIER = 10
_ROWS_TRIED = 4


def _for_each_row(name: str, given: Any, n_rows: int) -> list[Any]:
    items = given.tolist() if hasattr(given, "tolist") else given
    items = list(items) if isinstance(items, list | tuple | range) else [items]
    if len(items) not in (1, n_rows):
        raise CircuitsError(
            f"{name} is one answer, or one for each of the {n_rows} rows; got {len(items)}. "
            "An answer of several ids is a list inside the list."
        )
    return items * (n_rows // len(items))


def read_answers(view: View, prompts: Batch, name: str, given: Any) -> list[list[int]]:
    answers = []
    known: dict[Any, list[int]] = {}
    items = _for_each_row(name, given, len(prompts))
    for row, (item, length) in enumerate(zip(items, prompts.lengths.tolist(), strict=True)):
        if isinstance(item, str):
            known[item] = ids = known.get(item) or view.vocabulary.continuing(item)
        else:
            ids = view.outputs.ids(item)
        if not ids:
            raise CircuitsError(f"{name} is empty for row {row}. Give at least one token.")
        if max(ids) >= view.n_outputs:
            raise CircuitsError(f"{name} has id {max(ids)}, and this model's logits run to {view.n_outputs - 1}.")
        if length + len(ids) - 1 > view.n_ctx:
            raise CircuitsError(
                f"In row {row}, {name} has {len(ids):,} tokens after the prompt's {length:,}, which overruns this "
                f"model's context of {view.n_ctx:,}. Shorten one of them."
            )
        answers.append(ids)
    return answers


def _respaced(answer: str, last_token: str) -> str | None:
    """The answer as it would more usually be written after this token, if its first space is in doubt."""
    if last_token[-1:].isspace():
        return answer.lstrip(" ") if answer.startswith(" ") and answer.strip() else None
    return f" {answer}" if answer[:1].isalnum() else None


def spacing_notes(view: View, prompts: Batch, name: str, given: Any) -> tuple[str, ...]:
    """A word with and without its space are different tokens, and the wrong one is easily named."""
    items = given if isinstance(given, list | tuple) else [given]
    if not any(isinstance(item, str) for item in items):
        return ()
    vocabulary, in_doubt = view.vocabulary, []
    for item, ids in zip(_for_each_row(name, given, len(prompts)), prompts.rows(), strict=True):
        if isinstance(item, str) and (other := _respaced(item, vocabulary.text(ids[-1]))):
            in_doubt.append((ids, item, other))
    for ids, item, other in in_doubt[:_ROWS_TRIED]:
        named, usual = (vocabulary.continuing(text)[0] for text in (item, other))
        if max(named, usual) >= view.n_outputs or not vocabulary.text(usual).strip():
            continue
        with suspended(view.model):
            logits = view.run(prompts.tokens.new_tensor([ids]))[0, -1]
        if (ratio := float((logits[usual] - logits[named]).exp())) > _FAR_LIKELIER:
            return (f"{name}={item!r} is scored as given, but the model finds {other!r} {ratio:,.0f} times as likely.",)
    return ()
