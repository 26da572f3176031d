"""The whole route, from models and samples to a verified EdgeModel."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from penlight.conversion.lowered import MlirLowered
from penlight.conversion.parity import check
from penlight.converter.capture import TORCH_LOCK, Captured, capture
from penlight.converter.capture.program import Weight
from penlight.converter.capture.samples import unique
from penlight.converter.lower import Program, lower_captured, stored_twice
from penlight.converter.options import Options
from penlight.converter.translation.composites import outline_composites
from penlight.errors import ParityError, UsageError
from penlight.runtime.calls import holds
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance
from penlight.runtime.report import Difference, Parity, Timings
from penlight.support import formula, progress
from penlight.tf_integration import client

_ACTIVITIES = {
    "export": "Tracing the model",
    "lower": "Lowering its ops",
    "convert": "Running TensorFlow's converter",
    "verify": "Checking the file against PyTorch",
    "micro": "Fitting the file to TFLite Micro",
}


@dataclass(frozen=True)
class Request:
    """One signature, as the user gave it."""

    name: str
    module: Any
    sample_args: Any = ()
    sample_kwargs: Any = None
    dynamic_shapes: Any = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None


@dataclass(frozen=True)
class Mismatch:
    calls: Sequence[check.Expected]
    """In order, up to the first that gave a wrong answer."""
    outputs: Sequence[int]
    """Which of its outputs were wrong."""
    tolerance: Tolerance


class Conversion:
    """Traces and lowers every signature at once. The rest of the route is taken on demand."""

    def __init__(self, requests: Sequence[Request], options: Options) -> None:
        self.requests, self.options, self.timings = requests, options, Timings()
        self.models: list[Captured] = []
        self.programs: list[Program] = []
        self.lowered: list[MlirLowered] = []
        self.mismatch: Mismatch | None = None
        if options.target == "micro" and len(requests) > 1:
            raise UsageError("TFLite Micro runs one signature of a file. Convert each to a file of its own.")
        with self._stage("export"), self.timings.stage("export"):
            for r in requests:
                model = capture(r.module, r.sample_args, r.sample_kwargs, r.dynamic_shapes)
                model.body = outline_composites(model.body)
                self.models.append(model)
                options.pass_log.dump(f"traced {r.name}", model.body.graph, len(model.body.graph.nodes))
        written = {key: weight for model in self.models for key, weight in model.written_weights().items()}
        names = unique(str(weight.name) for weight in written.values())
        state = {key: Weight(name, written[key].tensor) for key, name in zip(written, names, strict=True)}
        with self._stage("lower"), self.timings.stage("lower"):
            lowerings = [
                functools.partial(lower_captured, model, r.name, state, options, r.input_names, r.output_names)
                for model, r in zip(self.models, requests, strict=True)
            ]
            self.programs = [lower() for lower in lowerings]
            if pinned := stored_twice(self.programs):
                self.programs = [lower(pinned=pinned) for lower in lowerings]
            self.lowered = [MlirLowered(program, options) for program in self.programs]

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        progress.announce(_ACTIVITIES[name])
        try:
            yield
        except (UsageError, OSError, MemoryError):
            raise
        except Exception as error:
            from penlight.conversion.diagnosis.culprit import diagnose

            diagnose(self, name, error)
            raise
        finally:
            self.options.pass_log.note_stages(self.timings)

    def build(self) -> EdgeModel:
        from penlight.conversion.assemble import assemble

        # Another thread's verification may be changing the buffers that are about to be read.
        with self._stage("convert"), TORCH_LOCK:
            edge = EdgeModel(*assemble(self.lowered, self.timings))
        edge.report.timings = self.timings
        edge.report.notes = list(dict.fromkeys(note for program in self.programs for note in program.notes))
        return edge

    def verified(self, edge: EdgeModel, rtol: float | None, atol: float | None) -> EdgeModel:
        """The model with its parity in the report, or an error. It may come back with narrower size ranges."""
        tolerance = check.tolerance_for(self.models, rtol, atol)
        runners = {
            "LiteRT": lambda interface, inputs: edge.executable.run(edge.executable.interface(interface.name), inputs)
        }
        passed: list[Difference] = []
        failed: list[Difference] = []
        restricted = []
        with self._stage("verify"), self.timings.stage("verify"):
            calls = check.expected_calls(self.models, self.programs)
            for count, expected in enumerate(calls, 1):
                differences = check.compare_call(expected, runners, tolerance, len(self.programs) > 1)
                wrong = [index for index, difference in enumerate(differences) if not difference.ok]
                if not wrong:
                    passed += differences
                elif expected.case.breaks_assumption and self._restrict(expected.program):
                    restricted.append(expected.case.label)
                else:
                    failed += [differences[index] for index in wrong]
                    ran = len(differences) == len(expected.outputs)
                    outputs = wrong if ran else range(len(expected.outputs))
                    self.mismatch = self.mismatch or Mismatch(calls[:count], outputs, tolerance)
            edge.reset_state()
            if failed:
                raise ParityError(f"The converted model does not give PyTorch's answers.\n\n{Parity(tuple(failed))}")
        if restricted:
            note = f"The model takes another path at {restricted[0]} than the traced one, so such sizes are refused."
            warnings.warn(note, stacklevel=4)
            edge = self.build()
            edge.report.notes.append(note)
        edge.report.parity = Parity(tuple(passed))
        return edge

    def finished(self, edge: EdgeModel, verify: bool, rtol: float | None, atol: float | None) -> EdgeModel:
        """What the target needs last, after any quantization."""
        if self.options.target != "micro":
            return edge
        from penlight.conversion.finish import check_on_micro, for_micro

        with self._stage("micro"):
            edge = for_micro(edge, self.lowered[0]._graph)
            if verify:
                check_on_micro(edge, self.models[0].samples.tensors, check.tolerance_for(self.models, rtol, atol))
        return edge

    def _restrict(self, program: Program) -> bool:
        """Enforces what torch assumed while tracing, unless the user asked for the sizes that it rules out."""
        stated = self.models[self.programs.index(program)].declared.ranges
        lowest = program.sample_sizes | {name: low for name, (low, _) in stated.items() if low is not None}
        if not all(
            holds(assumption, sizes) for assumption in program.assumptions for sizes in (program.sample_sizes, lowest)
        ):
            return False
        known = set(map(formula.show, program.interface.conditions))
        program.interface.conditions += {
            formula.show(d): d for d in program.assumptions if formula.show(d) not in known
        }.values()
        return True


def convert(
    requests: Sequence[Request], options: Options, verify: bool, rtol: float | None, atol: float | None
) -> EdgeModel:
    client.start()
    conversion = Conversion(requests, options)
    edge = conversion.build()
    return conversion.finished(conversion.verified(edge, rtol, atol) if verify else edge, verify, rtol, atol)


def compare(request: Request, options: Options, rtol: float | None, atol: float | None) -> Parity:
    client.start()
    conversion = Conversion([request], options)
    edge, (lowered,) = conversion.build(), conversion.lowered
    runners: dict[str, check.Runner] = {}
    if not any(node.defined_sizes for node in lowered._graph.walk()):
        runners["TensorFlow"] = lambda _, inputs: lowered._run(inputs)
    runners["LiteRT"] = lambda interface, inputs: edge.executable.run(edge.executable.interface(interface.name), inputs)
    tolerance = check.tolerance_for(conversion.models, rtol, atol)
    expected = check.expected_calls(conversion.models, conversion.programs)
    return Parity(tuple(d for call in expected for d in check.compare_call(call, runners, tolerance, qualify=False)))
