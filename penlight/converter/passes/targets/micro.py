"""Leaves only kernels that TFLite Micro has, in the types and ranks that it has them for."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import builder, dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, F32, I32, I64
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.kernels.composite import composite
from penlight.converter.passes.ranks import lower_rank
from penlight.converter.passes.rewrite import Rebuilder, Replacement, Rules, settle
from penlight.converter.passes.targets import Fitting, delegates
from penlight.errors import Problem, Source, Unsupported, UnsupportedOpsError
from penlight.targets.micro import limits

_EXACT_IN_FLOAT = 1 << 24
_MOST_RANKED = 16
_EXACT_ON_WHOLE_FLOATS = (k.arg_max, k.arg_min, k.floor_div, k.floor_mod, k.reduce_sum, k.cumsum)

OTHER_SPELLINGS = rule = Rules()


@rule(k.gelu)
def _gelu(x: Value, *, approximate: bool) -> Value:
    if approximate:
        return x * 0.5 * (k.tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)
    # Half of erfc(|x| / sqrt(2)), by formula 7.1.26 of Abramowitz and Stegun. Its error is below 1e-7.
    size = abs(x)
    t = 1 / (size * (0.3275911 * math.sqrt(0.5)) + 1)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    return k.relu(x) - size * series * k.exp(x * x * -0.5) * 0.5


@rule(k.relu_n1_to_1)
def _clip(x: Value) -> Value:
    return k.add(x, ops.constant(0.0), activation="RELU_N1_TO_1")


@rule(k.sign)
def _sign(x: Value) -> Value:
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@rule(k.neg)
def _negative(x: Value) -> Value:
    return k.sub(ops.constant(0, x.dtype), x)


@rule(k.absolute)
def _absolute(x: Value) -> Value:
    return ops.maximum(x, _negative(x))


@rule(k.power)
def _power(x: Value, exponent: Value) -> Value | None:
    if (number := exponent.scalar()) is not None and number == int(number) and 0 < abs(number) <= 16:
        product = math.prod([x] * (abs(int(number)) - 1), start=x)  # type: ignore[call-overload]
        return ops.reshape(product if number > 0 else 1 / product, dims.broadcast(x.shape, exponent.shape))
    positive = x.constant is not None and bool((x.constant.load() > 0).all())
    fractional = exponent.constant is not None and bool((exponent.constant.load() % 1).all())
    return k.exp(k.log(x) * exponent) if positive or fractional else None


rule(k.reduce_any, k.reduce_all)(delegates.logical_reduction_in_floats)


@rule(k.select)
def _select_integers(mask: Value, a: Value, b: Value) -> Value | None:
    return b + ops.cast(mask, I32) * (a - b) if a.dtype == I32 else None


@rule(k.concatenate)
def _concatenate_in_steps(*parts: Value, axis: int) -> Value | None:
    most = limits.MOST_CONCATENATED
    groups = [k.concatenate(*parts[start : start + most], axis=axis) for start in range(0, len(parts), most)]
    return k.concatenate(*groups, axis=axis) if len(parts) > most else None


@rule(k.top_k)
def _largest_one_by_one(x: Value, *, count: Dim) -> list[Value] | None:
    if x.dtype != F32 or count > _MOST_RANKED:
        return None
    axis, picks, places = x.rank - 1, [], ops.arange(x.shape[-1])
    left = ops.maximum(x, float(np.finfo(F32).min))  # so that what is taken ranks below all that is not
    for _ in range(count):
        place = ops.unsqueeze(k.arg_max(left, axis=axis), axis)
        taken = ops.equal(places, place)
        picks.append((k.reduce_max(ops.where(taken, x, -math.inf), axes=(axis,)), place))
        left = ops.where(taken, -math.inf, left)
    return [ops.concatenate(column, axis) for column in zip(*picks, strict=True)]


def _largest(value: Value) -> float:
    """A bound on the magnitude of an integer tensor."""
    node = value.node
    if value.constant is not None:
        return float(np.abs(value.constant.load().astype(np.float64)).max(initial=0))
    if value.dtype.itemsize < 4:
        return 1 if value.dtype == BOOL else 1 << (8 * value.dtype.itemsize)
    if node is None or node.regions:
        return math.inf
    if node.kernel in (k.arg_max, k.arg_min):
        return float(node.operands[0].size)
    if node.kernel.moves_data or node.kernel in (k.cast, k.maximum, k.minimum, k.floor_div, k.floor_mod):
        return max(map(_largest, dict.fromkeys(node.operands[node.kernel.data])))
    if node.kernel in (k.reduce_sum, k.cumsum):
        return _largest(node.operands[0]) * float(node.operands[0].size)
    if node.kernel in (k.add, k.sub, k.mul) and node.operands[1].constant is not None:
        return (math.prod if node.kernel is k.mul else sum)(map(_largest, node.operands))
    return math.inf


def _in_floats(node: Node, operands: list[Value]) -> Replacement:
    """Moves or counts small integers as floats, which is exact."""
    kernel, data = node.kernel, operands[node.kernel.data]
    growth = data[0].size if kernel in (k.reduce_sum, k.cumsum) else 1
    exact = kernel.moves_data or kernel in _EXACT_ON_WHOLE_FLOATS
    if not exact or data[0].dtype in (F32, I64) or max(map(_largest, data)) * growth > _EXACT_IN_FLOAT:
        return None
    operands[kernel.data] = [ops.cast(operand, F32) for operand in data]
    return [ops.cast(new, old.dtype) for new, old in zip(kernel.emit(operands, node.attrs), node.results, strict=True)]


def _replacement(node: Node, operands: list[Value]) -> Replacement:
    """None if Micro runs the node as it is."""
    kernel = node.kernel
    if node.regions or kernel is k.fake_quant:
        return None
    if kernel is k.fully_connected and not 2 <= operands[0].rank <= 4:  # as CMSIS-NN needs
        rows = ops.reshape(operands[0], (-1, operands[0].shape[-1]))
        return ops.reshape(kernel(rows, *operands[1:], **node.attrs), node.result.shape)
    name = kernel.builtin(operands, node.attrs).name.upper()
    typed = [*operands[kernel.data][:1], *(node.results if kernel is k.cast else ())]
    missing = [value.dtype for value in typed if name in limits.TYPES and not limits.takes(name, value.dtype.name)]
    too_many = kernel is k.concatenate and len(operands) > limits.MOST_CONCATENATED
    if name in limits.TYPES and not missing and not too_many:
        too_high = name in limits.CMSIS_RANKS and node.result.rank > limits.CMSIS_RANKS[name]
        return lower_rank(node, operands, limits.CMSIS_RANKS[name]) if too_high else None
    if I64 in missing:
        raise Unsupported(f"TFLite Micro's {name} does not take int64. Make these tensors and buffers int32.")
    if (other := OTHER_SPELLINGS.apply(kernel, operands, node.attrs)) is not None:
        return other
    if not missing:
        raise Unsupported(f"TFLite Micro has no {name}. Write this step with other ops, or do it in the app.")
    if (other := _in_floats(node, operands)) is not None:
        return other
    raise Unsupported(f"TFLite Micro's {name} does not take {missing[0]}. Compute this step in float32.")


class _Inliner(Rebuilder):
    """Micro has no delegate that could take a composite."""

    def visit(self, node: Node) -> None:
        if node.kernel is not composite:
            super().visit(node)
            return
        (region,) = node.regions
        self.mapped.update(zip(region.inputs, map(self.read, node.operands), strict=True))
        for inner in region.nodes:
            builder.current().source = inner.source
            self.visit(inner)
        self.define(node, [self.read(value) for value in region.outputs])


def _refuse_dynamic_sizes(graph: Graph) -> None:
    found = [node for node in graph.walk() if node.defined_sizes]
    problems = [Problem(n.source, "Its size depends on the data, and TFLite Micro needs fixed shapes.") for n in found]
    if not all(dims.is_static(value.shape) for value in graph.inputs):
        sized = (node.source for node in graph.walk() if dims.symbols([value.shape for value in node.operands]))
        problems.append(Problem(next(sized, Source()), "TFLite Micro needs fixed shapes. Leave out dynamic_shapes."))
    if problems:
        raise UnsupportedOpsError(problems)


def fit_micro(graph: Graph, coprocessor_has: Callable[[Node], bool] = lambda node: False) -> Graph:
    _refuse_dynamic_sizes(graph)
    return settle(
        _Inliner().run(graph), lambda node, operands: None if coprocessor_has(node) else _replacement(node, operands)
    )


FITTING = Fitting(last=[("fit micro", fit_micro)])
