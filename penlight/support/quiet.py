"""Keeps dependencies from printing in, or changing, the user's process."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType

_LOCK = threading.RLock()


@contextlib.contextmanager
def captured_native_stderr() -> Iterator[list[str]]:
    """Diverts file descriptor 2, where native code logs. The list holds the lines once the block ends."""
    lines: list[str] = []
    with _LOCK, tempfile.TemporaryFile() as log:
        try:
            saved = os.dup(2)
        except OSError:  # a process without stderr has nothing to keep quiet
            yield lines
            return
        if sys.stderr is not None:
            sys.stderr.flush()
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            lines += log.read().decode(errors="replace").splitlines()


def import_quietly(name: str) -> ModuleType:
    """Imports TensorFlow or JAX, which log and set environment variables as they load."""
    with _LOCK:
        if name in sys.modules:
            return importlib.import_module(name)
        environment = dict(os.environ)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        try:
            with captured_native_stderr():
                return importlib.import_module(name)
        finally:
            for key in os.environ.keys() - environment.keys():
                del os.environ[key]
            os.environ.update({key: value for key, value in environment.items() if os.environ.get(key) != value})
