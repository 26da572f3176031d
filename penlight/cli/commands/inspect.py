"""`penlight inspect`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping
from typing import Any

from penlight.cli import flags
from penlight.cli.output import Outcome, table, working
from penlight.cli.paths import check_output, existing_file
from penlight.errors import UsageError
from penlight.flatbuffer.reader import refusing_damage
from penlight.flatbuffer.soundness import read_sound_model
from penlight.inspection import wording
from penlight.inspection.snippets import snippet
from penlight.inspection.summary import entries, summarize
from penlight.runtime.interface import DEFAULT_SIGNATURE
from penlight.runtime.storage import Storage
from penlight.support.files import atomic_file

_SHOWN = 5
_ENDS_SHOWN = 12


def _metadata_rows(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "metadata", ", ".join(filter(None, map(found.get, ("name", "description", "version", "author", "license"))))
    for role, tensor in [*(("  input", x) for x in found["inputs"]), *(("  output", x) for x in found["outputs"])]:
        yield role, f"{tensor['name']}: {tensor['description']}"
        if numbers := tensor["normalization"]:
            yield (
                "",
                "normalized by " + " and ".join(f"{k} {', '.join(f'{x:g}' for x in v)}" for k, v in numbers.items()),
            )
        if labels := tensor["labels"]:
            yield "", f"{len(labels)} labels: {'; '.join(labels[:_SHOWN])}{'; ...' if len(labels) > _SHOWN else ''}"
    if found["files"]:
        yield "  files", ", ".join(f"{name} ({wording.size(size)})" for name, size in found["files"].items())


def _snippet(arguments: argparse.Namespace) -> Outcome:
    flags.refuse(arguments, ["html"], "--snippet prints only code")
    named = {
        entry.name: entry
        for entry in entries(read_sound_model(Storage.of_path(arguments.model).content, arguments.model))
    }
    name = arguments.signature or (next(iter(named)) if len(named) == 1 else DEFAULT_SIGNATURE)
    if name not in named:
        raise UsageError(f"Choose a signature of {arguments.model} with --signature, from: {', '.join(named)}.")
    file = os.path.expanduser(arguments.model) if arguments.snippet == "python" else os.path.basename(arguments.model)
    code = snippet(arguments.snippet, file, named[name])
    return Outcome({"language": arguments.snippet, "code": code}, [code])


def _rows(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    total = found["size_bytes"]
    yield "file", f"{found['file']}, {wording.size(total)}"
    for signature in found["signatures"]:
        ranges = [f"{name} {low or 1}..{high or ''}" for name, (low, high) in signature["ranges"].items()]
        yield "signature", ", ".join([signature["name"] or "(none)", *ranges])
        for role, ends in (("  input", signature["inputs"]), ("  output", signature["outputs"])):
            yield from ((role, f"{end['name']}: {wording.tensor_type(end)}") for end in ends[:_ENDS_SHOWN])
            if len(ends) > _ENDS_SHOWN:
                yield role, f"and {len(ends) - _ENDS_SHOWN} more"
    if found["standard_metadata"] is not None:
        yield from _metadata_rows(found["standard_metadata"])
    yield "ops", f"{sum(found['ops'].values())}: {wording.counts(found['ops'])}"
    for place, (kind, count) in enumerate(found["bytes"]["by_kind"].items()):
        yield "" if place else "bytes", f"{wording.size(count):>9} {count / total:6.1%}  {kind}"
    for place, constant in enumerate(found["bytes"]["largest"][:3]):
        share = f"{wording.size(constant['bytes']):>9} {constant['bytes'] / total:6.1%}"
        yield "" if place else "largest", f"{share}  {constant['name']} {constant['shape']}"
    yield "quantization", found["quantization"]["scheme"]
    if float_ops := found["quantization"]["float_ops"]:
        yield "  in float", wording.counts(float_ops)
    yield "oldest runtime", wording.runtime(found["oldest_runtime"])
    for memory in found["memory"]:
        signature = f"{memory['signature']}: " if len(found["memory"]) > 1 else ""
        yield "peak activations", signature + wording.peak(memory)
    for key, target in found["targets"].items():
        yield wording.TARGET_NAMES[key], f"{wording.verdict(target)}. {target['note']}"
        obstacles = target["obstacles"] or []
        for obstacle in obstacles[:_SHOWN]:
            yield "", f"{obstacle['count']} {obstacle['op']}, first at {obstacle['first_at']}: {obstacle['reason']}"
        if len(obstacles) > _SHOWN:
            yield "", f"and {len(obstacles) - _SHOWN} more kinds; see --html or --json"


def run(arguments: argparse.Namespace) -> Outcome:
    existing_file(arguments.model, "a .tflite file")
    if arguments.snippet is not None:
        return _snippet(arguments)
    flags.refuse(arguments, ["signature"], "it goes with --snippet")
    if arguments.html is not None:
        check_output(arguments.html, arguments.model)
    with working(f"Reading {arguments.model}"):
        found = summarize(arguments.model)
    with refusing_damage(arguments.model):
        rows = list(_rows(found))
    if arguments.html is not None:
        from penlight.inspection.page import render_page

        with atomic_file(arguments.html) as file:
            file.write(render_page(found).encode(errors="replace"))
        rows.append(("page", arguments.html))
    return Outcome(found, [table(rows)])
