"""Real models on real photos, in MediaPipe. These need torchvision and timm."""

import numpy as np
import pytest
import safetensors.torch
import torch

import penlight
from tests.cli.support import cli_fixture  # noqa: F401
from tests.tasks.support import in_mediapipe, normalized, photo

pytestmark = pytest.mark.full(shard="apps")

RESNET, DETR = "timm/resnet18.a1_in1k", "facebook/detr-resnet-50"


def test_a_timm_id_gives_its_classifier_and_labels(cli):
    import timm

    photos = [photo(name, f"{name}.png", (224, 224)) for name in ("chelsea", "coffee", "rocket")]
    model, names = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval(), timm.data.ImageNetInfo()

    cli.json("convert", RESNET, "--task", "image-classification", "-o", "m.tflite")

    for path, (best, *_) in zip(photos, in_mediapipe("classify", "m.tflite", *photos), strict=True):
        score, index = model(normalized(path))[0].softmax(0).max(0)
        assert best == {
            "label": names.index_to_description(index.item()),
            "score": pytest.approx(score.item(), abs=1e-3),
        }


def test_detr_gives_transformers_boxes(cli):
    import transformers

    path = photo("astronaut", "a.png", (320, 256))
    with torch.no_grad():
        outputs = transformers.AutoModelForObjectDetection.from_pretrained(DETR)(normalized(path))
    (expected,) = transformers.AutoImageProcessor.from_pretrained(DETR).post_process_object_detection(
        outputs, 0.5, [(256, 320)]
    )
    order, names = expected["scores"].argsort(descending=True), transformers.AutoConfig.from_pretrained(DETR).id2label

    cli.json("convert", DETR, "--task", "object-detection", "--shape", "1x3x256x320", "-o", "m.tflite")

    (found,) = in_mediapipe("detect", "m.tflite", path)
    assert [c["label"] for c in found] == [names[index] for index in expected["labels"][order].tolist()]
    assert found[0]["label"] == "person"
    np.testing.assert_allclose([c["score"] for c in found], expected["scores"][order], atol=1e-3)
    np.testing.assert_allclose([c["box"] for c in found], expected["boxes"][order], atol=2)


def test_a_torchvision_model_takes_fine_tuned_weights(cli):
    from torchvision import models

    model, path = models.squeezenet1_1(num_classes=4).eval(), photo("coffee", "a.png", (224, 224))
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")

    cli.json(
        "convert",
        "torchvision:squeezenet1_1",
        "--weights",
        "w.safetensors",
        "--task",
        "image-classification",
        "-o",
        "m.tflite",
    )

    found = sorted(penlight.predict("m.tflite", path).categories, key=lambda category: category.class_index)
    assert [c.score for c in found] == pytest.approx(model(normalized(path))[0].softmax(0).tolist(), abs=1e-4)
    assert "squeezenet1_0" in cli.refusal("convert", "torchvision:squeezenet", "-o", "m.tflite")
