"""A GPU stores the last axis in fours. An op that is undefined at 0 leaves NaN in the padding, which a sum picks up."""

from __future__ import annotations

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.passes.rewrite import Rebuilder

_LANES = 4
_UNDEFINED = (k.log, k.sqrt, k.rsqrt, k.power, k.exp)
_DIVISIONS = (k.div, k.floor_mod)
_MIXERS = (k.conv_2d, k.transpose_conv, k.fully_connected, k.batch_matmul, k.softmax, k.arg_max, *k.REDUCTIONS)


def _channels(x: Value) -> object:
    return x.shape[-1] if x.rank > 1 else 1


def _spoils(node: Node) -> bool:
    if node.kernel in _DIVISIONS:
        divisor = node.operands[1]
        return divisor.scalar() is None and _channels(divisor) == _channels(node.result)
    return node.kernel in _UNDEFINED


class _Cleaner(Rebuilder):
    def __init__(self) -> None:
        super().__init__()
        self.spoiled: set[Value] = set()

    def _cleaned(self, x: Value) -> Value:
        """With zeros in the padding: they are made part of the tensor, and then left behind by a slice."""
        wide = ops.with_rank(x, 4)
        padded = ops.pad_axis(wide, 3, 0, -wide.shape[3] % _LANES)
        return ops.reshape(ops.narrow(padded, 3, 0, wide.shape[3]), x.shape)

    def visit(self, node: Node) -> None:
        operands = [self.read(operand) for operand in node.operands]
        spoiled = [operand for operand in node.operands if operand in self.spoiled]
        if node.kernel in _MIXERS and node.operands[0].rank - 1 in node.attrs.get("axes", range(8)):
            operands = [
                self._cleaned(new) if old in spoiled else new for old, new in zip(node.operands, operands, strict=True)
            ]
        else:
            for result in node.results:
                padded = result.dtype == F32 and type(channels := _channels(result)) is int and channels % _LANES
                if padded and (_spoils(node) or _channels(result) in map(_channels, spoiled)):
                    self.spoiled.add(result)
        self.define(node, self.copy(node, operands))


def clean_padding(graph: Graph) -> Graph:
    return _Cleaner().run(graph)
