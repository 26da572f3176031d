"""Times files side by side in the stock interpreter."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from penlight.support.quiet import captured_native_stderr


def prepared(path: Path, inputs: Sequence[np.ndarray], threads: int) -> Interpreter:
    """An interpreter with the inputs set, after one run to warm it up."""
    with captured_native_stderr():
        interpreter = Interpreter(model_path=str(path), num_threads=threads)
        (signature,) = interpreter.get_signature_list()
        details = interpreter.get_signature_runner(signature).get_input_details()
        ordered = [details[name] for name in sorted(details)]  # the zoo's inputs are args_0, args_1, ...
        for detail, array in zip(ordered, inputs, strict=True):
            interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
    for detail, array in zip(ordered, inputs, strict=True):
        interpreter.set_tensor(detail["index"], array.astype(detail["dtype"]))
    interpreter.invoke()
    return interpreter


def latencies(
    interpreters: Sequence[Interpreter],
    seconds: float = 6.0,
    rounds: int = 15,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The fastest run of each, in seconds. They take turns, so that a busy spell hits all of them.

    `clock` may be `time.thread_time` for runs on one thread, which then leaves out the time of other processes.
    """
    best = [float("inf")] * len(interpreters)
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for index, interpreter in enumerate(interpreters):
            start = clock()
            interpreter.invoke()
            best[index] = min(best[index], clock() - start)
    return best


def xnnpack_partitions(interpreter: Interpreter) -> int:
    """The interpreter lists each delegated part as one more op. It has no public call for this."""
    return sum(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
