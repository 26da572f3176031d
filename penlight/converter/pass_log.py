"""Follows the graph through the passes: for `debug_dir`, and to know what a failed pass was given."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from penlight.converter.ir.graph import Graph
from penlight.converter.ir.verify import verify_graph
from penlight.errors import UsageError
from penlight.support.files import atomic_file

_TIMINGS = "timings.tsv"
_DUMP = re.compile(r"^\d{2,}-[\w-]+\.txt", re.MULTILINE)


class PassLog:
    always_verify = False
    """Whether to check the graph after each pass even without a folder, as the tests do."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.running: tuple[str, Graph] | None = None
        """The pass that has begun and not ended, with its input."""
        self._folder = None if folder is None else Path(folder).expanduser()
        self._rows: list[str] = []
        self._last: Graph | None = None

    def run(self, name: str, function: Callable[[Graph], Graph], graph: Graph) -> Graph:
        if self._folder is not None and graph is not self._last:
            self.dump(f"before {name}", graph, len(list(graph.walk())))
        self.running, start = (name, graph), time.perf_counter()
        graph = function(graph)
        seconds = time.perf_counter() - start
        if self.always_verify or self._folder is not None:
            verify_graph(graph)
        self.running = None
        if self._folder is not None:
            self._last = graph
            self.dump(name, graph, len(list(graph.walk())), seconds)
        return graph

    def dump(self, step: str, graph: object, ops: int, seconds: float | None = None) -> None:
        if self._folder is None:
            return
        if not self._rows:
            self._clear(self._folder)
        name = f"{len(self._rows):02}-{re.sub(r'[^A-Za-z0-9]+', '-', step)}.txt"
        with atomic_file(self._folder / name) as file:
            file.write(f"{graph}\n".encode())
        self._rows.append(f"{name}\t{step}\t{ops}\t{'' if seconds is None else f'{seconds:.4f}'}")
        self.note_stages({})

    def note_stages(self, stages: Mapping[str, float]) -> None:
        if self._folder is not None and self._rows:
            totals = [f"\tstage: {stage}\t\t{seconds:.4f}" for stage, seconds in stages.items()]
            with atomic_file(self._folder / _TIMINGS) as file:
                file.write("\n".join(["file\tstep\tops\tseconds", *self._rows, *totals, ""]).encode())

    @staticmethod
    def _clear(folder: Path) -> None:
        """Removes the files of an earlier conversion, and no others."""
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"debug_dir must be a folder, but {folder} is a file.")
        if (folder / _TIMINGS).exists():
            listed = (folder / _TIMINGS).read_text(errors="replace")
            if not listed.startswith("file\tstep\t"):
                raise UsageError(f"{folder} holds another {_TIMINGS}. Give debug_dir a folder of its own.")
            for name in _DUMP.findall(listed):
                (folder / name).unlink(missing_ok=True)
