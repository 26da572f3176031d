"""`--task` and its flags, as the arguments of `convert_task`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from penlight.cli import arrays, flags, images
from penlight.cli.labels import read_labels
from penlight.errors import UsageError
from penlight.tasks.vision.settings import Settings

if TYPE_CHECKING:
    from penlight.cli.user_code import Loaded


def _of_shape(shape: tuple[int, ...], origin: str) -> dict[str, object]:
    if len(shape) != 4 or shape[0] != 1 or shape[1] not in (1, 3):
        raise UsageError(f"--task needs the shape of one image, such as 1x3x224x224, but {origin} is {list(shape)}.")
    return {"size": shape[2:], **({"colors": "grey"} if shape[1] == 1 else {})}


def given_settings(arguments: argparse.Namespace) -> Settings:
    """What the command line says, checked before any model is loaded."""
    named = {name: getattr(arguments, name) for name in flags.TASK_SETTINGS}
    named["labels"] = None if arguments.labels is None else read_labels(arguments.labels, arguments.encoding)
    for name in flags.given(arguments, ("mean", "std")):
        named[name] = images.channel_values(getattr(arguments, name), 0, 3, flags.flag(name))
    if len(arguments.shape) > 1 or len(arguments.input) > 1 or (arguments.input and not flags.has_photo(arguments)):
        raise UsageError("--task takes at most one --shape, and one photo as --input, on which the file is checked.")
    settings = Settings(arguments.task, **named)
    for shape in map(arrays.parse_shape, arguments.shape):
        if shape.name or shape.dtype not in (None, "float32"):
            raise UsageError("--task names and types the file's input itself. Give --shape as 1x3x224x224.")
        settings = settings.completed(**_of_shape(shape.shape, "--shape"))
    return settings


def with_defaults(settings: Settings, loaded: Loaded) -> dict[str, Any]:
    """The keywords of `convert_task`. A source's own sample gives the size."""
    settings = settings.completed(**loaded.defaults)
    sample = loaded.args[0] if isinstance(loaded.args, tuple | list) and loaded.args else loaded.args
    sample = sample[0][None] if isinstance(sample, list) and sample else sample  # a detector's list of images
    if hasattr(sample, "shape") and (settings.size is None or len(sample.shape) == 4):
        settings = settings.completed(**_of_shape((1, *sample.shape[1:]), "the model's sample"))
    return dataclasses.asdict(settings)
