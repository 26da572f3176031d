"""A target: one record that answers every question about where a file will run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.measure import Tolerance


class Obstacle(NamedTuple):
    """An op of a file that a runtime does not take."""

    operator: str
    tensor: str
    """The name of the op's result, which is its module's path in our files."""
    reason: str


@dataclass(frozen=True)
class Target:
    name: str
    """What users write. Its rules are in the module of this name under converter/passes/targets."""
    title: str

    max_rank: int | None = None
    """Axes are merged down to this, where the builtins would take more."""
    loops: bool = True
    """Without them, recurrent layers are unrolled."""
    variables: bool = True
    several_signatures: bool = True
    keeps_nan: bool = False
    """Whether it is worth ops to pass NaN through the builtins that drop it."""

    is_timed: bool = False
    """Whether a file's speed in this machine's interpreter says something about its speed on the target."""
    hybrid: bool = True
    """Whether it has kernels with integer weights and float activations."""
    takes_integers: Callable[[str, int], bool] = lambda operator, bits: True
    fast_int8_ops: frozenset[str] | None = None
    """Given where float is fast too: `int8` then uses integers only in these ops, and only where that pays."""

    obstacles: Callable[[schema.ModelT], Iterable[Obstacle]] | None = None
    """What it does not take of a finished file. `inspect` asks the same function."""
    advice: str = ""
    """What to do about an obstacle."""
    adapt: Callable[[schema.ModelT], None] | None = None
    """The last edit of a file that it takes."""
    check: Callable[[EdgeModel, Arrays, Tolerance], None] | None = None
    """Runs the file on the target's own runtime, and says so in the report."""
