"""Each integer kernel, through the stock interpreter with and without XNNPACK."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import nn
from torch.nn import functional as F

import penlight
from tests.quantize.models import batches, tensor_types

SLOPES, PLACES = torch.tensor([0.1, 0.2, -0.3, 0.4]), torch.tensor([3, 0, 0, 2])
FUNCTIONS = {
    "arithmetic": lambda x: (x + x.flip(1), x - 0.5, x * x.flip(2), -x, x.square(), x.abs(), x / (x.abs() + 1)),
    "squared difference": lambda x: ((x - x.mean(-1, keepdim=True)) ** 2).mean(-1),
    "roots": lambda x: ((x.abs() + 1).sqrt(), (x.abs() + 1).rsqrt(), (x.abs() + 1).log(), (x / 4).exp()),
    "rectifiers": lambda x: (x.relu(), F.relu6(x * 4), F.hardtanh(x), F.leaky_relu(x, 0.2), F.prelu(x, SLOPES)),
    "curves": lambda x: (F.elu(x), F.gelu(x), F.hardswish(x), F.hardsigmoid(x), x.sigmoid(), x.tanh(), F.silu(x)),
    "softmax": lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(1)),
    "reductions": lambda x: (x.sum(1), x.mean((2, 3)), x.amax(2), x.amin(-1), x.topk(2).values),
    "norms": lambda x: (F.layer_norm(x, (6,)), F.rms_norm(x, (6,)), F.group_norm(x, 2), F.normalize(x, dim=-1)),
    "products": lambda x: (x @ x.transpose(2, 3), F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "joins": lambda x: (
        torch.cat([x, x * 3], 1),
        torch.stack([x, x + 1]),
        x.repeat(1, 2, 1, 1),
        x[:, :1].expand(x.shape),
    ),
    "parts": lambda x: (
        *x.chunk(2, 1),
        *x.split([1, 3], 1),
        *x.unbind(0),
        x[..., ::2],
        x[:, PLACES],
        x[:, PLACES, PLACES],
    ),
    "pads": lambda x: (F.pad(x, (1, 2)), F.pad(x, (1, 2), value=9.0), F.pad(x, (1, 1, 1, 1), "reflect")),
    "pools": lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.pixel_shuffle(x, 2)),
    "resizes": lambda x: (F.interpolate(x, scale_factor=2.0), F.interpolate(x, scale_factor=2.0, mode="bilinear")),
    "choices": lambda x: (x.clamp(-0.5, 2), torch.maximum(x, x.flip(1)), torch.where(x > 0, x, x * 0.1), (x < 99) * x),
    "far scales": lambda x: (x * 1e4 + x.flip(1), x * 1e-5 * x, (x + 50) - (x.flip(1) + 50), (x * 1e3).relu() + 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_integer_kernels_follow_pytorch(name, scheme):
    function, samples = FUNCTIONS[name], batches(9, 2, 4, 8, 6)

    edge = penlight.convert(function, samples[0], quantize=scheme, calibration=samples, integer_only=True)

    assert "FLOAT32" not in tensor_types(edge)
    assert min(found.cosine for found in edge.report.quantization.outputs) > 0.98, str(edge.report)
    plain = Interpreter(
        model_content=edge.model_content(),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    (info,) = edge.executable.interface(None).inputs
    results = plain.get_signature_runner()(x=info.to_integers(samples[0][0].numpy()))
    expected = function(*samples[0])
    for info, wanted in zip(
        edge.executable.interface(None).outputs, expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        assert np.linalg.norm(info.to_floats(results[info.name]) - wanted.numpy()) < 0.25 * wanted.norm(), info.name


def test_dead_channels_and_huge_biases_survive():
    model = nn.Linear(16, 8)
    with torch.no_grad():
        model.weight[0], model.weight[1] = 0, 1e-12
    samples = batches(5, 4, 16)

    edge = penlight.convert(model, samples[0], quantize="int8", calibration=samples)

    np.testing.assert_allclose(edge(*samples[0]), model(*samples[0]).detach(), atol=0.05)
