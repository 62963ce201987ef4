"""How much better a model predicts late in its context than early."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.activations.probes import copies, repeated_tokens
from tl_circuits.activations.scored import scored_predictions
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.core.positions import Positions
from tl_circuits.core.statistics import TokenMean
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.checks import refuse_unless_close
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read
from tl_circuits.results.findings import InContextScore

Window = int | tuple[int, int]


def token_losses(run: Run) -> Iterator[tuple[Run, Float[Tensor, "batch seq-1"]]]:
    """From the final stream, a tile of logits at a time, unless the user's hooks come after that."""
    view, gaps = run.view, []
    uses_own_logits = run.cache is None and run.output_is_hooked
    for piece in run.pieces("Losses", numbers_per_token=view.n_outputs // 32 if uses_own_logits else 0):
        targets = piece.batch.targets.clamp(max=view.n_outputs - 1)  # A token with no logit is never scored.
        if uses_own_logits:
            logits = piece.own_logits()[:, :-1].transpose(1, 2)
            yield piece, torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        else:
            stream = piece.final_stream()
            gaps += piece.output_gaps(stream)
            yield piece, view.unembedding.losses(stream / view.final_norm.scale(stream), targets)
    refuse_unless_close(gaps, "the losses would be wrong")


def _window(name: str, window: Any, length: int) -> slice:
    """The predictions of the tokens at these positions."""
    bounds = (window, window + 1) if is_integer(window) else window
    valid = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(map(is_integer, bounds))
    if not (valid and 1 <= bounds[0] < bounds[1] <= length):
        raise CircuitsError(f"{name}={window!r} must be a position from 1 to {length - 1}, or a (start, stop) of them.")
    return slice(bounds[0] - 1, bounds[1] - 1)


def _default_windows(predicted: list[int]) -> tuple[Window, Window]:
    """Among the positions of the tokens that are predicted."""
    span = min(len(predicted) + 1, 550)
    first, width = max(1, span // 20), max(1, span // 10)
    early, late = predicted[first - 1 : first - 1 + width], predicted[span - 1 - width : span - 1]
    return (early[0], early[-1] + 1), (late[0], late[-1] + 1)


@analysis
def in_context_score(
    model: Any,
    input: Input,
    *,
    early: Window | None = None,
    late: Window | None = None,
    positions: Positions | None = None,
    cache: Any = None,
) -> InContextScore:
    """The loss on `late` tokens minus that on `early` ones, with the loss at every position.

    Each is a position or a `(start, stop)`. The paper compares tokens 500 and 50. By default `late` is the
    last tenth of the first 550 tokens, and `early` a tenth centred on a tenth of the way in. Texts too
    short to reach `late` count only in the curve.

    `positions` are those whose next-token prediction counts, by default all, or those that a toy model was
    trained on. The default windows then lie among them, and the curve is NaN elsewhere.
    """
    view = read(model, "unembed")
    run = Run.of(view, input, cache, min_length=3)
    length = int(run.batch.lengths.max())
    scored = scored_predictions(view, run.batch, positions)
    counts = scored.mask.sum(0)[: length - 1]
    predicted = counts.nonzero()[:, 0] + 1
    usual_early, usual_late = _default_windows(predicted.tolist())
    early, late = (usual_early if early is None else early), (usual_late if late is None else late)
    windows = _window("early", early, length), _window("late", late, length)
    differences = TokenMean()
    sums = torch.zeros(length - 1, dtype=view.dtype, device=view.device)
    for piece, losses in token_losses(run):
        sums += losses.where(scored.mask[piece.rows], 0).sum(0)[: length - 1]
        losses = losses.where(scored.mask[piece.rows], torch.nan)
        difference = (losses[:, windows[1]].nanmean(1) - losses[:, windows[0]].nanmean(1))[:, None]
        differences.add(difference, ~difference.isnan())
    score, error = differences.result()
    run.check_finite(sums)
    curve, notes = sums / counts, run.notes + scored.notes
    if score.isnan():
        notes += ("There is no score, since no row has a prediction that counts in both windows.",)
    return InContextScore(
        title="Loss by position",
        tensor=curve,
        score=float(score),
        standard_error=float(error),
        notes=notes,
        conventions={"early": early, "late": late} | scored.conventions,
        _frame=pd.DataFrame({"position": predicted.tolist(), "loss": curve[predicted - 1].cpu().numpy()}),
        _value="loss",
        _unit="nats",
        _label="{position}",
        _of="position",
        _in_order=True,
    )


def copy_losses(model: Any) -> tuple[float, float]:
    """The loss on the first and on the second copy of `repeated_tokens(model)`."""
    probe = repeated_tokens(model)
    losses = in_context_score(model, probe, positions=slice(None)).tensor
    first, second = (float(losses[scored[0]].mean()) for scored in copies(probe))
    return first, second
