"""What is being explained: one prompt, perhaps a corrupt one, and the number that is measured at the end of it."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.vocabulary import Token
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.reading import Input, as_batch
from tl_circuits.model.view import View
from tl_circuits.passes.runs import Run

MOST_TOKENS = 1024  # Each head's panel lists every token, and the page has to stay small.

Prompt = Input | list[int]
Logits = Float[Tensor, " vocab"]


@dataclass(frozen=True)
class Question:
    """The measure is the logit of `target`, less that of `versus`, or else less the mean logit.

    A lone logit would mislead: the softmax ignores what is added to every logit, and in GPT-2 that is about -100.
    """

    view: View
    prompt: Batch
    corrupt: Batch | None
    target: int
    versus: int | None
    logits: Logits
    corrupt_logits: Logits | None
    notes: tuple[str, ...]

    def measure(self, logits: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
        rival = logits.mean(-1) if self.versus is None else logits[..., self.versus]
        return logits[..., self.target] - rival

    @property
    def value(self) -> float:
        return float(self.measure(self.logits))

    @property
    def corrupt_value(self) -> float | None:
        return None if self.corrupt_logits is None else float(self.measure(self.corrupt_logits))

    def as_options(self) -> dict[str, Any]:
        """The measure, as `trace` and `patch` take it."""
        if self.versus is None:
            return {"metric": lambda logits, tokens: self.measure(logits[:, -1])}
        return {"target": self.target, "versus": self.versus}

    def direction(self) -> Float[Tensor, " d_model"]:
        """What reads the measure from the final stream, once that is divided by its norm's scale."""
        unembedding, ids = self.view.unembedding, self.prompt.tokens.new_tensor
        rival = unembedding.mean_direction if self.versus is None else unembedding.directions(ids(self.versus))
        return unembedding.directions(ids(self.target)) - rival


def _one_prompt(view: View, given: Prompt, name: str) -> Batch:
    if isinstance(given, str) and not given:
        raise CircuitsError(f"The {name} is empty. Give at least one token.")
    batch = as_batch(view, given)
    if len(batch) > 1:
        raise CircuitsError(
            f"A page explains one prediction, and the {name} holds {len(batch):,} prompts. Give one. "
            "To average over many, use trace or find_circuit."
        )
    length = int(batch.lengths[0])
    if length > MOST_TOKENS:
        raise CircuitsError(
            f"The {name} has {length:,} tokens, and a page has room for {MOST_TOKENS:,}. Keep only its end."
        )
    padding = batch.length - length
    notes = (f"Padding at the ends of the {name} was left out: {padding:,} of its tokens.",) if padding else ()
    return Batch(batch.tokens[:, :length], batch.real[:, :length], notes=notes)


def _corrupt_prompt(view: View, given: Prompt, prompt: Batch) -> Batch:
    corrupt = _one_prompt(view, given, "corrupt prompt")
    if corrupt.length != prompt.length:
        ours, theirs = (view.vocabulary.texts(batch.tokens[0, :40].tolist()) for batch in (prompt, corrupt))
        raise CircuitsError(
            f"The prompt has {prompt.length} tokens and the corrupt prompt has {corrupt.length}. They must have the "
            f"same length, so that their positions line up. They begin {ours!r} and {theirs!r}."
        )
    if corrupt.tokens.equal(prompt.tokens):
        raise CircuitsError("The corrupt prompt is the same as the prompt. Change what gives the answer away.")
    return corrupt


def _one_token(view: View, given: Token | None, name: str) -> int | None:
    try:
        return None if given is None else view.outputs.id(given)
    except CircuitsError as error:
        raise CircuitsError(f"The {name} must be one token. {error}") from None


def _last_logits(view: View, batch: Batch) -> Logits:
    run = Run.of(view, batch)
    logits = run.own_logits()[0, -1].clone()  # A view would keep every position's logits alive.
    run.check_finite(logits)
    return logits


def ask(view: View, prompt: Prompt, corrupt: Prompt | None, target: Token | None, versus: Token | None) -> Question:
    """Check the user's choices. With no target, it is the model's top prediction."""
    clean_batch = _one_prompt(view, prompt, "prompt")
    corrupt_batch = None if corrupt is None else _corrupt_prompt(view, corrupt, clean_batch)
    target_id, versus_id = _one_token(view, target, "target"), _one_token(view, versus, "versus token")
    logits = _last_logits(view, clean_batch)
    if target_id is None:
        target_id = int(logits.argmax())
    if target_id == versus_id:
        which = "the model's top prediction, which is the target by default" if target is None else "the target"
        raise CircuitsError(f"The versus token {view.outputs.text(target_id)!r} is also {which}. Choose another.")
    return Question(
        view=view,
        prompt=clean_batch,
        corrupt=corrupt_batch,
        target=target_id,
        versus=versus_id,
        logits=logits,
        corrupt_logits=None if corrupt_batch is None else _last_logits(view, corrupt_batch),
        notes=clean_batch.notes + (() if corrupt_batch is None else corrupt_batch.notes),
    )
