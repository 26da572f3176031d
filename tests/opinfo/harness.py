"""Converts packs of samples, runs them where a native crash does no harm, and bisects on failure."""

import contextlib
import multiprocessing
import operator
import os
import signal
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch.export import Dim

import penlight
from penlight import errors
from tests.opinfo.samples import Packed
from tests.support import assert_close

PASSED, NOT_EXPORTED, STATIC, REFUSED = "passed", "not exported", "static", "refused"
WRONG, UNRUNNABLE, CRASHED = "wrong", "unrunnable", "crashed"
PACK_SIZE = 32

_pool = None


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class Failure(Exception):
    pass


def run_isolated(edge, arrays):
    global _pool
    if _pool is None:
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        _pool = executor, executor.submit(os.getpid).result()
    executor, process = _pool
    try:
        return executor.submit(operator.call, edge, *arrays).result(timeout=120)
    except (BrokenExecutor, TimeoutError) as error:
        _pool = None
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
        raise Failure(CRASHED, f"the interpreter died or hung: {error!r}") from error


def _compare(samples, results, expected):
    for sample, actual, wanted in zip(samples, results, expected, strict=True):
        try:
            for got, tensor in zip(actual, wanted, strict=True):
                if isinstance(tensor, torch.Tensor):
                    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                    assert torch.from_numpy(np.array(got)).dtype == dtype, f"dtype {got.dtype} for {tensor.dtype}"
            assert_close(actual, wanted)
        except (AssertionError, ValueError) as error:
            raise Failure(WRONG, f"{' '.join(str(error).split())[:500]} in {sample.label}") from None


def _arrays(tensors):
    return [x.detach().numpy() for x in tensors]


def run_static(samples):
    model = Packed(samples)
    expected = [sample.expected() for sample in samples]
    edge = penlight.convert(model, model.inputs(), verify=False)
    _compare(samples, run_isolated(edge, _arrays(model.inputs()))[0], expected)
    return PASSED


def run_in_tensorflow(samples):
    model = Packed(samples)
    expected = [sample.expected() for sample in samples]
    _compare(samples, penlight.lower(model, model.inputs())(*model.inputs())[0], expected)
    return PASSED


def _grown(x, axes, grow):
    """Repeats the last slices, which keeps indices in range. Floats shrink a little, or they would tie."""
    for axis in axes:
        old = x.shape[axis]
        x = x.index_select(axis, torch.arange(grow(old)).clamp(max=old - 1))
        if x.is_floating_point():
            added = x.movedim(axis, 0)[old:]
            added *= 0.5 + 0.5 * torch.rand_like(added)
    return x


def run_dynamic(samples):
    """Lets torch.export keep what it can dynamic, then runs at the samples' size and at another."""
    model = Packed(samples)
    inputs = model.inputs()
    shapes = [{axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in inputs]
    try:
        program = torch.export.export(model, inputs, dynamic_shapes=(tuple(shapes),), strict=False)
    except Exception:
        return STATIC  # torch.export itself cannot keep the sizes dynamic
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(inputs) :]
    kept = [[axis for axis, size in enumerate(x.shape) if not str(size).isdigit()] for x in fakes]
    if not any(kept):
        return STATIC
    edge = penlight.convert(program, verify=False)
    _compare(samples, run_isolated(edge, _arrays(model.inputs()))[0], [sample.expected() for sample in samples])
    guarded, objection = program.module(), None
    for grow in (lambda n: n + 1, lambda n: n + 2, lambda n: 2 * n, lambda n: n - 1):
        for rank in (None, 1):  # all dynamic axes, then the first alone
            others = [_grown(x, axes[:rank], grow) for x, axes in zip(model.inputs(), kept, strict=True)]
            try:
                guarded(*(x.clone() for x in others))
                expected, _ = model(*(x.clone() for x in others))
            except Exception:
                continue  # PyTorch or its program rules this size out
            if any("cholesky_ex" in s.label and out[-1].any() for s, out in zip(samples, expected, strict=True)):
                continue  # the grown matrix is not positive definite, so its factor is undefined
            try:
                _compare(samples, run_isolated(edge, _arrays(others))[0], expected)
                return PASSED
            except errors.InputError as error:
                objection = error
    if objection:
        raise Failure(REFUSED, f"the file refuses other sizes: {objection}")
    return STATIC


def attempt(run, samples):
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            return Outcome(run(samples))
    except Failure as failure:
        return Outcome(*failure.args)
    except Exception as error:
        kinds = {
            errors.CaptureError: NOT_EXPORTED,
            errors.UnsupportedOpsError: REFUSED,
            errors.ExecutionError: UNRUNNABLE,
            errors.ModelFileError: UNRUNNABLE,
        }
        status = next((status for kind, status in kinds.items() if isinstance(error, kind)), CRASHED)
        advice = error.problems[0].advice if status == REFUSED else f"{type(error).__name__}: {error}"
        return Outcome(status, f"{' '.join(advice.split())[:400]} in {samples[0].label}")


def outcomes(samples, run=run_static, pack_size=PACK_SIZE):
    """Yields each sample with its outcome. A pack that fails is halved until the samples at fault are alone."""
    for start in range(0, len(samples), pack_size):
        pack = samples[start : start + pack_size]
        outcome = attempt(run, pack)
        if outcome.status == PASSED or len(pack) == 1:
            yield from ((sample, outcome) for sample in pack)
            continue
        parts = list(outcomes(pack, run, (len(pack) + 1) // 2))
        yield from parts
        if all(part.status == PASSED for _, part in parts):
            yield pack[0], outcome._replace(detail=f"only in a pack: {outcome.detail}")
