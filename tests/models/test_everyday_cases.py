"""Models as people write them, and models that are easily wrong away from their sample."""

import pytest

from tests.models import edge_cases, everyday_cases
from tests.models.judge import cases_in, judge

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]

KNOWN_GAPS = {
    # Python in forward
    "state_none_at_first",
    "state_number_at_first",
    "state_in_tensor_attribute",
    "state_in_growing_list",
    "state_step_counter",
    "state_first_call_flag",
    "buffer_data_assignment",
    "except_hides_branch",
    "lazy_cache",
    "list_kept_for_inspection",
    "if_early_exit",
    "if_overflow_clamp",
    "if_mask_any",
    "if_constant_buffer",
    "while_on_tensor",
    "assert_on_values",
    "slice_by_tensor_value",
    "data_attribute_read",
    "numpy_on_constants",
    "numpy_on_inputs",
    "gradient_in_forward",
    "distribution_in_forward",
    "stock_decoder_causal_mask",
    "autocast_region",
    "loop_over_chosen_experts",
    "sizes_through_a_tensor",
    "python_copy_of_tensors",
    "write_through_einsum_view",
    "write_through_meshgrid_view",
    # TorchScript and quantized modules
}
CASES = [
    pytest.param(f, id=f.__name__, marks=[pytest.mark.xfail(reason="a known gap")] if f.__name__ in KNOWN_GAPS else [])
    for module in (everyday_cases, edge_cases)
    for f in cases_in(module)
]


@pytest.mark.parametrize("make_case", CASES)
def test_case_gives_pytorchs_answers_and_leaves_the_model_alone(make_case):
    judge(make_case)
