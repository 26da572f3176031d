"""The end by which every file leaves, after any quantization: its target must take it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from penlight.errors import Problem, Source, UnsupportedOpsError
from penlight.flatbuffer.reader import read_metadata
from penlight.flatbuffer.soundness import read_sound_model
from penlight.runtime.edge_model import EdgeModel
from penlight.runtime.storage import Storage
from penlight.targets import all_targets
from penlight.targets.target import Obstacle, Target

TARGET_METADATA = "penlight/target"
"""The entry that names a file's target, unless that is the CPU."""


def recorded_target(edge: EdgeModel) -> Target:
    name = bytes(read_metadata(edge.executable.storage.content).get(TARGET_METADATA, b"")).decode(errors="replace")
    return all_targets().get(name, all_targets()["cpu"])


def source_in_file(obstacle: Obstacle) -> Source:
    return Source(obstacle.operator, ((obstacle.tensor, ""),))


def finish(edge: EdgeModel, target: Target, source_of: Callable[[Obstacle], Source] = source_in_file) -> EdgeModel:
    if target.obstacles is None:
        return edge
    model = read_sound_model(edge.executable.storage.content)
    if problems := [
        Problem(source_of(found), f"{found.operator}: {found.reason.rstrip('.')}. {target.advice}")
        for found in target.obstacles(model)
    ]:
        raise UnsupportedOpsError(problems, edge.signatures[0])
    if target.adapt is None:
        return edge
    target.adapt(model)
    adapted = EdgeModel(Storage.of_model(model), edge.executable.interfaces)
    adapted.report = dataclasses.replace(edge.report, size_bytes=len(adapted.executable.storage.content))
    return adapted
