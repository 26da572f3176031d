"""Finds whether a model's float64 steps need their precision, and refuses a file that loses it where they do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from penlight.conversion.parity import eager
from penlight.conversion.parity.instability import InOtherPrecision
from penlight.converter.capture import Captured, Weight
from penlight.converter.capture.paths import coverage
from penlight.converter.locations import traced_source
from penlight.converter.options import Options
from penlight.converter.translation.doubles import is_double, is_rounded
from penlight.errors import ExecutionError, InputError, Problem, UnsupportedOpsError
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance, distances

_SMALL = 1 << 16
"""Up to this many elements, float64 costs too little to ask whether it is needed."""
_OFFSET, _TIMESTAMP = 1e4, 1_790_000_000_000
_MARGIN = 16


@dataclass
class PrecisionProbe:
    """Inputs on which float32 would change PyTorch's answer."""

    label: str
    inputs: Sequence[torch.Tensor]
    outputs: list[np.ndarray]
    allowed: dict[int, float]
    """By the index of each output that it would change, the largest error that has another cause."""


def _results(node: fx.Node) -> list[torch.Tensor]:
    """Those that are of float64 or made of it."""
    found = node.meta.get("val")
    results = found if isinstance(found, list | tuple) else [found]
    return [x for x in results if isinstance(x, torch.Tensor) and x.dtype in (torch.float64, torch.complex128)]


