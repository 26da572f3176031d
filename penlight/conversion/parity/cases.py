"""The inputs on which a conversion is checked: the samples, and the samples at other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from penlight.converter.capture.dynamic import resized
from penlight.converter.lower import Program
from penlight.errors import InputError
from penlight.runtime.calls import check_shapes, holds
from penlight.support import formula

CALLS_WITH_STATE = 3


class Case(NamedTuple):
    label: str
    inputs: Sequence[torch.Tensor]
    optional: bool = False
    """Whether we made it up. It is skipped if PyTorch cannot run it."""
    breaks_assumption: bool = False
    """Whether it breaks an assumption that torch made while tracing, such as a size above 1."""


def _shapes(program: Program, sizes: dict[str, int]) -> dict[str, list[int]] | None:
    shapes = {info.name: [formula.evaluate(dim or 0, sizes) for dim in info.shape] for info in program.interface.inputs}
    try:
        check_shapes(program.interface, shapes)
    except InputError:
        return None
    return shapes


def _move(program: Program, choices: dict[str, Iterable[int]]) -> dict[str, int]:
    """The samples' sizes, with each in turn changed to the first of its choices that is allowed."""
    sizes = dict(program.sample_sizes)
    for name, values in choices.items():
        tied = [
            other
            for c in program.interface.conditions
            if isinstance(c, list) and c[0] == "==" and name in c
            for other in c[1:]
            if isinstance(other, str)
        ]
        trials = (sizes | dict.fromkeys((name, *tied), value) for value in values)
        sizes = next((trial for trial in trials if _shapes(program, trial)), sizes)
    return sizes


def _other_sizes(program: Program) -> Iterator[dict[str, int]]:
    """One near the samples, with distinct steps to expose a swapped size, and the smallest that is allowed."""
    own = program.sample_sizes
    smallest = _move(program, {name: range(program.interface.ranges[name][0] or 1, size) for name, size in own.items()})

    def near(index: int, size: int) -> Iterable[int]:
        # Shorter where there is room, since that stays within position tables. Image sizes often must stay even.
        larger, smaller = range(size + 1 + index, size + 130), range(size - 1 - index, max(size - 130, 1), -1)
        return itertools.chain(*((smaller, larger) if size > 8 else (larger, smaller)))

    yield _move(program, {name: near(index, size) for index, (name, size) in enumerate(own.items())})
    yield smallest
    if any(size > 1 for size in smallest.values()) or len(own) > 1:  # the model may refuse all of them so small
        first = next(iter(program.interface.inputs), None)
        yield from (own | {name: smallest[name]} for name in own if first and first.shape[:1] == [name])


def cases_for(program: Program, samples: Sequence[torch.Tensor], stateful: bool) -> Iterator[Case]:
    yield Case("samples", samples)
    for call in range(2, CALLS_WITH_STATE + 1) if stateful else ():
        yield Case(f"call {call}", samples, optional=True)
    seen = [program.sample_sizes]
    for sizes in _other_sizes(program) if program.sample_sizes else ():
        if sizes in seen or (shapes := _shapes(program, sizes)) is None:
            continue
        seen.append(sizes)
        inputs = list(samples)
        for index, shape in enumerate(shapes.values()):
            for axis, size in enumerate(shape):
                inputs[index] = resized(inputs[index], axis, size)
        label = ", ".join(f"{name}={size}" for name, size in sizes.items())
        yield Case(
            label,
            inputs,
            optional=True,
            breaks_assumption=not all(holds(assumption, sizes) for assumption in program.assumptions),
        )
