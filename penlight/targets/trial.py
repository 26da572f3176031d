"""A finished file on its target's own runtime, against the float file, which has been compared with PyTorch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from penlight.errors import Source
from penlight.flatbuffer.names import text
from penlight.flatbuffer.reader import read_model
from penlight.runtime import calls
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance, measure
from penlight.runtime.report import Difference, Parity
from penlight.targets import runtimes
from penlight.targets.obstacle import Obstacle

ROUNDING = 0.02
"""What float16, or another kernel's rounding of integers, may cost, as a share of an output's magnitude."""
_OBJECTS_ROUNDED = 0.01
"""The same for a detector, as 1 less the cosine of its matched objects."""
_LOSS_MARGIN = 2
"""On its target, a quantized file may lose this many times what it loses on this CPU."""
_NOISE_MARGIN = 3
"""One sample shows that loss only roughly. So a quantized file is refused only at this many times the allowance."""


def _steps(edge: EdgeModel) -> dict[str, float]:
    """The scale of the integers that each output is made from, by the output's name."""
    model, found = read_model(edge.executable.storage.content), {}
    for entry in model.signatureDefs or ():
        graph = model.subgraphs[entry.subgraphIndex]
        sources = {
            int(op.outputs[0]): op.inputs[0] for op in graph.operators or () if len(op.inputs) == len(op.outputs) == 1
        }
        for end in entry.outputs or ():
            tables = [
                graph.tensors[index].quantization
                for index in (end.tensorIndex, sources.get(end.tensorIndex, end.tensorIndex))
            ]
            found[text(end.name)] = max(
                (float(max(t.scale)) for t in tables if t and t.scale is not None and len(t.scale)), default=0.0
            )
    return found


def answers(edge: EdgeModel, signature: str, inputs: Arrays) -> Arrays:
    """Of a first call, with floats for quantized inputs and outputs."""
    interface = edge.executable.interface(signature)
    outputs = edge.executable.run(interface, calls.check_inputs(interface, inputs))
    return {info.name: info.to_floats(outputs[info.name]) for info in interface.outputs}


def compare(
    expected: np.ndarray,
    actual: np.ndarray,
    tolerance: Tolerance,
    on_cpu: np.ndarray | None = None,
    margin: float = 1,
    **labels: Any,
) -> Difference:
    """With `on_cpu`, the same file's answer here, the runtime is taken to round in a way of its own."""
    if on_cpu is None:
        return measure(expected, actual, tolerance, **labels)
    if expected.dtype.kind != "f":  # a rounded score may move an argmax, so the floats decide
        return dataclasses.replace(measure(expected, actual, tolerance, **labels), problem=None)
    loss = measure(expected, on_cpu, tolerance, **labels)
    allowed = tolerance.atol + max(ROUNDING, tolerance.rtol) * loss.magnitude + _LOSS_MARGIN * loss.max_error
    masks = (np.abs(expected) >= 1e30) & (np.sign(expected) * actual >= 1e4)  # as large as float16 gets
    return measure(expected, np.where(masks, expected, actual), Tolerance(0, margin * allowed), **labels)


@dataclasses.dataclass(frozen=True)
class TargetRun:
    edge: EdgeModel
    float_edge: EdgeModel
    inputs: Mapping[str, Arrays]
    """By signature."""
    tolerance: Tolerance
    source_of: Callable[[Obstacle], Source]
    loss_of_objects: Callable[[Arrays, Arrays], float] | None = None
    """For a detector, whose rows may come in another order."""

    @property
    def quantized(self) -> bool:
        """By us, or in training."""
        return self.edge.report.quantization is not None or "QUANTIZE" in self.edge.report.op_counts

    def on(self, runtime: str, half: bool = False) -> Parity:
        """Raises ExecutionError if the runtime does not run the file."""
        with runtimes.isolated(self.edge, runtime) as there:
            return Parity(tuple(self._differences(there, runtime, rounds=half or self.quantized)))

    def record(self, runtime: str, parity: Parity) -> None:
        self.edge.report.checked_on[runtimes.TITLES[runtime]] = summary(parity)

    def _differences(self, there: EdgeModel, runtime: str, rounds: bool) -> Iterator[Difference]:
        reference, here = (runtimes.on_runtime(edge, "cpu") for edge in (self.float_edge, self.edge))
        labels = {"case": "samples", "expected_from": "the float file", "actual_from": runtimes.TITLES[runtime]}
        steps, margin = (_steps(self.edge), _NOISE_MARGIN) if self.quantized else ({}, 1)
        for signature, inputs in self.inputs.items():
            expected, actual = answers(reference, signature, inputs), answers(there, signature, inputs)
            on_cpu = answers(here, signature, inputs) if self.quantized else expected
            found = [
                compare(
                    expected[name],
                    actual[name],
                    Tolerance(self.tolerance.rtol, self.tolerance.atol + steps.get(name, 0)),
                    on_cpu[name] if rounds else None,
                    margin,
                    output=name,
                    **labels,
                )
                for name in (info.name for info in self.edge.executable.interface(signature).outputs if not info.random)
            ]
            if (
                self.loss_of_objects is not None
                and all(math.isfinite(x.max_error) for x in found)
                and not Parity(tuple(found))
            ):
                allowed = (_OBJECTS_ROUNDED if rounds else self.tolerance.rtol) + _LOSS_MARGIN * self.loss_of_objects(
                    expected, on_cpu
                )
                found = [of_objects(self.loss_of_objects(expected, actual), allowed, **labels)]
            yield from found


def of_objects(loss: float, allowed: float, **labels: Any) -> Difference:
    problem = None if loss <= allowed else "other objects are found"
    return Difference("matched objects", max_error=loss, magnitude=1, allowed=allowed, problem=problem, **labels)


def moved_integers(parity: Parity) -> list[str]:
    return [found.output for found in parity.differences if not found.allowed and found.max_error]


def summary(parity: Parity) -> str:
    floats = [found.relative_error for found in parity.differences if found.allowed]
    moved = moved_integers(parity)
    return f"within {max(floats, default=0):.2g} of the output's magnitude" + (
        f", but rounding changes integers in {', '.join(moved)}" if moved else ""
    )
