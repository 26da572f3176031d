"""Nearest-neighbour enlarging as copies, for `optimize="speed"`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value
from penlight.converter.passes.rewrite import Rules
from penlight.converter.passes.volumes import MOST_JOINED

RULES = rule = Rules()


@rule(k.resize_nearest)
def enlarge_by_joining(x: Value, *, size: Sequence[int], align_corners: bool = False, **_: Any) -> Value | None:
    """XNNPACK lacks this op, which would cut its part of the graph in two."""
    if align_corners or x.dtype != F32 or not dims.is_static((*x.shape[1:], *size)) or dims.may_be_empty(x.shape):
        return None
    (rows, uneven), (columns, ragged) = map(divmod, size, x.shape[1:3])
    if uneven or ragged or max(rows, columns) > MOST_JOINED:
        return None
    wide = ops.reshape(ops.concatenate([x] * columns, 3), (*x.shape[:2], size[1], x.shape[3]))
    return ops.reshape(ops.concatenate([wide] * rows, 2), (x.shape[0], *size, x.shape[3]))
