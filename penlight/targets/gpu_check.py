"""Runs a file on the GPU accelerator, and tells a fault of the accelerator from one of float16."""

from __future__ import annotations

import warnings

from penlight.errors import ExecutionError, ParityError, Problem, UnsupportedOpsError
from penlight.recipe import DEFAULT_MIN_COSINE
from penlight.runtime.report import Parity
from penlight.targets.accelerator import NoGpuError
from penlight.targets.half_loss import lowest_cosine
from penlight.targets.overflow import HALF_MAX, first_overflow
from penlight.targets.runtimes import TITLES
from penlight.targets.trial import ROUNDING, TargetRun, moved_integers, summary

_IN_FLOAT32 = 'convert with target="gpu-float32" and have the app ask for float32, as docs/gpu.md shows'


def _overflow(trial: TargetRun) -> Problem | None:
    if (found := first_overflow(trial.float_edge, trial.inputs)) is None:
        return None
    return Problem(
        trial.source_of(found),
        f"On the samples it {found.reason}, and the GPU computes in float16, which ends at {HALF_MAX:.0f}. "
        f"Scale these values down, or {_IN_FLOAT32}.",
    )


def _run(trial: TargetRun, runtime: str) -> Parity | None:
    """None without a GPU."""
    trial.edge.report.not_checked_on["the classic GPU delegate"] = "its source was read, but it was not run"
    try:
        parity = trial.on(runtime, half=runtime == "gpu")
    except NoGpuError:
        trial.edge.report.not_checked_on[TITLES[runtime]] = "no GPU was found"
        return None
    except ExecutionError as error:
        raise ParityError(f'{error}\nThat is a gap in Penlight; please report it. target="cpu" works.') from None
    if parity:
        trial.record(runtime, parity)
    return parity


def _refuse_loss(trial: TargetRun, parity: Parity) -> None:
    """Of a file that is right in float32. A quantized file's floor holds for float16 too."""
    if parity.max_error == float("inf"):
        cause = str(parity)
    elif (cosine := lowest_cosine(trial.edge, trial.inputs)) >= DEFAULT_MIN_COSINE:
        return
    else:
        cause = f"An output, or what one is chosen by, has a cosine of {cosine:.3f} to the CPU's."
    raise ParityError(
        f"The file is right on the GPU in float32, but not in float16.\n\n{cause}\n\nTo mend it, {_IN_FLOAT32}."
    )


def check_in_float32(trial: TargetRun) -> None:
    if (parity := _run(trial, "gpu-float32")) is not None and not parity:
        raise ParityError(
            f"The file is right on the CPU, but not on the GPU accelerator.\n\n{parity}\n\n"
            'That is a gap in Penlight; please report it. target="cpu" works.'
        )


def check_in_float16(trial: TargetRun) -> None:
    report = trial.edge.report
    if parity := _run(trial, "gpu"):
        if moved_integers(parity):  # in float32 nothing excuses that
            check_in_float32(trial)
            _refuse_loss(trial, parity)
        return
    if problem := _overflow(trial):
        raise UnsupportedOpsError([problem], trial.edge.signatures[0])
    if parity is None:
        return
    check_in_float32(trial)
    _refuse_loss(trial, parity)
    report.checked_on[TITLES["gpu"]] = f"NOT within {ROUNDING:.0%}, but {summary(parity)}"
    warnings.warn(
        f"On the GPU in float16, the file is off by {parity.relative_error:.1%} of its output's magnitude. "
        f"If that is too much, {_IN_FLOAT32}.",
        stacklevel=2,
    )
