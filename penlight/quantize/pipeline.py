"""From a float file to a quantized one with a report: calibrate, meet the budget, rewrite, measure."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ai_edge_litert.schema_py_generated import TensorType

from penlight.errors import UsageError
from penlight.flatbuffer.reader import read_model
from penlight.quantize.accuracy import Judge, Reference, run_calls
from penlight.quantize.budget import Group, Search
from penlight.quantize.calibrate import Calibrator
from penlight.quantize.equalize import equalize
from penlight.quantize.network import Network
from penlight.quantize.plan import Plan, make_plan
from penlight.quantize.progress import progress
from penlight.quantize.rewrite import Outcome, Rewriter, refuse_float_ops
from penlight.quantize.samples import Call, Samples, made_up_calls
from penlight.recipe import FLOAT, Recipe, as_recipe
from penlight.runtime.edge_model import EdgeModel, load
from penlight.runtime.report import Quantization, Timings
from penlight.targets.finish import finish, recorded_target
from penlight.targets.target import Target

COLLAPSE = 0.9
_HOLD_OUT_EVERY, _MOST_HELD_OUT, _ENOUGH = 5, 32, 10
_FOR_EQUALIZING = 32


@dataclasses.dataclass
class Baseline:
    """What a quantized file is compared with."""

    name: str
    run: Reference
    own_samples: Callable[[], tuple[Sequence[Call], str]]
    """Calls for when there is no calibration data, and how the report describes them."""


def float_file(edge: EdgeModel, network: Network) -> Baseline:
    origin = "made up; pass calibration= for a figure on real inputs"
    return Baseline(
        "the float file",
        functools.partial(run_calls, edge),
        lambda: (made_up_calls(network, edge.executable.interfaces), origin),
    )


def open_network(edge: EdgeModel) -> Network:
    network = Network(
        read_model(edge.executable.storage.content, edge.executable.storage.label), edge.executable.storage.release
    )
    if any(
        tensor.type == TensorType.FLOAT16
        or (tensor.quantization and tensor.quantization.scale is not None)
        or (tensor.quantization and tensor.quantization.details)
        for graph in network.graphs
        for tensor in graph.tensors
    ):
        raise UsageError(f"{edge.executable.storage.label} is quantized already. Start from the float model.")
    return network


def _calibrate(rewriter: Rewriter, samples: Samples) -> tuple[list[Call], str]:
    """Fills in the rewriter's calibration. Returns the calls to measure on, and what they are."""
    network, interfaces, static = rewriter.network, rewriter.interfaces, rewriter.recipe.is_static
    seen: Counter[str] = Counter()
    first, held = list[Call](), list[Call]()

    def used(calls: Iterator[Call]) -> Iterator[Call]:
        for call in calls:
            seen[call.signature] += 1
            number = seen[call.signature]
            first.extend([call] * (number < _ENOUGH))
            if number % _HOLD_OUT_EVERY == 0 and number <= _HOLD_OUT_EVERY * _MOST_HELD_OUT:
                held.append(call)
            else:
                yield call
        yield from held if min(seen.values()) < _ENOUGH else ()

    with progress("Calibrating", samples.count()) as tick:
        calls = used(samples.stream(tick))
        if static:
            leading = list(itertools.islice(calls, _FOR_EQUALIZING))
            equalize(network, interfaces, leading)
            calls = itertools.chain(leading, calls)
        calibrator = Calibrator(network, interfaces, with_ranges=static)
        for call in calls:
            calibrator.record(call)
    rewriter.calibration = calibrator.found
    if min(seen.values()) >= _ENOUGH:
        return held, "held out of calibration"
    return first, f"also used for calibration; give {_ENOUGH} or more to have some held out"


