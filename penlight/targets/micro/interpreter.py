"""TFLite Micro's own interpreter, from the optional package tflite-micro. It aborts on errors, so it runs apart."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from penlight.errors import ExecutionError
from penlight.support.isolation import CrashError, call_isolated
from penlight.support.quiet import captured_native_stderr

_STEP = 256


class MicroRun(NamedTuple):
    arena_bytes: int
    """An arena in which the model was loaded and run."""
    outputs: list[np.ndarray]


def is_installed() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def _run(content: bytes, arena_bytes: int, inputs: Sequence[np.ndarray]) -> Any:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    for index, array in enumerate(inputs):
        interpreter.set_input(array, index)
    if inputs:
        interpreter.invoke()
    return interpreter


def _try(content: bytes, roomy: int, inputs: Sequence[np.ndarray], output_count: int) -> MicroRun:
    failure = None
    with captured_native_stderr() as log:
        try:
            interpreter = _run(content, roomy, inputs)
            interpreter.print_allocations()
        except (RuntimeError, ValueError) as error:
            failure = error
    if failure is not None:
        raise ExecutionError(f"TFLite Micro cannot run the file: {' '.join(log[:2]) or failure}")
    used = re.search(r"Arena allocation total (\d+)", "\n".join(log))
    size, step = (-(-int(used[1]) // _STEP) * _STEP if used else roomy), _STEP
    while True:  # planning the arena takes some room that is free again afterwards
        try:
            _run(content, size, inputs)
            return MicroRun(size, [interpreter.get_output(index) for index in range(output_count if inputs else 0)])
        except RuntimeError:
            size, step = min(size + step, roomy), 2 * step


def try_on_micro(content: bytes, estimate: int, inputs: Sequence[np.ndarray] = (), output_count: int = 0) -> MicroRun:
    """Without inputs the model is only loaded."""
    try:
        return call_isolated(_try, content, 4 * estimate + (1 << 20), inputs, output_count)
    except CrashError as error:
        raise ExecutionError(f"TFLite Micro cannot run the file: {error}.") from None
