"""torchvision's ops, which Penlight knows by name. The references here follow their documented definitions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import check

pytestmark = pytest.mark.slow


def pixel(image, y, x):
    """A bilinear reading of every channel, with zeros around the image."""
    total = torch.zeros(image.shape[0])
    for row, column in itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1)):
        if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]:
            total += image[:, row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


def roi_align(images, rois, scale, height, width, ratio, aligned):
    result = images.new_zeros(len(rois), images.shape[1], height, width)
    for index, (batch, *corners) in enumerate(rois.tolist()):
        left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
        tall, wide = (n if aligned else max(n, 1) for n in (bottom - top, right - left))
        down, across = (ratio if ratio > 0 else math.ceil(n) for n in (tall / height, wide / width))
        for row, column, i, j in itertools.product(range(height), range(width), range(down), range(across)):
            y, x = top + (row + (i + 0.5) / down) * tall / height, left + (column + (j + 0.5) / across) * wide / width
            if -1 <= y <= images.shape[2] and -1 <= x <= images.shape[3]:
                inside = min(max(y, 0), images.shape[2] - 1), min(max(x, 0), images.shape[3] - 1)
                result[index, :, row, column] += pixel(images[int(batch)], *inside) / (down * across)
    return result


def deform_conv2d(images, weight, offsets, mask, bias, *settings):
    *geometry, groups, offset_groups, use_mask = settings
    stride, padding, dilation = geometry[:2], geometry[2:4], geometry[4:]
    (batch, channels), (rows, columns), taps = images.shape[:2], offsets.shape[2:], weight[0, 0].numel()
    patches = images.new_zeros(batch, offset_groups, channels // offset_groups, taps, rows, columns)
    for n, group, tap, row, column in itertools.product(*map(range, (batch, offset_groups, taps, rows, columns))):
        place = [
            at * stride[axis]
            - padding[axis]
            + cell * dilation[axis]
            + offsets[n, 2 * (group * taps + tap) + axis, row, column].item()
            for axis, (at, cell) in enumerate(zip((row, column), divmod(tap, weight.shape[3]), strict=True))
        ]
        gain = mask[n, group * taps + tap, row, column] if use_mask else 1
        patches[n, group, :, tap, row, column] = pixel(images[n].chunk(offset_groups)[group], *place) * gain
    return F.conv2d(patches.flatten(1, 3), weight.flatten(1)[..., None, None], bias, groups=groups)


@pytest.fixture(scope="module")
def torchvision_ops():
    """The real ops if torchvision is loaded, else ops of the same names and schemas."""
    if hasattr(torch.ops.torchvision, "roi_align"):
        yield torch.ops.torchvision
        return
    library = torch.library.Library("torchvision", "FRAGMENT")
    library.define(
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
        "int sampling_ratio, bool aligned) -> Tensor"
    )
    library.define(
        "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
        "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, "
        "SymInt offset_groups, bool use_mask) -> Tensor"
    )
    library.impl("roi_align", roi_align, "CPU")
    library.impl("roi_align", lambda x, rois, _, h, w, *__: x.new_empty(rois.shape[0], x.shape[1], h, w), "Meta")
    library.impl("deform_conv2d", deform_conv2d, "CPU")
    library.impl("deform_conv2d", lambda x, w, at, *_: x.new_empty(x.shape[0], w.shape[0], *at.shape[2:]), "Meta")
    yield torch.ops.torchvision


def test_roi_align_with_fixed_and_adaptive_sampling(torchvision_ops):
    def model(images, rois):
        settings = itertools.product((-1, 2, 3), (False, True))
        return [torchvision_ops.roi_align(images, rois, 0.5, 2, 3, *setting) for setting in settings]

    rois = torch.tensor(
        [[0, 1.3, 2.2, 14.1, 11.9], [1, -6.1, -4.2, 30.3, 9.1], [1, 4.2, 4.3, 4.6, 5.1], [0, 3, 3, 3, 3]]
    )

    check(model, torch.randn(2, 3, 8, 10), rois)


def test_deform_conv2d_with_groups_and_a_mask(torchvision_ops):
    weight, bias = torch.randn(6, 2, 2, 3), torch.randn(6)

    def model(images, offsets, mask):
        return [
            torchvision_ops.deform_conv2d(images, weight, offsets, given, bias, 2, 1, 1, 0, 1, 2, 2, 2, use_mask)
            for given, use_mask in ((mask, True), (torch.zeros(2, 1), False))
        ]

    check(model, torch.randn(2, 4, 6, 7), torch.randn(2, 24, 4, 3) * 2, torch.rand(2, 12, 4, 3))
