"""What a portable module says of the kernels that it was written from. Other consumers ignore all of it."""

from __future__ import annotations

import json
import linecache
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from penlight.converter.ir import dims
from penlight.errors import Source

KERNEL = "penlight.kernel"
"""On the function that defines a kernel, or on an op that stands for one."""
SHAPES = "penlight.shapes"
"""On `main`, if sizes are dynamic: the formulas of its arguments' sizes."""


class Tag(NamedTuple):
    kernel: str | None
    """None for an op that only hands on its first operand."""
    operands: int
    """How many of the op's operands are the kernel's. The others only carry sizes."""
    attributes: Mapping[str, Any] = {}


def encode_attribute(value: Any) -> Any:
    if isinstance(value, tuple):
        return [encode_attribute(item) for item in value]
    if dims.is_symbolic(value):
        return {"size": dims.to_formula(value)}
    value = value.item() if isinstance(value, np.generic) else value
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode_attribute(data: Any) -> Any:
    if isinstance(data, dict):
        return dims.from_formula(data["size"]) if "size" in data else float(data["float"])
    return tuple(map(decode_attribute, data)) if isinstance(data, list) else data


def annotate(op: ir.OpView, name: str, value: object) -> None:
    op.attributes[name] = ir.StringAttr.get(json.dumps(value, separators=(",", ":")))


def annotation(op: ir.OpView, name: str) -> Any:
    return json.loads(op.attributes[name].value) if name in op.attributes else None


def set_tag(op: ir.OpView, tag: Tag) -> None:
    annotate(op, KERNEL, [tag.kernel, tag.operands, {key: encode_attribute(x) for key, x in tag.attributes.items()}])


def tag_of(op: ir.OpView) -> Tag | None:
    if (found := annotation(op, KERNEL)) is None:
        return None
    return Tag(found[0], found[1], {key: decode_attribute(value) for key, value in found[2].items()})


def location_of(source: Source, fallback: str) -> ir.Location:
    """Named after the module. Of the user's file it holds the name alone."""
    line = ir.Location.file(os.path.basename(source.file), source.line, 0)
    details = ir.StringAttr.get(json.dumps([source.op, source.modules, source.code]))
    return ir.Location.name(source.module or fallback, ir.Location.fused([line], details))


def source_of(op: ir.OpView) -> Source:
    """What `location_of` recorded or, for another producer's op, its name and the innermost line."""
    place = op.location
    if isinstance(place, ir.NameLoc) and isinstance(fused := place.child_loc, ir.FusedLoc):
        (line, *_), details = fused.locations, fused.metadata and fused.metadata.maybe_downcast()
        if isinstance(line, ir.FileLineColLoc) and isinstance(details, ir.StringAttr) and details.value[:2] == '["':
            call, modules, code = json.loads(details.value)
            return Source(call, decode_attribute(modules), line.filename, line.start_line, code)
    found = re.search(r'"([^"]+)":(\d+):\d+', str(place))
    file, number = (found[1], int(found[2])) if found else ("", 0)
    call = f"{op.operation.name}({', '.join(str(x.type).removeprefix('tensor<').rstrip('>') for x in op.operands)})"
    return Source(call, (), file, number, linecache.getline(file, number).strip() if file.endswith(".py") else "")
