"""Where a file can run: the oldest runtime, and what keeps its ops off XNNPACK, the GPU and Micro."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ExecutionError
from penlight.flatbuffer.names import operator_name, text, type_name
from penlight.flatbuffer.soundness import is_constant, is_quantized
from penlight.targets.gpu import gpu_obstacles
from penlight.targets.micro.arena import estimate_arena
from penlight.targets.micro.limits import micro_obstacles
from penlight.targets.xnnpack import left_to_builtins

_OLDEST = "1.5.0"
_BUFFERS_BY_OFFSET = "2.14.0"
_CHECKED_BYTES = 1 << 29
"""Asking XNNPACK about a signature takes a copy of the file, so a large one has only its first asked about."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,6}", version)))


def oldest_runtime(model: schema.ModelT, by_offset: bool) -> dict[str, Any]:
    """In TensorFlow Lite's numbering, from the versions of the ops and from what the converter recorded."""
    table = json.loads(resources.files(__package__).joinpath("runtime_versions.json").read_bytes())
    used = {operator.opcodeIndex for graph in model.subgraphs for operator in graph.operators}
    needs, unknown = defaultdict[str, list[str]](list, {_OLDEST: []}), []
    for code in (model.operatorCodes[index] for index in sorted(used)):
        name, label = operator_name(code), f"{op_label(code)} v{code.version}"
        if release := table.get(name, {}).get(str(code.version)):
            needs[release].append(label)
        else:
            unknown.append(label)
    if by_offset:
        needs[_BUFFERS_BY_OFFSET].append("buffers stored by offset")
    for entry in model.metadata:
        data = model.buffers[entry.buffer].data if entry.name == b"min_runtime_version" else None
        if data is not None and (recorded := re.match(r"\d{1,3}\.\d{1,3}\.\d{1,3}", text(bytes(data[:16])))):
            needs.setdefault(recorded[0], ["the file's metadata"])
    version = max(needs, key=_release)
    return {"version": version, "needed_by": sorted(set(needs[version])), "unknown": sorted(set(unknown))}


def op_label(code: schema.OperatorCodeT) -> str:
    name = operator_name(code)
    return f"CUSTOM:{text(code.customCode)}" if name == "CUSTOM" else name


def _grouped(obstacles: Iterable[Sequence[str]]) -> list[dict[str, Any]]:
    places = defaultdict(list)
    for op, tensor, reason in obstacles:
        places[op, reason.rstrip(".")].append(tensor)
    ordered = sorted(places.items(), key=lambda item: -len(item[1]))
    return [{"op": op, "count": len(found), "reason": why, "first_at": found[0]} for (op, why), found in ordered]


def _declined(model: schema.ModelT, graph: schema.SubGraphT, operator: schema.OperatorT) -> tuple[str, str, str]:
    """XNNPACK gives no reason, so this tells what is unusual about the op."""
    name = op_label(model.operatorCodes[operator.opcodeIndex])
    computed = [graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0]
    computed = [tensor for tensor in computed if not is_constant(model, tensor)]
    odd = [
        type_name(t) for t in computed if type_name(t) != "float32" and not (is_quantized(t) and "8" in type_name(t))
    ]
    reason = f"XNNPACK declines it, with {odd[0]} tensors" if odd else "XNNPACK declines it"
    return name, text(graph.tensors[operator.outputs[0]].name) if operator.outputs else "", reason


def _xnnpack(path: str, size: int, model: schema.ModelT, entries: Sequence[int]) -> dict[str, Any]:
    asked = entries[:1] if size * len(entries) > _CHECKED_BYTES else entries
    try:
        left = left_to_builtins(path, model, asked)
    except ExecutionError as error:
        return {"obstacles": None, "note": f"The installed interpreter cannot load the file: {error}"}
    found = (_declined(model, model.subgraphs[i], op) for i, ops in zip(asked, left, strict=True) for op in ops)
    partly = f"Only {len(asked)} of the file's {len(model.subgraphs)} subgraphs were asked about."
    return {"obstacles": _grouped(found), "note": partly if len(asked) < len(model.subgraphs) else ""}


def targets(path: str, size: int, model: schema.ModelT, entries: Sequence[int], by_offset: bool) -> dict[str, Any]:
    """`entries` are the subgraphs of the signatures."""
    micro = [*micro_obstacles(model), *[("file", "", "TFLite Micro needs inline buffers")] * by_offset]
    notes = [] if micro else [f"The arena needs about {estimate_arena(model)} bytes."]
    notes += ["It runs only the first signature."] * (len(entries) > 1)
    return {
        "xnnpack": _xnnpack(path, size, model, entries),
        "gpu": {"obstacles": _grouped(gpu_obstacles(model)), "note": ""},
        "micro": {"obstacles": _grouped(micro), "note": " ".join(notes)},
    }
