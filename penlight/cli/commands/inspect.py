"""`penlight inspect`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from penlight.cli.output import Outcome, table, working
from penlight.cli.paths import check_output, existing_file
from penlight.flatbuffer.reader import refusing_damage
from penlight.inspection import wording
from penlight.inspection.summary import summarize
from penlight.support.files import atomic_file

_SHOWN = 5
_ENDS_SHOWN = 12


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
