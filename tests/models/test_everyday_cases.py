"""Models as people write them, and models that are easily wrong away from their sample."""

import pytest

from tests.models import edge_cases, everyday_cases, python_cases
from tests.models.judge import cases_in, judge

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]

CASES = [*cases_in(everyday_cases), *cases_in(edge_cases), *cases_in(python_cases)]


@pytest.mark.parametrize("make_case", CASES, ids=lambda f: f.__name__)
def test_case_gives_pytorchs_answers_and_leaves_the_model_alone(make_case):
    judge(make_case)
