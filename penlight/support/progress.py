"""Lets long work say what it is doing. Nothing is shown unless someone listens, as the command line does."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("listener", default=None)


def announce(activity: str) -> None:
    if (listener := _listener.get()) is not None:
        listener(activity)


def is_heard() -> bool:
    return _listener.get() is not None


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
