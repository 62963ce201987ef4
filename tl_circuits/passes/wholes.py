"""Modules that the paired mode does not look inside. Each gets one rule, from its input to its output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tl_circuits.model.hooks import in_this_thread
from tl_circuits.passes.paired import Operation, Paired, is_live, with_rule
from tl_circuits.passes.rules import whole_rule

# An elementwise function that the module equals, or else the name of the operation for which it is taken whole.
Wholes = Mapping[nn.Module, Callable[[Tensor], Tensor] | str]


def _mixes_tokens(x: Tensor, y: Tensor) -> Tensor:
    """Whether any of the odd tokens' inputs reach the even ones' outputs, or the other way round."""
    n_tokens = x[..., 0].numel()
    if not y.requires_grad or y.numel() % n_tokens:
        return x.new_tensor(y.requires_grad, dtype=torch.bool)
    is_odd = (torch.arange(n_tokens, device=x.device) % 2 == 1)[:, None]
    weights = torch.arange(y.numel(), device=y.device).cos().to(y.dtype).view(n_tokens, -1)
    (reached,) = torch.autograd.grad(y, x, (weights * is_odd).view(y.shape), retain_graph=True, materialize_grads=True)
    return ((reached.reshape(n_tokens, -1) != 0) & ~is_odd).any()


def _ruled(paired: Paired, name: str, x: Tensor, here: Tensor, y: Tensor) -> Tensor:
    with paired.paused():
        twin = paired.twin(name, x.shape, lambda: (here, y))
        if twin is None:
            return with_rule(x, y.clone(), None)
        paired.suspects.append(Operation.now(name, _mixes_tokens(here, y)))
        return with_rule(x, y.clone(), partial(whole_rule, (here, twin[0]), (y, twin[1])))


@contextmanager
def taken_whole(paired: Paired, wholes: Wholes) -> Iterator[None]:
    """A module's own hooks are inside it. So a hook point that is taken whole stands for the user's hooks there."""
    entered: list[tuple[Tensor, Tensor] | None] = []

    def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if paired.n_pauses or not (torch.is_grad_enabled() and args and is_live(args[0])):
            entered.append(None)
            return None
        paired.n_pauses += 1
        here = args[0].detach().requires_grad_(isinstance(wholes[module], str))
        entered.append((args[0], here))
        return here.clone(), *args[1:]

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        if (inputs := entered.pop()) is None:
            return None
        paired.n_pauses -= 1
        how, (x, here) = wholes[module], inputs
        if not isinstance(how, str):
            return paired.chord(type(module).__name__, how, x, output)
        if isinstance(output, tuple):  # Experts may add their router's scores.
            return _ruled(paired, how, x, here, output[0]), *output[1:]
        return _ruled(paired, how, x, here, output)

    with ExitStack() as stack:
        for module in wholes:
            stack.callback(module.register_forward_pre_hook(in_this_thread(before), prepend=True).remove)
            stack.callback(module.register_forward_hook(in_this_thread(after)).remove)
        yield
