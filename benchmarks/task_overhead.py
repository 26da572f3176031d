"""What a task's preprocessing and softmax add to ResNet-18's latency: `python -m benchmarks.task_overhead`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter

import penlight
from benchmarks.latency import prepared


def cpu_seconds(interpreter: Interpreter) -> float:
    start = time.thread_time()
    interpreter.invoke()
    return time.thread_time() - start


def main() -> None:
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config).eval()
    pixels = np.random.default_rng(0).integers(256, size=(1, 224, 224, 3), dtype=np.uint8)
    normalization = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    floats, bare = torch.from_numpy(pixels / 255).float(), penlight.to_channel_last_io(model, [0])
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "bare.tflite"), Path(folder, "task.tflite")
        for scheme in (None, "int8"):
            penlight.convert(bare, floats, quantize=scheme, calibration=scheme and [floats]).export(paths[0])
            options = {"quantize": scheme, "calibration": scheme and [pixels], **normalization}
            penlight.convert_task(model, "image-classification", size=224, **options).export(paths[1])
            both = [prepared(path, [pixels], threads=1) for path in paths]
            before, after = np.min([[cpu_seconds(one) for one in both] for _ in range(150)], axis=0)
            print(f"{scheme or 'float'}: {after / before - 1:+.1%} on {1000 * before:.2f} ms")


if __name__ == "__main__":
    main()
