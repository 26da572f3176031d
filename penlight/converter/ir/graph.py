"""The kernel graph: values, nodes and regions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from penlight.converter.ir import dims, dtypes
from penlight.converter.ir.constants import Constant
from penlight.converter.ir.dims import Dim, Shape
from penlight.converter.ir.dtypes import DType
from penlight.errors import Source

if TYPE_CHECKING:
    from penlight.converter.kernels.base import Kernel


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{dtypes.short_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Value, *others: Any) -> Value:
        from penlight.converter import ops  # ops are written over Value

        return getattr(ops, name)(*others, self) if reflected else getattr(ops, name)(self, *others)

    return method


class Value:
    """A tensor in a graph: an input, a constant or a node's result. `==` is identity; use `ops.equal`."""

    __slots__ = ("constant", "dtype", "node", "shape")
    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(
        self, shape: Sequence[Dim], dtype: DType, node: Node | None = None, constant: Constant | None = None
    ) -> None:
        self.shape: Shape = tuple(map(dims.tidy, shape))
        self.dtype, self.node, self.constant = dtype, node, constant

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def made_by(self, *kernels: Kernel) -> Node | None:
        return self.node if self.node is not None and self.node.kernel in kernels else None

    def scalar(self) -> Any:
        """The Python number in a one-element constant, else None."""
        return self.constant.load().item() if self.constant is not None and self.constant.size == 1 else None

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value during conversion; use ops.where")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__, __invert__ = _operator("logical_and"), _operator("logical_or"), _operator("logical_not")
    __neg__, __abs__, __matmul__ = _operator("negative"), _operator("absolute"), _operator("matmul")


@dataclass(eq=False)
class Node:
    """One use of a kernel. Nodes are never changed once built; passes build new graphs that share them."""

    kernel: Kernel
    operands: tuple[Value, ...]
    attrs: dict[str, Any]
    source: Source
    regions: tuple[Graph, ...] = ()
    results: tuple[Value, ...] = ()
    serial: int = field(default_factory=itertools.count().__next__)
    """Larger than that of every node that this one reads."""

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def defined_sizes(self) -> Shape:
        """The symbols whose values this node finds at run time."""
        return self.attrs.get("defines", ())


@dataclass(eq=False)
class Graph:
    """Nodes in execution order. A region is a Graph that may also read the values around it."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        """Every node, each after the nodes of its regions."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.walk()
            yield node

    def reads(self) -> Iterator[Value]:
        """Every use of a value, in regions and as an output too."""
        for node in self.nodes:
            yield from node.operands
            for region in node.regions:
                yield from region.reads()
        yield from self.outputs

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}, ""))


def _lines(graph: Graph, names: dict[Value, str], indent: str) -> Iterator[str]:
    def name(value: Value) -> str:
        if value.constant is None:
            return names.setdefault(value, f"%{len(names)}")
        return f"{value.constant.name or 'constant'}:{value.type}" if value.size != 1 else str(value.scalar())

    yield f"{indent}graph({', '.join(f'{name(v)}: {v.type}' for v in graph.inputs)})"
    for node in graph.nodes:
        arguments = [*map(name, node.operands), *(f"{key}={value}" for key, value in node.attrs.items())]
        results = ", ".join(f"{name(v)}: {v.type}" for v in node.results)
        yield f"{indent}  {results} = {node.kernel.name}({', '.join(arguments)})  # {node.source.module}"
        for region in node.regions:
            yield from _lines(region, names, indent + "    ")
    yield f"{indent}  return {', '.join(map(name, graph.outputs))}"
