"""Checks an existing file, from any converter, against the model that it came from."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from penlight.conversion.parity.cases import CALLS_WITH_STATE
from penlight.conversion.parity.check import TRIALS, tolerance_of
from penlight.conversion.parity.eager import as_array, borrowed_modules
from penlight.conversion.parity.instability import Jitter
from penlight.conversion.parity.noise import choose_noise, drawing
from penlight.converter.capture import output_names
from penlight.data import arrays
from penlight.data.framing import PerChannel
from penlight.data.paths import PathLike
from penlight.data.task_settings import UNCHANGED, TaskSettings
from penlight.errors import UsageError
from penlight.inspection import calls
from penlight.quantize.measuring.matching import matching_for
from penlight.recipe import DEFAULT_MIN_COSINE
from penlight.runtime.edge_model import load
from penlight.runtime.interface import TensorInfo
from penlight.runtime.measure import Tolerance, cosine, distances, measure
from penlight.runtime.noise import Noise, has_draws
from penlight.runtime.report import Difference
from penlight.runtime.storage import Storage
from penlight.sources import opening
from penlight.sources.opening import Sampled
from penlight.sources.user_code import Loaded
from penlight.support import progress
from penlight.support.imports import import_path_restored
from penlight.targets.finish import recorded_target
from penlight.targets.runtimes import TITLES
from penlight.targets.trial import ROUNDING, of_objects
from penlight.tasks.vision import inputs as task_inputs
from penlight.tasks.vision.models import with_family


@dataclasses.dataclass(frozen=True)
class FileVerdict:
    """True if the file matches the model."""

    signature: str
    on: str
    outputs: list[tuple[Difference, float | None]]
    """For each output of each call, how far off it is, and its cosine."""
    rule: str
    """What the outputs were held to, in words."""
    notes: list[str]

    def __bool__(self) -> bool:
        return all(found.ok for found, _ in self.outputs)


def _paired(ours: Sequence[str], theirs: Sequence[TensorInfo], what: str) -> list[TensorInfo]:
    """The file's inputs or outputs in the model's order: by name if all have one in common, else by position."""
    named = {info.name: info for info in theirs}
    if len(ours) != len(theirs):
        raise UsageError(
            f"The model has the {what} ({', '.join(ours)}), but the file has ({', '.join(named)}). "
            "Give the model that the file was made from."
        )
    return [named[name] for name in ours] if set(ours) == set(named) else list(theirs)


def _for_task(
    loaded: Loaded, settings: TaskSettings, signature: calls.Signature, given: list[arrays.Given], revision: str | None
) -> Sampled:
    """The model with all that a task's file has around it."""
    (info,), settings = signature.interface.inputs, settings.completed(mean=0, std=1)
    source = with_family(loaded._replace(args=None, defaults={}), settings, revision)
    network = source.network(settings, recorded_target(load(signature.path)))
    made_up = task_inputs.made_up(settings, None, info.source_dtype)[:1]
    image = info.to_floats(calls.inputs_for(signature, given)[0][info.name]) if given else made_up[0]
    return opening.with_samples(Loaded(network, (image,), notes=loaded.notes), (), None, None)


def _wanted(signature: calls.Signature, channels_last: str | None) -> list[arrays.Given]:
    def as_in_torch(shape: list[int]) -> tuple[int, ...]:
        moved = channels_last in ("inputs", "both") and len(shape) in opening.IMAGE_RANKS
        return (shape[0], shape[-1], *shape[1:-1]) if moved else tuple(shape)

    return [
        arrays.Given(info.name, as_in_torch(signature.default_shapes[info.name]), info.source_dtype)
        for info in signature.interface.user_inputs
    ]


def _noise(source: Sampled, signature: calls.Signature) -> Noise | None:
    if not has_draws(edge := load(signature.path)):
        return None
    buffers = list(source.model.buffers()) if isinstance(source.model, torch.nn.Module) else []
    return choose_noise(edge, {signature.interface.name: source.run}, lambda: borrowed_modules([source.model], buffers))


def _run_pytorch(source: Sampled, noise: Noise | None) -> dict[str, np.ndarray]:
    with drawing(noise):
        structure, tensors = source.run()
    return dict(zip(output_names(structure), map(as_array, tensors), strict=True))


def _near_ties(source: Sampled, noise: Noise | None, expected: Sequence[np.ndarray]) -> list[np.ndarray]:
    """How far each value moves in PyTorch itself when scores that are nearly equal change places."""
    spreads = [np.zeros(x.shape) for x in expected]
    with contextlib.suppress(Exception):  # the model may hold ops that run under no mode
        for trial in range(TRIALS):
            with Jitter(trial) as jitter:
                outputs = _run_pytorch(source, noise).values()
            if not jitter.has_ranked:
                break
            for spread, before, after in zip(spreads, expected, outputs, strict=True):
                np.maximum(spread, distances(before, after) if before.shape == after.shape else 0, out=spread)
    return spreads


