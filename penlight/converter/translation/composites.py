"""Named composites: marking a submodule, finding its ops in the traced graph, and lowering them as one."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from penlight.converter.calls import Call
from penlight.converter.ir import builder, dims
from penlight.converter.ir.graph import Value
from penlight.converter.kernels.composite import composite
from penlight.converter.registry import lowers
from penlight.converter.translation import bodies
from penlight.errors import Unsupported, UsageError

Module = TypeVar("Module", bound=nn.Module)

_NAME = re.compile(r"[A-Za-z]\w*(\.[A-Za-z_]\w*)+", re.ASCII)
_RESERVED = ("tfl.", "aten.", "quant.", "stablehlo.")
"""The converter turns composites of these namespaces into builtins, and crashes on some that it cannot."""


@torch.library.custom_op("penlight::mark_composite", mutates_args=())
def _marker(
    results: list[torch.Tensor], operands: list[torch.Tensor], name: str, attributes: str
) -> list[torch.Tensor]:
    return [result.clone() for result in results]


_marker.register_fake(lambda results, *_: [result.clone() for result in results])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Hooks:
    """They act only while the model is exported. A class, so that a marked model can be copied and pickled."""

    def __init__(self, name: str, attributes: str) -> None:
        self.name, self.attributes = name, attributes
        self.arguments: list[torch.Tensor] = []

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_exporting():
            # Copies, which still lead to the arguments if the module goes on to overwrite those.
            self.arguments = [tensor.clone() for tensor in _tensors((args, kwargs))]

    def after(self, module: nn.Module, args: Any, result: Any) -> Any:
        arguments, self.arguments = self.arguments, []
        if not torch.compiler.is_exporting() or not _tensors(result):
            return None
        weights = [tensor.clone() for tensor in (*module.parameters(), *module.buffers())]
        marked = iter(_marker(_tensors(result), [*arguments, *weights], self.name, self.attributes))
        return pytree.tree_map_only(torch.Tensor, lambda _: next(marked), result)


def _attribute(key: Any, value: Any) -> Any:
    def is_number(item: Any) -> bool:
        return (type(item) is int and abs(item) < 2**63) or (type(item) is float and math.isfinite(item))

    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(key, str) and key:
        if is_number(value) or type(value) in (bool, str):
            return value
        if isinstance(value, list | tuple) and value and all(map(is_number, value)):
            return tuple(value)
    raise UsageError(
        f"The attribute {key!r} is {value!r}. Attributes have names, and are finite numbers, bools, strings, "
        "or lists of numbers that are not empty."
    )


def mark_composite(module: Module, name: str, attributes: Mapping[str, Any] | None = None) -> Module:
    """Makes each call of `module` one STABLEHLO_COMPOSITE op in converted files. Returns the module itself.

    The op's operands are the call's tensors, then the module's parameters and then its buffers.
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"mark_composite takes an nn.Module, but got a {type(module).__name__}.")
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(_RESERVED):
        raise UsageError(f"A composite's name needs a namespace of your own, as in 'acme.rms_norm', but is {name!r}.")
    if not isinstance(attributes, Mapping | None):
        raise UsageError(f"A composite's attributes must be a dict, but are {attributes!r}.")
    spelled = repr(sorted((key, _attribute(key, value)) for key, value in (attributes or {}).items()))
    if hooks := vars(module).get("_penlight_composite"):
        hooks.name, hooks.attributes = name, spelled
        return module
    hooks = vars(module)["_penlight_composite"] = _Hooks(name, spelled)
    module.register_forward_pre_hook(hooks.before, with_kwargs=True)
    module.register_forward_hook(hooks.after, always_call=True)
    return module


def call_composite(body: fx.GraphModule, operands: Sequence[Any], name: str, attributes: str) -> Any:
    return body(*operands)


# This is how the registry knows a higher-order op.
vars(call_composite).update(namespace="higher_order", name=lambda: "penlight_composite")


@lowers(call_composite)
def _lower(body: fx.GraphModule, operands: Sequence[Any], name: str, attributes: str, *, call: Call) -> list[Value]:
    tensors = [operand for operand in operands if isinstance(operand, Value)]

    def decomposition(*inputs: Value) -> list[Value]:
        supply = iter(inputs)
        return call.run(body, [next(supply) if isinstance(operand, Value) else operand for operand in operands])

    region = builder.trace(decomposition, [tensor.type for tensor in tensors], nested=True)
    if dims.symbols([value.shape for value in region.outputs]) - dims.symbols([value.shape for value in tensors]):
        raise Unsupported(f"The size of {name}'s result depends on data. Mark a smaller part of the model.")
    return list(composite(*tensors, regions=[region], name=name, attributes=ast.literal_eval(attributes)))


def _is_marker(node: fx.Node) -> bool:
    return node.target is torch.ops.penlight.mark_composite.default


def _outline(module: fx.GraphModule, marker: fx.Node, label: str) -> None:
    """Replaces a marker by a call of a submodule that has all that lies between its operands and its results."""
    results: Any = marker.args[0]
    copies: Any = marker.args[1]
    operands = [copy.args[0] if copy.target is torch.ops.aten.clone.default else copy for copy in copies]
    inside: set[fx.Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if node in inside or node in operands:
            continue
        if node.op == "placeholder" or isinstance(node.meta.get("val"), torch.SymInt):
            operands.append(node)
        else:
            inside.add(node)
            pending += node.all_input_nodes
    body, mapped = fx.Graph(), dict[fx.Node, fx.Node]()
    for index, operand in enumerate(operands):
        placeholder = body.placeholder(f"operand_{index}")
        placeholder.meta.update(operand.meta)
        mapped.setdefault(operand, placeholder)
    for node in sorted(inside):
        mapped[node] = body.node_copy(node, mapped.__getitem__)
    body.output([mapped[result] for result in results])
    module.add_module(label, bodies.with_graph(module, body))
    with module.graph.inserting_before(marker):
        marker.target, marker.args = call_composite, (module.graph.get_attr(label), operands, *marker.args[2:])
    for node in sorted({*inside, *copies} - {*operands}, reverse=True):
        if not node.users:
            module.graph.erase_node(node)


def outline_composites(body: Any) -> Any:
    """The body itself if it has no marker, and else a copy in which each composite is one op."""
    if not any(_is_marker(node) for _, graph in bodies.graphs_in(body) for node in graph.nodes):
        return body
    graph = fx.Graph()
    graph.output(graph.graph_copy(body.graph, {}))
    outlined = bodies.with_graph(body, graph)
    for name, inner in bodies.attributes(body, graph).items():
        if isinstance(inner, fx.GraphModule):
            outlined.add_submodule(name, outline_composites(inner))
    for index, marker in enumerate(list(filter(_is_marker, graph.nodes))):
        _outline(outlined, marker, f"composite_{index}")
    outlined.recompile()
    return outlined
