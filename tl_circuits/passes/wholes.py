"""Modules that the paired mode does not look inside. Each gets one rule, from its input to its output."""

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tl_circuits.model.hooks import in_this_thread
from tl_circuits.passes.paired import Operation, Paired, is_live, with_rule
from tl_circuits.passes.rules import mixing_rule, whole_rule

Wholes = Mapping[Any, str]  # Each module, with the name of the operation for which it is taken whole.
ROUTING = "routing among experts"


def _mixes_tokens(x: Tensor, y: Tensor) -> Tensor:
    """Whether any of the odd tokens' inputs reach the even ones' outputs, or the other way round."""
    n_tokens = x[..., 0].numel()
    if not y.requires_grad or y.numel() % n_tokens:
        return x.new_tensor(y.requires_grad, dtype=torch.bool)
    is_odd = (torch.arange(n_tokens, device=x.device) % 2 == 1)[:, None]
    weights = torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view(n_tokens, -1)
    leaks = []
    for chosen in (is_odd, ~is_odd):
        (g,) = torch.autograd.grad(y, x, (weights * chosen).view(y.shape), retain_graph=True, materialize_grads=True)
        leaks.append((g.reshape(n_tokens, -1) != 0) & ~chosen)
    return torch.stack(leaks).any()


def _is_by_token(arg: Any, first: Tensor) -> bool:
    return isinstance(arg, Tensor) and is_live(arg) and arg.shape[:-1] == first.shape[:-1]


def _ruled(paired: Paired, name: str, x: Tensor, here: Tensor, y: Tensor, *, may_mix: bool) -> Tensor:
    with paired.paused():
        twin = paired.twin(name, x.shape, lambda: (here, y))
        if twin is None:
            return with_rule(x, y.clone(), None)
        if not may_mix and name != ROUTING:  # Experts take each token alone, and are slow to ask.
            paired.suspects.append(Operation.now(name, _mixes_tokens(here, y)))
        rule = mixing_rule if may_mix else whole_rule
        return with_rule(x, y.clone(), partial(rule, (here, twin[0]), (y, twin[1])))


@contextmanager
def taken_whole(paired: Paired, wholes: Wholes, mixers: Container[nn.Module]) -> Iterator[None]:
    """A module's own hooks are inside it. So a hook point that is taken whole stands for the user's hooks there.

    Only `mixers` may read other tokens. Each is taken from its `hook_in` to just before its `hook_out`.
    """
    entered: list[tuple[Tensor, Tensor] | None] = []

    def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if paired.n_pauses or not (torch.is_grad_enabled() and args and is_live(args[0])):
            entered.append(None)
            return None
        paired.n_pauses += 1
        # Experts may be given each token's routing weights too. They are joined to its vector.
        live = [place for place, arg in enumerate(args) if _is_by_token(arg, args[0])]
        x = torch.cat([args[place] for place in live], -1) if len(live) > 1 else args[0]
        here = x.detach().requires_grad_()
        entered.append((x, here))
        parts = dict(zip(live, here.split([args[place].shape[-1] for place in live], -1), strict=True))
        return tuple(parts[place].clone() if place in parts else arg for place, arg in enumerate(args))

    def after(whole: nn.Module, module: nn.Module, *args_and_output: Any) -> Any:
        if (inputs := entered.pop()) is None:
            return None
        paired.n_pauses -= 1
        (x, here), output = inputs, args_and_output[-1]
        ruled = partial(_ruled, paired, wholes[whole], x, here, may_mix=whole in mixers)
        if isinstance(output, tuple):  # A router gives scores, weights and choices.
            return ruled(output[0]), *(ruled(other) if _is_by_token(other, x) else other for other in output[1:])
        return ruled(output)

    with ExitStack() as stack:
        for whole in wholes:
            first = whole.hook_in if whole in mixers else whole
            add_last = whole.hook_out.register_forward_pre_hook if whole in mixers else whole.register_forward_hook
            stack.callback(first.register_forward_pre_hook(in_this_thread(before), prepend=True).remove)
            stack.callback(add_last(in_this_thread(partial(after, whole))).remove)
        yield
