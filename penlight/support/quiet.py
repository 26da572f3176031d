"""Keeps dependencies from printing in, or changing, the user's process."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType

from penlight.support.locks import Lock

_LOCK = Lock(process_wide=True)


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


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """For libraries that log as they load, or for each format that they try."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(previous)


def import_quietly(name: str) -> ModuleType:
    """Imports TensorFlow or JAX, which log and set environment variables as they load."""
    with _LOCK:
        if name in sys.modules:
            return importlib.import_module(name)
        environment = dict(os.environ)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        try:
            with captured_native_stderr(), without_logs():
                return importlib.import_module(name)
        finally:
            for key in os.environ.keys() - environment.keys():
                del os.environ[key]
            os.environ.update({key: value for key, value in environment.items() if os.environ.get(key) != value})
