"""`penlight compare`. The files may come from any converter."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from penlight.cli import arrays, calibration, calls, flags
from penlight.cli.output import Outcome, Summary, table, working
from penlight.errors import UsageError
from penlight.inspection import wording
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import load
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


def _samples(arguments: argparse.Namespace, files: Pair) -> Iterator[tuple[Arrays, Arrays]]:
    """Each file gets a photo as its own metadata says, and any other data as it is."""
    given = arrays.given_inputs(arguments.shape, arguments.input)
    data = None if arguments.data is None else calibration.read_data(arguments.data)
    if data is not None and not (data.images or data.arrays):
        raise UsageError("--data takes a .npz file or a folder of photos.")
    photos = [] if data is None else [[arrays.Given(None, (), photo=str(path))] for path in data.images]
    if photos or flags.has_photo(arguments):
        for items in calibration.spread(photos, arguments.limit or calibration.USUAL_LIMIT) or [given]:
            first, second = (calls.inputs_for(file, items, arguments.mean, arguments.std)[0] for file in files)
            yield first, second
        return
    flags.refuse(arguments, ("mean", "std"), "there is no photo to prepare")
    samples = [calls.inputs_for(files[0], given)[0]]
    if data is not None:
        like = {info.name: info.to_floats(samples[0][info.name]) for info in files[0].interface.user_inputs}
        stacked = calibration.from_arrays(data, like, arguments.limit or calibration.USUAL_LIMIT)
        samples = [calls.checked(files[0], dict(sample)) for sample in stacked]
    yield from ((sample, _for_second(files, sample)) for sample in samples)


def _latencies(_: str, subjects: Sequence[tuple[str, str, Arrays]], threads: int) -> list[float]:
    """Medians in ms. The files take turns, so that a busy machine slows both alike."""
    loaded = [(load(path, num_threads=threads).executable, name, inputs) for path, name, inputs in subjects]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) <= (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS):
        rounds.append([])
        for executable, name, inputs in loaded:
            start = time.perf_counter()
            executable.run(executable.interface(name), inputs)
            rounds[-1].append(1000 * (time.perf_counter() - start))
    return np.median(rounds[1:], axis=0).tolist()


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
        "cosine": float(np.mean([calls.cosine(a, b) for a, b in zip(first, second, strict=True)])),
    }
    if all(a.dtype.kind == "f" and a.ndim == 2 and a.shape[1] > 1 and a.size for a in first):
        found["top1_agreement"] = float(np.concatenate([a.argmax(1) == b.argmax(1) for a, b in pairs]).mean())
    return found


def _row(found: dict[str, Any]) -> list[str]:
    if "problem" in found:
        return [found["output"], found["problem"]]
    agreement = f"{found['top1_agreement']:.1%}" if "top1_agreement" in found else ""
    return [
        found["output"],
        f"{found['max_error']:.3g}",
        f"{found['mean_error']:.3g}",
        f"{found['cosine']:.5f}",
        agreement,
    ]


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.data is None:
        flags.refuse(arguments, ["limit"], "there is no --data")
    else:
        flags.refuse(arguments, ["input", "shape"], "--data gives the inputs")
    with working("Reading the files"):
        files = (
            calls.open_signature(arguments.first, arguments.signature),
            calls.open_signature(arguments.second, arguments.signature),
        )
        inputs = list(zip(*_samples(arguments, files), strict=True))
        progress.announce("Running both")
        first, second = (
            calls.outputs_of(file, own, arguments.threads) for file, own in zip(files, inputs, strict=True)
        )
        subjects = [(file.path, file.interface.name, own[0]) for file, own in zip(files, inputs, strict=True)]
        latencies = calls.apart(_latencies, f"{arguments.first} or {arguments.second}", subjects, arguments.threads)
    outputs = [
        {"output": a if a == b else f"{a} / {b}", **_difference([x[a] for x in first], [x[b] for x in second])}
        for a, b in _paired(list(first[0]), list(second[0]), "outputs")
    ]
    if "location" in first[0]:  # a detector's rows are no classes
        outputs = [{key: x for key, x in found.items() if key != "top1_agreement"} for found in outputs]
    sizes = [os.path.getsize(os.path.expanduser(file.path)) for file in files]
    sides = [
        ("size", *map(wording.size, sizes), f"{sizes[1] / sizes[0]:.2f}x"),
        ("latency", *(f"{ms:.3g} ms" for ms in latencies), f"{latencies[1] / latencies[0]:.2f}x"),
    ]
    made_up = not (arguments.data or arguments.input)
    origin = (
        "a made-up input. Give real ones with --data or --input" if made_up else f"{len(first)} of the given inputs"
    )
    summary: Summary = [
        table(sides, ("", arguments.first, arguments.second, "ratio"), (1, 2, 3)),
        "",
        table(map(_row, outputs), ("output", "max error", "mean error", "cosine", "top-1 agreement"), (1, 2, 3, 4)),
        f"Outputs on {origin}.",
    ]
    described = [
        {"file": f.path, "size_bytes": n, "latency_ms": ms} for f, n, ms in zip(files, sizes, latencies, strict=True)
    ]
    return Outcome({"files": described, "samples": len(first), "made_up": made_up, "outputs": outputs}, summary)
