"""Writes a few ops of a traced graph as a Python script, with random weights and inputs in place of the user's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from penlight.converter import registry
from penlight.converter.translation.composites import call_composite

_HEAD = '''"""Repeats the failure in report.json, on random numbers: python repro.py [FILE.py ...]

Name any files that define custom ops or register lowerings. They are run first.
"""

import runpy
import sys
from math import inf, nan

import torch
from torch import device

import penlight

for path in sys.argv[1:]:
    runpy.run_path(path)
torch.manual_seed(0)
'''


@dataclass(frozen=True)
class Sketch:
    """All that a script tells of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: float = 1.0
    """A power of ten."""
    positive: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Sketch:
        if not tensor.is_floating_point() or not tensor.numel():
            return cls(tuple(tensor.shape), tensor.dtype)
        typical = float(tensor.float().abs().nan_to_num(0, 0, 0).mean())
        scale = 10.0 ** round(math.log10(typical)) if 0 < typical < 1e30 else 1.0
        return cls(tuple(tensor.shape), tensor.dtype, scale, bool((tensor >= 0).all()))

    def __str__(self) -> str:
        shape = list(self.shape)
        if self.dtype == torch.bool:
            return f"torch.rand({shape}) < 0.5"
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return f"torch.randint(2, {shape}, dtype={self.dtype})"
        kind = "" if self.dtype == torch.float32 else f", dtype={self.dtype}"
        return f"torch.{'rand' if self.positive else 'randn'}({shape}{kind})" + f" * {self.scale:g}" * (self.scale != 1)


def _example(value: Any) -> Any:
    """A Sketch for a fake tensor, and a number for a symbolic one."""
    if isinstance(value, torch.Tensor):
        return Sketch(tuple(map(_example, value.shape)), value.dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 2 if value.node.hint is None else value.node.hint
    return value


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _call(node: fx.Node, spell: Callable[[fx.Node], Any]) -> str:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), spell)
    if node.target is call_composite:
        return f"{args[0]}(*{args[1]!r})"
    target: Any = node.target
    if hasattr(target, "namespace"):
        function = f"torch.ops.{registry.op_key(target)}"
    else:
        function = f"__import__({target.__module__.partition('.')[0].lstrip('_')!r}).{target.__name__}"
    if target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    return f"{function}({', '.join([*map(repr, args), *(f'{key}={value!r}' for key, value in kwargs.items())])})"


def _statements(nodes: Iterable[fx.Node], spell: Callable[[fx.Node], Any], indent: str) -> Iterator[str]:
    for node in nodes:
        if node.op == "call_function":
            yield f"{indent}{node.name} = {_call(node, spell)}"
        elif node.op == "output":
            yield f"{indent}return {fx.node.map_arg(node.args[0], spell)!r}"
        elif node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            if isinstance(found, fx.GraphModule):
                yield f"{indent}def {node.name}({', '.join(n.name for n in found.graph.find_nodes(op='placeholder'))}):"
                yield from _statements(found.graph.nodes, lambda n: _Code(n.name), indent + "    ")
            else:
                yield f"{indent}{node.name} = {_example(found)}"


def _stand_in(node: fx.Node) -> Iterator[str]:
    """Defines a custom op by its schema, unless one of the user's files has."""
    schema, target = registry.schema_of(node.target), str(node.target)
    if schema is None or target.startswith(("aten.", "prims.", "penlight.")):
        return
    name, parameters = str(schema).split("(", 1)
    fake = node.meta.get("val")
    results = [_example(x) for x in (fake if isinstance(fake, list | tuple) else [fake])]
    empties = ", ".join(f"torch.empty({list(x.shape)}, dtype={x.dtype})" for x in results if isinstance(x, Sketch))
    yield "if not hasattr(torch.ops.{}, {!r}):".format(*target.split("."))
    yield f"    torch.library.define({name!r}, {'(' + parameters!r})"
    wrapped = f"[{empties}]" if isinstance(fake, list | tuple) else empties
    yield f"    torch.library.register_fake({name!r})(lambda *args, **kwargs: {wrapped})"


def script_for(
    ops: Sequence[fx.Node], is_weight: Collection[fx.Node], seen: Mapping[fx.Node, Any], options: Mapping[str, Any]
) -> str:
    """`seen` has a Sketch or a number for the operands whose values are known. Each op reads only earlier ones."""
    nodes = dict[fx.Node, None]()
    for op in ops:
        # Bodies of branches, and ops with several results, cannot come in as tensors.
        needed = [n for n in op.all_input_nodes if n.op == "get_attr" or isinstance(n.meta.get("val"), list | tuple)]
        nodes |= dict.fromkeys([*needed, op])
    weights, inputs, dynamic = list[str](), dict[str, str](), []
    spelled: dict[fx.Node, Any] = {node: _Code(node.name) for node in nodes}
    for operand in dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in nodes):
        fake = operand.meta.get("val")
        example = seen.get(operand, _example(fake))
        if not isinstance(example, Sketch):
            spelled[operand] = example
        elif operand in is_weight:
            spelled[operand] = _Code(f"self.weight_{len(weights)}")
            weights.append(f'        self.register_buffer("weight_{len(weights)}", {example})')
        else:
            spelled[operand] = _Code(f"input_{len(inputs)}")
            inputs[spelled[operand]] = str(example)
            axes = [axis for axis, size in enumerate(getattr(fake, "shape", ())) if not isinstance(size, int)]
            dynamic.append(dict.fromkeys(axes, _Code("torch.export.Dim.AUTO")))
    ends = [node.name for node in nodes if node.op == "call_function" and nodes.keys().isdisjoint(node.users)]
    keywords = {**({"dynamic_shapes": tuple(dynamic)} if any(dynamic) else {}), **options}
    lines = [
        *(line for node in nodes for line in _stand_in(node)),
        "\n\nclass Ops(torch.nn.Module):\n    def __init__(self):\n        super().__init__()",
        *weights,
        f"\n    def forward({', '.join(['self', *inputs])}):",
        *_statements(nodes, spelled.__getitem__, " " * 8),
        f"        return {', '.join(ends)}",
        f"\n\nsamples = [{', '.join(inputs.values())}]",
        f"penlight.convert(Ops(), samples{''.join(f', {key}={value!r}' for key, value in keywords.items())})",
        'print("The failure did not repeat.")',
    ]
    return _HEAD + "\n".join(lines) + "\n"
