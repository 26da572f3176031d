"""The folder that a failed conversion leaves. It holds none of the user's weights or data."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx

from penlight.conversion.diagnosis.failed_kernels import is_harmless
from penlight.converter import registry
from penlight.converter.ir import dtypes
from penlight.converter.ir.graph import Graph, Value
from penlight.converter.translation import bodies
from penlight.support.files import atomic_folder
from penlight.support.version import __version__

FORMAT_VERSION = 1
REPORT = "report.json"
_PACKAGES = ("torch", "jax", "jaxlib", "tensorflow", "tensorflow-cpu", "tf-nightly-cpu", "ai-edge-litert", "numpy")
_FILES = ("diagnostics.txt", "aten.txt", "kernels.txt", "kernels.json", "repro.py")

REPLAY_SCRIPT = '''"""Repeats the failure in report.json, on the kernels in kernels.json with random weights."""

from pathlib import Path

from penlight.faults.replay import replay

replay(Path(__file__).with_name("kernels.json"))
print("The failure did not repeat.")
'''

TRACING_SCRIPT = '''"""Repeats the failure in report.json, on random inputs: python repro.py FILE.py:NAME

The fault is in tracing the model's own code, which this folder does not hold. Name the model to trace it again.
"""

import sys
import tempfile

from penlight.cli import main

with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(["convert", *sys.argv[1:], *{shapes!r}, "--output", f"{{folder}}/model.tflite"]))
'''


def versions() -> dict[str, str]:
    found = {"penlight": __version__, "python": platform.python_version(), "platform": platform.platform()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def aten_text(module: fx.GraphModule) -> str:
    """A traced graph holds types and names, and no values of tensors."""

    def lines(graph: fx.Graph) -> Iterator[str]:
        for node in graph.nodes:
            fake = node.meta.get("val")
            kind = f": {dtypes.short_name(fake.dtype)}{list(fake.shape)}" if isinstance(fake, torch.Tensor) else ""
            arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
            what = registry.op_key(node.target) if node.op == "call_function" else node.op
            yield f"  {node.name}{kind} = {what}({', '.join(arguments)})"

    return "\n".join(line for name, graph in bodies.graphs_in(module) for line in (f"{name}:", *lines(graph)))


def kernel_text(graph: Graph) -> str:
    """Like `str(graph)`, which would show a weight that has a single element."""
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        if value.constant is None:
            return f"%{numbers.setdefault(value, len(numbers))}: {value.type}"
        shown = value.constant.load().tolist() if is_harmless(value.constant) else value.constant.name or "constant"
        return f"{shown}: {value.type}"

    def lines(region: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}graph({', '.join(map(name, region.inputs))})"
        for node in region.nodes:
            arguments = ", ".join([*map(name, node.operands), *(f"{k}={v}" for k, v in node.attrs.items())])
            call = f"{', '.join(map(name, node.results))} = {node.kernel.name}({arguments})"
            yield f"{indent}  {call}  # {node.source.module} {os.path.basename(node.source.file)}:{node.source.line}"
            for inner in node.regions:
                yield from lines(inner, indent + "    ")
        yield f"{indent}  return {', '.join(map(name, region.outputs))}"

    return "\n".join(lines(graph, ""))


def _without_values(text: str) -> str:
    """Messages may quote an element of an output, or a whole tensor."""
    text = re.sub(r"\btensor\(\s*[-\[\d][^()]*\)", "tensor(...)", re.sub(r", such as \S+ for \S+", "", text))
    return text.replace(str(Path.home()) + os.sep, "~" + os.sep)


def write_repro(
    folder: str | os.PathLike[str], error: Exception, facts: Mapping[str, Any], files: Mapping[str, str]
) -> None:
    report = {
        "version": FORMAT_VERSION,
        **facts,
        "error": {"type": type(error).__name__, "message": _without_values(str(error))},
        "versions": versions(),
    }
    contents = {"diagnostics.txt": _without_values("".join(traceback.format_exception(error))), **files}
    with atomic_folder(folder, "diagnostics.txt") as partial:
        (partial / REPORT).write_text(json.dumps(report, indent=2) + "\n")
        for name, text in contents.items():
            (partial / name).write_text(text.rstrip("\n") + "\n", encoding="utf-8")
    for name in set(_FILES) - contents.keys():  # of an earlier failure
        Path(folder, name).expanduser().unlink(missing_ok=True)
