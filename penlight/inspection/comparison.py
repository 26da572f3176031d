"""Sets two files side by side. They may come from any converter."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from penlight.data import arrays
from penlight.data.calibration import DataSet, from_arrays, read_data
from penlight.data.framing import PerChannel
from penlight.data.paths import PathLike
from penlight.errors import UsageError
from penlight.inspection import calls
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import load
from penlight.runtime.measure import cosine
from penlight.runtime.timing import timed_rounds
from penlight.support import progress

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 2000
Pair = tuple[calls.Signature, calls.Signature]


def _relaid(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Converters differ in where they put the channels."""
    if array.ndim == len(shape) > 2 and list(array.shape[1:]) != list(shape[1:]):
        moved = (np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1))
        return next((x for x in moved if list(x.shape[1:]) == list(shape[1:])), array)
    return array


def _paired(first: Sequence[str], second: Sequence[str], what: str) -> list[tuple[str, str]]:
    if len(first) != len(second):
        raise UsageError(f"The files have different {what}: ({', '.join(first)}) and ({', '.join(second)}).")
    return list(zip(first, first if set(first) == set(second) else second, strict=True))


def _for_second(files: Pair, inputs: Arrays) -> Arrays:
    own = {info.name: info for info in files[0].interface.user_inputs}
    given = [
        arrays.Given(
            other, (x := _relaid(own[name].to_floats(inputs[name]), files[1].default_shapes[other])).shape, None, x
        )
        for name, other in _paired(list(own), [info.name for info in files[1].interface.user_inputs], "inputs")
    ]
    return calls.inputs_for(files[1], given)[0]


def _samples(
    files: Pair, given: list[arrays.Given], data: DataSet | None, mean: PerChannel | None, std: PerChannel | None
) -> Iterator[tuple[Arrays, Arrays]]:
    """Each file gets a photo as its own metadata says, and any other data as it is."""
    if data is not None and not (data.images or data.arrays):
        raise UsageError("--data takes a .npz file or a folder of photos.")
    photos = [] if data is None else [[arrays.Given(None, (), photo=str(path))] for path in data.images]
    if photos or any(item.photo for item in given):
        for items in photos or [given]:
            first, second = (calls.inputs_for(file, items, mean, std)[0] for file in files)
            yield first, second
        return
    if mean is not None or std is not None:
        raise UsageError(f"--{'std' if mean is None else 'mean'} would have no effect: there is no photo to prepare.")
    samples = [calls.inputs_for(files[0], given)[0]]
    if data is not None:
        like = {info.name: info.to_floats(samples[0][info.name]) for info in files[0].interface.user_inputs}
        samples = [calls.checked(files[0], dict(sample)) for sample in from_arrays(data, like)]
    yield from ((sample, _for_second(files, sample)) for sample in samples)


def _latencies(_: str, subjects: Sequence[tuple[str, str, Arrays]], threads: int) -> list[float]:
    """Medians in ms, without the first call."""
    loaded = [(load(path, num_threads=threads).executable, name, inputs) for path, name, inputs in subjects]
    runs = [functools.partial(file.run, file.interface(name), inputs) for file, name, inputs in loaded]
    return np.median(timed_rounds(runs, _FEWEST_RUNS + 1, _MOST_RUNS + 1, _SECONDS)[1:], axis=0).tolist()


def _difference(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> dict[str, Any]:
    second = [_relaid(b, a.shape) for a, b in zip(first, second, strict=True)]
    if mismatched := [(a.shape, b.shape) for a, b in zip(first, second, strict=True) if a.shape != b.shape]:
        return {"problem": "shapes {} and {}".format(*map(list, mismatched[0]))}
    pairs = [(a.astype(np.float64), b.astype(np.float64)) for a, b in zip(first, second, strict=True)]
    with np.errstate(all="ignore"):
        errors = np.concatenate(
            [np.where((a == b) | np.isnan(a) & np.isnan(b), 0, np.abs(a - b)).ravel() for a, b in pairs]
        )
    found = {
        "max_error": float(errors.max(initial=0)),
        "mean_error": float(errors.mean()) if errors.size else 0.0,
        "cosine": float(np.mean([cosine(a, b) for a, b in zip(first, second, strict=True)])),
    }
    if all(a.dtype.kind == "f" and a.ndim == 2 and a.shape[1] > 1 and a.size for a in first):
        found["top1_agreement"] = float(np.concatenate([a.argmax(1) == b.argmax(1) for a, b in pairs]).mean())
    return found


def compare_files(
    first: PathLike,
    second: PathLike,
    *,
    signature: str | None = None,
    shapes: arrays.Shapes = (),
    inputs: arrays.Supplies = (),
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    data: PathLike | None = None,
    limit: int | None = None,
    threads: int = 1,
) -> dict[str, Any]:
    """The sizes, latencies and outputs of two `.tflite` files. Returns what `penlight compare --json` prints."""
    files, given = (
        (calls.open_signature(first, signature), calls.open_signature(second, signature)),
        arrays.given_inputs(shapes, inputs),
    )
    if data is not None and given:
        raise UsageError("data gives the inputs. Leave out inputs and shapes.")
    samples = list(
        zip(*_samples(files, given, None if data is None else read_data(data, limit), mean, std), strict=True)
    )
    progress.announce("Running both")
    ours, theirs = (calls.outputs_of(file, own, threads) for file, own in zip(files, samples, strict=True))
    subjects = [(file.path, file.interface.name, own[0]) for file, own in zip(files, samples, strict=True)]
    latencies = calls.apart(_latencies, f"{first} or {second}", subjects, threads)
    outputs = [
        {"output": a if a == b else f"{a} / {b}", **_difference([x[a] for x in ours], [x[b] for x in theirs])}
        for a, b in _paired(list(ours[0]), list(theirs[0]), "outputs")
    ]
    if "location" in ours[0]:  # a detector's rows are no classes
        outputs = [{key: x for key, x in found.items() if key != "top1_agreement"} for found in outputs]
    described = [
        {"file": file.path, "size_bytes": os.path.getsize(os.path.expanduser(file.path)), "latency_ms": ms}
        for file, ms in zip(files, latencies, strict=True)
    ]
    made_up = data is None and not any(item.photo or item.array is not None for item in given)
    return {"files": described, "samples": len(ours), "made_up": made_up, "outputs": outputs}
