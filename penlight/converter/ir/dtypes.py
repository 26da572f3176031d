"""The element types that graphs compute in, and how torch's map onto them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from penlight.errors import Unsupported

DType: TypeAlias = np.dtype[Any]

F32: DType = np.dtype(np.float32)
I64: DType = np.dtype(np.int64)
I32: DType = np.dtype(np.int32)
I16: DType = np.dtype(np.int16)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

_TORCH = {
    F32: torch.float32,
    I64: torch.int64,
    I32: torch.int32,
    I16: torch.int16,
    I8: torch.int8,
    U8: torch.uint8,
    BOOL: torch.bool,
}
_EXACT = {theirs: ours for ours, theirs in _TORCH.items()}


def from_torch(dtype: torch.dtype) -> DType:
    """Every float type computes in float32."""
    if dtype.is_floating_point:
        return F32
    if dtype not in _EXACT:
        raise Unsupported(f"TFLite cannot compute in {dtype}. Use float32, int32, int64 or bool.")
    return _EXACT[dtype]


def of_parts(dtype: torch.dtype) -> DType:
    """Like `from_torch`, but a complex type gives that of its real and imaginary parts."""
    return F32 if dtype.is_complex else from_torch(dtype)


def to_torch(dtype: DType) -> torch.dtype:
    return _TORCH[dtype]


def short_name(dtype: DType | torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return name


def lowest(dtype: DType) -> float | int | bool:
    return -np.inf if dtype == F32 else False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float | int | bool:
    return np.inf if dtype == F32 else True if dtype == BOOL else int(np.iinfo(dtype).max)
