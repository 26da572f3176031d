"""Making values, and changing their types."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from penlight.converter import kernels as k
from penlight.converter.ir import builder, dims
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, F32, I32, I64, DType
from penlight.converter.ir.graph import Value
from penlight.support.formula import Formula

Operand: TypeAlias = Any
"""A Value, a Python number, a dim or a NumPy array."""

_LARGEST_FACTOR = 8
"""A size times this still fits int32."""


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    with np.errstate(all="ignore"):
        array = array.astype(dtype or (F32 if array.dtype.kind == "f" else array.dtype))
    return builder.current().constant(Constant.of_array(array))


def cast(x: Value, dtype: DType) -> Value:
    return k.cast(x, to=np.dtype(dtype).name)


def _widely(size: Dim) -> Value:
    """In int64 where it is a number rather than a size, as `n * n` and `n * 44100` are, which may pass int32."""
    spelled = dims.to_formula(size)
    if not isinstance(spelled, list) or spelled[0] not in ("+", "*") or not _outgrows_sizes(spelled):
        return k.sizes(values=(size,), shape=())
    operands = [as_value(dims.from_formula(operand), I64) for operand in spelled[1:]]
    return functools.reduce(k.add if spelled[0] == "+" else k.mul, operands)


def _outgrows_sizes(spelled: Formula) -> bool:
    if not isinstance(spelled, list) or spelled[0] not in ("+", "*"):
        return False
    operands = spelled[1:]
    is_large = any(isinstance(n, int) and abs(n) > _LARGEST_FACTOR for n in operands)
    is_power = len(set(map(str, operands))) < len(operands)
    return (spelled[0] == "*" and (is_large or is_power)) or any(map(_outgrows_sizes, operands))


def as_value(x: Operand, dtype: DType | None = None) -> Value:
    if dims.is_symbolic(x):
        x = k.sizes(values=(x,), shape=()) if dtype in (None, I32) else _widely(x)
    if isinstance(x, Value):
        return x if dtype is None else cast(x, dtype)
    return constant(x, dtype)


def common_type(*operands: Operand) -> DType:
    """The type that holds all operands. As in torch, a Python number counts only if it is of a higher kind."""
    strong = [x.dtype for x in operands if isinstance(x, Value | np.ndarray)]
    if any(t.kind == "f" for t in strong) or any(isinstance(x, float | np.floating) for x in operands):
        return F32
    result = np.result_type(BOOL, *strong)
    has_int = any(not isinstance(x, Value | np.ndarray | bool | np.bool_) for x in operands)
    return I64 if result == BOOL and has_int else result


def promote(*operands: Operand, dtype: DType | None = None) -> list[Value]:
    dtype = dtype or common_type(*operands)
    return [as_value(x, dtype) for x in operands]


def full(shape: Sequence[Dim], fill: Operand, dtype: DType | None = None) -> Value:
    return k.broadcast_to(k.reshape(as_value(fill, dtype), shape=(1,) * len(shape)), shape=shape)


def full_like(x: Value, fill: Operand) -> Value:
    return full(x.shape, fill, x.dtype)


def arange(size: Dim, dtype: DType = I32) -> Value:
    return cast(k.iota(size=size), dtype)


def bind_size(x: Value) -> Dim:
    """The number in a one-element tensor, as a dim."""
    if x.constant is not None:
        return int(x.scalar())
    number = k.reshape(cast(x, I32), shape=())
    for node in builder.current().graph.nodes:
        if node.kernel is k.bind_size and node.operands[0] is number:
            return node.defined_sizes[0]
    size = builder.current().new_size()
    k.bind_size(number, defines=(size,))
    return size
