"""Stand-ins for two of torchvision's functions, whose Python runs once for each class or box.

They compute the same with a few ops on whole tensors, so a detector's file has no loop over its detections.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

_BOXES, _HEADS = "torchvision.ops.boxes", "torchvision.models.detection.roi_heads"
_TRANSFORM = "torchvision.models.detection.transform"


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class is moved to a place of its own, where it overlaps no other."""
    extent = nn.functional.pad(boxes.flatten(), (0, 1)).max() + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes.dtype) * extent)[:, None], scores, iou_threshold)


def _resampling(first: Tensor, last: Tensor, source: int, size: int) -> Tensor:
    """For each box, the matrix that stretches `source` pixels bilinearly over the pixels from `first` to `last`."""
    inside = (torch.arange(size) - first[:, None]).float()
    span = (last - first + 1)[:, None].float()
    places = ((inside + 0.5) * (source / span.clamp(min=1)) - 0.5).clamp(0, source - 1)
    weights = (1 - (places[..., None] - torch.arange(source)).abs()).relu()
    return weights * ((inside >= 0) & (inside < span))[..., None]


def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    heads = sys.modules[_HEADS]
    masks, scale = heads.expand_masks(masks, padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    down = _resampling(top, bottom, masks.shape[-2], img_shape[0])
    across = _resampling(left, right, masks.shape[-1], img_shape[1])
    return torch.bmm(torch.bmm(down, masks[:, 0]), across.mT)[:, None]


def replacements(owner: nn.Module) -> Iterator[tuple[dict[str, object], str, Callable[..., Tensor]]]:
    """The globals, the name and the stand-in, if the model has a part of one of torchvision's detectors."""
    if _HEADS in sys.modules and any(
        type(m).__module__.startswith("torchvision.models.detection") for m in owner.modules()
    ):
        yield vars(sys.modules[_BOXES]), "batched_nms", batched_nms
        yield vars(sys.modules[_TRANSFORM]), "paste_masks_in_image", paste_masks_in_image
