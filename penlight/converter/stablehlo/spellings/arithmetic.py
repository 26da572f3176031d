"""StableHLO's elementwise ops, products and convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.bridge import PRIMITIVES, elementwise
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import F32, I32, I64, U8
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.ops import integers, matrices, ordering
from penlight.converter.stablehlo.modules import shape_and_dtype
from penlight.converter.stablehlo.spellings.op import SPELLINGS, Op, Spelling, spells
from penlight.errors import Unsupported

_SAME_NAMES = """abs add and atan2 cbrt ceil clamp floor is_finite log logistic not or rsqrt shift_left
    shift_right_arithmetic sign sqrt tan tanh xor"""
_CHLO = "acos acosh asin asinh atan atanh cosh digamma erf erf_inv erfc lgamma sinh"
_PRIMITIVE_NAMES = {
    **{name: name for name in _SAME_NAMES.split()},
    **{f"@{dialect}.{name}": name for name in _CHLO.split() for dialect in ("chlo", "mhlo")},
    **{"cosine": "cos", "sine": "sin", "divide": "div", "multiply": "mul", "subtract": "sub", "negate": "neg"},
    **{"exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p", "power": "pow"},
    **{"minimum": "min", "remainder": "rem"},
}


def _elementwise(function: Callable[..., Value]) -> Spelling:
    def spelling(op: Op) -> Value:
        result = function(*(op.unrepeated.get(x, x) for x in op.operands))
        shape = dims.broadcast(*(x.shape for x in op.operands))
        return result if result.shape == shape else op.repeated(ops.cast(result, op.types[0].dtype), shape)

    return spelling


def _maximum(a: Value, b: Value) -> Value:
    """With zero it is a ReLU, which fuses into the layer before it."""
    for x, bound in ((a, b), (b, a)):
        if x.dtype == F32 and bound.scalar() == 0 and bound.rank <= x.rank:
            return k.relu(x)
    return ops.maximum(a, b)


def _shift_right_logical(x: Value, amount: Value) -> Value:
    """An arithmetic shift, less the copies of the sign bit."""
    shifted, bits = integers.shift_right(x, amount), 8 * x.dtype.itemsize
    if x.dtype == U8:
        return shifted
    copies = integers.shift_left(ops.cast(-ops.cast(x < 0, I32), x.dtype), bits - amount)
    return ops.where((amount < 0) | (amount >= bits), 0, shifted - copies)


def _count_bits(x: Value) -> Value:
    places = ops.arange(8 * x.dtype.itemsize, x.dtype)
    return ops.reduce_sum(ops.cast(integers.shift_right(ops.unsqueeze(x, -1), places), I64) % 2, -1)


def _count_leading_zeros(x: Value) -> Value:
    places = ops.arange(8 * x.dtype.itemsize, x.dtype)
    return ops.reduce_sum(ops.cast(ops.equal(integers.shift_right(ops.unsqueeze(x, -1), places), 0), I32), -1)


SPELLINGS.update({name: _elementwise(PRIMITIVES[primitive]) for name, primitive in _PRIMITIVE_NAMES.items()})
SPELLINGS.update(
    convert=lambda op: op.operands[0],  # the reader casts every result
    maximum=_elementwise(_maximum),
    select=_elementwise(ops.where),
    round_nearest_even=_elementwise(ops.round_even),
    round_nearest_afz=_elementwise(elementwise.round_away_from_zero),
    shift_right_logical=_elementwise(_shift_right_logical),
    popcnt=_elementwise(_count_bits),
    count_leading_zeros=_elementwise(_count_leading_zeros),
)


@spells("compare")
def compare(op: Op) -> Value | Sequence[Value]:
    return _elementwise(PRIMITIVES[op.word("comparison_direction").lower()])(op)


@spells("bitcast_convert")
def bitcast(op: Op) -> Value:
    declared = {shape_and_dtype(value.type)[1] for value in (op.view.operands[0], op.view.result)}
    if not declared <= {"float32", "int32", "int64"}:
        raise Unsupported("TFLite reinterprets the bits of float32, int32 and int64 alone. Convert the values first.")
    return integers.bitcast(op.operands[0], op.types[0].dtype)


@spells("@chlo.top_k", "@mhlo.topk")
def top_k(op: Op) -> Sequence[Value]:
    return ordering.top_k(op.operands[0], op.types[0].shape[-1], largest=True)


@spells("dot", "dot_general")
def dot(op: Op) -> Value:
    a, b = (ops.cast(x, op.types[0].dtype) for x in op.operands)
    if (given := op.get("dot_dimension_numbers")) is None:
        return a @ b
    numbers = stablehlo.DotDimensionNumbers(given)
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    free = [n for side, x in enumerate((a, b)) for i, n in enumerate(x.shape) if i not in (*summed[side], *batch[side])]
    out = TensorType((*(a.shape[axis] for axis in batch[0]), *free), a.dtype)
    return elementwise.dot_general(a, b, dimension_numbers=(summed, batch), out=out)


@spells("convolution", "dynamic_conv")
def convolution(op: Op) -> Value:
    (x, weight), numbers = op.operands[:2], stablehlo.ConvDimensionNumbers(op.get("dimension_numbers"))
    ones, taps = (1,) * (x.rank - 2), numbers.kernel_spatial_dimensions
    padding = (
        np.array(op.sizes(2), object) if op.operands[2:] else np.array(op.get("padding", [(0, 0)] * len(ones)), object)
    )
    reversed_axes = [axis for axis, flag in zip(taps, op.get("window_reversal", ()), strict=False) if flag]
    result: Value = PRIMITIVES["conv_general_dilated"](
        ops.cast(x, op.types[0].dtype),
        ops.flip(ops.cast(weight, op.types[0].dtype), reversed_axes),
        window_strides=op.get("window_strides", ones),
        padding=padding.reshape(-1, 2).tolist(),
        lhs_dilation=op.get("lhs_dilation", ones),
        rhs_dilation=op.get("rhs_dilation", ones),
        dimension_numbers=SimpleNamespace(
            lhs_spec=(
                numbers.input_batch_dimension,
                numbers.input_feature_dimension,
                *numbers.input_spatial_dimensions,
            ),
            rhs_spec=(numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension, *taps),
            out_spec=(
                numbers.output_batch_dimension,
                numbers.output_feature_dimension,
                *numbers.output_spatial_dimensions,
            ),
        ),
        feature_group_count=op.get("feature_group_count"),
        batch_group_count=op.get("batch_group_count"),
    )
    return result


@spells("batch_norm_inference")
def batch_norm(op: Op) -> Value:
    x, *vectors = op.operands
    scale, offset, mean, variance = (ops.along(vector, op.get("feature_index"), x.rank) for vector in vectors)
    return (x - mean) * (scale / ops.sqrt(variance + op.get("epsilon"))) + offset


def _matrices(x: Value, transposed: bool) -> Value:
    """With one batch axis."""
    stacked = ops.reshape(x, (dims.product(x.shape[:-2]), *x.shape[-2:]))
    return matrices.transposed(stacked) if transposed else stacked


@spells("cholesky")
def cholesky(op: Op) -> Value:
    (a,), upper = op.operands, not op.get("lower")
    return ops.reshape(_matrices(matrices.cholesky(_matrices(a, upper)), upper), a.shape)


@spells("triangular_solve")
def triangular_solve(op: Op) -> Value:
    (a, b), on_the_right = op.operands, not op.get("left_side")
    flipped = (op.word("transpose_a") != "NO_TRANSPOSE") != on_the_right
    form = {"upper": op.get("lower") == flipped, "unit": op.get("unit_diagonal")}
    solved = matrices.solve_triangular(_matrices(a, flipped), _matrices(b, on_the_right), **form)
    return ops.reshape(_matrices(solved, on_the_right), b.shape)
