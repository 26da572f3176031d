"""Traces a model again at sizes where it takes another path than on the samples."""

from __future__ import annotations

import math
from collections.abc import Mapping

from penlight.converter.capture import Captured, capture
from penlight.converter.capture.dynamic import Declared, resized
from penlight.errors import PenlightError
from penlight.support import formula

MAX_PATHS = 8
"""In one signature, the samples' included."""
_LARGEST_INPUT = 1 << 26


def trace_at(model: Captured, sizes: Mapping[str, int]) -> Captured | None:
    """The model traced on its samples, cut or tiled to these sizes. None if that fails, or there are too many paths."""
    shapes = [[formula.evaluate(dim, sizes) for dim in shape] for shape in model.sizes.shapes]
    if len(model.sizes.other_paths) + 1 >= MAX_PATHS or any(math.prod(shape) > _LARGEST_INPUT for shape in shapes):
        return None
    if not model.declared.is_retraceable:
        return None
    tensors = list(model.samples.tensors)
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            tensors[index] = resized(tensors[index], axis, size)
    # torch takes a size of 0 or 1 to be fixed, and the path may fix any other.
    axes = {axis: dim for axis, dim in model.declared.axes.items() if shapes[axis[0]][axis[1]] > 1}
    declared = Declared(axes, model.declared.ranges, model.declared.named, optional=set(axes))
    args, kwargs = model.samples.call(lambda *args, **kwargs: (args, kwargs), tensors)
    try:
        other = capture(model.eager(), args, kwargs, declared)
    except PenlightError:
        return None
    same_effects = other.written_weights().keys() == model.written_weights().keys()
    same_effects = same_effects and other.mutated_inputs().keys() == model.mutated_inputs().keys()
    return other if same_effects and other.result.to_json() == model.result.to_json() else None