def _steps(model: Captured) -> list[fx.Node]:
    graphs = (module.graph for module in model.body.modules() if isinstance(module, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if _results(node)]


def _reads_inputs(model: Captured, steps: Sequence[fx.Node]) -> bool:
    places = zip(model.body.graph.find_nodes(op="placeholder"), model.feeds, strict=True)
    varying = {node for place, (node, feed) in enumerate(places) if isinstance(feed, int) or place in model.updates}
    for node in model.body.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return any(step in varying or step.graph is not model.body.graph for step in steps)


def _is_float64_throughout(model: Captured) -> bool:
    weights = [feed.tensor for feed in model.feeds if isinstance(feed, Weight) and feed.tensor.ndim]
    given = [x.dtype for x in model.inputs if x.is_floating_point()]
    return set(given or (x.dtype for x in weights if isinstance(x, torch.nn.Parameter))) == {torch.float64}


def _hard_inputs(samples: Sequence[torch.Tensor]) -> Iterator[tuple[str, Sequence[torch.Tensor]]]:
    """Those for which a model steps up to float64."""
    generator = torch.Generator().manual_seed(0)

    def varied(x: torch.Tensor) -> torch.Tensor:
        return (
            x if x.numel() < 2 or (x != x.flatten()[0]).any() else x + torch.randn(x.shape, generator=generator).to(x)
        )

    yield "the samples", samples
    if any(x.is_floating_point() for x in samples):
        for label, scale, shift in (("far from 0", 1, _OFFSET), ("large", 100, 0), ("small", 1e-4, 0)):
            inputs = [varied(x) * scale + shift if x.is_floating_point() else x for x in samples]
            yield f"made-up values that are {label}", inputs
    if any(x.dtype == torch.int64 for x in samples):
        yield "made-up timestamps", [x + _TIMESTAMP if x.dtype == torch.int64 else x for x in samples]


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    return float(distances(a, b).max(initial=0)) if a.shape == b.shape else math.inf


def _limit(output: np.ndarray, tolerance: Tolerance) -> float:
    if output.dtype.kind != "f":
        return 0
    return tolerance.atol + tolerance.rtol * float(np.abs(output[np.isfinite(output)]).max(initial=0))


def _probes(model: Captured, tolerance: Tolerance) -> Iterator[PrecisionProbe]:
    def run(inputs: Sequence[torch.Tensor], mode: InOtherPrecision | None = None) -> list[np.ndarray]:
        with eager.borrowed([model]), mode or contextlib.nullcontext():
            return eager.run_eager(model, inputs)

    def in_float32(inputs: Sequence[torch.Tensor]) -> list[np.ndarray] | None:
        with contextlib.suppress(RuntimeError):  # as for a matrix that has become singular
            return run(inputs, InOtherPrecision(torch.float64, torch.float32))
        return None

    for label, inputs in _hard_inputs(model.samples.tensors):
        if inputs is not model.samples.tensors and not coverage.ends_on(model, inputs):
            continue
        try:
            exact = run(inputs)
            narrow = in_float32(inputs) or [np.full(x.shape, np.nan) for x in exact]
            limits = [_limit(output, tolerance) for output in exact]
            if all(_gap(a, b) <= limit for a, b, limit in zip(exact, narrow, limits, strict=True)):
                continue
            wide = run(inputs, InOtherPrecision(torch.float32, torch.float64))
        except Exception:  # the model may check its inputs
            continue
        # What the model's own float32 steps leave open, no file can be held to.
        limits = [max(limit, _MARGIN * _gap(a, b)) for a, b, limit in zip(exact, wide, limits, strict=True)]
        if allowed := {i: limit for i, limit in enumerate(limits) if _gap(exact[i], narrow[i]) > limit}:
            yield PrecisionProbe(label, inputs, exact, allowed)


def plan(models: Sequence[Captured], options: Options, tolerance: Tolerance) -> list[list[PrecisionProbe]]:
    """Sets `keeps_float64`, alike for all since they may share state. Returns the probes of each model."""
    found: list[list[PrecisionProbe]] = []
    is_wanted = False
    for model in models:
        steps = [] if _is_float64_throughout(model) else _steps(model)
        is_probed = steps and model.has_values and _reads_inputs(model, steps)
        found.append(list(_probes(model, tolerance)) if is_probed else [])
        model.needs_float64 = bool(found[-1])
        shapes = [x.shape for step in steps for x in _results(step) if x.ndim]
        sizes = [math.prod(n for n in shape if type(n) is int) for shape in shapes]
        has_state = bool(sizes) and any(is_double(w.tensor) and w.tensor.ndim for w in model.written_weights().values())
        is_wanted |= bool(found[-1]) or has_state or (bool(sizes) and max(sizes) <= _SMALL and not options.quantizing)
    for model in models:
        model.keeps_float64 = is_wanted and options.target.has_float64
    return found


def _refusal(model: Captured, label: str, output: str, gap: float, options: Options) -> Problem:
    steps = [step for step in _steps(model) if step.op == "call_function" and hasattr(step.target, "overloadpacket")]
    effect = f"In float32 it changes {output} by {gap:.3g}, on {label}."
    if options.target.has_float64:
        step = next((step for step in steps if is_rounded(step) and step.all_input_nodes), steps[-1])
        advice = (
            f"The file cannot compute this step in float64. {effect} Write it with arithmetic, sums, sqrt, exp, log, "
            "sin and cos, which stay in float64, or do it in the app."
        )
    else:
        step = steps[0]
        advice = (
            f"The model computes in float64 from here on, which {options.target.title} lacks. {effect} Convert for "
            "the CPU without min_runtime, or write these steps so that they need no more than float32."
        )
    return Problem(traced_source(step), advice)


def check(
    model: Captured,
    probes: Sequence[PrecisionProbe],
    edge: EdgeModel,
    signature: str,
    options: Options,
    tolerance: Tolerance,
) -> None:
    interface = edge.executable.interface(signature)
    for probe in probes:
        named = {info.name: x for info, x in zip(interface.user_inputs, probe.inputs, strict=True)}
        try:
            results = edge.executable.run(interface, calls.check_inputs(interface, named))
        except (InputError, ExecutionError):  # for verification to judge, if the samples are among them
            continue
        finally:
            edge.reset_state()
        for index, allowed in probe.allowed.items():
            info = interface.outputs[index]
            gap = _gap(probe.outputs[index], calls.as_in_torch(results[info.name], info))
            if gap > max(allowed, _limit(probe.outputs[index], tolerance)) and not info.random:
                raise UnsupportedOpsError([_refusal(model, probe.label, info.name, gap, options)], signature)
