"""TFLite Micro's own interpreter, from the optional package tflite-micro. It aborts on errors, so it runs apart."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from penlight.errors import ExecutionError
from penlight.flatbuffer.soundness import read_sound_model
from penlight.runtime.storage import Storage
from penlight.support.isolation import CrashError, call_isolated
from penlight.support.quiet import captured_native_stderr
from penlight.targets.micro.arena import estimate_arena

_STEP = 256


def is_installed() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def _load(content: bytes, arena_bytes: int) -> Any:
    from tflite_micro import runtime

    return runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def _roomy(estimate: int) -> int:
    return 4 * estimate + (1 << 20)


class MicroSession:
    """Micro knows the first subgraph's inputs and outputs by position alone."""

    def __init__(self, storage: Storage) -> None:
        if not is_installed():
            raise ExecutionError("TFLite Micro is not installed. Install penlight[micro].")
        model = read_sound_model(content := bytes(storage.content))
        graph, signed = model.subgraphs[0], [entry for entry in model.signatureDefs or () if not entry.subgraphIndex]

        def names(side: str) -> list[str]:
            known = {end.tensorIndex: end.name for entry in signed for end in getattr(entry, side)}
            return [known.get(index, graph.tensors[index].name).decode() for index in getattr(graph, side)]

        self.inputs, self.outputs = names("inputs"), names("outputs")
        self.signatures = [entry.signatureKey.decode() for entry in signed]
        with _explained():
            self.interpreter = _load(content, _roomy(estimate_arena(model)))

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.signatures and signature not in self.signatures:
            raise ExecutionError(f'TFLite Micro runs the first signature alone, "{self.signatures[0]}".')
        try:
            for index, name in enumerate(self.inputs):
                self.interpreter.set_input(inputs[name], index)
            self.interpreter.invoke()
        except (RuntimeError, ValueError) as error:
            raise ExecutionError(f"TFLite Micro cannot run the file: {error}") from None
        return {name: self.interpreter.get_output(index) for index, name in enumerate(self.outputs)}


@contextlib.contextmanager
def _explained() -> Iterator[list[str]]:
    """Micro gives its reasons in the log."""
    failure = None
    with captured_native_stderr() as log:
        try:
            yield log
        except (RuntimeError, ValueError) as error:
            failure = error
    if failure is not None:
        raise ExecutionError(f"TFLite Micro cannot run the file: {' '.join(log[:2]) or failure}")


def _smallest_arena(content: bytes, roomy: int) -> int:
    with _explained() as log:
        _load(content, roomy).print_allocations()
    used = re.search(r"Arena allocation total (\d+)", "\n".join(log))
    size, step = (-(-int(used[1]) // _STEP) * _STEP if used else roomy), _STEP
    while True:  # planning the arena takes some room that is free again afterwards
        try:
            _load(content, size)
            return size
        except RuntimeError:
            size, step = min(size + step, roomy), 2 * step


def measure_arena(content: bytes, estimate: int) -> int:
    """The bytes of an arena in which the file loads."""
    try:
        return call_isolated(_smallest_arena, content, _roomy(estimate))
    except CrashError as error:
        raise ExecutionError(f"TFLite Micro cannot run the file: {error}.") from None
