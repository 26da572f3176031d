"""Runs the prefill and decode signatures over one cache that stays in place."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.environment import Environment
from ai_edge_litert.options import CpuOptions, Options
from ai_edge_litert.tensor_buffer import TensorBuffer

from penlight.errors import ExecutionError, ModelFileError
from penlight.llm.native_log import start_buffer_environment
from penlight.llm.signatures import CACHE_PREFIX, DECODE, LOGITS, PREFILL_PREFIX, STEP_INPUTS, step_inputs
from penlight.runtime.edge_model import load
from penlight.support.quiet import captured_native_stderr

_PREFILL_SPEEDUP = 16
"""About how many prefilled tokens cost as much as a decoded one. A shorter rest of a prompt is decoded."""


class Runner:
    """Remembers which tokens the cache holds, so that each call computes only the new ones. Safe for threads."""

    def __init__(self, path: Path, num_threads: int) -> None:
        load(path)  # which refuses a damaged file, where CompiledModel may crash
        # With a weight cache, XNNPACK packs each weight once for all signatures.
        options = Options(cpu_options=CpuOptions(num_threads=num_threads, xnnpack_weight_cache_path=":memory"))
        weakref.finalize(self, _release, vars(self))
        try:
            with captured_native_stderr():
                self._environment = Environment.create()
                self._model = CompiledModel.from_file(str(path), environment=self._environment, options=options)
                start_buffer_environment()
                self._bind()
        except (RuntimeError, ValueError, KeyError) as error:
            raise ModelFileError(f"{path} is damaged or is no language model ({error}). Export it again.") from error
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def _bind(self) -> None:
        model = self._model
        inputs = model.get_input_tensor_details(DECODE)
        self.cache_length = int(inputs["mask"]["shape"][-1])
        self.vocabulary_size = int(model.get_output_tensor_details(DECODE)[LOGITS]["shape"][-1])
        self._prefills = {
            int(name.removeprefix(PREFILL_PREFIX)): name
            for name in model.get_signature_list()
            if name.startswith(PREFILL_PREFIX)
        }
        # One buffer is both input and output, so DYNAMIC_UPDATE_SLICE writes only the new entries.
        self._cache: dict[str, TensorBuffer] = {}
        for name, detail in inputs.items():
            if name.startswith(CACHE_PREFIX):
                self._cache[name] = model.create_input_buffer_by_name(DECODE, name)
                self._cache[name].write(np.zeros(detail["shape"], np.float32))
        self._inputs = {
            signature: {name: model.create_input_buffer_by_name(signature, name) for name in STEP_INPUTS} | self._cache
            for signature in (DECODE, *self._prefills.values())
        }
        self._decoded = {LOGITS: model.create_output_buffer_by_name(DECODE, LOGITS)} | self._cache

    def next_logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The scores of the token that follows `tokens`, of which there are 1 to `cache_length`."""
        with self._lock:
            last = len(tokens) - 1
            del self._cached[_shared_length(self._cached, tokens[:last]) :]
            while len(self._cached) < last:
                self._advance(tokens, last)
            self._run(DECODE, tokens[last:], last, 1)
            return self._decoded[LOGITS].read(self.vocabulary_size, np.float32)

    def _advance(self, tokens: Sequence[int], end: int) -> None:
        start = len(self._cached)
        length = chunk_length(end - start, sorted(self._prefills))
        # A write that overran the cache would be shifted back, so the last chunk repeats some tokens instead.
        start = min(start, self.cache_length - length)
        self._run(self._prefills.get(length, DECODE), tokens[start : min(start + length, end)], start, length)

    def _run(self, signature: str, tokens: Sequence[int], start: int, length: int) -> None:
        del self._cached[start:]
        inputs = self._inputs[signature]
        for name, array in zip(STEP_INPUTS, step_inputs(tokens, start, length, self.cache_length), strict=True):
            inputs[name].write(array)
        try:
            self._model.run_by_name(signature, inputs, self._decoded if signature == DECODE else self._cache)
        except RuntimeError as error:
            raise ExecutionError(f'LiteRT could not run signature "{signature}": {error}') from error
        self._cached += tokens


def _release(attributes: dict[str, Any]) -> None:
    """LiteRT logs as its environment ends, which must be after the model and the buffers."""
    with captured_native_stderr():
        environment = attributes.get("_environment")
        attributes.clear()
        if environment is not None:
            environment.close()


def chunk_length(remaining: int, lengths: Sequence[int]) -> int:
    """Which of the ascending prefill lengths to run next, or 1 to decode a token."""
    for length, shorter in zip(reversed(lengths), [*reversed(lengths[:-1]), None], strict=False):
        if remaining * (_PREFILL_SPEEDUP if shorter is None else 2) > length and remaining > (shorter or 1):
            return length
    return 1


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    if a == b:
        return len(a)
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
