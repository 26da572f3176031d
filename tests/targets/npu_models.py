"""The kinds of network that people put on an NPU, with fewer blocks and channels. Each takes a camera's bytes."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmarks import zoo


class FromCamera(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
        scores = self.model(((image.float() / 255 - mean) / std).permute(0, 3, 1, 2))
        return getattr(scores, "logits", scores)


class InvertedResidual(nn.Module):
    """MobileNetV3's block, with hard swish and squeeze-and-excitation."""

    def __init__(self, width, wide, stride):
        super().__init__()
        self.expand = nn.Sequential(
            *(nn.Conv2d(width, wide, 1), nn.BatchNorm2d(wide), nn.Hardswish()),
            *(nn.Conv2d(wide, wide, 5, stride, 2, groups=wide), nn.BatchNorm2d(wide), nn.Hardswish()),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU(), nn.Conv2d(8, wide, 1), nn.Hardsigmoid()
        )
        self.project = nn.Conv2d(wide, width, 1)

    def forward(self, x):
        wide = self.expand(x)
        y = self.project(wide * self.gate(wide))
        return x + y if x.shape == y.shape else y


class Segmenter(nn.Module):
    """A LayerNorm over channels, and a bilinear resize by 8."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.head = nn.Conv2d(3, 16, 8, 8), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        scores = self.head(self.norm(self.stem(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return F.interpolate(scores, scale_factor=8, mode="bilinear")


_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64, "image_size": 32}
_RESNET = {
    "layer_type": "basic",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32],
    "depths": [2, 1, 1],
    "num_labels": 10,
}
MODELS = {
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**_RESNET)),
    "mobilenet_v3": lambda: nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), InvertedResidual(16, 32, 2), InvertedResidual(16, 48, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**_VIT, patch_size=8, num_labels=10)),
    "unet": lambda: zoo.UNet((8, 16)),
    "segmenter": Segmenter,
}
