"""The grouped product of a mixture of experts: each run of rows is multiplied by its own expert's matrix."""

from __future__ import annotations

from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32, I32
from penlight.converter.ir.graph import Value
from penlight.converter.registry import lowers
from penlight.errors import Unsupported


@lowers("transformers::grouped_mm_fallback", "aten::_grouped_mm")
def grouped_product(rows: Value, matrices: Value, ends: Value | None, bias: Value | None = None, *_: object) -> Value:
    """`ends` has the end of each expert's run. Rows after the last one give zeros."""
    if ends is None or bias is not None or (rows.rank, matrices.rank) != (2, 3):
        raise Unsupported("Only rows grouped by offsets, with a stack of matrices and no bias, are supported. Use bmm.")
    count, experts = rows.shape[0], dims.require_static(matrices.shape[0], "number of experts")
    ends = ops.cast(ends, I32)
    if type(count) is int and count <= experts:  # fetching a matrix for each row costs less than visiting them all
        chosen = ops.reduce_sum(ops.cast(ops.unsqueeze(ops.arange(count), 1) >= ends, I32), 1)
        products = ops.unsqueeze(rows, 1) @ ops.take(matrices, ops.minimum(chosen, experts - 1), 0)
        return ops.squeeze(products, 1) * ops.unsqueeze(ops.cast(chosen < experts, F32), 1)
    parts, start = [], ops.constant(0, I32)
    for expert in range(experts):
        end = ops.pick(ends, 0, expert)
        run = ops.take(rows, ops.arange(ops.bind_size(end - start)) + start, 0)
        parts.append(run @ ops.pick(matrices, 0, expert))
        start = end
    padded = ops.concatenate([*parts, ops.full((1, matrices.shape[2]), 0.0)], 0)
    return ops.take(padded, ops.minimum(ops.arange(count), start), 0)
