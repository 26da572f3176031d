"""What a model's own config says of its labels and its preprocessing."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from penlight.pretrained.loading import Checkpoint, import_transformers

_USUAL_SIZE = 224


def of_processor(processor: Callable[..., Any], side: int = _USUAL_SIZE) -> dict[str, object]:
    """Found by running it on plain colours, since each class has settings of its own for the same arithmetic."""

    def prepared(color: tuple[int, int, int]) -> np.ndarray:
        picture = Image.new("RGB", (side, side), color)
        return np.asarray(processor(images=picture, return_tensors="pt")["pixel_values"], np.float64)[0]

    pictures = [prepared(color) for color in ((0, 0, 0), (255, 255, 255), (255, 0, 0))]
    if pictures[0].ndim != 3:  # tiles or frames
        return {}
    channels, height, width = pictures[0].shape
    black, white, red = (picture[:, height // 2, width // 2] for picture in pictures)
    std = 1 / (white - black)
    colors = "grey" if channels == 1 else "bgr" if np.argmax((red - black) * std) == 2 else "rgb"
    return {"size": (height, width), "mean": (0 - black * std).round(6), "std": std.round(8), "colors": colors}


def _of_transformers(model: Any) -> dict[str, object]:
    config, found = model.config, dict[str, object]()
    vision = getattr(config, "vision_config", None) or config
    if isinstance(size := getattr(vision, "image_size", None), int | list | tuple):
        found["size"] = size
    if model.name_or_path:
        processor = Checkpoint(model.name_or_path).optional(import_transformers().AutoImageProcessor)
        found |= {} if processor is None else of_processor(processor)
    names = getattr(config, "id2label", None)
    if names and not all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names.values()):
        found["labels"] = names
    if getattr(config, "problem_type", None) == "multi_label_classification":
        found["activation"] = "sigmoid"
    return found


def _of_timm(model: Any) -> dict[str, object]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    config = model.pretrained_cfg
    found = {"size": config["input_size"][1:], "mean": config["mean"], "std": config["std"]}
    if config.get("label_names"):
        return found | {"labels": config["label_names"]}
    subset = infer_imagenet_subset(model)
    return found | ({} if subset is None else {"labels": ImageNetInfo(subset).label_descriptions()})


def defaults_of(model: object) -> dict[str, object]:
    """By the names of the fields of `Settings`."""
    if not isinstance(model, nn.Module):
        return {}
    if hasattr(model, "config") and hasattr(model, "name_or_path"):
        return _of_transformers(model)
    return _of_timm(model) if {"input_size", "mean", "std"} <= set(getattr(model, "pretrained_cfg", ())) else {}
