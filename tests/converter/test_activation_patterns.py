"""A hand-written activation becomes a builtin only if it is that function everywhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import check

pytestmark = pytest.mark.slow


def inner(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


GELUS = [
    lambda x: 0.5 * x * (1 + torch.tanh(inner(x))),
    lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    lambda x: x * torch.sigmoid(2 * inner(x)),
    lambda x: x / (1 + torch.exp(-2 * inner(x))),
    lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
]
HARD_SWISHES = [
    lambda x: x * F.relu6(x + 3) / 6,
    lambda x: x * F.hardsigmoid(x),
    lambda x: x * (x / 6 + 0.5).clamp(0, 1),
]
LOOKALIKES = [
    lambda x: x * F.relu6(x + 3.01) / 6,
    lambda x: x * torch.where(x < 7, F.relu6(x + 3), torch.where(x > 7, 6.0, 0.0)) / 6,
    lambda x: x.clamp(max=900) * F.relu6(x + 3) / 6,
    lambda x: 0.5 * x * (1 + torch.tanh(inner(x) * 1.001)),
    lambda x: 0.5 * torch.where((x * 0.01 - 1).abs() < 0.02, 0.0, x) * (1 + torch.tanh(inner(x))),
]


def op_counts(functions):
    samples = [torch.tensor([-50, -3.5, -1, 0, 0.3, 2, 7, 100, 1000]) for _ in functions]
    return check(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], *samples).report.op_counts


def test_each_spelling_becomes_its_builtin():
    assert op_counts(GELUS + HARD_SWISHES) == {"GELU": len(GELUS), "HARD_SWISH": len(HARD_SWISHES)}


def test_lookalikes_stay_as_written():
    assert not op_counts(LOOKALIKES).keys() & {"GELU", "HARD_SWISH"}
