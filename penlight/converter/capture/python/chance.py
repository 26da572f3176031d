"""Draws from Python's and NumPy's generators, which a file cannot repeat. One is allowed if it reaches no result."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from penlight.converter.capture.generators import GENERATORS
from penlight.converter.capture.python.plan import refusal
from penlight.converter.capture.python.texts import callee_and_arguments
from penlight.converter.capture.python.traced_call import TracedCall
from penlight.converter.capture.python.watcher import Instruction
from penlight.converter.locations import source_of
from penlight.errors import Source

_WHAT = "This line draws from Python's or NumPy's random numbers, and the file would hold that one draw for ever."
_REMEDY = "Draw with torch.rand and the like, or take the number as an input."
_NO_DRAWS = ("getstate", "get_state")
_OUTCOMES: list[tuple[object, str, Callable[..., Sequence[object]]]] = [
    (random, "randrange", range),
    (random, "randint", lambda low, high: range(low, high + 1)),
    (random, "choice", lambda items: items),
    (np.random, "randint", lambda low, high=None: range(low) if high is None else range(low, high)),
]
"""A draw with one outcome, as of a shift that is switched off, is a constant."""

torch.library.define("penlight::drawn", "() -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.impl("penlight::drawn", "default")(lambda: torch.tensor(0.5))
torch.library.register_fake("penlight::drawn")(lambda: torch.empty(()))


class Draws:
    """For one call of the model."""

    def __init__(self, traced: TracedCall) -> None:
        self._traced = traced
        self._seeded: set[int] = set()
        """The ids of the generators that this call has seeded. Their draws are the same in every call."""

    def check(self, instruction: Instruction) -> None:
        if instruction.name not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            return
        callee, arguments = callee_and_arguments(instruction)
        name, known = getattr(callee, "__name__", ""), self._traced.plan.generators
        if callee is np.random.seed:
            arguments = [np.random.rand.__self__, *arguments]  # type: ignore[attr-defined]
        used = [getattr(x, "__self__", x) if callable(x) else x for x in arguments]
        used = [x for x in used if isinstance(x, GENERATORS) and id(x) in known and id(x) not in self._seeded]
        if used and name == "seed" and len(arguments) > 1 and arguments[1] is not None:
            self._seeded.add(id(used[0]))
        elif used and name not in _NO_DRAWS and (used[0] is arguments[0] or not hasattr(callee, "__code__")):
            self._traced.refuse(_WHAT, _REMEDY)

    def stand_ins(self) -> Iterator[tuple[dict[str, object], str, Callable[..., object]]]:
        """For the draws of one float that layer drop and the like make, in eval mode too. Each gives a symbol."""
        thread = threading.get_ident()

        def stand_in(original: Callable[..., object], draw: Callable[..., object]) -> Callable[..., object]:
            def choose(*args: Any, **kwargs: object) -> object:
                if threading.get_ident() != thread or id(getattr(original, "__self__", None)) in self._seeded:
                    return original(*args, **kwargs)
                with self._traced.busy():
                    drawn = NotImplemented if kwargs else draw(*args)
                return self._traced.refuse(_WHAT, _REMEDY) if drawn is NotImplemented else drawn

            return choose

        for module, name, outcomes in _OUTCOMES:
            yield vars(module), name, stand_in(getattr(module, name), functools.partial(_only_outcome, outcomes))
        for module, names in ((random, ("random", "uniform")), (np.random, ("random", "rand", "uniform"))):
            for name in names:
                yield vars(module), name, stand_in(getattr(module, name), functools.partial(_symbol, name == "uniform"))


def _only_outcome(outcomes: Callable[..., Sequence[object]], *args: Any) -> object:
    with contextlib.suppress(TypeError, ValueError):
        if len(possible := outcomes(*args)) == 1:
            return possible[0]
    return NotImplemented


def _symbol(takes_range: bool, *args: float) -> object:
    if len(args) not in ((0, 2) if takes_range else (0,)):
        return NotImplemented
    (low, high), share = args or (0, 1), torch.ops.penlight.drawn().item()
    torch._check(share >= 0)
    torch._check(share < 1)
    return low + (high - low) * share if (low, high) != (0, 1) else share


def refuse_used_draws(body: fx.GraphModule) -> None:
    """`body` holds nothing that its results do not need."""
    for graph in (module.graph for module in body.modules() if isinstance(module, fx.GraphModule)):
        for node in graph.find_nodes(op="call_function", target=torch.ops.penlight.drawn.default):
            raise refusal(source_of(node, [], Source()), _WHAT, _REMEDY)
