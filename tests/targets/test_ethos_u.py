"""`target="ethos-u"`, against Arm's compiler."""

import re

import pytest
import torch
from torch import nn

import penlight
from tests.targets.kernel_cases import Function
from tests.targets.npu_models import MODELS, FromCamera

pytestmark = pytest.mark.slow


def verdict(edge):
    return edge.report.checked_on["Vela, for ethos-u55-128"]


@pytest.mark.parametrize("name", MODELS)
def test_a_camera_model_runs_wholly_on_the_npu(name):
    images = list(torch.randint(256, (4, 1, 32, 32, 3), dtype=torch.uint8))

    edge = penlight.convert(FromCamera(MODELS[name]()).eval(), images[0], target="ethos-u", calibration=images)

    assert re.match(r"100.0% of \d+ ops on the NPU, an estimated [\d,]+ cycles and \d+ KiB", verdict(edge)), edge.report
    assert edge.report.quantization.cosine > 0.98
    assert penlight.load(edge.model_content()).raw(images[0]).dtype == "int8"


def test_a_streaming_model_runs_wholly_on_the_npu():
    class Spotter(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.Conv1d(16, 24, 5, dilation=4), nn.Linear(24, 3)
            self.register_buffer("past", torch.zeros(1, 16, 16))

        def forward(self, frames):
            window = torch.cat([self.past, frames], 1)
            self.past = window[:, 1:]
            return self.head(self.layer(window.mT).mT.relu())

    frames = list(torch.randn(20, 1, 1, 16))

    edge = penlight.convert(Spotter().eval(), frames[0], target="ethos-u", calibration=frames)

    assert verdict(edge).startswith("100.0%"), edge.report


def test_an_op_that_stays_on_the_cpu_is_named_with_its_line():
    def forward(x, head):
        return head(x).tanh() / (x.abs() + 1)

    rows = list(torch.randn(4, 1, 16))

    edge = penlight.convert(Function(forward, head=nn.Linear(16, 16)), rows[0], target="ethos-u", calibration=rows)

    assert not verdict(edge).startswith("100")
    assert re.search(r"DIV stays on the CPU: .*test_ethos_u.py:\d+ return head\(x\)", str(edge.report))


def test_it_needs_calibration_and_integers():
    with pytest.raises(penlight.UsageError, match="integers alone, so it needs calibration="):
        penlight.convert(nn.Linear(4, 4), torch.randn(1, 4), target="ethos-u")
    with pytest.raises(penlight.UsageError, match="fp16"):
        penlight.convert(nn.Linear(4, 4), torch.randn(1, 4), target="ethos-u", quantize="fp16", calibration=[])
