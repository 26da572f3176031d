"""Compensated rounding on inputs that make its matrix of products singular, or huge."""

import numpy as np
import pytest

from penlight.quantize.calibration.calibrate import WIDEST_PRODUCTS
from penlight.quantize.calibration.compensate import Moments, compensated

INPUTS = {
    "all alike": lambda x: np.ones_like(x),
    "one direction": lambda x: x[:, :1] * x[:1],
    "one loud channel": lambda x: x * np.r_[1e9, np.ones(x.shape[1] - 1)],
    "huge": lambda x: x * 1e11,
    "tiny": lambda x: x * 1e-21,
    "zeros": np.zeros_like,
}


@pytest.mark.parametrize("name", INPUTS)
def test_it_stays_on_the_grid_and_loses_no_more_than_plain_rounding(name):
    chance = np.random.default_rng(0)
    x = INPUTS[name](chance.normal(size=(512, WIDEST_PRODUCTS))).astype(np.float32)
    weight = chance.normal(size=(64, WIDEST_PRODUCTS)).astype(np.float32)
    scales, moments = np.abs(weight).max(1, keepdims=True) / 7, Moments(WIDEST_PRODUCTS, with_products=True)
    moments.add(x)

    found = compensated(weight, scales, moments, (-7, 7))

    def loss(rounded):
        return np.linalg.norm(x.astype(np.float64) @ (rounded - weight).T)

    np.testing.assert_allclose(found / scales, np.rint(found / scales).clip(-7, 7), atol=1e-5)
    assert loss(found) <= loss(np.rint(weight / scales) * scales) * 1.001
