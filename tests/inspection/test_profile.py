"""`bench --profile`."""

import pytest
import torch
from torch import nn

import penlight
from tests.cli.support import cli_fixture  # noqa: F401


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.SiLU()) for _ in range(11))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.flatten(1).topk(3).values


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "fp16"])
def test_every_op_is_timed_and_put_in_its_module(cli, scheme):
    penlight.convert(Net().eval(), torch.randn(1, 4, 8, 8), quantize=scheme).export("m.tflite")

    found = cli.json("bench", "m.tflite", "--profile", "--runs", "1")["profile"]

    assert all(op["ms"] > 0 for op in found["ops"])
    assert [op["module"] for op in found["ops"] if op["op"] == "CONV_2D"] == [f"blocks.{n}.0" for n in range(11)]
    assert [op["module"] for op in found["ops"] if op["op"] == "MUL"] == [f"blocks.{n}.1" for n in range(11)]
    assert "TOPK_V2" in found["outside_delegate"] and "CONV_2D" not in found["outside_delegate"]
    assert found["by_module"]["blocks"] == pytest.approx(sum(found["by_module"][f"blocks.{n}"] for n in range(11)))
