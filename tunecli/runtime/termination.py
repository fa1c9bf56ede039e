"""How a caller ends a run that is in a long `Loop`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tunecli.errors import TunecliError

POLL_S = 0.05
"""A loop comes back to Python this often, where signals are handled and it can be ended."""

_requested: ContextVar[Callable[[], bool]] = ContextVar("requested", default=lambda: False)


@contextmanager
def terminable(requested: Callable[[], bool]) -> Iterator[None]:
    """The runs of this thread do not start, or go on looping, once `requested` is true."""
    token = _requested.set(requested)
    try:
        check_termination()
        yield
    finally:
        _requested.reset(token)


def check_termination() -> None:
    if _requested.get()():
        raise TunecliError("the run was ended, as its RunOptions have terminate set")
