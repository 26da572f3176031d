"""Names torch's symbols, and turns what it assumed while tracing into conditions on the inputs' sizes."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from penlight.converter.capture.dynamic import Declared
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.scalars import expression_of
from penlight.errors import CaptureError, Source, Unsupported
from penlight.runtime.calls import holds
from penlight.support import formula
from penlight.support.formula import Formula

_TORCH = os.path.dirname(torch.__file__) + os.sep
_BRANCH = re.compile(r"\b(if|elif|while)\b")


class FixedSizeError(Exception):
    """Its arguments are what happened, the name of the size, and the user's line if torch recorded that."""


@dataclass
class Sizes:
    meanings: dict[Dim, Dim]
    """Ours, for each of torch's symbols."""
    shapes: list[list[Formula]]
    """What a caller must pass, for each input."""
    ranges: dict[str, list[int | None]]
    conditions: list[Formula] = field(default_factory=list)
    assumptions: list[Formula] = field(default_factory=list)
    """Assumptions such as `batch >= 2`, which torch makes of itself. They are enforced only if verification finds
    that the model does differ without them."""


def recorded_guards(shape_env: Any) -> Iterator[tuple[Any, Any, Source]]:
    """The conditions under which the trace is valid, and where each arose. Wraps torch's private ShapeEnv."""
    for guard in shape_env.guards if shape_env else ():
        frame = guard.sloc.framework_loc
        file, line = (frame.filename, frame.lineno) if hasattr(frame, "filename") else ("", 0)
        yield (
            shape_env.replace(guard.expr),
            guard.expr,
            Source(file=file, line=line, code=linecache.getline(file, line).strip()),
        )


def name_sizes(inputs: Sequence[Any], declared: Declared, names: Sequence[str], shape_env: Any) -> Sizes:
    """`inputs` are the graph's fake inputs."""
    actual = {(i, axis): dims.tidy(expression_of(n)) for i, x in enumerate(inputs) for axis, n in enumerate(x.shape)}
    meanings: dict[Dim, Dim] = {}
    for axis, dim in sorted(declared.axes.items(), key=lambda item: not formula.names(item[1]) <= declared.named):
        if dims.is_symbolic(actual[axis]):
            if actual[axis].is_Symbol:
                meanings.setdefault(actual[axis], dims.from_formula(dim))
        elif axis not in declared.optional:
            fixed = f", {actual[axis]})"
            causes = [source for _, original, source in recorded_guards(shape_env) if str(original).endswith(fixed)]
            raise FixedSizeError(
                f"Axis {axis[1]} of {names[axis[0]]} was declared dynamic ({formula.show(dim)}), "
                f"but the model fixes it at {actual[axis]}.",
                formula.names(dim).pop(),
                next((source for source in causes if not source.file.startswith(_TORCH)), None),
            )
    meanings |= {symbol: dims.symbol(symbol.name) for symbol in dims.symbols(tuple(actual.values())) - meanings.keys()}
    sizes = Sizes(meanings, [[] for _ in inputs], {})
    for axis, expression in actual.items():
        spelled = dims.to_formula(dims.substitute(expression, meanings))
        stated = declared.axes.get(axis)
        keep_stated = stated is not None and dims.is_symbolic(expression)
        keep_stated = keep_stated and (
            formula.names(stated or 0) <= declared.named or declared.ranges[str(stated)] != [None, None]
        )
        sizes.shapes[axis[0]].append(stated if stated is not None and keep_stated else spelled)
        if stated is not None and keep_stated and dims.from_formula(stated) != dims.from_formula(spelled):
            sizes.conditions.append(["==", stated, spelled])
    for name in sorted({name for shape in sizes.shapes for dim in shape for name in formula.names(dim)}):
        low, high = declared.ranges.get(name, (None, None))
        sizes.ranges[name] = [low or 1, high]
    sizes.assumptions = [[">=", dim, 2] for shape in sizes.shapes for dim in shape if formula.names(dim)]
    return sizes


