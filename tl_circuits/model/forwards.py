"""Another `forward` for one module, for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def replacing(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """For this thread's passes alone. A bridge would hand `setattr` on to the module that it wraps."""
    state, own, owner = vars(module), module.forward, threading.get_ident()
    had_own = "forward" in state
    try:
        state["forward"] = lambda *args, **kwargs: (forward if threading.get_ident() == owner else own)(*args, **kwargs)
        yield
    finally:
        if had_own:
            state["forward"] = own
        else:
            state.pop("forward", None)
