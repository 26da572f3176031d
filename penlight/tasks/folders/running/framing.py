"""Brings a photo to a model's size, as its image processor does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from penlight.tasks.vision.photos import Photo, as_picture

_MOST_STRETCH = 50


@dataclass(frozen=True)
class Framing:
    size: tuple[int, int]
    """Height and width."""
    resample: int
    before_crop: tuple[int, int] | int | None = None
    """The size, or the shortest edge, of the picture whose middle is taken. Without it, the whole is stretched."""

    def pixels(self, photo: Photo) -> np.ndarray:
        """As [1, height, width, 3], from 0 to 1."""
        picture, (height, width) = as_picture(photo), self.size
        if isinstance(edge := self.before_crop, int):
            tall, wide = (int(edge * min(side / min(picture.size), _MOST_STRETCH)) for side in picture.size[::-1])
        else:
            tall, wide = edge or self.size
        top, left = (tall - height) // 2, (wide - width) // 2
        framed = picture.resize((wide, tall), Image.Resampling(self.resample)).crop(
            (left, top, left + width, top + height)
        )
        return np.asarray(framed, np.float32)[None] / np.float32(255)
