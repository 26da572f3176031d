"""Slices and pads of dynamic sizes, traced so that their lengths are right for short inputs too.

Left alone, torch traces `x[5:]` as `n - 5` rows on the condition that `n >= 5`, and `x[:2]` as 2 rows on no condition.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from penlight.converter.capture.pooling import exact_pooling
from penlight.converter.ir import dims, size_search
from penlight.converter.scalars import expression_of
from penlight.errors import Unsupported

Size = Any
"""An int or a torch.SymInt."""
_RESHAPES = (torch.flatten, torch.reshape, torch.Tensor.flatten, torch.Tensor.reshape)


def _traced_value(size: Size) -> int | None:
    """The size in the sample, or None if it depends on data. Wraps torch's private node."""
    if isinstance(size, torch.SymInt):
        return None if free_unbacked_symbols(size) else size.node.hint
    return size if type(size) is int else None


def _unguarded(sizes: Sequence[Size]) -> contextlib.AbstractContextManager[None]:
    """Inside, torch records no condition. Wraps its private ShapeEnv."""
    return next(size for size in sizes if isinstance(size, torch.SymInt)).node.shape_env.suppress_guards()


def _never_exceeds(a: Size, b: Size) -> bool:
    room = dims.tidy(expression_of(b) - expression_of(a))
    if not dims.is_symbolic(room):
        return room >= 0
    try:
        return room.is_nonnegative or size_search.counterexample([">=", dims.to_formula(room), 0], {}, {}) is None
    except Unsupported:
        return False


def _smaller(a: Size, b: Size) -> Size:
    return a if _never_exceeds(a, b) else b if _never_exceeds(b, a) else torch.sym_min(a, b)


def _larger(a: Size, b: Size) -> Size:
    return a if _never_exceeds(b, a) else b if _never_exceeds(a, b) else torch.sym_max(a, b)


def _place(bound: Size, size: Size) -> Size:
    """Where a bound falls on an axis, by Python's rules."""
    if _never_exceeds(0, bound):
        return _smaller(bound, size)
    if _never_exceeds(bound, -1):
        return _larger(bound + size, 0)
    if not expression_of(bound).is_polynomial():  # a layer's size, which is negative only where the layer fails
        return _smaller(bound, size) if bound >= 0 else _larger(bound + size, 0)
    is_negative = torch.sym_min(torch.sym_max(-bound, 0), 1)
    return torch.sym_min(torch.sym_max(bound + is_negative * size, 0), size)


def _is_one_row(size: Size, part: slice, step: int) -> bool:
    """Whether it takes at most one row however long the axis is, as `x[-1:]` and `x[i : i + 1]` do."""
    bounds = (0 if part.start is None else part.start, size if part.stop is None else part.stop)
    start, end = (expression_of(n) + (expression_of(size) if (_traced_value(n) or 0) < 0 else 0) for n in bounds)
    length = dims.tidy(end - start)
    return not dims.is_symbolic(length) and length <= step


def _exact_slice(x: torch.Tensor, axis: int, part: slice) -> torch.Tensor | None:
    """None where torch's own reading serves."""
    size, step = x.shape[axis], 1 if part.step is None else part.step
    given = [bound for bound in (part.start, part.stop) if bound is not None]
    if not given or type(step) is not int or step < 1 or any(_traced_value(n) is None for n in (size, *given)):
        return None
    if not any(dims.symbols(expression_of(n)) for n in (size, *given)):
        return None
    if _is_one_row(size, part, step):  # it may broadcast, for which torch must know its length
        return None
    start = 0 if part.start is None else _place(part.start, size)
    end = size if part.stop is None else _place(part.stop, size)
    if part.start is not None and part.stop is not None:
        end = _larger(end, start)
    with _unguarded((size, *given)):
        return torch.ops.aten.slice.Tensor(x, axis, start, end, step)


def _axes_taken(item: object) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def axes_indexed(items: Sequence[object], rank: int) -> Iterator[tuple[int, int]]:
    """(place in the index, first axis). Nothing for an index that torch will refuse, or that holds NumPy's types."""
    axis, spare = 0, rank - sum(map(_axes_taken, items))
    if spare < 0 or any(type(item).__module__ == "numpy" for item in items) or sum(i is ... for i in items) > 1:
        return
    for place, item in enumerate(items):
        yield place, axis
        axis += spare if item is Ellipsis else _axes_taken(item)


def _has_gaps(x: torch.Tensor) -> bool:
    """Whether it is a slice of a dynamic size. To reshape one, torch asks whether its gaps allow a view."""
    sizes, strides = ([expression_of(n) for n in numbers] for numbers in (x.shape, x.stride()))
    is_dynamic = any(map(dims.symbols, sizes)) and all(_traced_value(n) is not None for n in x.shape)
    spans = [1, *(size * stride for size, stride in zip(sizes, strides, strict=True))]
    return is_dynamic and any(size != 1 and stride not in spans for size, stride in zip(sizes, strides, strict=True))


class ExactSlices(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            x, index, *value = args
            items = list(index) if isinstance(index, tuple) else [index]
            for place, axis in list(axes_indexed(items, x.dim())):
                if isinstance(part := items[place], slice) and (sliced := _exact_slice(x, axis, part)) is not None:
                    x, items[place] = sliced, slice(None)
            return func(*args) if x is args[0] else func(x, tuple(items), *value)
        if func is torch.nn.functional.pad and kwargs.get("mode", "constant") == "constant":
            # torch asks for each amount's sign, but the size is their sum either way.
            sizes = [*args[0].shape, *args[1]]
            if any(isinstance(n, torch.SymInt) for n in sizes) and all(_traced_value(n) is not None for n in sizes):
                with _unguarded(sizes):
                    return func(*args, **kwargs)
        if func in _RESHAPES and args and _has_gaps(args[0]):
            func(args[0].new_empty(args[0].shape), *args[1:], **kwargs)  # for the conditions that the sizes must meet
            with _unguarded(args[0].shape):
                return func(*args, **kwargs)
        pooled = exact_pooling(func, args, kwargs)
        return func(*args, **kwargs) if pooled is NotImplemented else pooled
