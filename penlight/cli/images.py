"""Photos as the inputs of a model that says nothing of how it wants them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageOps

from penlight.errors import UsageError
from penlight.tasks.vision.photos import MODES, as_picture

UNNORMALIZED = "Images were scaled to 0..1. If the model expects them normalized, add --mean and --std."


def channel_values(text: str | None, default: float, channels: int, option: str) -> np.ndarray:
    try:
        values = np.array([default] if text is None else re.split(r"[,;\s]+", text.strip("[]() ")), np.float64)
    except ValueError:
        values = np.array([])
    if len(values) not in (1, channels) or not np.isfinite(values).all() or (option == "--std" and not values.all()):
        raise UsageError(f"{option} takes one number, or one for each of {channels} channels, but is {text!r}.")
    return values


def channel_axis(shape: Sequence[int]) -> int | None:
    return next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in MODES), None)


def as_input(path: Path | str, shape: Sequence[int], dtype: str, mean: str | None, std: str | None) -> np.ndarray:
    """Scaled to cover the input and cut at the centre. Floats run from 0 to 1 before they are normalized."""
    if (axis := channel_axis(shape)) is None:
        raise UsageError(f"{path} is a photo, but the input has the shape {list(shape)}. Give a .npy file.")
    channels, (height, width) = shape[axis], shape[2:] if axis == 1 else shape[1:3]
    pixels = np.asarray(ImageOps.fit(as_picture(path, channels), (width, height))).reshape(1, height, width, channels)
    if "float" in dtype:
        shift, spread = channel_values(mean, 0, channels, "--mean"), channel_values(std, 1, channels, "--std")
        pixels, dtype = (pixels / 255 - shift) / spread, dtype.replace("bfloat16", "float32")
    elif (mean, std) != (None, None):
        raise UsageError(f"--mean and --std would have no effect: the input takes {dtype} pixels.")
    return np.moveaxis(pixels, 3, axis).astype(dtype).repeat(shape[0], 0)