def quantize(
    edge: EdgeModel,
    network: Network,
    recipe: Recipe,
    calibration: Any,
    baseline: Baseline,
    verify: bool,
    target: Target,
) -> EdgeModel:
    timings = Timings(edge.report.timings)
    measured = verify or recipe.has_budget or recipe.rank_layers
    plan, named = make_plan(network, recipe)
    if recipe.integer_only:
        refuse_float_ops(network)
    rewriter = Rewriter(network, edge.executable.interfaces, recipe, target)
    samples = None if calibration is None else Samples(calibration, edge.executable.interfaces, recipe.is_static)
    calls: Sequence[Call]
    if samples is None:
        calls, origin = baseline.own_samples() if measured else ([], "")
    elif recipe.is_static or "int4" in recipe.schemes:
        with timings.stage("calibrate"):
            calls, origin = _calibrate(rewriter, samples)
    else:
        calls, origin = (
            [*itertools.islice(samples.stream(), _MOST_HELD_OUT * len(edge.signatures))],
            "from calibration=",
        )

    with timings.stage("measure"):
        judge = Judge(calls, baseline.run, recipe.metric) if measured else None
    losses: dict[Group, float] = {}
    if judge is not None and (recipe.has_budget or recipe.rank_layers):
        with timings.stage("search"), progress("Trying layers", None) as tick:
            search = Search(rewriter, judge, plan, named, tick)
            raised, losses = search.meet_budget() if recipe.has_budget else ({}, {})
            if recipe.rank_layers and not losses:
                search.rewriter = Rewriter(network, edge.executable.interfaces, _with_float_ends(recipe), target)
                search.rewriter.calibration, search.rewriter.memo = rewriter.calibration, rewriter.memo
                losses = search.losses(list(search.weights), FLOAT)
        plan = {step: raised.get(step.layer, scheme) for step, scheme in plan.items()}
        recipe = dataclasses.replace(recipe, raised={**recipe.raised, **raised})
    with timings.stage("quantize"):
        outcome = rewriter.build(plan)
    with timings.stage("measure"):
        result = judge.measure(outcome.edge) if judge else None

    report = outcome.edge.report
    report.timings, report.parity = timings, edge.report.parity
    report.notes = [*edge.report.notes, *outcome.notes, *_fallback_notes(plan, outcome, recipe)]
    report.quantization = Quantization(
        dataclasses.replace(recipe, min_cosine=None, metric=None, min_score=None, rank_layers=False),
        edge.report.size_bytes,
        dict(outcome.float_ops.most_common()),
        result.outputs if result else (),
        f"{baseline.name} on {len(calls)} sample{'s' * (len(calls) != 1)} ({origin})" if result else "",
        result.score if result else None,
        {_label(group): loss for group, loss in sorted(losses.items(), key=lambda item: -item[1])},
    )
    if result and result.cosine < COLLAPSE and not recipe.has_budget:
        _warn_of_collapse(recipe, baseline, result.cosine)
    return outcome.edge


def _warn_of_collapse(recipe: Recipe, baseline: Baseline, cosine: float) -> None:
    package, frame, level = os.path.dirname(os.path.dirname(__file__)), inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"Quantization collapsed: the cosine to {baseline.name} is {cosine:.3f}. Set an accuracy budget, such as "
        f'quantize=Recipe("{recipe.scheme}", min_cosine=0.99), to keep the sensitive layers precise.',
        stacklevel=level,
    )


def _with_float_ends(recipe: Recipe) -> Recipe:
    return dataclasses.replace(recipe, io="float", integer_only=False)


def _label(group: Group) -> str:
    return ", ".join(group) if len(group) <= 3 else f"{group[0]} to {group[-1]}"


def _fallback_notes(plan: Plan, outcome: Outcome, recipe: Recipe) -> list[str]:
    notes = []
    wider = [step.layer for step, scheme in outcome.schemes.items() if plan[step] == "int4" and scheme != "int4"]
    if wider := list(dict.fromkeys(wider)):
        notes.append(
            f"int4 needs a linear layer or a large table whose width is a multiple of {recipe.block_size}. These got "
            f"8 bits: {', '.join(wider[:5])}{f' and {len(wider) - 5} more' * (len(wider) > 5)}."
        )
    if not outcome.schemes and not recipe.is_static:
        notes.append("The model has no linear, convolution or embedding weights, so little or nothing was quantized.")
    return notes


def quantize_file(
    model: str | os.PathLike[str] | bytes | EdgeModel,
    recipe: str | Recipe,
    calibration: Any = None,
    *,
    integer_only: bool = False,
    verify: bool = True,
) -> EdgeModel:
    """Quantizes a float `.tflite` file from any converter, and compares the result with it."""
    recipe = as_recipe(recipe, calibration, integer_only)
    if recipe.has_budget and calibration is None:
        raise UsageError("A budget is measured on real inputs. Pass them as calibration=.")
    # A model of its own, so that the state of the caller's stays as it is.
    edge = (
        EdgeModel(model.executable.storage, model.executable.interfaces)
        if isinstance(model, EdgeModel)
        else load(model)
    )
    network, target = open_network(edge), recorded_target(edge)
    return finish(quantize(edge, network, recipe, calibration, float_file(edge, network), verify, target), target)
