"""Looks into a failed conversion: adds the op at fault to the error, and writes the repro folder if one is wanted."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from penlight.conversion.assemble import convert_graph
from penlight.conversion.diagnosis import failed_kernels, repro, traced
from penlight.conversion.diagnosis.divergence import find_divergence
from penlight.conversion.diagnosis.pieces import smallest_failing
from penlight.conversion.diagnosis.script import Sketch, script_for
from penlight.conversion.diagnosis.traced import StateValues, WitnessedOp
from penlight.conversion.parity import eager
from penlight.conversion.parity.verify import Mismatch
from penlight.converter.capture import Captured
from penlight.converter.ir.graph import Graph
from penlight.converter.lower import Program
from penlight.converter.options import Options
from penlight.converter.translation import bodies
from penlight.errors import ConverterError, ParityError, PenlightError, Source, UnsupportedOpsError
from penlight.support import progress

_MOST_OPS = 8


@dataclass(frozen=True)
class Failure:
    """What went wrong, and all that had been made by then."""

    stage: str
    error: Exception
    options: Options
    timings: Mapping[str, float]
    samples: tuple[Any, Mapping[str, Any] | None]
    """The arguments and keywords of the signature that was traced last."""
    models: Sequence[Captured]
    programs: Sequence[Program]
    graphs: Sequence[Graph]
    mismatch: Mismatch | None


def _extend(error: Exception, text: str, *, first: bool = False) -> None:
    """Adds a paragraph to the message of one of our errors, and a note to any other."""
    if not isinstance(error, PenlightError):
        error.add_note(text)
    elif first:
        head, _, rest = str(error).partition("\n")
        error.args = (f"{head}\n\n{text}\n\n{rest.lstrip(chr(10))}".rstrip(),)
    else:
        error.args = (f"{error}\n\n{text}",)


def _ops_of(model: Captured) -> Iterator[fx.Node]:
    for _, graph in bodies.graphs_in(model.body):
        yield from (n for n in graph.nodes if n.op == "call_function" and traced.producer(n) is n)


def _weights_of(model: Captured) -> set[fx.Node]:
    """The nodes that depend on no input."""
    places = zip(model.body.graph.find_nodes(op="placeholder"), model.feeds, strict=True)
    fixed = {node for node, feed in places if not isinstance(feed, int)}
    for node in model.body.graph.nodes:
        if node.op != "placeholder" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed


class _Diagnosis:
    def __init__(self, failure: Failure) -> None:
        self.failure, self.stage, self.error, self.options = failure, failure.stage, failure.error, failure.options
        self.files: dict[str, Callable[[], str]] = {}
        """They are made only if a folder is wanted."""
        self.keywords = {k: v for k, v in self.options.shaping().items() if v != Options().shaping().get(k)}
        self.keywords.pop("quantizing", None)
        if models := failure.models:
            self.files["aten.txt"] = lambda: "\n\n".join(repro.aten_text(model.body) for model in models)
        if graphs := failure.graphs:
            self.files["kernels.txt"] = lambda: "\n\n".join(map(repro.kernel_text, graphs))

    def investigate(self) -> None:
        for model in self.failure.models:
            if not isinstance(model.body, fx.GraphModule):
                model.body = bodies.with_graph(model.body, model.body.graph)
        running = self.options.pass_log.running
        if self.stage == "export":
            self.tracing()
        elif isinstance(self.error, UnsupportedOpsError):
            self.refusal([problem.source for problem in self.error.problems])
        elif isinstance(self.error, ParityError) and self.failure.mismatch:
            self.parity(self.error, self.failure.mismatch)
        elif isinstance(self.error, ConverterError):
            self.converter(self.error)
        elif running:
            self.failed_pass(*running)
        elif self.stage == "lower":
            self.lowering()

    def tracing(self) -> None:
        args, kwargs = self.failure.samples
        named = [("", x) for x in pytree.tree_leaves(args)]
        named += [(f"{name}=", x) for name, x in (kwargs or {}).items()]
        shapes = [
            f"--shape={name}{'x'.join(map(str, x.shape))}:{str(x.dtype).removeprefix('torch.')}"
            for name, x in named
            if hasattr(x, "shape")
        ]
        self.files["repro.py"] = lambda: repro.TRACING_SCRIPT.format(shapes=shapes)
        if isinstance(partial := getattr(self.error.__cause__, "partial_fx_graph", None), str):
            self.files["aten.txt"] = lambda: partial

    def refusal(self, sources: Sequence[Source]) -> None:
        def script() -> str:
            for model in self.failure.models:
                by_source = {((s := traced.source(node)).op, s.line): node for node in _ops_of(model)}
                ops = {s.op_name: by_source[s.op, s.line] for s in sources if (s.op, s.line) in by_source}
                if found := list(ops.values())[:_MOST_OPS]:
                    together = sorted(op for op in found if op.graph is found[0].graph)
                    return script_for(together, _weights_of(model), {}, self.keywords)
            raise LookupError("the refused ops are not in the traced graph")

        self.files["repro.py"] = script

    def lowering(self) -> None:
        """A lowering has raised an error of its own. The driver's frames tell which op it was given."""
        frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__)]
        held = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, fx.Node)]
        ours = {op for model in self.failure.models for op in _ops_of(model)} if held else set()
        if ops := [op for op in held if op in ours]:
            _extend(self.error, f"This happened in the lowering of\n{traced.source(ops[-1]).describe()}")
            self.refusal([traced.source(ops[-1])])

    def parity(self, error: ParityError, mismatch: Mismatch) -> None:
        progress.announce("Looking for the first op that diverges")
        failure, state = self.failure, StateValues()
        with eager.borrowed(failure.models):
            for expected in mismatch.calls:
                model = failure.models[failure.programs.index(expected.program)]
                call = WitnessedOp(model, expected.case.inputs, state)
                if expected is not mismatch.calls[-1] and model.updates:
                    state = state | call.next_state()
            finding = find_divergence(call, expected.outputs, mismatch.outputs, self.options, mismatch.tolerance)
        if finding is None:
            _extend(error, "No single op diverges. If integers are involved, try enable_x64=True.")
            return
        error.divergence = finding.divergence
        _extend(error, str(finding), first=True)

        def script() -> str:
            operands, seen = {n for op in finding.nodes for n in op.all_input_nodes}, {}

            def watch(node: fx.Node, value: Any) -> None:
                if node in operands and isinstance(value, torch.Tensor | int):
                    seen[node] = Sketch.of(value) if isinstance(value, torch.Tensor) else value

            with eager.borrowed(failure.models):
                call.run(watch)
            magnified = finding.difference.ok  # the op's own error is within the tolerance
            rtol = finding.difference.relative_error / 4 if magnified else mismatch.tolerance.rtol
            limits = {"rtol": float(f"{rtol:.2g}"), "atol": mismatch.tolerance.atol}
            return script_for(finding.nodes, _weights_of(model), seen, self.keywords | limits)

        if finding.nodes:
            self.files["repro.py"] = script
        else:
            self.tracing()

    def narrow_down(self, graph: Graph, attempt: Callable[[Graph], Any], failed_pass: str | None) -> list[Source]:
        def fails(part: Graph) -> bool:
            try:
                attempt(part)
            except Exception as error:
                return type(error) is type(self.error)
            return False

        progress.announce("Looking for the ops at fault")
        if (part := smallest_failing(graph, fails)) is None:
            return []
        sizes = {name: n for program in self.failure.programs for name, n in program.sample_sizes.items()}
        self.files["kernels.json"] = lambda: failed_kernels.store(part, failed_pass, sizes, self.options)
        self.files["repro.py"] = lambda: repro.REPLAY_SCRIPT
        sources = list(dict.fromkeys(node.source for node in part.nodes))
        _extend(self.error, "\n".join(["It fails on:", *(s.describe() for s in sources[-_MOST_OPS:])]), first=True)
        return sources

    def converter(self, error: ConverterError) -> None:
        for graph in self.failure.graphs:
            if sources := self.narrow_down(graph, convert_graph, None):
                error.sources = tuple(sources)
                return

    def failed_pass(self, name: str, graph: Graph) -> None:
        self.stage = f"pass: {name}"
        self.files["kernels.txt"] = lambda: repro.kernel_text(graph)
        self.narrow_down(graph, lambda part: failed_kernels.run_pass(name, part, self.options), name)


@contextlib.contextmanager
def _keeping(error: Exception, attempt: str) -> Iterator[None]:
    """A failure of the diagnosis must not take the place of the error that it looks into."""
    try:
        yield
    except Exception as second:
        error.add_note(f"({attempt} failed too: {type(second).__name__}: {str(second).partition(chr(10))[0]})")


def diagnose(failure: Failure) -> None:
    diagnosis = _Diagnosis(failure)
    error = failure.error
    with _keeping(error, "The search for the op at fault"):
        diagnosis.investigate()
    if (folder := failure.options.repro_dir) is None:
        if isinstance(error, ParityError | ConverterError):
            _extend(error, "To report this, convert with repro_dir=: that folder holds no weights and no data.")
        return
    files = {}
    for name, make in diagnosis.files.items():
        with _keeping(error, f"Making {name}"):
            files[name] = make()
    with _keeping(error, f"Writing {folder}"):
        facts = {"stage": diagnosis.stage, "options": failure.options.shaping(), "seconds": failure.timings}
        repro.write_repro(folder, error, facts, files)
        _extend(error, f"The graph, versions and a script that repeats this failure: {folder}")
