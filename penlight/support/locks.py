"""A lock that a forked child can take, though the thread that held it did not come along."""

from __future__ import annotations

# These take locks of their own at a fork, and must do so after ours: handlers run in reverse order of import.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import weakref

_PATIENCE_SECONDS = 10
_ALL: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Reentrant. If it guards `process_wide` state, a fork first waits a while for that state to be put back."""

    def __init__(self, *, process_wide: bool = False) -> None:
        self._lock = threading.RLock()
        self._held_by_forks: list[int] = []
        _ALL.add(self)
        if process_wide and hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._hold, after_in_parent=self._let_go, after_in_child=self._let_go)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _hold(self) -> None:
        if self._lock.acquire(timeout=_PATIENCE_SECONDS):  # not forever: its holder may be waiting for this thread
            self._held_by_forks.append(threading.get_ident())

    def _let_go(self) -> None:
        if threading.get_ident() in self._held_by_forks:
            self._held_by_forks.remove(threading.get_ident())
            self._lock.release()

    def _renew_if_abandoned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _renew_abandoned() -> None:
    for lock in _ALL:
        lock._renew_if_abandoned()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_abandoned)
