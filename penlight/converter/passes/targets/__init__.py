"""The rules that fit a graph to one target. Each target has a module of its name here, with a `FITTING`."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from penlight.converter.passes.rewrite import Pass, Rules
from penlight.targets.target import Target


@dataclass(frozen=True)
class Fitting:
    early: Rules = field(default_factory=Rules)
    """Before ranks and dtypes are fitted to the builtins."""
    late: Rules = field(default_factory=Rules)
    last: Sequence[tuple[str, Pass]] = ()
    first: Sequence[tuple[str, Pass]] = ()
    """Before any rule, on the graph as it was optimized."""


def fitting_for(target: Target) -> Fitting:
    fitting: Fitting = importlib.import_module(f"{__name__}.{target.name.replace('-', '_')}").FITTING
    return fitting
