"""Follows the model's Python frames, to know all that the rest of a call depends on.

Python shows a frame's locals, but not its stack, on which a `for` keeps its iterator and `f(x) + g(x)` keeps the
result of f. So a trace function counts the passes of each loop, and keeps each result until its statement ends.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from penlight.converter.capture.locations import is_model_code, running_frames, tracing_lines
from penlight.converter.capture.python.bytecode import place_of


class _Result(NamedTuple):
    slot: int
    place: int
    value: object


@dataclass
class _Stack:
    results: list[_Result] = field(default_factory=list)
    passes: dict[int, int] = field(default_factory=dict)
    """For the slot of each running loop's iterator."""
    last_place: int = -1


class Frames:
    def __init__(
        self, on_line: Callable[[types.FrameType, bool], None], on_exception: Callable[[BaseException], None]
    ) -> None:
        """`on_line` is told of each new line, and whether a loop has jumped back to it."""
        self._stacks: dict[types.FrameType, _Stack] = {}
        self._on_line, self._on_exception = on_line, on_exception

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with tracing_lines(self._on_call):
            yield

    def _on_call(self, frame: types.FrameType, event: str, argument: object) -> Callable[..., object] | None:
        if not is_model_code(frame.f_code.co_filename):
            return None
        self._stacks.setdefault(frame, _Stack())
        return self._on_event

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> Callable[..., object]:
        stack = self._stacks[frame]
        if event == "line":
            bytecode, place = place_of(frame)
            depth = bytecode.depths[place]
            if place not in bytecode.in_expression:
                stack.results = [result for result in stack.results if result.slot < depth]
            stack.passes = {slot: count for slot, count in stack.passes.items() if slot < depth}
            if bytecode.name(bytecode.past_prefixes(place)) == "FOR_ITER":
                stack.passes[depth - 1] = stack.passes.get(depth - 1, 0) + 1
                if not bytecode.is_comprehension:
                    stack.results = [r for r in stack.results if r.place != bytecode.past_prefixes(place)]
            self._on_line(frame, place <= stack.last_place)
            stack.last_place = place
        elif event == "exception" and isinstance(argument, tuple):
            self._on_exception(argument[1])
        elif event == "return" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            waiting = [result.value for result in stack.results]
            self.keep((argument, frame.f_lasti, dict(frame.f_locals), dict(stack.passes), waiting), frame.f_back)
        elif event == "return":
            del self._stacks[frame]
            self.keep(argument, frame.f_back)
        return self._on_event

    def keep(self, value: object, frame: types.FrameType | None = None) -> None:
        """Notes a result that is about to land on the stack of the innermost frame."""
        frame = frame or sys._getframe(1)
        while frame is not None and frame not in self._stacks:
            frame = frame.f_back
        if frame is None or value is None:
            return
        (bytecode, place), stack = place_of(frame), self._stacks[frame]
        slot = bytecode.floor(place)
        if bytecode.name(place) == "FOR_ITER":  # it tells of the iterator, which stays for the whole pass
            slot -= 1
        elif isinstance(value, torch.Tensor):  # whatever went into it is used up
            stack.results = [result for result in stack.results if result.slot < slot or result.place == place]
        stack.results.append(_Result(slot, place, value))

    def forget_passes(self, frame: types.FrameType) -> None:
        """For a loop whose iterator says all that there is to know about its progress."""
        bytecode, place = place_of(frame)
        self._stacks[frame].passes.pop(bytecode.depths[place] - 1, None)

    def position(self) -> Hashable:
        return tuple(
            (frame.f_code, frame.f_lasti, *self._stacks.get(frame, _Stack()).passes.items())
            for frame in running_frames()
        )

    def values(self) -> dict[str, object]:
        """All that the running frames may still use, by names that are the same on every path to this position."""
        found: dict[str, object] = {}
        for level, frame in enumerate(running_frames()):
            bytecode, place = place_of(frame)
            variables = frame.f_locals
            # A function such as `max` has no frame here, and yet goes on with its arguments.
            in_builtin = level == 0 and bytecode.name(place).startswith("CALL")
            found |= {
                f"{level}:{name}": variables[name] for name in bytecode.needed(place, in_builtin) if name in variables
            }
            floor, is_building = bytecode.floor(place), in_builtin or place in bytecode.in_expression
            results = self._stacks.get(frame, _Stack()).results
            found[f"{level}:<stack>"] = [r.value for r in results if r.slot < floor or r.place == place or is_building]
        return found
