"""torchvision's detectors with random weights, small enough to convert in a test."""

import torch
from torch import nn
from torchvision.models import detection, resnet18
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

SIZES = {"min_size": 96, "max_size": 128}


def _backbone(levels, extra=None):
    layers = {f"layer{level}": str(index) for index, level in enumerate(levels)}
    return BackboneWithFPN(resnet18(), layers, [32 * 2**level for level in levels], 64, extra)


def _spread(model, *heads):
    """Fresh weights give nearly equal scores, whose order rounding would decide."""
    for head in heads:
        for layer in head.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
    model.train()
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1.0
        model.backbone(torch.randn(4, 3, 96, 96))
    return model.eval()


def ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=4, topk_candidates=20, detections_per_img=15
    )
    return _spread(model, model.head.classification_head)


def retinanet():
    backbone = _backbone([2, 3, 4], LastLevelP6P7(64, 64))
    model = detection.RetinaNet(backbone, 3, topk_candidates=20, detections_per_img=15, **SIZES)
    return _spread(model, model.head.classification_head)


def fcos():
    anchors = AnchorGenerator(((4,), (8,), (16,), (32,)), ((1.0,),) * 4)
    head = detection.fcos.FCOSHead(64, 1, 3, num_convs=1)
    limits = {"topk_candidates": 20, "detections_per_img": 15}
    return _spread(
        detection.FCOS(_backbone([1, 2, 3]), 3, anchor_generator=anchors, head=head, **limits, **SIZES), head
    )


_PROPOSALS = {"rpn_pre_nms_top_n_test": 30, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 8}


def faster_rcnn():
    return _spread(detection.FasterRCNN(_backbone([1, 2, 3, 4]), 3, **_PROPOSALS, **SIZES))


def mask_rcnn():
    return _spread(detection.MaskRCNN(_backbone([1, 2, 3, 4]), 3, **_PROPOSALS, **SIZES))
