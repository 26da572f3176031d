"""Converts a pretrained ResNet-50, prints its parity with PyTorch and classifies a photo."""

import logging

import skimage.data
import torch
import transformers

import penlight

logging.disable(logging.WARNING)  # transformers loads torchao where it is installed, which warns of missing GPU code
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
photo = torch.from_numpy(skimage.data.chelsea()[:, 75:375]).permute(2, 0, 1)[None] / 255
photo = torch.nn.functional.interpolate(photo, size=224, mode="bilinear", antialias=True)
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
pixels = (photo - mean) / deviation

edge = penlight.convert(model, (pixels,))
edge.export("out/resnet50.tflite")

print(edge.report)
print("The photo shows:", model.config.id2label[int(edge(pixels).logits.argmax())])
