"""Spellings whose steps stay within float16 wherever their inputs and answers do. In float32 they mean the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir import builder
from penlight.converter.ir.constants import Constant, digest
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.passes.rewrite import Rebuilder

_LARGEST, _SMALLEST = 65504.0, 2.0**-14
"""Of float16. A GPU may take anything smaller for zero."""
_LEAST_SCALE = 2.0**-7
_MASK = -(2.0**15)
_MOVES = (k.reshape, k.transpose, k.broadcast_to)
_CARRY_MASKS = (*_MOVES, k.add, k.sub, k.mul, k.select, k.minimum, k.maximum, k.strided_slice, k.concatenate, k.pad)


def _plain(node: Node | None) -> Node | None:
    return node if node and node.attrs.get("activation", "NONE") == "NONE" else None


def _with_number(x: Value, *kernels: k.Kernel) -> tuple[Value, float] | None:
    """The two operands, if `x` comes from one of these kernels, a tensor and a number."""
    if node := _plain(x.made_by(*kernels)):
        for tensor, number in (node.operands, node.operands[::-1]):
            if number.scalar() is not None and tensor.shape == x.shape and x.dtype == F32:
                return tensor, number.scalar()
    return None


def _is_zero(x: Value) -> Value:
    return ops.cast(ops.equal(x, 0.0), F32)


class _Scaled(NamedTuple):
    """unit * scale ** power, of which only the product may be too large or too small."""

    unit: Value
    scale: Value
    power: int
    may_vanish: bool = False
    """Whether an epsilon that keeps it from zero is lost in float16."""

    @property
    def divisor(self) -> Value:
        return self.unit + _is_zero(self.unit) if self.may_vanish else self.unit


class _ScaledNorms(Rebuilder):
    """A sum of squares is taken of values that were divided by their largest, and the scale is carried beside it."""

    def __init__(self) -> None:
        super().__init__()
        self.scaled: dict[Value, _Scaled] = {}

    def visit(self, node: Node) -> None:
        operands = [self.read(operand) for operand in node.operands]
        if not _plain(node) or node.regions or node.result.dtype != F32:
            self.define(node, self.copy(node, operands))
        elif (found := self._scaled(node, operands)) is None:
            used = self._used(node, operands)
            self.define(node, self.copy(node, operands) if used is None else used)
        else:
            self.scaled[node.result] = found
            whole = {1: lambda: found.unit * found.scale, -1: lambda: found.unit / found.scale}.get(found.power)
            self.define(node, whole() if whole else self.copy(node, operands))

    def _root(self, x: Value) -> Value | None:
        """The new value of which the old `x` is the square."""
        if not (node := _plain(x.made_by(k.square, k.mul, k.squared_difference))):
            return None
        if node.kernel is k.squared_difference:
            return self.read(node.operands[0]) - self.read(node.operands[1])
        return self.read(node.operands[0]) if len(set(node.operands)) == 1 else None

    def _scaled(self, node: Node, operands: Sequence[Value]) -> _Scaled | None:
        kernel, known = node.kernel, [self.scaled.get(operand) for operand in node.operands]
        if kernel in (k.reduce_mean, k.reduce_sum):
            if (root := self._root(node.operands[0])) is not None:
                scale = ops.maximum(k.reduce_max(abs(root), **node.attrs), _LEAST_SCALE)
                return _Scaled(kernel(k.square(root / scale), **node.attrs), scale, 2)
            if (part := known[0]) and part.power == 2:
                scale = k.reduce_max(part.scale, **node.attrs)
                return _Scaled(kernel(part.unit * k.square(part.scale / scale), **node.attrs), scale, 2)
        if len(found := [x for x in known if x]) != 1 or (x := found[0]).unit.shape != x.scale.shape:
            return None
        if kernel in _MOVES:
            return x._replace(unit=kernel(x.unit, **node.attrs), scale=kernel(x.scale, **node.attrs))
        if kernel in (k.sqrt, k.rsqrt) and x.power == 2:
            return (
                x._replace(unit=k.sqrt(x.unit), power=1)
                if kernel is k.sqrt
                else _Scaled(k.rsqrt(x.divisor), x.scale, -1)
            )
        pair = _with_number(node.result, k.add, k.maximum, k.mul)
        if pair and kernel is k.mul:
            return x._replace(unit=x.unit * pair[1])
        if pair and x.power > 0 and 0 <= pair[1] <= 1:
            ratio, least = _LEAST_SCALE / x.scale, pair[1] / _LEAST_SCALE**x.power
            epsilon = (k.square(ratio) if x.power == 2 else ratio) * least
            return x._replace(unit=kernel(x.unit, epsilon), may_vanish=0 < least < _SMALLEST)
        other = operands[known.index(None)] if kernel is k.mul else None
        return x._replace(unit=x.unit * other) if x.power == -1 and other is not None and other.constant else None

    def _used(self, node: Node, operands: Sequence[Value]) -> Value | None:
        known = [self.scaled.get(operand) for operand in node.operands]
        if node.kernel is k.div and (x := known[1]) and x.power == 1:
            return operands[0] / x.scale / x.divisor
        for x, other in zip(known, operands[::-1], strict=True) if node.kernel is k.mul else ():
            if x and x.power == -1:
                return other / x.scale * x.unit
        return None


def _tamed(constant: Constant) -> Constant:
    def clip(array: np.ndarray) -> np.ndarray:
        return np.clip(array, _MASK, -_MASK)

    return Constant(digest("tamed", {}, 0, [constant.key]), constant.shape, constant.dtype, clip, [constant])


class _Steps(Rebuilder):
    def __init__(self) -> None:
        super().__init__()
        self.tamed: dict[Value, Value | None] = {}

    def visit(self, node: Node) -> None:
        spell = getattr(self, f"_{node.kernel.name}", None) if _plain(node) and node.result.dtype == F32 else None
        operands = [self.read(operand) for operand in node.operands]
        found = spell(*node.operands) if spell else None
        self.define(node, self.copy(node, operands) if found is None else found)

    def _tame(self, x: Value) -> Value | None:
        """`x` with mask values that float16 holds, or None if no mask goes into it."""
        if x.dtype != F32:
            return None
        if x not in self.tamed:
            node, self.tamed[x] = _plain(x.made_by(*_CARRY_MASKS)), None
            if x.constant is not None and np.abs(x.constant.load()).max(initial=0) > _LARGEST:
                self.tamed[x] = builder.current().constant(_tamed(x.constant))
            elif x.constant is None and x.node is None:
                self.tamed[x] = self.read(x)  # an input may be a mask
            elif node and any(self._tame(operand) is not None for operand in node.operands):
                operands = map(self._tame, node.operands)
                chosen = [
                    self.read(old) if new is None else new for old, new in zip(node.operands, operands, strict=True)
                ]
                self.tamed[x] = node.kernel(*chosen, **node.attrs)
        return self.tamed[x]

    def _softmax(self, x: Value) -> Value | None:
        """All that is masked gets one value, so a row with nothing to see is uniform, as it is in float32."""
        tame = self._tame(x) if x.made_by(k.add, k.sub, k.select, *_MOVES) else None
        return None if tame is None else k.softmax(ops.maximum(tame, _MASK / 2))

    def _mul(self, *operands: Value) -> Value | None:
        """In float16 a huge factor is infinite, and 0 times that is NaN."""
        for x, factor in (operands, operands[::-1]):
            if abs(factor.scalar() or 0) > _LARGEST and math.isfinite(factor.scalar()):
                return ops.where(ops.equal(self.read(x), 0.0), 0.0, self.read(x) * self.read(factor))
        return None

    def _vanishing(self, x: Value) -> float | None:
        pair = _with_number(x, k.add, k.maximum)
        return pair[1] if pair and 0 < pair[1] < _SMALLEST else None

    def _div(self, a: Value, b: Value) -> Value | None:
        if (pair := _with_number(b, k.add)) == (a, 2) and pair and (top := _plain(a.made_by(k.mul))):
            for power, other in (top.operands, top.operands[::-1]):  # Mish's tanh(log(1 + e)), as a ratio
                if (exp := power.made_by(k.exp)) and _with_number(other, k.add) == (power, 2):
                    return k.tanh(k.log(k.exp(ops.minimum(self.read(exp.operands[0]), 10.0)) + 1))
        return self.read(a) / (self.read(b) + _is_zero(self.read(b))) if self._vanishing(b) else None

    def _rsqrt(self, x: Value) -> Value | None:
        return k.rsqrt(self.read(x) + _is_zero(self.read(x))) if self._vanishing(x) else None

    def _log(self, x: Value) -> Value | None:
        if (pair := _with_number(x, k.add)) and pair[1] == 1 and (exp := pair[0].made_by(k.exp)):
            power = self.read(exp.operands[0])
            return k.relu(power) + k.log(k.exp(-abs(power)) + 1)
        if (epsilon := self._vanishing(x)) is None:
            return None
        lost = _is_zero(self.read(x))
        return k.log(self.read(x) + lost) + lost * math.log(epsilon)


def scale_norms(graph: Graph) -> Graph:
    return _ScaledNorms().run(graph)


def bound_steps(graph: Graph) -> Graph:
    return _Steps().run(graph)


PASSES = [("scale norms", scale_norms), ("keep within float16", bound_steps)]
