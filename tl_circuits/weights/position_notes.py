"""Which heads attend by position rather than by token, so that a table of tokens says little of them.

Weights alone can't show it, so it is taken from one short run on random tokens.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.heads import Head, by_layer
from tl_circuits.core.text import listed
from tl_circuits.model.frequencies import ordinary_tokens
from tl_circuits.model.hooks import hook_name, suspended
from tl_circuits.model.view import View

_ROWS, _LENGTH = 8, 24
_TOKENS_A_ROW = 6  # With tokens that recur, a head that looks for its own token does not seem to look at itself.
_MOSTLY = 0.5  # Above this share, a head is said to attend by position.
_FAINT = 0.01  # A head that departs by less, at an average destination, attends evenly or rests on the start token.
_MOST_NAMED = 8


def _share_by_position(patterns: Float[Tensor, "row head destination source"]) -> Float[Tensor, " head"]:
    """How much of a head's departure from even attention is the same in every row, whatever its tokens.

    The start token is set aside, since a table is taken against it.
    """
    rest = patterns[..., 1:, 1:]
    n_rows, n_destinations = len(rest), rest.shape[-2]
    is_visible = (rest > 0).any(0).any(0).to(rest.dtype)  # [destination, source]
    even = is_visible / is_visible.sum(-1, keepdim=True).clamp(min=1)
    departure = rest - even * rest.sum(-1, keepdim=True)
    total = departure.square().sum((0, 2, 3))
    # A row's product with itself would count as agreement, so only pairs of different rows are compared.
    every_pair = departure.sum(0).square().sum((1, 2))
    shared = (every_pair - total) / (n_rows - 1)
    return (shared / total).where(total > _FAINT * n_rows * n_destinations, 0)


def _random_rows(pool: Int[Tensor, " n"], start: int, length: int) -> Int[Tensor, "row seq"]:
    """On the CPU. Each row is the start token, and then draws from a few tokens of its own."""
    random = generator(0)
    own_tokens = pool[torch.randint(len(pool), (_ROWS, _TOKENS_A_ROW), generator=random, device=CPU)]
    tokens = own_tokens.gather(1, torch.randint(_TOKENS_A_ROW, (_ROWS, length), generator=random, device=CPU))
    tokens[:, 0] = start
    return tokens


def position_notes(view: View, heads: list[Head]) -> tuple[str, ...]:
    """A warning for a table of these heads' attention by token."""
    pool, length = ordinary_tokens(view, may_be_empty=True), min(_LENGTH, view.n_ctx)
    if len(pool) < 2 or length < 3 or "heads" not in view.verified:
        return ()
    tokens = _random_rows(pool, view.vocabulary.start, length).to(view.device)
    hooks = {layer: hook_name("pattern", layer) for layer in by_layer(heads)}
    with suspended(view.model):
        seen = view.record(tokens, hooks.values(), _share_by_position)
    shares = dict(zip(hooks, torch.stack([seen[name] for name in hooks.values()]).tolist(), strict=True))
    positional = [head for head in heads if shares[head.layer][head.head] > _MOSTLY]
    if not positional:
        return ()
    names = listed(positional, _MOST_NAMED)
    return (
        f"Attention goes mostly by position, not by token, in {names}. There, qk says little of where the head "
        "looks: see position_preferences.",
    )
