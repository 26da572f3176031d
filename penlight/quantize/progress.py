"""A progress bar on a terminal, and silence elsewhere."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from penlight.support.progress import announce, is_heard


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    if is_heard():  # the command line shows a spinner there already
        done = itertools.count(1)
        yield lambda: announce(f"{label}: {next(done)}{f' of {total}' if total else ''}")
        return
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shown = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not shown, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))
