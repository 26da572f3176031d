"""Runs a quantized file, and measures how far it is from the float model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from penlight.errors import UsageError
from penlight.quantize.calibrate import HUGE
from penlight.quantize.samples import Call
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.report import Accuracy

Reference = Callable[[Sequence[Call]], list[list[np.ndarray]]]
"""Gives the float model's outputs for calls in a row, from its initial state."""


def run_calls(edge: EdgeModel, samples: Sequence[Call]) -> list[list[np.ndarray]]:
    results = []
    for call in samples:
        interface = edge.executable.interface(call.signature)
        inputs = {info.name: info.to_integers(call.inputs[info.name]) for info in interface.user_inputs}
        outputs = edge.executable.run(interface, inputs)
        infos = [info for info in interface.outputs if info.name not in interface.state.values()]
        results.append([calls.as_in_torch(outputs[info.name], info) for info in infos])
    edge.reset_state()
    return results


def _similarity(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, float]:
    """The cosine, and the energy of the signal and of the error. For integers, the share that is equal."""
    if expected.shape != actual.shape:
        return 0.0, 1.0, 1.0
    if expected.dtype.kind != "f":
        return float((expected == actual).mean()) if expected.size else 1.0, 0.0, 0.0
    ordinary = np.abs(expected) < HUGE
    a, b = expected[ordinary].astype(np.float64), actual[ordinary].astype(np.float64)
    signal, other, noise = float(a @ a), float(b @ b), float((a - b) @ (a - b))
    if not math.isfinite(other):
        return 0.0, signal, math.inf
    return min(float(a @ b) / math.sqrt(signal * other), 1.0) if signal * other else float(not noise), signal, noise


def _standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1) / math.sqrt(len(values))) if len(values) > 1 else 0.0


@dataclass
class Measurement:
    outputs: tuple[Accuracy, ...]
    safe_cosine: float
    """The least cosine of an output, less twice its standard error: what other samples should reach too."""
    score: float | None

    @property
    def cosine(self) -> float:
        return Accuracy.least_cosine(self.outputs)


class Judge:
    def __init__(self, samples: Sequence[Call], reference: Reference, metric: Callable[[Any, Any], float] | None):
        self.samples, self._metric = samples, metric
        self._expected = reference(samples)

    def measure(self, edge: EdgeModel, limit: int | None = None) -> Measurement:
        """With `limit`, on that many of the samples."""
        figures: dict[tuple[str, bool], list[tuple[float, float, float]]] = defaultdict(list)
        scores = []
        for call, expected, actual in zip(
            self.samples, self._expected, run_calls(edge, self.samples[:limit]), strict=False
        ):
            interface = edge.executable.interface(call.signature)
            prefix = f"{call.signature}: " * (len(edge.signatures) > 1)
            for info, wanted, got in zip(interface.outputs, expected, actual, strict=False):
                if not info.random:
                    figures[prefix + info.name, wanted.dtype.kind == "f"].append(_similarity(wanted, got))
            if self._metric is not None:
                scores.append(self._score(*(interface.result.build(iter(side)) for side in (expected, actual))))
        outputs, safe = [], []
        for (name, is_float), rows in figures.items():
            cosines, signals, noises = zip(*rows, strict=True)
            with np.errstate(all="ignore"):
                snr = float(10 * np.log10(np.divide(sum(signals), sum(noises)))) if sum(noises) else math.inf
            outputs.append(Accuracy(name, float(np.mean(cosines)), min(cosines), snr if is_float else None))
            safe.append(Accuracy(name, outputs[-1].cosine - 2 * _standard_error(cosines), 0, outputs[-1].snr_db))
        return Measurement(tuple(outputs), Accuracy.least_cosine(safe), float(np.mean(scores)) if scores else None)

    def _score(self, expected: Any, actual: Any) -> float:
        assert self._metric is not None
        score = self._metric(expected, actual)
        try:
            return float(np.mean(np.asarray(score, np.float64)))
        except (TypeError, ValueError):
            raise UsageError(f"metric must return a number, but returned a {type(score).__name__}.") from None
