"""Ultralytics' models, judged by that package's own `predict` and `val`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import penlight
from penlight.flatbuffer.names import type_name
from tests.cli.support import cli_fixture  # noqa: F401
from tests.support import unpacked
from tests.tasks import yolos
from tests.tasks.support import in_mediapipe

pytestmark = pytest.mark.full(shard="ultralytics")

SIZE = 96
FIVE_TASKS = ["yolov8n", "yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-cls"]
END_TO_END = ["yolov10n", "yolo26n-seg", "yolo26n-pose", "yolo26n-obb"]
OTHERS = ["yolov3-tiny", "yolov5n", "yolov6n", "yolov9t", "yolo12n", "yolov8n-ghost", "yolov8n-pose-p6", "yolo26n"]


@pytest.fixture
def photo(cli):
    """The model's width and less than its height, so that it is padded but not resampled."""
    yolos.drawn(np.random.default_rng(5), (SIZE, 64))[0].save("photo.png")
    return "photo.png"


def by_the_owner(path, photo, **options):
    return yolos.library().YOLO(path)(photo, rect=False, verbose=False, **options)[0]


def assert_same_results(found, expected):
    for name in ("boxes", "obb", "keypoints", "probs", "masks"):
        if (part := getattr(expected, name)) is not None:
            differences = (getattr(found, name).data.float() - part.data.float()).abs()
            assert len(part.data) and (differences.mean() if name == "masks" else differences.max()) < 0.01, name
    assert found.names == expected.names and len(found) == len(expected) > 0


def assert_same_prediction(found, expected, pixels=0.05, score=1e-3):
    if expected.probs is not None:
        assert [c.class_index for c in found.categories] == expected.probs.top5
        return
    rows = expected.boxes if expected.obb is None else expected.obb
    assert len(rows) and len(found.categories) == len(rows)
    for row, owners in enumerate(rows):
        place = owners.xyxy[0].numpy() if expected.obb is None else owners.xyxyxyxy[0].mean(0).numpy()
        ours = min(
            (c for c in found.categories if c.label == expected.names[int(owners.cls)]),
            key=lambda c: (
                np.abs((c.box if c.corners is None else c.corners.mean(0)) - place).sum()
                + abs(c.score - owners.conf.item())
            ),
        )
        assert ours.score == pytest.approx(owners.conf.item(), abs=score)
        if expected.obb is None:
            assert ours.box == pytest.approx(place.tolist(), abs=pixels)
        else:
            assert np.abs(ours.corners[:, None] - owners.xyxyxyxy[0].numpy()).sum(2).min(1).max() < 2 * pixels
        if expected.keypoints is not None:
            np.testing.assert_allclose(ours.keypoints, expected.keypoints.data[row], atol=pixels)
        if expected.masks is not None:
            assert (ours.mask != expected.masks.data[row, 16:80].numpy()).mean() < 0.02


@pytest.mark.parametrize("name", [*FIVE_TASKS, *END_TO_END, "rtdetr-l"])
def test_its_own_loader_and_predict_give_the_checkpoints_results(name, cli, photo):
    if "rtdetr" in name:  # which stretches a photo
        Image.open(photo).resize((SIZE, SIZE)).save(photo)
    path, is_end_to_end = yolos.lively(f"{name}.yaml", "best.pt", photo), name in END_TO_END
    words = "convert", path, "--trust-remote-code", "--input", photo, *["--nms-iou", "1"] * is_end_to_end
    expected = by_the_owner(path, photo, **({"nms": False} if is_end_to_end else {}))

    cli.json(*words, "--format", "ultralytics", "-o", "own.tflite")
    cli.json(*words, "-o", "best.tflite")

    assert_same_results(by_the_owner("own.tflite", photo), expected)
    for file in ("own.tflite", "best.tflite"):
        assert_same_prediction(penlight.predict(file, photo), expected)
    assert cli.json("run", "best.tflite", "--input", photo, "--draw", "out.png")["categories"]
    assert cli("verify", "best.tflite", path, "--trust-remote-code", "--input", photo).status == 0


