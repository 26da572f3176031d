"""`Recipe("fp16", compute="float16")`."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import penlight
from penlight import Recipe
from penlight.flatbuffer.reader import read_metadata
from tests.support import assert_parity

ARM_PYTHON = Path(__file__).parents[2] / ".venv-arm" / "python"
RUN = """
import sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter
runner = Interpreter(model_path=sys.argv[1], num_threads=1).get_signature_runner()
np.save(sys.argv[3], runner(x=np.load(sys.argv[2]))["output_0"])
"""


class Loud(nn.Module):
    """Its squares and its mask are beyond float16, but none of its activations is."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(16, 32), nn.RMSNorm(32), nn.Linear(32, 8)

    def forward(self, x):
        y = self.norm(self.embed(x))
        mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu(1)
        return self.head(nn.functional.layer_norm((y @ y.mT / 8 + mask).softmax(-1) @ y * 500, (32,)))


def converted(compute):
    torch.manual_seed(0)
    model, x = Loud().eval(), torch.randn(1, 6, 16) * 1000
    return model, x, penlight.convert(model, x, quantize=Recipe("fp16", compute=compute))


@pytest.mark.slow
def test_the_file_asks_for_float16_and_means_the_same_here():
    model, x, edge = converted("float16")

    assert bytes(read_metadata(edge.model_content())["reduced_precision_support"]) == b"fp16accfp16"
    assert_parity(edge, model, (x,), tolerance=5e-3)


def test_every_layer_must_be_fp16():
    with pytest.raises(penlight.UsageError, match="whole file"):
        Recipe("fp16", {"head": "float"}, compute="float16")


@pytest.mark.full(shard="arm")
def test_arm_computes_in_float16_without_overflow(tmp_path):
    errors, paths = {}, [tmp_path / name for name in ("model.tflite", "x.npy", "y.npy")]
    for compute in ("float32", "float16"):
        model, x, edge = converted(compute)
        edge.export(paths[0])
        np.save(paths[1], x.numpy())
        subprocess.run([ARM_PYTHON, "-c", RUN, *paths], check=True)
        errors[compute] = np.abs(np.load(paths[2]) - edge(x)).max() / model(x).abs().max().item()

    assert errors["float32"] < 1e-5 < errors["float16"] < 2e-2
