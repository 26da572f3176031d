"""Finds the user's module and line for a node of an exported graph."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import torch

from penlight import errors
from penlight.converter.capture.decompose import traced_leaves
from penlight.converter.ir import dtypes
from penlight.errors import Source

WRAPPED = "_penlight_wrapped"
"""The attribute under which our wrappers hold the user's module. Paths leave it out."""

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*\n?(?:    ([^\n]*))?')
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, errors.__file__))


def users_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != WRAPPED)


def users_frame(frames: Iterable[tuple[str, int, str]]) -> tuple[str, int, str]:
    """The innermost (file, line, code) outside torch and Penlight, else the innermost in one of torch's layers."""
    frames = list(frames)
    entry = max((i for i, frame in enumerate(frames) if frame[0].endswith(_ENTRY)), default=-1)
    inside = [frame for frame in frames[entry + 1 :] if not frame[0].startswith(("<frozen", "<eval_with", "torch/"))]
    outside = [frame for frame in inside if not frame[0].startswith(_LIBRARIES)]
    layers = [frame for frame in inside if frame[0].startswith(_LAYERS) and not frame[0].endswith("module.py")]
    return (outside or layers or [("", 0, "")])[-1]


_ENTRY = os.path.join("converter", "capture", "wrapper.py")
_LAYERS = os.path.join(_LIBRARIES[0], "nn", "modules")


@functools.lru_cache(maxsize=4096)
def _parse(stack_trace: str) -> tuple[str, int, str]:
    return users_frame((file, int(line), code.strip()) for file, line, code in _FRAME.findall(stack_trace))


def describe_call(op: Any, arguments: Any) -> str:
    tensors = [leaf for leaf in traced_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    types = [f"{dtypes.short_name(t.dtype)}[{', '.join(map(str, t.shape))}]" for t in tensors[:6]]
    return f"{op}({', '.join(types)}{', ...' * (len(tensors) > 6)})"


def source_of(node: torch.fx.Node, arguments: Any, around: Source) -> Source:
    """`around` fills in for nodes inside a branch or loop that lack their own record."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    modules = tuple(
        (path, str(kind).rpartition(".")[2].rstrip("'>"))
        for raw, kind in stack
        if (path := users_path(raw)) and not raw.startswith(("_empty_nn_module", "L['"))
    )
    file, line, code = _parse(node.meta.get("stack_trace") or "")
    if not file:
        file, line, code = around.file, around.line, around.code
    return Source(describe_call(node.target, arguments), modules or around.modules, file, line, code)
