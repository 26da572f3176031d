"""How PyTorch models enter the route: they are traced and lowered, and then serve as the file's reference."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from penlight.conversion.assemble import Fitted, fit
from penlight.conversion.parity import check, eager, precision
from penlight.conversion.parity.verify import Verification
from penlight.conversion.portable_module import PortableModule
from penlight.conversion.route import Conversion, RouteSettings
from penlight.converter.capture import TORCH_LOCK, Captured, Weight, capture, refuse_unshared_state
from penlight.converter.locations import users_path
from penlight.converter.lower import Program, lower_captured, stored_twice
from penlight.converter.options import Options
from penlight.converter.passes.targets import half
from penlight.converter.translation.composites import outline_composites
from penlight.errors import InstallationError, UsageError
from penlight.quantize import pipeline
from penlight.quantize.calibration.samples import SampleCall
from penlight.quantize.network import Network
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance
from penlight.runtime.noise import has_draws
from penlight.runtime.report import Parity
from penlight.support.foreign import refuse_foreign
from penlight.support.memory import collecting_only_young
from penlight.support.names import unique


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

    def __post_init__(self) -> None:
        refuse_foreign(self.module)


class TorchConversion(Conversion):
    def __init__(self, requests: Sequence[Request], options: Options) -> None:
        super().__init__([], options)
        if len(requests) > 1 and not options.target.several_signatures:
            raise UsageError(f"{options.target.title} runs one signature of a file. Convert each to a file of its own.")
        self.requests, self._in_float16 = requests, False
        self.models: list[Captured] = []
        self.programs: list[Program] = []
        self.verification: Verification | None = None
        # A fork waits for lowering too, whose first imports its child could never finish.
        with TORCH_LOCK, collecting_only_young():
            with self.stage("export"), self.timings.stage("export"):
                for r in requests:
                    model = capture(r.module, r.sample_args, r.sample_kwargs, r.dynamic_shapes)
                    model.body = outline_composites(model.body)
                    self.models.append(model)
                    options.pass_log.dump(f"traced {r.name}", model.body.graph, len(model.body.graph.nodes))
                refuse_unshared_state(self.models)
                self._probes = precision.plan(self.models, options, check.tolerance_of(set(), None, None))
            self._lower()

    def _lower(self) -> None:
        written = {key: weight for model in self.models for key, weight in model.written_weights().items()}
        names = unique(str(weight.name) for weight in written.values())
        state = {key: Weight(name, written[key].tensor) for key, name in zip(written, names, strict=True)}
        with self.stage("lower"), self.timings.stage("lower"):
            lowerings = [
                functools.partial(lower_captured, model, r.name, state, self.options, r.input_names, r.output_names)
                for model, r in zip(self.models, self.requests, strict=True)
            ]
            self.programs = [lower() for lower in lowerings]
            if pinned := stored_twice(self.programs):
                self.programs = [lower(pinned=pinned) for lower in lowerings]
            self._fit()

    def _fit(self) -> None:
        programs = self.programs
        if self._in_float16:
            programs = [dataclasses.replace(p, graph=self.options.run_passes(p.graph, half.PASSES)) for p in programs]
        self.signatures = [fit(program, self.options) for program in programs]

    def run(self, settings: RouteSettings) -> EdgeModel:
        if settings.recipe is not None and settings.recipe.compute == "float16":
            self._in_float16 = True
            with self.stage("lower"), self.timings.stage("lower"):
                self._fit()
        return super().run(settings)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with super().stage(name):
            try:
                yield
            except (UsageError, InstallationError, OSError, MemoryError):
                raise
            except Exception as error:
                from penlight.conversion.diagnosis.culprit import Failure, diagnose

                request = self.requests[min(len(self.models), len(self.requests) - 1)]
                samples = request.sample_args, request.sample_kwargs
                mismatch = self.verification.mismatch if self.verification else None
                made = self.models, self.programs, [fitted.graph for fitted in self.signatures]
                diagnose(Failure(name, error, self.options, self.timings, samples, *made, mismatch))
                raise

    def tolerance(self, settings: RouteSettings) -> Tolerance:
        return check.tolerance_for(self.models, settings.rtol, settings.atol)

    def verified(self, edge: EdgeModel, tolerance: Tolerance) -> EdgeModel:
        for model, probes, request in zip(self.models, self._probes, self.requests, strict=True):
            precision.check(model, probes, edge, request.name, self.options, tolerance)
        self.verification = Verification(self.models, self.programs)
        return self.verification.run(edge, tolerance, self._rebuild)

    def _rebuild(self) -> tuple[list[Program], EdgeModel]:
        self._lower()
        return self.programs, self.build()

    def compare(self, settings: RouteSettings) -> Parity:
        """PyTorch, TensorFlow and LiteRT, each against the others."""
        runners: dict[str, check.Runner] = {}
        if not any(node.defined_sizes for node in self.programs[0].graph.walk()):
            portable = PortableModule.of(self.programs[0])
            runners["TensorFlow"] = lambda _, inputs: portable.run(inputs)
        expected, runners[check.LITERT] = check.prepare(self.models, self.programs, self.build())
        tolerance = self.tolerance(settings)
        histories = (expected[: count + 1] for count in range(len(expected)))
        return Parity(tuple(d for run in histories for d in check.compare_last(self.models, run, runners, tolerance)))

    def baseline(self, edge: EdgeModel, network: Network) -> pipeline.Baseline:
        baseline = pipeline.Baseline("PyTorch", self._run_pytorch, lambda: (self._own_calls(), "the sample arguments"))
        if has_draws(edge):  # two files are sure to draw in the same order
            return dataclasses.replace(pipeline.float_file(edge, network), own_samples=baseline.own_samples)
        return baseline

    def module_classes(self, fitted: Fitted) -> dict[str, list[str]]:
        modules = self.models[self.signatures.index(fitted)].owner().named_modules(remove_duplicate=False)
        return {users_path(path): [kind.__name__ for kind in type(module).__mro__[:-2]] for path, module in modules}

    def samples(self, edge: EdgeModel) -> dict[str, calls.Arrays]:
        return {call.signature: call.inputs for call in self._own_calls()}

    def _own_calls(self) -> list[SampleCall]:
        found = []
        for model, program in zip(self.models, self.programs, strict=True):
            if not model.has_values:
                raise UsageError("The ExportedProgram holds no example inputs. Pass calibration=, or verify=False.")
            named = {info.name: x for info, x in zip(program.interface.inputs, model.samples.tensors, strict=True)}
            found.append(SampleCall(program.interface.name, calls.check_inputs(program.interface, named)))
        return found

    def _run_pytorch(self, samples: Sequence[SampleCall]) -> list[list[np.ndarray]]:
        homes = {p.interface.name: (m, p.interface) for m, p in zip(self.models, self.programs, strict=True)}
        results = []
        with eager.borrowed(self.models):
            for call in samples:
                model, interface = homes[call.signature]
                inputs = [
                    torch.from_numpy(call.inputs[info.name]).to(sample.device, sample.dtype)
                    for info, sample in zip(interface.inputs, model.samples.tensors, strict=True)
                ]
                results.append(eager.run_eager(model, inputs))
        return results
