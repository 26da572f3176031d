"""A target: one record that answers every question about where a file will run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import UsageError
from penlight.recipe import AUTO, FLOAT, SCHEMES, Recipe, as_recipe
from penlight.targets.obstacle import Obstacle

if TYPE_CHECKING:
    from penlight.targets.trial import TargetRun


@dataclass(frozen=True)
class Target:
    name: str
    """What users write. Its rules are in the module of this name under converter/passes/targets."""
    title: str
    runtime: str | None = None
    """What runs an exported folder for it here, as `runtimes.TITLES` names it. Only the CPU takes dynamic sizes."""

    max_rank: int | None = None
    """Axes are merged down to this, where the builtins would take more."""
    loops: bool = True
    """Without them, recurrent layers are unrolled."""
    variables: bool = True
    top_k: bool = True
    all_builtins: bool = False
    """Such as suppression, and the cast of uint8."""
    has_int64: bool = False
    """Without it, an int64 input becomes int32 even if nothing in the model bounds its values."""
    has_float64: bool = False
    """Whether it can add and multiply in it."""
    spare_memory: bool = True
    """Whether to build a state's first value in memory rather than store it."""
    several_signatures: bool = True
    keeps_nan: bool = False
    """Whether it is worth ops to pass NaN through the builtins that drop it."""

    is_timed: bool = False
    """Whether a file's speed in this machine's interpreter says something about its speed on the target."""
    min_runtime: str | None = None
    """Set by `releases.for_release`."""
    schemes: tuple[str, ...] = SCHEMES
    sparse: bool = True
    integer_only: bool = False
    stores: Callable[[str, str], str] = lambda operator, scheme: scheme
    """For an op and the scheme that its weight is to get, the nearest one that it has a kernel for."""
    looks_up: Callable[[str], bool] = lambda scheme: True
    """Whether it takes rows from a table that is stored so. If not, the whole table is widened as the file loads."""
    scales_by_channel: Callable[[str, int], bool] = lambda operator, bits: True
    """For a layer and the width of its activations."""
    folds_scales: bool = True
    """Whether a linear layer on floats takes a scale for each channel. If not, they are a product after it."""
    rotates_inputs: bool = True
    """Whether an exported folder's quantized layers may rotate their inputs, which pays where those are rounded."""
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
    check: Callable[[TargetRun], None] | None = None
    """Runs the file on the target's own runtime, and says so in the report."""

    def recipe(self, quantize: object, calibration: object, integer_only: bool) -> Recipe | None:
        """What these arguments of `convert` mean here. What it does not run is refused before any work."""
        if self.integer_only:
            if calibration is None:
                raise UsageError(f"{self.title} runs on integers alone, so it needs calibration= with real inputs.")
            quantize, integer_only = quantize or "int8", True
        if quantize is None and (calibration is not None or integer_only):
            raise UsageError('calibration and integer_only go with a scheme. Add quantize="int8".')
        recipe = None if quantize is None else as_recipe(quantize, calibration, integer_only)
        if recipe is not None and (lacking := sorted(recipe.schemes - {*self.schemes, FLOAT, AUTO})):
            raise UsageError(
                f"{self.title} has no kernels for {lacking[0]}. Quantize with one of {', '.join(self.schemes)}."
            )
        if recipe is not None and recipe.sparse and not self.sparse:
            raise UsageError(f'{self.title} takes no sparse weights. Leave out sparse=True, or use target="cpu".')
        return recipe
