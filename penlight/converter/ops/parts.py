"""Reading and writing runs of an axis by the parts that a tensor was joined from.

A loop of `y[i] = row` then ends as one concatenation of its rows, with no copy of `y` between them.
"""

from __future__ import annotations

from collections.abc import Sequence

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.builder import FOLD_GROWTH_LIMIT
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Value
from penlight.converter.ops.shapes import concatenate, narrow, squeeze
from penlight.converter.ops.values import full


def _fill_of(x: Value) -> Value | float | None:
    """The one number that a new tensor such as `torch.zeros(...)` holds."""
    if (node := x.made_by(k.broadcast_to)) and node.operands[0].size == 1:
        return node.operands[0]
    if x.constant is None or x.constant.name or not 0 < x.size <= FOLD_GROWTH_LIMIT + 1:
        return None
    array = x.constant.load()
    return array.flat[0] if (array == array.flat[0]).all() else None


def _cut(part: Value, axis: int, begin: Dim, size: Dim) -> Value:
    if size == part.shape[axis]:
        return part
    if (fill := _fill_of(part)) is not None:
        return full(k.with_axis(part.shape, axis, size), fill, part.dtype)
    if (node := part.made_by(k.strided_slice)) and set(node["step"]) == {1}:
        first = k.with_axis(node["begin"], axis, node["begin"][axis] + begin)
        return k.strided_slice(
            node.operands[0], begin=first, size=k.with_axis(part.shape, axis, size), step=node["step"]
        )
    return narrow(part, axis, begin, size)


def _parts(x: Value, axis: int) -> Sequence[Value]:
    node = x.made_by(k.concatenate)
    is_joined = node and node["axis"] == axis and dims.is_static(part.shape[axis] for part in node.operands)
    return node.operands if node and is_joined else [x]


def _run(x: Value, axis: int, begin: int, end: int) -> list[Value]:
    found, first = [], 0
    for part in _parts(x, axis):
        low, high = max(begin - first, 0), min(end - first, part.shape[axis])
        if low < high:
            found.append(_cut(part, axis, low, high - low))
        first += part.shape[axis]
    return found


def read_run(x: Value, axis: int, begin: Dim, size: Dim) -> Value:
    axis %= x.rank
    if size == 0 or not dims.is_static((begin, size, x.shape[axis])) or size == x.shape[axis]:
        return narrow(x, axis, begin, size)
    return concatenate(_run(x, axis, begin, begin + size), axis)


def read_row(x: Value, axis: int, index: Dim) -> Value:
    """Like `pick`."""
    row = read_run(x, axis, index, 1)
    node = row.made_by(k.reshape)
    if node and node.operands[0].shape == k.with_axis(row.shape, axis % x.rank):
        return node.operands[0]
    return squeeze(row, axis)


def write_run(x: Value, axis: int, begin: int, update: Value) -> Value:
    """The axis must have a fixed size."""
    axis %= x.rank
    before, after = _run(x, axis, 0, begin), _run(x, axis, begin + update.shape[axis], x.shape[axis])
    return concatenate([*before, *_parts(update, axis), *after], axis)
