"""Loading a model must run no code that the user has not asked for. TransformerLens has no option for that.

For a model with a vision tower it runs `pip install torchvision`, which can replace torch. And before 4.0 it turns
`trust_remote_code` on for some names.
"""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_LOADING = threading.RLock()


@contextmanager
def _forbidden(owner: Any, name: str, reason: str) -> Iterator[None]:
    """For this thread alone."""
    function, thread = getattr(owner, name), threading.get_ident()

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise PermissionError(reason)
        return function(*args, **kwargs)

    try:
        setattr(owner, name, guarded)
        yield
    finally:
        setattr(owner, name, function)


@contextmanager
def nothing_run_unasked(trust_remote_code: bool) -> Iterator[None]:
    from transformers import dynamic_module_utils

    with _LOADING, ExitStack() as stack:
        stack.enter_context(_forbidden(subprocess, "check_call", "load installs nothing."))
        if not trust_remote_code:
            stack.enter_context(_forbidden(dynamic_module_utils, "get_class_in_module", "It needs trust_remote_code."))
        yield
