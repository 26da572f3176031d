"""Verification catches a wrong file where the sample hides it, and passes a right one where PyTorch wavers."""

import numpy as np
import pytest
import torch

import penlight
from penlight.runtime.measure import Tolerance, measure

LABELS = dict.fromkeys(("output", "case", "expected_from", "actual_from"), "")


def traced_as(wrong, right):
    """A model whose file computes `wrong`."""
    return lambda x: wrong(x) if torch.compiler.is_exporting() else right(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "right", "sample"),
    [
        (lambda x: x[x > 0] * 2, lambda x: x[x > 0], -torch.rand(8)),
        (torch.sin, torch.tanh, torch.zeros(8)),
        (lambda x: x * torch.tensor([640, 640, 1.1]), lambda x: x * torch.tensor([640, 640, 1]), torch.rand(5, 3)),
        (lambda x: x.topk(3, largest=False).indices, lambda x: x.topk(3).indices, torch.rand(9)),
    ],
    ids=["empty output", "zeros", "scores beside boxes", "wrong order"],
)
def test_a_wrong_file_is_caught(wrong, right, sample):
    with pytest.raises(penlight.ParityError):
        penlight.convert(traced_as(wrong, right), sample)


def test_near_ties_may_swap_and_the_report_says_so():
    def best_rows(nudge):
        def model(x):
            values, places = (x[:, 0] + nudge * torch.arange(6)).topk(3)
            return values, places, x[places]

        return model

    sample = torch.tensor([[1.0, 10], [0.5, 20], [1.0, 30], [0.1, 40], [0.5, 50], [0.0, 60]])
    report = penlight.convert(traced_as(best_rows(3e-7), best_rows(-3e-7)), sample).report

    assert report.parity.ok
    assert any("Near-ties" in note for note in report.notes)


@pytest.mark.slow
def test_the_report_says_when_an_output_never_varied():
    report = penlight.convert(lambda x: x[x > 1e6], torch.rand(4)).report
    assert any("was empty on every input" in note for note in report.notes)


@pytest.mark.slow
def test_made_up_values_do_not_fail_a_right_but_touchy_model():
    assert penlight.convert(
        lambda x: (x * 1e6).exp2().clamp(max=1e5).sin() + (x * 1e6).cos(), torch.zeros(64)
    ).report.parity.ok


@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_column_is_judged_by_its_own_scale_but_may_carry_the_common_noise(axis):
    generator, tolerance = np.random.default_rng(0), Tolerance(1e-3, 1e-6)
    expected = (generator.random((20, 5)) * [640, 640, 640, 640, 1]).astype(np.float32)
    noisy = expected + generator.normal(0, 0.02, expected.shape).astype(np.float32)
    wrong = expected + np.float32([0, 0, 0, 0, 0.05])

    assert measure(*(np.moveaxis(x, 1, axis) for x in (expected, noisy)), tolerance, **LABELS).ok
    assert not measure(*(np.moveaxis(x, 1, axis) for x in (expected, wrong)), tolerance, **LABELS).ok
