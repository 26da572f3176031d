"""Reshaping, slicing, joining and padding."""

from __future__ import annotations

from collections.abc import Sequence

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.graph import Value
from penlight.converter.ops.values import Operand, as_value, full, promote


def positive_axis(axis: int, rank: int) -> int:
    """As in torch, a rank-0 tensor accepts axes 0 and -1."""
    return axis % max(rank, 1)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    if -1 in shape:
        rest = dims.floor_div(x.size, dims.product(dim for dim in shape if dim != -1))
        shape = [rest if dim == -1 else dim for dim in shape]
    return k.reshape(x, shape=shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return k.transpose(x, order=[axis % x.rank for axis in order])


def moveaxis(x: Value, source: int, destination: int) -> Value:
    if x.rank == 0:
        return x
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source)
    return transpose(x, order)


def swapaxes(x: Value, a: int, b: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return transpose(x, order)


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axis: int) -> Value:
    return reshape(x, k.with_axis(x.shape, axis % x.rank))


def flatten(x: Value, first: int = 0, last: int = -1) -> Value:
    first, last = positive_axis(first, x.rank), positive_axis(last, x.rank)
    return reshape(x, (*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def unflatten(x: Value, axis: int, sizes: Sequence[Dim]) -> Value:
    return reshape(x, k.with_axis(x.shape, axis % x.rank, *sizes))


def with_rank(x: Value, rank: int) -> Value:
    """Adds leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shapes a vector so that it broadcasts along one axis."""
    return reshape(vector, k.with_axis((1,) * rank, axis % rank, vector.size))


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    return k.broadcast_to(with_rank(x, len(shape)), shape=shape)


def narrow(x: Value, axis: int, begin: Dim, size: Dim, step: int = 1) -> Value:
    """`size` elements of one axis."""
    axis %= x.rank
    return k.strided_slice(
        x,
        begin=k.with_axis((0,) * x.rank, axis, begin),
        size=k.with_axis(x.shape, axis, size),
        step=k.with_axis((1,) * x.rank, axis, 1 if size == 1 else step),
    )


def pick(x: Value, axis: int, index: Dim) -> Value:
    """One element of an axis, which is dropped."""
    return squeeze(narrow(x, axis, index, 1), axis)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    return [narrow(x, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def chunk(x: Value, axis: int, count: int) -> list[Value]:
    return split(x, axis, [dims.floor_div(x.shape[axis], count)] * count)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    parts = promote(*parts)
    axis %= parts[0].rank
    return k.concatenate(*([part for part in parts if part.shape[axis] != 0] or parts[:1]), axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concatenate([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Value, amounts: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    """Pads the last `len(amounts)` axes by (before, after). A negative amount crops."""
    amounts = [(0, 0)] * (x.rank - len(amounts)) + list(amounts)
    low, high = ([dims.maximum(dims.tidy(pair[side]), 0) for pair in amounts] for side in (0, 1))
    sizes = [dims.tidy(before + size + after) for (before, after), size in zip(amounts, x.shape, strict=True)]
    if 0 in x.shape:
        return full(sizes, fill, x.dtype)
    padded = k.pad(x, reshape(as_value(fill, x.dtype), ()), low=low, high=high)
    begin = [added - before for added, (before, _) in zip(low, amounts, strict=True)]
    return k.strided_slice(padded, begin=begin, size=sizes, step=(1,) * x.rank)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, fill: Operand = 0) -> Value:
    return pad(x, [(before, after)] + [(0, 0)] * (x.rank - 1 - axis % x.rank), fill)


def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = k.reverse(x, axis=axis % x.rank)
    return x


def repeat(x: Value, axis: int, count: Dim, *, interleave: bool) -> Value:
    """Repeats each element of an axis, or with `interleave=False` the whole axis."""
    if count == 1:
        return x
    axis %= x.rank
    copies = axis + 1 if interleave else axis
    spread = unsqueeze(x, copies)
    return flatten(broadcast_to(spread, k.with_axis(spread.shape, copies, count)), axis, axis + 1)


def dilate(x: Value, axis: int, step: int) -> Value:
    """Puts `step - 1` zeros between the elements of an axis."""
    if step == 1:
        return x
    axis %= x.rank
    spread = flatten(pad_axis(unsqueeze(x, axis + 1), axis + 1, 0, step - 1), axis, axis + 1)
    return narrow(spread, axis, 0, (x.shape[axis] - 1) * step + 1)