def add_guards(sizes: Sizes, declared: Declared, shape_env: Any, traced: dict[str, int], inner: Iterable[Dim]) -> None:
    """Call it after lowering, since decompositions add guards too. `inner` are the sizes inside the graph."""
    above_one: list[Formula] = [
        [">=", dims.to_formula(dim), 2] for dim in inner if dims.symbols(dim) and not dims.depends_on_data(dim)
    ]
    for expression, _, source in recorded_guards(shape_env):
        if not dims.symbols(expression) or not dims.symbols(expression) <= sizes.meanings.keys():
            continue
        users_branch = bool(_BRANCH.search(source.code)) and not source.file.startswith(_TORCH)
        try:
            condition = _rename(dims.to_formula(expression), sizes.meanings)
        except Unsupported as refusal:
            raise CaptureError(
                f"The model's path depends on a dynamic size.\n  {source.describe_line()}\n  {refusal}"
            ) from None
        if (
            condition in (*sizes.conditions, *sizes.assumptions)
            or (example := _counterexample(condition, sizes, traced)) is None
        ):
            continue
        if not users_branch and (
            _is_about_layout(expression) or not _counterexample(condition, sizes, traced, above_one)
        ):
            sizes.assumptions.append(condition)
        elif users_branch and formula.names(condition) <= declared.named:
            at = ", ".join(f"{name} = {example[name]}" for name in sorted(formula.names(condition)))
            raise CaptureError(
                f"The model branches on a dynamic size, and the traced branch holds only if {formula.show(condition)}, "
                f"which fails at {at}.\n  {source.describe_line()}\n"
                "  Narrow the Dim with min= and max=, use Dim.AUTO to accept this condition, or branch with torch.cond."
            )
        else:
            sizes.conditions.append(condition)


def _rename(spelled: Formula, meanings: dict[Dim, Dim]) -> Formula:
    if isinstance(spelled, list):
        return [spelled[0], *(_rename(operand, meanings) for operand in spelled[1:])]
    return (
        spelled
        if isinstance(spelled, int)
        else dims.to_formula(next(d for s, d in meanings.items() if s.name == spelled))
    )


def _is_about_layout(expression: Any) -> bool:
    """torch asks whether sizes are 0, 1 or equal in order to pick strides and shortcuts. Lowerings need neither."""
    kind = type(expression).__name__
    if kind in ("Or", "And"):
        return (any if kind == "Or" else all)(map(_is_about_layout, expression.args))
    at_least_two = {"StrictGreaterThan": (1, 1), "GreaterThan": (1, 2), "StrictLessThan": (0, 1), "LessThan": (0, 2)}
    return kind == "Unequality" or (
        kind in at_least_two and expression.args[at_least_two[kind][0]] == at_least_two[kind][1]
    )


def _counterexample(
    condition: Formula, sizes: Sizes, traced: dict[str, int], assumed: Sequence[Formula] = ()
) -> dict[str, int] | None:
    """Sizes that are allowed so far and break the condition, among the edges of the ranges and a spread between."""
    names = sorted(formula.names(condition))
    edges = {int(number) + step for number in re.findall(r"\b\d+\b", str(condition)) for step in (-1, 0, 1)}

    def candidates(name: str) -> list[int]:
        low, high = sizes.ranges[name][0] or 1, sizes.ranges[name][1] or 1 << 30
        spread = (
            *range(low, low + 64 // len(names) ** 2),
            *range(traced[name] - 2, traced[name] + 3),
            *edges,
            *(low * 2**power + step for power in range(1, 5) for step in (0, 1)),
            high - 1,
            high,
        )
        return [n for n in dict.fromkeys(spread) if low <= n <= high]

    relevant = [c for c in (*sizes.conditions, *assumed) if formula.names(c) <= set(names)]
    for values in itertools.islice(itertools.product(*map(candidates, names)), 20000):
        example = dict(zip(names, values, strict=True))
        if not holds(condition, example) and all(holds(c, example) for c in relevant):
            return example
    return None
