"""Verifies a float file against the models that it was made from."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from penlight.conversion.parity import check
from penlight.converter.capture import Captured
from penlight.converter.lower import Program
from penlight.errors import ParityError
from penlight.runtime.calls import holds
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance
from penlight.runtime.report import Difference, Parity
from penlight.support import formula


@dataclass(frozen=True)
class Mismatch:
    calls: Sequence[check.Expected]
    """In order, up to the first that gave a wrong answer."""
    outputs: Sequence[int]
    """Which of its outputs were wrong."""
    tolerance: Tolerance


def litert_runner(edge: EdgeModel) -> check.Runner:
    return lambda interface, inputs: edge.executable.run(edge.executable.interface(interface.name), inputs)


class Verification:
    def __init__(self, models: Sequence[Captured], programs: Sequence[Program]) -> None:
        self.models, self.programs = models, programs
        self.mismatch: Mismatch | None = None
        """Of a failed run, for the search for the op at fault."""

    def run(self, edge: EdgeModel, tolerance: Tolerance, rebuild: Callable[[], EdgeModel]) -> EdgeModel:
        """The file with its parity in the report, or an error. It may come back with narrower size ranges."""
        runners = {"LiteRT": litert_runner(edge)}
        passed: list[Difference] = []
        failed: list[Difference] = []
        restricted = []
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
            warnings.warn(note, stacklevel=6)
            edge = rebuild()
            edge.report.notes.append(note)
        edge.report.parity = Parity(tuple(passed))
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
