"""All that `penlight inspect` tells of a file, as plain JSON values. docs/cli.md lists the keys."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer import memory
from penlight.flatbuffer.names import text, type_name
from penlight.flatbuffer.reader import ATTACHMENT_PREFIX, open_root, refusing_damage
from penlight.flatbuffer.soundness import is_constant, is_quantized, read_sound_model
from penlight.flatbuffer.standard_metadata import Document, normalization, properties, read_standard_metadata
from penlight.flatbuffer.writer import buffer_size
from penlight.inspection import targets
from penlight.runtime import interface
from penlight.runtime.storage import Storage
from penlight.support import formula

_LARGEST = 12
_WEIGHT_ELEMENTS = 16
"""A smaller constant is more likely a shape or a scalar."""


class Entry(NamedTuple):
    """A signature, or the first subgraph of a file that has none."""

    name: str
    subgraph: int
    inputs: list[tuple[str, schema.TensorT]]
    outputs: list[tuple[str, schema.TensorT]]


def entries(model: schema.ModelT) -> Iterator[Entry]:
    for signature in model.signatureDefs:
        tensors = model.subgraphs[signature.subgraphIndex].tensors
        ends = [[(text(e.name), tensors[e.tensorIndex]) for e in end] for end in (signature.inputs, signature.outputs)]
        yield Entry(text(signature.signatureKey), signature.subgraphIndex, *ends)
    if not model.signatureDefs:
        main = model.subgraphs[0]
        ends = [[(text(main.tensors[i].name), main.tensors[i]) for i in end] for end in (main.inputs, main.outputs)]
        yield Entry("", 0, *ends)


def _end(name: str, tensor: schema.TensorT, named_shape: Sequence[Any] | None) -> dict[str, Any]:
    declared = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    shape: list[Any] = [None if size < 0 else int(size) for size in declared]
    if named_shape is not None and len(named_shape) == len(shape):
        shape = [
            formula.show(dim) if size is None and dim else size for size, dim in zip(shape, named_shape, strict=True)
        ]
    found: dict[str, Any] = {"name": name, "dtype": type_name(tensor), "shape": shape}
    if is_quantized(tensor) and tensor.quantization.scale is not None:
        zero = tensor.quantization.zeroPoint
        found |= {"scale": float(tensor.quantization.scale[0]), "zero_point": 0 if zero is None else int(zero[0])}
    return found


def _signatures(model: schema.ModelT, label: str) -> Iterator[dict[str, Any]]:
    stored = [model.buffers[m.buffer].data for m in model.metadata if text(m.name) == interface.METADATA_NAME]
    ours = interface.decode(bytes(stored[0]), label) if stored else {}
    for entry in entries(model):
        own = ours.get(entry.name)
        described: dict[str, Any] = {"name": entry.name, "ranges": own.ranges if own else {}}
        for role in ("inputs", "outputs"):
            shapes = {info.name: info.shape for info in getattr(own, role, ())}
            described[role] = [_end(name, tensor, shapes.get(name)) for name, tensor in getattr(entry, role)]
        yield described


def _standard_metadata(storage: Storage) -> dict[str, Any] | None:
    if (metadata := read_standard_metadata(storage.content, storage.label)) is None:
        return None

    def described(tensor: Document) -> dict[str, Any]:
        found = {key: tensor.get(key, "") for key in ("name", "description")}
        return found | {
            "content": properties(tensor),
            "normalization": normalization(tensor),
            "labels": metadata.labels(tensor),
        }

    about = {key: metadata.document.get(key, "") for key in ("name", "description", "version", "author", "license")}
    tensors = {role: [*map(described, metadata.tensors(role))] for role in ("inputs", "outputs")}
    return about | tensors | {"files": {name: len(content) for name, content in metadata.files.items()}}


def _storage_form(tensor: schema.TensorT) -> str:
    found = tensor.quantization
    scales = (
        "by block" if found and found.details else "by channel" if is_quantized(tensor) and len(found.scale) > 1 else ""
    )
    return " ".join(filter(None, ["" if tensor.sparsity is None else "sparse", type_name(tensor), scales]))


def _bytes(model: schema.ModelT, size: int) -> dict[str, Any]:
    """A buffer that several tensors share counts once, for the first."""
    constants: dict[int, dict[str, Any]] = {}
    for graph in model.subgraphs:
        readers = {
            i: targets.op_label(model.operatorCodes[op.opcodeIndex]) for op in graph.operators for i in op.inputs
        }
        for index, tensor in enumerate(graph.tensors):
            if count := buffer_size(model.buffers[tensor.buffer]):
                facts = {"name": text(tensor.name), "type": _storage_form(tensor), "shape": tensor.shape}
                constants.setdefault(tensor.buffer, {**facts, "op": readers.get(index, "unused"), "bytes": count})
    by_kind, by_op = Counter[str](), Counter[str]()
    for constant in constants.values():
        by_kind[f"constants, {constant['type']}"] += constant["bytes"]
        by_op[constant["op"]] += constant["bytes"]
    scaled = (t.quantization for graph in model.subgraphs for t in graph.tensors if t.quantization is not None)
    by_kind["scales"] = sum(x.nbytes for found in scaled for x in (found.scale, found.zeroPoint) if x is not None)
    by_kind["names"] = sum(len(tensor.name or b"") for graph in model.subgraphs for tensor in graph.tensors)
    by_kind["metadata"] = sum(buffer_size(model.buffers[i]) for i in {m.buffer for m in model.metadata} - {*constants})
    by_kind["graph and padding"] = size - by_kind.total()
    largest = sorted(constants.values(), key=lambda constant: -constant["bytes"])[:_LARGEST]
    return {"by_kind": dict((+by_kind).most_common()), "by_op": dict(by_op.most_common()), "largest": largest}


def _quantization(model: schema.ModelT) -> dict[str, Any]:
    weights, activations, float_ops = Counter[str](), Counter[str](), Counter[str]()
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            if is_quantized(tensor) or "float" in type_name(tensor):
                if not is_constant(model, tensor):
                    activations[type_name(tensor)] += 1
                elif len(tensor.shape) > 1 and buffer_size(model.buffers[tensor.buffer]) >= _WEIGHT_ELEMENTS:
                    weights[_storage_form(tensor)] += 1
        for op in graph.operators:
            name = targets.op_label(model.operatorCodes[op.opcodeIndex])
            if name != "DEQUANTIZE" and any(type_name(graph.tensors[i]) == "float32" for i in op.outputs):
                float_ops[name] += 1
    small = [kind for kind, _ in weights.most_common() if not kind.endswith("float32")]
    if integers := [kind for kind, _ in activations.most_common() if "int" in kind]:
        rest = f"{float_ops.total()} ops in float" if float_ops else "float inputs or outputs"
        scheme = f"{integers[0]} activations, " + (rest if "float32" in activations else "integer only")
    else:
        scheme = f"{small[0]} weights, float activations" if small else "none"
    found = {"weights": weights, "activations": activations, "float_ops": float_ops if integers else Counter[str]()}
    return {"scheme": scheme, **{key: dict(counts.most_common()) for key, counts in found.items()}}


def _memory(model: schema.ModelT) -> Iterator[dict[str, Any]]:
    known: dict[int, list[int]] = {}
    for entry in entries(model):
        live, graph = memory.live_bytes(model, entry.subgraph, known), model.subgraphs[entry.subgraph]
        found = {"signature": entry.name, "peak_bytes": max(live, default=0), "op": "", "at": "", "by_op": live}
        if live:
            op = graph.operators[live.index(max(live))]
            found["op"] = targets.op_label(model.operatorCodes[op.opcodeIndex])
            found["at"] = text(graph.tensors[op.outputs[0]].name) if op.outputs else ""
        shapes = {name: tensor.shape for name, tensor in entry.inputs}
        yield found | {"for_shapes": shapes if memory.is_dynamic(graph) else None}


def summarize(path: str | os.PathLike[str]) -> dict[str, Any]:
    storage = Storage.of_path(path)
    model, size = read_sound_model(storage.content, storage.label), len(storage.content)
    with refusing_damage(storage.label):
        root = open_root(storage.content)
        by_offset = any(root.Buffers(index).Offset() > 1 for index in range(root.BuffersLength()))
        ops = Counter(
            targets.op_label(model.operatorCodes[o.opcodeIndex]) for g in model.subgraphs for o in g.operators
        )
        found = {
            "file": str(path),
            "size_bytes": size,
            "description": text(model.description),
            "metadata": [name for m in model.metadata if not (name := text(m.name)).startswith(ATTACHMENT_PREFIX)],
            "standard_metadata": _standard_metadata(storage),
            "signatures": list(_signatures(model, storage.label)),
            "ops": dict(ops.most_common()),
            "bytes": _bytes(model, size),
            "quantization": _quantization(model),
            "oldest_runtime": targets.oldest_runtime(model, by_offset),
        }
        home, subgraphs = os.path.expanduser(path), list(dict.fromkeys(entry.subgraph for entry in entries(model)))
        found["targets"] = targets.targets(home, size, model, subgraphs, by_offset)
        memory.settle_sizes(home, model)
        return found | {"memory": list(_memory(model))}
