"""Removes in-place ops. Most write to a tensor that nothing else looks at, and need no second trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from penlight.converter import registry

aten = torch.ops.aten

_OPERATOR_NAMES = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}


def _is_idle_dropout(node: fx.Node) -> bool:
    """In eval mode it returns its operand itself, though its schema does not say so."""
    return node.target in (aten.dropout.default, aten.feature_dropout.default) and not all(node.args[1:])


def mutates(node: fx.Node) -> bool:
    schema = registry.schema_of(node.target)
    return schema is not None and schema.is_mutable and node.target is not aten.detach_.default


def written_by(node: fx.Node) -> list[fx.Node]:
    if not mutates(node):
        return []
    parameters = registry.schema_of(node.target).arguments
    given = {**{p.name: value for p, value in zip(parameters, node.args, strict=False)}, **node.kwargs}
    written = [given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, fx.Node)]


@functools.cache
def _functional_twin(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`: the op of that name with the same parameters, if there is one."""
    schema = registry.schema_of(op)
    written = [argument.alias_info is not None and argument.alias_info.is_write for argument in schema.arguments]
    name = schema.name.partition("::")[2]
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags or written != [True] + [False] * (len(written) - 1):
        return None
    packet = getattr(aten, _OPERATOR_NAMES.get(name, name.removesuffix("_")), None)
    for twin in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        theirs = registry.schema_of(twin)
        if not theirs.is_mutable and _parameters(theirs) == _parameters(schema):
            return twin
    return None


def _parameters(schema: Any) -> list[Any]:
    return [(str(argument.type), argument.kwarg_only, argument.default_value) for argument in schema.arguments]


def has_storage(tensor: torch.Tensor) -> bool:
    """A sparse tensor has none, nor has one inside vmap. Wraps torch's private test."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storages(node: fx.Node) -> set[Any]:
    value = node.meta.get("val")
    tensors = [t for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, torch.Tensor)]
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if has_storage(t)}


def _viewed(node: fx.Node) -> Iterator[fx.Node]:
    """The operands whose memory this node's result may share."""
    schema = registry.schema_of(node.target)
    declared = node.target is operator.getitem or (schema and any(r.alias_info for r in schema.returns))
    hidden = schema is None or "dropout" in schema.name or "type_as" in schema.name  # may return their operand
    for index, operand in enumerate(node.all_input_nodes):
        if (
            (declared and index == 0)
            or (hidden and not declared and (index == 0 or not schema))
            or storages(operand) & storages(node)
        ):
            yield operand


def hidden_views(module: fx.GraphModule) -> dict[Any, Any]:
    """Decompositions of the ops that return a view of memory that is written, though their schema does not say so.

    torch's functionalization would take einsum's or meshgrid's result for a copy.
    """
    nodes = [node for child in module.modules() if isinstance(child, fx.GraphModule) for node in child.graph.nodes]
    written = {storage for node in nodes for target in written_by(node) for storage in storages(target)}
    views = {
        node.target
        for node in nodes
        if (schema := registry.schema_of(node.target)) is not None
        and not any(result.alias_info for result in schema.returns)
        and any(storages(operand) & storages(node) & written for operand in node.all_input_nodes)
    }
    table = torch.export.default_decompositions() if views else {}
    return {op: table[op] for op in views if op in table}


def functionalize(module: fx.GraphModule) -> tuple[Any, dict[str, int]] | None:
    """A copy without in-place ops, and for each placeholder that was written the index of an output added for it.

    None if a write could be seen through another view, which is left to torch's own functionalization.
    """
    regions = [child for child in module.modules() if isinstance(child, fx.GraphModule) and child is not module]
    if any(mutates(node) for region in regions for node in region.graph.nodes):
        return None
    if not any(map(mutates, module.graph.nodes)):
        return module, {}
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in filter(_is_idle_dropout, list(graph.nodes)):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    order = {node: index for index, node in enumerate(graph.nodes)}
    families: dict[fx.Node, set[fx.Node]] = {}  # nodes that may share memory
    holders: dict[fx.Node, fx.Node] = {}  # for the whole current value of a placeholder, that placeholder
    written: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "output":
            node.args = ((*node.args[0], *written.values()),)
        elif node.op == "placeholder":
            families[node], holders[node] = {node}, node
        elif not mutates(node):
            family = {node}.union(*(families[operand] for operand in _viewed(node)))
            families.update(dict.fromkeys(family, family))
        else:
            target, twin = node.args[0], _functional_twin(node.target)
            if twin is None or not isinstance(target, fx.Node):
                return None
            target.replace_all_uses_with(node, lambda user, after=order[node]: order[user] > after)  # type: ignore[misc]
            family = families[target]
            if any(order[user] > order[node] for member in family for user in member.users):
                return None
            if target in holders:
                holders[node] = holders[target]
                written[holders[node]] = node
            elif not family.isdisjoint(holders):
                return None
            node.target, families[node] = twin, {node}
    outputs = len(graph.output_node().args[0]) - len(written)  # type: ignore[arg-type]
    return _Body(module, graph), {placeholder.name: outputs + index for index, placeholder in enumerate(written)}


class _Body:
    """A graph with the attributes of the module that it came from. A real GraphModule would generate code."""

    def __init__(self, module: fx.GraphModule, graph: fx.Graph) -> None:
        self._module, self.graph = module, graph

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
