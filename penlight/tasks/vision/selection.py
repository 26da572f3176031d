"""Picks the best detections into a tensor of fixed length. A row is ymin, xmin, ymax, xmax, category and score."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from penlight import ops
from penlight.converter.kernels.suppression import non_max_suppression
from penlight.extension import lowers

LOWEST_SCORE = 0.01
"""Detections below it are left out."""
_MOST_CANDIDATES = 1024
_CATEGORY_SPACING = 4
"""In image widths. Boxes of different categories are moved this far apart, so that they never overlap."""


def _kept(rows: Tensor) -> Tensor:
    return rows * (rows[..., 5:] >= LOWEST_SCORE).float()


def best(rows: Tensor, count: int) -> Tensor:
    """The number of rows may depend on data."""
    padded = torch.cat([rows, rows.new_zeros(count, 6)])
    return _kept(padded[padded[:, 5].topk(count).indices])


@torch.library.custom_op("penlight::suppress", mutates_args=())
def _suppress(boxes: Tensor, ranks: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    """Of boxes that come best first, with positive ranks: the indices of those that stay, padded, and their count."""
    kept, left = [], ranks > 0
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for index, box in enumerate(boxes):
        if left[index]:
            kept.append(index)
            common = (torch.minimum(boxes[:, 2:], box[2:]) - torch.maximum(boxes[:, :2], box[:2])).relu().prod(1)
            left &= ~(common / (areas + areas[index] - common) >= overlap)
    padded = kept + [0] * (len(boxes) - len(kept))
    return torch.tensor(padded, dtype=torch.int32), torch.tensor(len(kept), dtype=torch.int32)


@_suppress.register_fake
def _suppress_shapes(boxes: Tensor, ranks: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    return ranks.new_empty(ranks.shape, dtype=torch.int32), ranks.new_empty((), dtype=torch.int32)


@lowers(_suppress)
def _suppress_builtin(boxes: ops.Value, ranks: ops.Value, overlap: float) -> Sequence[ops.Value]:
    return non_max_suppression(boxes, ranks, ops.constant(float(overlap)), ops.constant(0.0))


def best_apart(rows: Tensor, count: int, overlap: float) -> Tensor:
    """With non-maximum suppression within each category. A loop would add subgraphs, which MediaPipe refuses."""
    rows = best(rows, _MOST_CANDIDATES)
    ranks = torch.arange(len(rows), 0, -1) * (rows[:, 5] > 0).float()  # distinct, since TFLite breaks ties at will
    kept, found = _suppress(rows[:, :4] + _CATEGORY_SPACING * rows[:, 4:5], ranks, overlap)
    is_used = torch.arange(count, dtype=torch.int32) < found
    return rows[kept[:count] * is_used.int()] * is_used[:, None].float()


def best_by_arithmetic(rows: Tensor, count: int) -> Tensor:
    """The same for a GPU, which has no top-k: a row's place is the number of rows that beat it."""
    places = torch.arange(len(rows))
    column, line = rows[None, None, :, 5:], rows[None, None, None, :, 5]
    earlier = (places[None] < places[:, None]).float()
    ranks = ((line > column).float() + (line == column).float() * earlier).sum(-1).unsqueeze(2)
    chosen = (ranks == torch.arange(count).float()[:, None]).float()
    return _kept(chosen @ rows[None, None])[0, 0]


def _take_best(columns: Tensor, scores: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    """One round of greedy suppression within each category. `columns` is [1, 1, 5, N], and `scores` [1, 1, 1, N]."""
    highest = scores.amax(-1, keepdim=True)
    chosen = (scores == highest).float()
    # The first of equals. Two small digits, since a GPU's float16 cannot count far.
    for digit in _digits_of_places(scores.shape[-1]):
        weighted = chosen * digit
        chosen = (weighted == weighted.amax(-1, keepdim=True)).float()
    row = (columns * chosen).sum(-1, keepdim=True)
    low, high, own_low, own_high = columns[:, :, :2], columns[:, :, 2:4], row[:, :, :2], row[:, :, 2:4]
    sides = (torch.minimum(high, own_high) - torch.maximum(low, own_low)).relu()
    common = _area(sides)
    hidden = common > overlap * (_area(high - low) + _area(own_high - own_low) - common)
    alike = columns[:, :, 4:] == row[:, :, 4:]
    return torch.cat([row, highest], 2).mT, scores * (1 - hidden.float() * alike.float()) * (1 - chosen)


def _digits_of_places(count: int) -> tuple[Tensor, Tensor]:
    """Positive, and falling as the place rises."""
    places = torch.arange(count - 1, -1, -1)
    return (places // 1024 + 1).float(), (places % 1024 + 1).float()


def _area(sides: Tensor) -> Tensor:
    return sides[:, :, :1] * sides[:, :, 1:]


def best_apart_by_arithmetic(rows: Tensor, count: int, overlap: float) -> Tensor:
    """The same for a GPU, at about 30 ops for each row of the result."""
    columns, scores = rows.mT[None, None].split([5, 1], 2)
    found = []
    for _ in range(count):
        row, scores = _take_best(columns, scores, overlap)
        found.append(row)
    return _kept(torch.cat(found, 2))[0, 0]
