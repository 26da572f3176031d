"""Parts of a kernel graph as programs of their own, and the search for the part that fails."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from penlight.conversion.assemble import assemble, fit
from penlight.conversion.portable_module import PortableModule, plain_interface
from penlight.converter.ir import dims
from penlight.converter.ir.graph import Graph, Value
from penlight.converter.lower import Program, describe_shape
from penlight.converter.options import Options
from penlight.converter.passes.rewrite import Rebuilder
from penlight.runtime.interface import TensorInfo
from penlight.runtime.structure import Structure


def tuple_of(count: int) -> Structure:
    return Structure("tuple", dict.fromkeys(range(count), Structure("tensor")))


def as_program(graph: Graph, sample_sizes: Mapping[str, int]) -> Program:
    def infos(values: Sequence[Value], prefix: str) -> list[TensorInfo]:
        return [TensorInfo(f"{prefix}{i}", describe_shape(v), v.dtype.name, v.dtype.name) for i, v in enumerate(values)]

    return Program(graph, plain_interface(infos(graph.inputs, "x"), infos(graph.outputs, "y")), [], dict(sample_sizes))


def run(
    program: Program, options: Options, arrays: Sequence[np.ndarray], *, in_tensorflow: bool = False
) -> list[np.ndarray]:
    interface = program.interface
    inputs = {info.name: np.asarray(x, info.dtype, order="C") for info, x in zip(interface.inputs, arrays, strict=True)}
    if in_tensorflow:
        outputs = PortableModule.of(program).run(inputs)
    else:
        outputs = assemble([fit(program, options)], options).executable.run(interface, inputs)
    return [outputs[info.name] for info in interface.outputs]


def section(graph: Graph, start: int, stop: int) -> Graph:
    """Some of the nodes. What they read from the others becomes an input, and what those read an output."""
    inner = Graph([], graph.nodes[start:stop])
    defined = {value for node in inner.walk() for value in node.results}
    defined.update(value for node in inner.walk() for region in node.regions for value in region.inputs)
    sized = [value for value in graph.inputs if not dims.is_static(value.shape)]
    inner.inputs = [v for v in dict.fromkeys([*sized, *inner.reads()]) if v.constant is None and v not in defined]
    needed = set(Graph([], graph.nodes[stop:], graph.outputs).reads())
    inner.outputs = [value for node in inner.nodes for value in node.results if value in needed]
    return Rebuilder().run(inner, [Value(*value.type) for value in inner.inputs])


def smallest_failing(graph: Graph, fails: Callable[[Graph], bool]) -> Graph | None:
    """A short run of nodes that fails by itself. None if the whole does not fail again, or if even nothing does."""
    count, nothing = len(graph.nodes), Value((1,), np.dtype(np.float32))
    if not count or not fails(section(graph, 0, count)) or fails(Graph([nothing], [], [nothing])):
        return None
    stop = bisect.bisect_left(range(count), True, 1, key=lambda n: fails(section(graph, 0, n)))
    if fails(last := section(graph, stop - 1, stop)):
        return last
    start = bisect.bisect_left(range(stop), True, 1, key=lambda n: not fails(section(graph, n, stop))) - 1
    return section(graph, start, stop)
