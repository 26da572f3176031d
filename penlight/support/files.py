"""Writing files so that a failure leaves nothing half-written."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from penlight.errors import UsageError


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}.part")


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` only once it is complete. Missing folders are made."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise UsageError(f"{path} is a folder. Give the path of the file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _sibling(target)
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: str | os.PathLike[str], marker: str) -> Iterator[Path]:
    """Yields a folder that becomes `path` once it is complete.

    An existing folder is replaced only if it is empty or holds `marker`, a file that this kind of output always has.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not (target.is_dir() and ((target / marker).exists() or not any(target.iterdir()))):
        raise UsageError(f"{path} exists and holds other data. Give a new or empty folder.")
    partial, previous = _sibling(target), _sibling(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        if target.exists():
            written = {entry.name for entry in partial.iterdir()}
            for entry in [entry for entry in target.iterdir() if entry.name not in written]:
                entry.rename(partial / entry.name)  # the user's own additions stay
            target.rename(previous)
        partial.rename(target)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
