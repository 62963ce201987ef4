"""An ablation is made before the user's pass, so these check that the pass has an input that it suits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.hooks import EMBED, Hook, suspended
from tl_circuits.model.parts.norms import Stream
from tl_circuits.model.view import View
from tl_circuits.passes.replacements import Replacement
from tl_circuits.passes.runs import Run


def _embedded(view: View, tokens: Tensor) -> Stream:
    """No hook sees a pass's tokens, so they are told by their embeddings."""
    with suspended(view.model):
        return view.record(tokens, [EMBED])[EMBED]


def padding_guard(view: View, replacement: Replacement) -> list[Hook]:
    """Hooks that refuse to put what a reference computed on its padding in the place of a real token."""
    reference = replacement.reference
    if reference is None or reference.real.all():
        return []
    pad_id = getattr(view.vocabulary.tokenizer, "pad_token_id", None) or 0
    padding_ids = reference.tokens.new_tensor([[view.vocabulary.start, pad_id]])
    padding = _embedded(view, padding_ids)[0]  # [2, d_model]

    def guard(embedded: Stream, hook: Any) -> None:
        replacement.check_fits(*embedded.shape[:2])
        matches = torch.isclose(view.take(embedded)[:, :, None], padding, rtol=1e-2).all(-1)  # [batch, seq, 2]
        is_real = ~matches.any(-1)
        bad_rows = (is_real & ~reference.real).any(1)
        if bad_rows.any():
            raise CircuitsError(
                f"Row {int(bad_rows.long().argmax())} of the input has real tokens where the reference has padding. "
                "Pair rows of equal length, padded on the same side."
            )

    return [(EMBED, guard)]


def same_input_check(run: Run) -> Callable[[Stream], None]:
    """A function that refuses the embedding of any tokens but this run's."""
    real = run.batch.as_given(run.batch.real)
    expected = run.batch.as_given(_embedded(run.view, run.batch.tokens))

    def check(embedded: Stream) -> None:
        if embedded.shape != expected.shape or not torch.equal(run.view.take(embedded)[real], expected[real]):
            raise CircuitsError("The patterns were frozen on other tokens. Run the input given as freeze_patterns.")

    return check
