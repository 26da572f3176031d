import pytest

import penlight
from tests.models.architectures import FAMILIES
from tests.support import assert_parity

pytest.importorskip("transformers")

IN_CI = {"Swinv2", "DeformableDetr", "DepthAnything", "FNet", "WavLM"}
CASES = [
    pytest.param(
        architecture,
        id=architecture.name,
        marks=pytest.mark.slow if architecture.name in IN_CI else pytest.mark.full(shard="architectures"),
    )
    for family in FAMILIES.values()
    for architecture in family
]


@pytest.mark.parametrize("architecture", CASES)
def test_architecture_gives_pytorchs_answer_on_new_inputs(architecture):
    model = architecture.build()

    edge = penlight.convert(model, (architecture.inputs(),), verify=False)

    assert_parity(edge, model, (architecture.inputs(),), tolerance=1e-3)
