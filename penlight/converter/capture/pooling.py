"""Poolings of dynamic sizes, traced so that they put no condition on those sizes."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

_NAME = re.compile(r"(max|avg)_pool([123])d")


def _per_axis(setting: Any, count: int) -> list[int]:
    numbers = list(setting) if isinstance(setting, Sequence) else [setting]
    return numbers * count if len(numbers) == 1 else numbers


def _to_the_end(
    x: torch.Tensor, reaches: list[int], steps: list[int], margins: list[int], fill: float
) -> torch.Tensor | None:
    """Padded so that a pooling without `ceil_mode` has the windows of one with it. None where torch's own serves.

    torch drops a last window that starts in the padding, and if there can be one, it asks whether there is.
    """
    axes = list(zip(reaches, steps, margins, strict=True))
    if not x.is_floating_point() or all(step <= reach - margin for reach, step, margin in axes):
        return None
    amounts = [n for reach, step, margin in axes[::-1] for n in (margin, min(margin + step, reach) - 1)]
    return functional.pad(x, amounts, value=fill)


def _max_pool(
    count: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window, steps, margins, gaps = (
        _per_axis(n, count) for n in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if count == 1:  # as a pooling of images: torch's own fixes the length
        settings = [1, *window], [1, *steps], [0, *margins], [1, *gaps]
        return _max_pool(2, input.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)
    pool, reaches = (
        getattr(torch, f"max_pool{count}d"),
        [(n - 1) * gap + 1 for n, gap in zip(window, gaps, strict=True)],
    )
    if ceil_mode and (padded := _to_the_end(input, reaches, steps, margins, -math.inf)) is not None:
        return pool(padded, window, steps, 0, gaps)
    return pool(input, window, steps, margins, gaps, ceil_mode)


def _avg_pool(
    count: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window, steps, margins = (_per_axis(n, count) for n in (kernel_size, stride or kernel_size, padding))
    if not ceil_mode or (padded := _to_the_end(input, window, steps, margins, 0)) is None:
        return NotImplemented
    pool = functools.partial(getattr(functional, f"avg_pool{count}d"), kernel_size=window, stride=steps)
    if divisor_override:
        return pool(padded, divisor_override=divisor_override)
    counted = input.new_ones(1, *input.shape[-count:])
    counted = functional.pad(
        counted, [n for margin in margins[::-1] for n in (margin, margin)], value=float(count_include_pad)
    )
    rest = [n for axis in range(-1, -count - 1, -1) for n in (0, padded.shape[axis] - counted.shape[axis])]
    return pool(padded) / pool(functional.pad(counted, rest))


def exact_pooling(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NotImplemented for any other function, and where torch's own serves."""
    if (found := _NAME.fullmatch(getattr(func, "__name__", ""))) is None:
        return NotImplemented
    return (_max_pool if found[1] == "max" else _avg_pool)(int(found[2]), *args, **kwargs)
