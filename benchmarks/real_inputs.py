"""Pretrained models, and real inputs for them from what Python and its packages ship."""

import random
import re
from importlib import resources
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
TOKENS = 128
CALIBRATION_PHOTOS = ["rocket.jpg", "ihc.png", "camera.png", "grass.png", "china.jpg", "flower.jpg"]
TEST_PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "coins.png", "brick.png"]


class SentenceEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, args_0: torch.Tensor, args_1: torch.Tensor) -> torch.Tensor:
        """Token ids and their mask, named as litert-torch names them."""
        states = self.bert(input_ids=args_0, attention_mask=args_1).last_hidden_state
        mask = args_1.unsqueeze(-1).float()
        return (states * mask).sum(1) / mask.sum(1)


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, args_0: torch.Tensor) -> torch.Tensor:
        return self.network(args_0).logits


def build(name: str) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return (SentenceEncoder() if name == "minilm" else Classifier({"resnet50": RESNET, "vit": VIT}[name])).eval()


def prose(count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Distinct paragraphs, half from the Python reference and half from scikit-learn's notes on its data sets."""
    notes = [
        f.read_text()
        for f in sorted(resources.files("sklearn.datasets.descr").iterdir(), key=str)
        if f.name.endswith("rst")
    ]

    def paragraphs(texts: list[str]) -> list[str]:
        found = sorted({" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text)})
        wordy = [text for text in found if len(text) > 60 and len(re.findall(r"[a-z ]", text)) > 0.85 * len(text)]
        return random.Random(0).sample(wordy, len(wordy))

    chosen = paragraphs(notes)[: count // 2]
    chosen += paragraphs(list(topics.values()))[: count - len(chosen)]
    random.Random(0).shuffle(chosen)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(chosen, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    return list(zip(batch["input_ids"].split(1), batch["attention_mask"].split(1), strict=True))


def as_arrays(sample: tuple[torch.Tensor, ...]) -> list[np.ndarray]:
    """In the types that both converters' files take."""
    return [(x if x.is_floating_point() else x.int()).numpy() for x in sample]


def crops(photos: list[str], count: int, for_vit: bool = False) -> list[tuple[torch.Tensor]]:
    """Random squares of scikit-image's and scikit-learn's photos, normalized for ImageNet or to -1..1."""
    folders = [resources.files("skimage") / "data", resources.files("sklearn.datasets.images")]
    images = [
        Image.open(next(str(f / name) for f in folders if (f / name).is_file())).convert("RGB") for name in photos
    ]
    chance, found = random.Random(0), []
    for image in (images[index % len(images)] for index in range(count)):
        side = int(min(image.size) * chance.uniform(0.4, 1))
        left, top = (chance.randint(0, size - side) for size in image.size)
        pixels = np.asarray(image.resize((224, 224), Image.BICUBIC, (left, top, left + side, top + side))) / 255
        normal = 2 * pixels - 1 if for_vit else (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        found.append((torch.tensor(normal, dtype=torch.float32).permute(2, 0, 1)[None].contiguous(),))
    return found