@pytest.mark.parametrize("name", OTHERS)
def test_each_family_converts_from_its_object_and_leaves_that_as_it_was(name, photo):
    Image.open(photo).resize((128, 128)).save(photo)
    model = yolos.library().YOLO(yolos.lively(f"{name}.yaml", "best.pt", photo))
    before = {key: x.clone() for key, x in model.model.state_dict().items()}

    edge = penlight.convert_task(model, sample=photo)

    assert before.keys() == model.model.state_dict().keys() and not model.model.model[-1].export
    assert_same_prediction(penlight.predict(edge, photo), by_the_owner("best.pt", photo))


@pytest.mark.parametrize(("name", "options"), [("yolo26n", {"nms_iou": 1}), ("yolov8n-seg", {}), ("rtdetr-l", {})])
def test_it_runs_whole_on_the_gpu(name, options, photo):
    path = yolos.lively(f"{name}.yaml", "best.pt", photo)

    edge = penlight.convert_task(path, trust_remote_code=True, target="gpu-float32", sample=photo, **options)

    assert "TOPK_V2" in edge.report.op_counts and any("GPU" in place for place in edge.report.checked_on)


@pytest.mark.parametrize(("name", "options"), [("yolo26n", {"nms_iou": 1}), ("yolov8n-seg", {})])
def test_a_yolo_runs_in_float16(name, options, photo):
    path = yolos.lively(f"{name}.yaml", "best.pt", photo)

    assert "GPU" in str(penlight.convert_task(path, trust_remote_code=True, target="gpu", **options).report.checked_on)


def test_an_rt_detr_that_finds_other_objects_in_float16_is_refused(photo):
    """With these weights, PyTorch's own half precision takes the encoder's features to a cosine of 0.95."""
    path = yolos.lively("rtdetr-l.yaml", "best.pt", photo)

    with pytest.raises(penlight.ParityError, match="not in float16"):
        penlight.convert_task(path, trust_remote_code=True, target="gpu")


def test_a_checkpoint_is_loaded_only_on_trust_and_the_process_stays_as_it_was(cli, photo):
    path = yolos.lively("yolov8n-cls.yaml", "best.pt", photo)
    script = (
        "import os, numpy, torch, penlight; from PIL import Image\n"
        "state = lambda: (dict(os.environ), Image.open, torch.save, numpy.get_printoptions())\n"
        "from penlight.sources.opening import load_source\n"
        "before = state(); load_source('best.pt', trust_remote_code=True); assert state() == before"
    )

    assert "--trust-remote-code" in cli.refusal("convert", path, "-o", "m.tflite")
    assert "Leave the task out" in cli.refusal(
        "convert", path, "--trust-remote-code", "--task", "pose", "-o", "m.tflite"
    )
    with pytest.raises(penlight.UsageError, match="convert_task"):
        penlight.convert(yolos.library().YOLO(path), (np.zeros((1, 3, 32, 32), np.float32),))
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"YOLO_CONFIG_DIR": os.getcwd()})


def test_a_trained_model_keeps_its_map_in_eight_bits(tmp_path):
    path, data = yolos.trained(tmp_path)
    options = {"trust_remote_code": True, "quantize": "int8", "calibration": tmp_path / "images" / "train"}

    def mean_ap(file):
        found = yolos.library().YOLO(file).val(data=data, batch=1, rect=False, plots=False, project=tmp_path)
        return 100 * found.box.map

    reached = mean_ap(path)
    assert reached > 70
    for integer_only, allowed in ((False, 1), (True, 2)):
        edge = penlight.convert_task(path, format="ultralytics", integer_only=integer_only, **options)
        edge.export(tmp_path / "m.tflite")
        assert mean_ap(tmp_path / "m.tflite") >= reached - allowed
    assert "float32" not in {type_name(tensor) for tensor in unpacked(edge).subgraphs[0].tensors}
    penlight.convert_task(path, **options).export(tmp_path / "m.tflite")
    photo = tmp_path / "images" / "val" / "0.png"
    expected = by_the_owner(path, photo, conf=0.5)
    assert_same_prediction(penlight.predict(tmp_path / "m.tflite", photo, threshold=0.5), expected, 2, 0.1)
    assert len(in_mediapipe("detect", tmp_path / "m.tflite", photo)[0]) == len(expected)
