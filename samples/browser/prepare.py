"""Fills out/browser with a page that classifies a photo. Serve it with `python -m http.server -d out/browser`."""

import json
import logging
import shutil
import subprocess
from pathlib import Path

import skimage.data
import torch
import transformers
from PIL import Image

import penlight

HERE, SITE = Path(__file__).parent, Path("out/browser")


class FromCanvas(torch.nn.Module):
    """Takes a canvas's pixels as they are: channels last, with alpha, from 0 to 255."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, rgba):
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        return self.model(((rgba[..., :3] / 255 - mean) / deviation).permute(0, 3, 1, 2)).logits.softmax(-1)


logging.disable(logging.WARNING)  # transformers loads torchao where it is installed, which warns of missing GPU code
classifier = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
model = FromCanvas(classifier).eval()
photo = Image.fromarray(skimage.data.chelsea()[:, 75:375]).resize((224, 224)).convert("RGBA")
pixels = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8).view(1, 224, 224, 4).float()

penlight.convert(model, (pixels,)).export(SITE / "model.tflite")
photo.save(SITE / "photo.png")
(SITE / "labels.json").write_text(json.dumps(classifier.config.id2label))
(SITE / "pytorch.json").write_text(json.dumps(model(pixels)[0].tolist()))
for name in ("index.html", "package.json"):
    shutil.copy(HERE / name, SITE)
subprocess.run([shutil.which("npm") or "npm", "install", "--silent", "--no-package-lock"], cwd=SITE, check=True)
print(f"Serve {SITE}, and open it in a browser.")
