"""Takes an ExportedProgram that the user traced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from penlight.converter.capture import dynamic, failures
from penlight.converter.capture.program import Captured, autocast_types, dissect
from penlight.converter.capture.samples import Samples, as_tensor, flatten
from penlight.converter.ir import dims
from penlight.converter.scalars import expression_of
from penlight.errors import UsageError


class _Marker:
    """Holds a tensor's place while a program's structure is rebuilt."""

    def __init__(self, index: int) -> None:
        self.index = index


def adopt(program: ExportedProgram, args: Sequence[Any], kwargs: dict[str, Any]) -> Captured:
    body, feeds, results, updates = dissect(program)
    specs = program.graph_signature.input_specs
    fakes = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    leaves = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
    tensors = [fakes[leaf.name] for leaf in leaves if not isinstance(leaf, ConstantArgument)]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise UsageError("The program has a dynamic int as an input. Export it with a tensor in that place.")
    counter = iter(range(len(leaves)))
    marked = [leaf.value if isinstance(leaf, ConstantArgument) else _Marker(next(counter)) for leaf in leaves]
    marked_args, marked_kwargs = pytree.tree_unflatten(marked, program.call_spec.in_spec)
    recorded = (
        program.module_call_graph[0].signature.forward_arg_names if program.module_call_graph[0].signature else None
    )
    names = [*(recorded or [f"args_{i}" for i in range(len(marked_args))])][: len(marked_args)]
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in (*names, *marked_kwargs)]
    )
    samples = Samples.of(signature, marked_args, marked_kwargs, lambda x: isinstance(x, _Marker))
    order = [marker.index for marker in samples.tensors]
    feeds = [order.index(feed) if isinstance(feed, int) else feed for feed in feeds]
    tensors = [tensors[index] for index in order]

    given = (args, kwargs) if args or kwargs else program.example_inputs
    if given is None:
        samples.tensors = [torch.zeros([_hint(n) for n in fake.shape], dtype=fake.dtype) for fake in tensors]
    else:
        named = Samples.of(signature, *given)
        samples.tensors = [
            as_tensor(x) for x in samples.arguments.match(named.arguments.build(iter(named.tensors)), "The samples")
        ]

    returned = [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    marked = [
        leaf.value if isinstance(leaf, ConstantArgument) else _Marker(i)
        for i, leaf in zip(results, returned, strict=True)
    ]
    result, markers = flatten(
        pytree.tree_unflatten(marked, program.call_spec.out_spec), "outputs", lambda x: isinstance(x, _Marker)
    )
    module = functools.cache(lambda: program.module(check_guards=False))
    declared = _declared_by(program, tensors)
    if given is not None:
        originals = samples.arguments.match(named.arguments.build(iter(named.tensors)), "The samples")
        failures.refuse_reading_around_samples(program, [x for _, x in sorted(zip(order, originals, strict=True))])
    captured = Captured(
        body, feeds, [m.index for m in markers], updates, samples, result, declared, module, module, given is not None
    )
    captured.autocast_types = autocast_types(program.graph_module)
    return captured


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


def _declared_by(program: ExportedProgram, inputs: Sequence[Any]) -> dynamic.Declared:
    declared = dynamic.Declared()
    for index, fake in enumerate(inputs):
        for axis, size in enumerate(map(expression_of, fake.shape)):
            for symbol in dims.symbols(size):
                declared.axes[index, axis] = dims.to_formula(size)
                bounds = program.range_constraints.get(symbol)
                low, high = (
                    (int(n) if n.is_Integer else None for n in (bounds.lower, bounds.upper)) if bounds else (None, None)
                )
                # An open range from 2 is what torch reports when no range was stated.
                declared.ranges[symbol.name] = [None if (low, high) == (2, None) else low or None, high]
    declared.named = set(declared.ranges)
    return declared
