"""Random models give PyTorch's answers at other sizes and on other values than their samples'."""

import pytest

from tests.models.random_models import check


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 15, 31, 47])
def test_a_random_model_gives_pytorchs_answers(seed):
    check(seed)
