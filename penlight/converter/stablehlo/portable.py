"""The portable reading: plain StableHLO, in which each kernel calls its JAX reference.

With fixed shapes the call is a `stablehlo.composite "tfl.<op>"`. With dynamic ones it is a `func.call`, since
XlaCallModule rejects a composite whose shapes it has refined. Either way the function's tag names the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dtypes import BOOL, I32
from penlight.converter.ir.graph import Graph, Node, TensorType, Value
from penlight.converter.stablehlo.emitter import Emitter, attribute, literal, tensor_type
from penlight.converter.stablehlo.modules import main_of, new_context
from penlight.converter.stablehlo.references import Reference, trace_reference
from penlight.converter.stablehlo.tags import SHAPES, Tag, annotate, location_of, set_tag


def _as_type(value: ir.Value, wanted: ir.Type) -> ir.Value:
    """Bridges two views of which sizes are fixed."""
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _tag(node: Node) -> Tag:
    return Tag(node.kernel.name, len(node.operands), node.attrs)


class _PortableEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.functions: dict[Any, tuple[str, ir.FunctionType]] = {}

    def constant(self, value: Value) -> ir.Value:
        assert value.constant is not None
        return literal(value.constant.load())

    def locate(self, node: Node) -> ir.Location:
        return location_of(node.source, node.kernel.name)

    def node(self, node: Node) -> Sequence[ir.Value]:
        results = super().node(node)
        if node.kernel in (k.sizes, k.bind_size):  # they have no op of their own to hold the tag
            results = [stablehlo.convert(results[0].type, results[0])]
        if node.kernel in (k.sizes, k.bind_size, k.branch, k.loop):
            set_tag(results[0].owner, _tag(node))
        return results

    def kernel(self, node: Node) -> Sequence[ir.Value]:
        operands = [self.read(operand) for operand in node.operands]
        dynamic = bool(dims.symbols((*(v.shape for v in (*node.operands, *node.results)), *node.attrs.values())))
        if dynamic and node.kernel is k.reshape:  # JAX would want a proof that the sizes match
            reshaped = self._reshape(operands[0], node.result)
            set_tag(reshaped.owner, _tag(node))
            return [reshaped]
        call = (node.kernel, tuple(operand.type for operand in node.operands), tuple(node.attrs.items()))
        reference = trace_reference(*call)
        if call not in self.functions:
            self.functions[call] = self._import(reference, f"tfl.{node.kernel.name}.{len(self.functions)}", _tag(node))
        name, signature = self.functions[call]
        operands += [self._witness(size) for size in reference.extra_sizes]
        operands = [_as_type(*pair) for pair in zip(operands, signature.inputs, strict=True)]
        if dynamic:
            results = func.CallOp(signature.results, name, operands).results
        else:
            attrs = ir.DictAttr.get({key: attribute(value) for key, value in node.attrs.items()})
            results = stablehlo.CompositeOp(
                signature.results, operands, f"tfl.{node.kernel.name}", name, composite_attributes=attrs
            ).results
        if node.defined_sizes:
            rows = self._first_rows(results[0], results[1], node.result)
            set_tag(rows.owner, Tag(None, 1))
            return [rows]
        return [_as_type(result, tensor_type(value)) for result, value in zip(results, node.results, strict=True)]

    def call_composite(self, node: Node, function: func.FuncOp, operands: Sequence[ir.Value]) -> Sequence[ir.Value]:
        set_tag(function, _tag(node))
        if all(dims.is_static(value.shape) for value in (*node.operands, *node.results)):
            return super().call_composite(node, function, operands)
        return func.CallOp(function, operands).results

    def _reshape(self, x: ir.Value, result: Value) -> ir.Value:
        if dims.is_static(result.shape):
            return stablehlo.reshape(tensor_type(result), x)
        return stablehlo.dynamic_reshape(tensor_type(result), x, self.sizes(result.shape))

    def _first_rows(self, padded: ir.Value, count: ir.Value, result: Value) -> ir.Value:
        limits = self.pack([count, *(self.sizes([dim], ()) for dim in result.shape[1:])], (result.rank,))
        zeros, ones = (self.sizes([n] * result.rank) for n in (0, 1))
        return stablehlo.real_dynamic_slice(tensor_type(result), padded, zeros, limits, ones)

    def _witness(self, size: dims.Dim) -> ir.Value:
        """A tensor whose only job is to have this length: JAX functions read sizes from shapes alone."""
        kind = tensor_type(TensorType((size,), BOOL))
        return self.once(
            ("witness", size),
            lambda: stablehlo.dynamic_broadcast_in_dim(kind, literal(np.array(False)), self.sizes([size]), []),
        )

    def _import(self, reference: Reference, name: str, tag: Tag) -> tuple[str, ir.FunctionType]:
        module = ir.Module.parse(reference.bytecode)
        functions = list(module.body.operations)
        for function in functions:
            old = function.name.value
            new = name if old == "main" else f"{name}.{old}"
            for user in functions:
                ir.SymbolTable.replace_all_symbol_uses(old, new, user)
            ir.SymbolTable.set_symbol_name(function, new)
            ir.SymbolTable.set_visibility(function, "private")
        for function in functions:
            self.module.body.append(function)
        entry = next(function for function in functions if function.name.value == name)
        set_tag(entry, tag)
        return name, entry.type

    def axis_size(self, tensor: ir.Value, axis: int) -> ir.Value:
        return stablehlo.get_dimension_size(tensor, axis)

    def arithmetic(self, operator: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if operator in ("//", "%"):  # StableHLO rounds towards zero, formulas round down
            rest = stablehlo.remainder(stablehlo.add(stablehlo.remainder(a, b), b), b)
            return rest if operator == "%" else stablehlo.divide(stablehlo.subtract(a, rest), b)
        operations = {"+": stablehlo.add, "*": stablehlo.multiply, "max": stablehlo.maximum, "min": stablehlo.minimum}
        return operations[operator](a, b)

    def pack(self, sizes: Sequence[ir.Value], shape: tuple[int, ...]) -> ir.Value:
        vector = stablehlo.concatenate([stablehlo.reshape(tensor_type(TensorType((1,), I32)), n) for n in sizes], 0)
        return vector if len(shape) == 1 else stablehlo.reshape(tensor_type(TensorType(shape, I32)), vector)


def emit_portable(graph: Graph, arguments: Sequence[Value]) -> ir.Module:
    """`arguments` are the graph's inputs and the constants that are to be parameters, in the order of `main`."""
    module = _PortableEmitter().emit(graph, arguments, new_context())
    if any(not dims.is_static(value.shape) for value in (*arguments, *graph.reads())):
        # XlaCallModule refines shapes only if this is set.
        module.operation.attributes["jax.uses_shape_polymorphism"] = ir.BoolAttr.get(True, module.context)
        with module.context:
            annotate(main_of(module), SHAPES, [[*map(dims.to_formula, value.shape)] for value in arguments])
    return module
