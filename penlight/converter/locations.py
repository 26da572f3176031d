"""Finds the user's module and line for a node of an exported graph."""

from __future__ import annotations

import functools
import linecache
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import sympy
import torch

from penlight import errors
from penlight.converter.decompose import traced_leaves
from penlight.converter.ir import dtypes
from penlight.errors import Source

WRAPPED = "_penlight_wrapped"
"""The attribute under which our wrappers hold the user's module. Paths leave it out."""
Site = tuple[str, int]
"""The file and line of the innermost frame of the model's own code or of torch's layers."""

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in ([^\n]*)\n?(?:    ([^\n]*))?')
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, np.__file__, sympy.__file__, errors.__file__)
)
_PYTHON = sysconfig.get_path("stdlib") + os.sep
# On Windows, `site` lists Python's own folder too, which holds the standard library.
_PACKAGES = tuple(
    path + os.sep for path in (*site.getsitepackages(), *sys.path) if path.endswith(("site-packages", "dist-packages"))
)
_INSTALLED = (_PYTHON, *_PACKAGES, *_LIBRARIES)
_TORCHS_MODELS = tuple(
    os.path.join(_LIBRARIES[0], *parts) for parts in (("nn", "modules"), ("nn", "utils"), ("distributions",))
)
_TORCHS_NETWORKS = (os.path.join(_LIBRARIES[0], "nn", ""), os.path.join(_LIBRARIES[0], "autograd", "function.py"))
_MODULE_CALL = os.path.join(_LIBRARIES[0], "nn", "modules", "module.py")
_ENTRY = os.path.join("converter", "capture", "samples.py")
"""The file that calls the model."""


def users_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != WRAPPED)


def is_installed(definition: type | types.FunctionType | types.ModuleType) -> bool:
    """Whether a class, function or module belongs to Python, an installed package or Penlight."""
    if isinstance(definition, types.FunctionType):
        return definition.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    name = definition.__module__ if isinstance(definition, type) else vars(definition).get("__name__", "")
    module = sys.modules.get(name) if isinstance(definition, type) else definition
    for candidate in (module, sys.modules.get(name.partition(".")[0])):  # a native submodule has no file
        if isinstance(candidate, types.ModuleType) and (file := vars(candidate).get("__file__")):
            return bool(file.startswith(_INSTALLED))
    return name in sys.builtin_module_names


@functools.lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    """Whether a file is part of torch, NumPy, Penlight or Python, and so not one that the user could change."""
    in_python = file.startswith(_PYTHON) and not file.startswith(_PACKAGES)
    return (
        in_python
        or f"{os.sep}mpmath{os.sep}" in file
        or file.startswith((*_LIBRARIES, "<frozen", "<eval_with", "torch/"))
    )


def users_frame(frames: Iterable[tuple[str, int, str]]) -> tuple[str, int, str]:
    """The innermost (file, line, code) of the model's own code. A model made of torch's layers alone has none."""
    frames = list(frames)
    entry = max((i for i, frame in enumerate(frames) if frame[0].endswith(_ENTRY)), default=len(frames))
    inside = frames[entry + 1 :] if entry < len(frames) else frames
    return next((frame for frame in reversed(inside) if not is_plumbing(frame[0])), ("", 0, ""))


def line_at(file: str, line: int) -> Source:
    return Source(file=file, line=line, code=linecache.getline(file, line).strip())


def model_frames() -> Iterator[types.FrameType]:
    """The running frames inside the call of the model, innermost first."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.endswith(_ENTRY):
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def is_model_code(file: str) -> bool:
    is_layer = file.startswith((*_TORCHS_MODELS, "<eval_with")) and file != _MODULE_CALL
    return is_layer or not is_plumbing(file)


def running_frames() -> list[types.FrameType]:
    """Those of the model's own code and of torch's layers, innermost first."""
    return [frame for frame in model_frames() if is_model_code(frame.f_code.co_filename)]


def current_site() -> Site:
    frame = next((f for f in model_frames() if is_model_code(f.f_code.co_filename)), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def current_line() -> Source:
    frame = next((f for f in model_frames() if not is_plumbing(f.f_code.co_filename)), None)
    return line_at(frame.f_code.co_filename, frame.f_lineno) if frame else Source()


@functools.lru_cache(maxsize=4096)
def _is_worth_recording(file: str) -> bool:
    return is_model_code(file) or file.startswith(_TORCHS_NETWORKS)


def current_stack() -> str:
    """The frames inside the call of the model, as a traceback shows them."""
    lines, frame = list[str](), sys._getframe(1)
    while not (file := frame.f_code.co_filename).endswith(_ENTRY):
        if frame.f_back is None:
            return ""
        if _is_worth_recording(file):
            code = linecache.getline(file, frame.f_lineno).strip()
            lines.append(f'File "{file}", line {frame.f_lineno}, in {frame.f_code.co_name}\n    {code}\n')
        frame = frame.f_back
    return "".join(reversed(lines))


def frames_of(node: torch.fx.Node) -> list[tuple[str, int, str]]:
    """The file, line and function of each frame that made it, outermost first."""
    return [(file, int(line), name) for file, line, name, _ in _FRAME.findall(node.meta.get("stack_trace") or "")]


@functools.lru_cache(maxsize=4096)
def _parse(stack_trace: str) -> tuple[str, int, str]:
    return users_frame((file, int(line), code.strip()) for file, line, _, code in _FRAME.findall(stack_trace))


def describe_call(op: Any, arguments: Any) -> str:
    tensors = [leaf for leaf in traced_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    shown = [f"{dtypes.short_name(t.dtype)}[{', '.join(map(str, t.shape))}]" for t in tensors[:6]]
    name = op.__name__ if isinstance(op, types.FunctionType) else op
    return f"{name}({', '.join(shown)}{', ...' if len(tensors) > 6 else ''})"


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


def traced_source(node: torch.fx.Node) -> Source:
    """With the types and sizes that its operands had while tracing."""
    return source_of(node, torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val")), Source())
