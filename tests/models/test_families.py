"""Models that others wrote, converted as they are and compared on inputs other than the sample."""

import pytest
import torch

import penlight
from tests.models import families, shrunk
from tests.support import assert_parity

pytestmark = pytest.mark.full(shard="families")


@pytest.mark.parametrize("name", families.FAMILIES)
def test_family_gives_pytorchs_answers(name):
    model, make_inputs = families.FAMILIES[name]()
    edge = penlight.convert(model.eval(), make_inputs())

    assert_parity(edge, model, make_inputs(), tolerance=1e-3)


@pytest.mark.parametrize(
    "kind",
    [
        *("cohere2_moe", "deepseek_v3", "ernie4_5_moe", "exaone_moe", "flex_olmo", "fsmt", "glm4_moe", "glm4_moe_lite"),
        *("granitemoeshared", "jamba", "minimax", "minimax_m2", "qwen2_moe", "solar_open"),
    ],
)
def test_a_model_type_with_its_default_settings_gives_pytorchs_answers(kind):
    model, make_inputs = shrunk.build(kind)
    edge = penlight.convert(model, make_inputs())

    assert_parity(edge, model, make_inputs(), tolerance=1e-3)


def test_vits_without_noise_gives_pytorchs_waveform_for_another_text():
    model = families.First(families.vits(), "input_ids")
    model.model.noise_scale = model.model.noise_scale_duration = 0.0
    edge = penlight.convert(model, torch.randint(3, 50, (1, 8)))

    assert_parity(edge, model, (torch.randint(3, 50, (1, 8)),), tolerance=1e-3)


def test_vits_draws_the_length_of_its_waveform():
    ids = torch.randint(3, 50, (1, 8))
    edge = penlight.convert(families.vits(), ids)

    results = [edge(ids) for _ in range(12)]
    assert len({result.waveform.shape[1] for result in results}) > 1
    assert all(result.waveform.shape[1] == result.sequence_lengths[0] for result in results)
