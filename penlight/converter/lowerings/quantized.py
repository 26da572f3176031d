"""The quantize and dequantize ops that torchao's `convert_pt2e` leaves in a graph.

A pair on an activation becomes one `fake_quant` op. A weight is dequantized, so that it can be folded and re-laid
like any other, and its name says that it lies on a grid.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import builder
from penlight.converter.ir.constants import Constant, digest
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value
from penlight.converter.kernels.quantized import fake_quant
from penlight.converter.ops import Operand
from penlight.converter.registry import lowers
from penlight.flatbuffer.splice import ON_GRID


def _op(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}.{overload}" for overload in overloads or ("default",)]


def rounding_allowance(body: torch.fx.GraphModule) -> tuple[float, float]:
    """The rtol and atol of a quantization step for each layer, since any of them may round the other way."""
    depths: dict[torch.fx.Node, int] = {}
    for node in body.graph.nodes:
        before = max((depths[x] for x in node.all_input_nodes), default=0)
        depths[node] = before + str(node.target).startswith("quantized_decomposed.quantize_per_tensor")
    share = amount = 0.0
    for node in body.graph.output_node().all_input_nodes:
        if str(node.target) in _op("dequantize_per_tensor") and isinstance(step := node.args[1], float):
            amount = max(amount, depths[node] * step)
        else:
            # A result in float has no step of its own, and the ops after the last rounding may amplify that.
            share = max(share, min(depths[node] / 32, 0.25))
    return share, amount


def _number(x: Any) -> Any:
    return x.scalar() if isinstance(x, Value) else x


def _floats(*operands: Operand) -> list[Value]:
    return [ops.as_value(x, F32) for x in operands]


def _is_measured_from(scale: Value, x: Value, depth: int = 8) -> bool:
    if scale.node is None or not depth:
        return False
    reduces = scale.node.kernel is k.reduce_max and scale.node.operands[0] is x
    return reduces or any(_is_measured_from(operand, x, depth - 1) for operand in scale.node.operands)


def _marked(x: Value, scale: Any, zero_point: Any, low: int, high: int) -> Value | None:
    """`x` on its grid, if that is one of TFLite's."""
    step, zero = _number(scale), _number(zero_point)
    if step is None or zero is None:
        covering = isinstance(scale, Value) and _is_measured_from(scale, x) and 254 <= high - low <= 255
        return fake_quant(x, scale=0.0, zero_point=0, bits=8) if covering else None
    bits, shift = 8 if high - low <= 255 else 16, 128 if 127 < high <= 255 else 0
    if (bits == 16 and zero) or low - shift < -(2 ** (bits - 1)) or high - shift >= 2 ** (bits - 1):
        return None
    if high - low < 2**bits - 2:
        x = ops.minimum(ops.maximum(x, (low - zero) * step), (high - zero) * step)
    return fake_quant(x, scale=float(np.float32(step)), zero_point=int(zero) - shift, bits=bits)


def _steps(x: Value, scale: Operand, zero_point: Operand, low: Operand, high: Operand) -> Value:
    scale, zero_point, low, high = _floats(scale, zero_point, low, high)
    return k.minimum(k.maximum(k.add(k.round_even(k.mul(x, 1 / scale)), zero_point), low), high)


@lowers(*_op("quantize_per_tensor", "default", "tensor", "tensor2"))
def quantize_per_tensor(x: Value, scale: Any, zero_point: Any, low: Any, high: Any, _: Any) -> Value:
    """If a dequantize follows, it finds the fake_quant and the rest is dropped."""
    known = x.constant is None and None not in (_number(low), _number(high))
    marked = _marked(x, scale, zero_point, _number(low), _number(high)) if known else None
    return _steps(x if marked is None else marked, scale, zero_point, low, high)


def _fake_quant_behind(integers: Value, scale: Any, zero_point: Any) -> Value | None:
    """The fake_quant that `quantize_per_tensor` made these integers from, if it did so with this scale."""
    value, operands = integers, {}
    for kernel in (k.cast, k.minimum, k.maximum, k.add, k.round_even, k.mul):
        if (node := value.made_by(kernel)) is None:
            return None
        value, operands[kernel] = node.operands[0], node.operands[-1]
    step, zero = _floats(scale, zero_point)
    same = operands[k.add] is zero and operands[k.mul] is 1 / step
    return value if same and value.made_by(fake_quant) else None


def _dequantized(integers: Value, scale: Operand, zero_point: Operand) -> Value:
    whole, scale, zero_point = _floats(integers, scale, zero_point)
    result = (whole - zero_point) * scale
    if result.constant is None or integers.dtype.itemsize > 1:
        return result
    weight = Constant(digest(ON_GRID, result.constant.key), result.shape, F32, lambda x: x, [result.constant])
    weight.name = f"{weight.name or 'constant'}{ON_GRID}"
    return builder.current().constant(weight)


@lowers(*_op("dequantize_per_tensor", "default", "tensor", "tensor2"))
def dequantize_per_tensor(x: Value, scale: Any, zero_point: Any, *_: Any, out_dtype: Any) -> Value:
    marked = _fake_quant_behind(x, scale, zero_point)
    return _dequantized(x, scale, zero_point) if marked is None else marked


@lowers(*_op("quantize_per_channel"))
def quantize_per_channel(x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, _: Any) -> Value:
    return _steps(x, ops.along(scales, axis % x.rank, x.rank), ops.along(zeros, axis % x.rank, x.rank), low, high)


@lowers(*_op("dequantize_per_channel"))
def dequantize_per_channel(x: Value, scales: Value, zeros: Value | None, axis: int, *_: Any, out_dtype: Any) -> Value:
    axis %= x.rank
    return _dequantized(x, ops.along(scales, axis, x.rank), 0 if zeros is None else ops.along(zeros, axis, x.rank))


@lowers(*_op("choose_qparams", "tensor"))
def choose_qparams(x: Value, low: int, high: int, least_scale: float, _: torch.dtype) -> tuple[Value, Value]:
    least, most = ops.minimum(ops.reduce_min(x, range(x.rank)), 0), ops.maximum(ops.reduce_max(x, range(x.rank)), 0)
    scale = ops.maximum((most - least) / (high - low), least_scale)
    zero_point = ops.minimum(ops.maximum(low - k.round_even(least / scale), low), high)
    return ops.reshape(scale, [1]), ops.reshape(zero_point, [1])
