"""Runs PyTorch and the converted forms on the same calls, and compares the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from penlight.conversion.parity import eager
from penlight.conversion.parity.cases import Case, cases_for
from penlight.converter.capture import Captured
from penlight.converter.lower import Program, float_types
from penlight.converter.lowerings.quantized import rounding_allowance
from penlight.errors import ExecutionError, UsageError
from penlight.runtime import calls
from penlight.runtime.interface import Interface
from penlight.runtime.measure import Tolerance, measure
from penlight.runtime.report import Difference

Runner = Callable[[Interface, calls.Arrays], calls.Arrays]

DEFAULT_RTOL = 1e-3
DEFAULT_ATOL = 1e-6
_LOW_PRECISION_RTOL = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""PyTorch rounds every step of such a model, and the file does not."""


@dataclass
class Expected:
    """One call, with PyTorch's answer."""

    program: Program
    case: Case
    outputs: list[np.ndarray]


def tolerance_for(models: Sequence[Captured], rtol: float | None, atol: float | None) -> Tolerance:
    plain = tolerance_of({dtype for model in models for dtype in float_types(model)}, rtol, atol)
    share, amount = map(max, zip(*(rounding_allowance(model.body) for model in models), strict=True))
    return Tolerance(max(plain.rtol, share) if rtol is None else rtol, plain.atol + amount if atol is None else atol)


def tolerance_of(dtypes: set[torch.dtype], rtol: float | None, atol: float | None) -> Tolerance:
    loosest = max([DEFAULT_RTOL, *(_LOW_PRECISION_RTOL.get(dtype, 0) for dtype in dtypes)])
    return Tolerance(loosest if rtol is None else rtol, DEFAULT_ATOL if atol is None else atol)


def expected_calls(models: Sequence[Captured], programs: Sequence[Program]) -> list[Expected]:
    """The signatures take turns, so that state that one writes is seen by the next."""
    if not all(model.has_values for model in models):
        raise UsageError("The ExportedProgram holds no example inputs. Pass sample_args, or verify=False.")
    stateful = any(program.state for program in programs)
    plans = [
        cases_for(program, model.samples.tensors, stateful) for model, program in zip(models, programs, strict=True)
    ]
    found = []
    with eager.borrowed(models):
        for turn in itertools.zip_longest(*plans):
            for model, program, case in zip(models, programs, turn, strict=True):
                if case is None:
                    continue
                try:
                    found.append(Expected(program, case, eager.run_eager(model, case.inputs)))
                except Exception as error:
                    if not case.optional:
                        raise UsageError(f"PyTorch cannot run the model on the samples: {error}") from error
                    if stateful:  # the failed call may have changed some of the state
                        return found
    return found


def compare_call(
    expected: Expected, runners: Mapping[str, Runner], tolerance: Tolerance, qualify: bool
) -> list[Difference]:
    """Each way of running against each one before it, starting from PyTorch."""
    interface = expected.program.interface
    inputs = calls.check_inputs(
        interface, {info.name: x for info, x in zip(interface.inputs, expected.case.inputs, strict=True)}
    )
    results = {"PyTorch": expected.outputs}
    for name, run in runners.items():
        try:
            outputs = run(interface, inputs)
        except ExecutionError as error:
            return [Difference("all", expected.case.label, "PyTorch", name, np.inf, 0, 0, str(error))]
        results[name] = [calls.as_in_torch(outputs[info.name], info) for info in interface.outputs]
    prefix = f"{interface.name}: " * qualify
    return [
        measure(
            results[a][index],
            results[b][index],
            tolerance,
            random=info.random,
            output=prefix + info.name,
            case=expected.case.label,
            expected_from=a,
            actual_from=b,
        )
        for index, info in enumerate(interface.outputs)
        for a, b in itertools.combinations(results, 2)
    ]
