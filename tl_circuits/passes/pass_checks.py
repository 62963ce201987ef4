"""Checks made inside a forward pass, that the model computes what its weights say where an edge is cut.

In the user's own pass each is read at once, since the pass may stop anywhere. Reading one makes a GPU wait, so a sweep,
which runs many passes, puts them off and reads them together.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tl_circuits.model.checks import Gap, refuse_unless_close

_CONSEQUENCE = "the edges can't be cut exactly"


class _PutOff(threading.local):
    by_cause: dict[str, list[Gap]] | None = None


_PUT_OFF = _PutOff()


def check_in_pass(gap: Gap, cause: str) -> None:
    """`cause` is what to tell the user if it fails."""
    if _PUT_OFF.by_cause is None:
        refuse_unless_close([gap], _CONSEQUENCE, cause)
    else:
        _PUT_OFF.by_cause[cause].append(gap)


def read_checks() -> None:
    """Refuses now if any check that was put off has failed."""
    while _PUT_OFF.by_cause:
        cause = next(iter(_PUT_OFF.by_cause))
        refuse_unless_close(_PUT_OFF.by_cause.pop(cause), _CONSEQUENCE, cause)


@contextmanager
def checks_put_off() -> Iterator[None]:
    """This thread's checks wait until the end of the block."""
    outer = _PUT_OFF.by_cause
    try:
        _PUT_OFF.by_cause = defaultdict(list)
        yield
        read_checks()
    finally:
        _PUT_OFF.by_cause = outer
