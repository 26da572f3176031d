"""Shows what a file saw in a photo: as a table, as JSON, or drawn on the photo."""

from __future__ import annotations

import colorsys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from penlight.cli.output import printable, table
from penlight.errors import UsageError
from penlight.support.files import atomic_file
from penlight.tasks.vision import settings
from penlight.tasks.vision.predicting import Prediction

if TYPE_CHECKING:
    from rich.table import Table

_GOLDEN_RATIO = 0.618


def as_json(prediction: Prediction) -> dict[str, object]:
    rows = [
        {"label": c.label, "index": c.class_index, "score": c.score, **({"box": c.box} if c.box else {})}
        for c in prediction.categories
    ]
    return {"task": prediction.task, "categories": rows}


def as_table(prediction: Prediction) -> Table | str:
    if not prediction.categories:
        return "Nothing was found. A lower --threshold shows more."
    header = ["label", "share of pixels" if prediction.task == settings.SEGMENTATION else "score"]
    header += ["left", "top", "right", "bottom"] if prediction.task == settings.DETECTION else []
    rows = [[c.label, f"{c.score:.3f}", *(f"{edge:.0f}" for edge in c.box or ())] for c in prediction.categories]
    return table(rows, header, range(1, len(header)))


def _color(index: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.75, 1))


def format_of(path: str) -> str:
    if (kind := Image.registered_extensions().get(Path(path).suffix.lower())) not in ("PNG", "JPEG", "WEBP", "BMP"):
        raise UsageError(f"--draw takes a file that ends in .png, .jpg, .webp or .bmp, not {path!r}.")
    return str(kind)


def draw(prediction: Prediction, photo: Image.Image, path: str) -> None:
    """Labels stand at their boxes, or else in the corner."""
    pixels = np.array(photo)
    for category in prediction.categories if prediction.mask is not None else ():
        inside = prediction.mask == category.class_index
        pixels[inside] = (pixels[inside] + np.array(_color(category.class_index))) // 2
    picture, height = Image.fromarray(pixels), max(12, min(photo.size) // 30)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(height)
    for line, category in reversed(list(enumerate(prediction.categories))):
        color, place = _color(category.class_index), (2.0, 1.3 * height * line)
        if category.box is not None:
            left, top, right, bottom = np.nan_to_num(category.box).clip(0, photo.size * 2).tolist()
            pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=height // 6)
            place = (left, top)
        caption = f"{printable(category.label)[:60]} {category.score:.2f}"
        pen.rectangle(pen.textbbox(place, caption, font), fill=color)
        pen.text(place, caption, "black", font)
    with atomic_file(path) as file:
        picture.save(file, format_of(path))
