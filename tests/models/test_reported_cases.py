import inspect

import pytest

import penlight
from tests.models import reported_cases
from tests.support import assert_parity

CASES = [f for f in vars(reported_cases).values() if inspect.isfunction(f) and f.__module__ == reported_cases.__name__]


@pytest.mark.parametrize("make_case", CASES, ids=lambda f: f.__name__)
def test_reported_case_gives_pytorchs_answer(make_case):
    case = make_case()
    half = make_case is reported_cases.half_precision_model

    edge = penlight.convert(case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes, verify=False)

    for args in filter(None, (case.args, case.other_args)):
        assert_parity(edge, case.model, args, case.kwargs, tolerance=2e-3 if half else 1e-4)