def _compare(
    expected: np.ndarray,
    actual: np.ndarray,
    tolerance: Tolerance,
    least_cosine: float | None,
    spread: np.ndarray | None,
    **labels: Any,
) -> tuple[Difference, float | None]:
    if actual.dtype.kind == expected.dtype.kind:
        actual = actual.astype(expected.dtype)
    found = measure(expected, actual, tolerance, spread, expected_from="PyTorch", actual_from="LiteRT", **labels)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype) or not found.compared:
        return found, None
    reached = cosine(expected, actual)
    if least_cosine is not None:
        problem = None if reached >= least_cosine else f"the cosine is below {least_cosine}"
        found = dataclasses.replace(found, problem=problem)
    return found, reached


@import_path_restored()
def verify(
    file: PathLike,
    model: PathLike | Callable[..., object] | torch.export.ExportedProgram,
    *,
    signature: str | None = None,
    shapes: arrays.Shapes = (),
    inputs: arrays.Supplies = (),
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    channels_last: str | None = None,
    on: str = "cpu",
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    **loading: Any,
) -> FileVerdict:
    """Runs a `.tflite` file and a model, or a name that `convert` takes, on the same inputs."""
    if on not in TITLES:
        raise UsageError(f"on must be one of {', '.join(TITLES)}, but is {on!r}.")
    opened, given = calls.open_signature(file, signature), arrays.given_inputs(shapes, inputs)
    settings, interface = TaskSettings.of_file(Storage.of_path(opened.path).content, opened.path), opened.interface
    settings = None if settings is None or settings.format == UNCHANGED else settings
    fixed = {"channels-last": channels_last, "shape": shapes or None, "mean": mean, "std": std}
    if settings is not None and (idle := [name for name, value in fixed.items() if value is not None]):
        raise UsageError(f"--{idle[0]} would have no effect: the file's task has fixed that.")
    if isinstance(model, str | os.PathLike):
        loaded = opening.load_source(os.fspath(model), **loading)
    elif loading:
        raise UsageError(f"{min(loading)} is no argument for a model that is loaded already. Leave it out.")
    else:  # the calls change a model's state
        loaded = Loaded(copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model)
    if settings is not None:
        source = _for_task(loaded, settings, opened, given, loading.get("revision"))
    else:
        source = opening.with_samples(loaded, given, mean, std, _wanted(opened, channels_last))
        source = opening.channels_last(source, channels_last)[0] if channels_last else source
    progress.announce("Running the file and the model")
    samples, count = source.inputs(), CALLS_WITH_STATE if opened.stateful else 1
    pairs = zip(_paired(list(samples), interface.user_inputs, "inputs"), samples.values(), strict=True)
    fed = calls.checked(opened, {info.name: arrays.as_dtype(info.name, x, info.source_dtype) for info, x in pairs})
    noise = _noise(source, opened) if any(info.random for info in interface.outputs) else None
    actual = calls.outputs_of(opened, [fed] * count, runtime=on, noise=noise)
    with torch.random.fork_rng(devices=[]):
        expected = [_run_pytorch(source, noise) for _ in range(count)]
    tolerance = tolerance_of(source.float_types(), ROUNDING if on == "gpu" and rtol is None else rtol, atol)
    if min_cosine is None and opened.quantized and rtol is None and atol is None:
        min_cosine = DEFAULT_MIN_COSINE
    outputs = _paired(list(expected[0]), interface.outputs[: len([*interface.result.paths()])], "outputs")

    def compared(spreads: Sequence[np.ndarray | None]) -> list[tuple[Difference, float | None]]:
        return [
            _compare(
                x,
                got[o.name],
                tolerance,
                min_cosine,
                spread,
                output=o.name,
                case=f"call {n}",
                random=o.random and not noise,
            )
            for n, (tensors, got) in enumerate(zip(expected, actual, strict=True), 1)
            for o, x, spread in zip(outputs, tensors.values(), spreads, strict=True)
        ]

    results, notes = compared([None] * len(outputs)), list(source.notes)
    if (objects := matching_for(load(opened.path))) and not all(found.ok for found, _ in results):
        named = {info.name: x for info, x in zip(outputs, expected[0].values(), strict=True)}
        labels = {"case": "call 1", "expected_from": "PyTorch", "actual_from": "LiteRT"}
        loss = objects.loss(named, actual[0])
        results = [(of_objects(loss, 1 - min_cosine if min_cosine else tolerance.rtol, **labels), 1 - loss)]
    elif count == 1 and min_cosine is None and not all(found.ok for found, _ in results):
        with torch.random.fork_rng(devices=[]):
            results = compared(_near_ties(source, noise, [*expected[0].values()]))
        if any(found.unsettled for found, _ in results):
            notes.append("Near-ties decide some values, in PyTorch too. Only the other values were compared.")
    rule = f"a cosine of {min_cosine}" if min_cosine else f"{tolerance.rtol:g} of each output's magnitude"
    return FileVerdict(interface.name, on, results, rule, notes)
