"""The 14 zoo models: cut down in `make test`, and at full size in `make test-full`."""

import pytest
import torch
from torch.export import Dim

import penlight
from benchmarks import zoo
from penlight.converter.capture.dynamic import resized
from tests.models.small_zoo import SMALL
from tests.support import assert_parity

SIZES = [
    pytest.param(SMALL, id="small", marks=pytest.mark.slow),
    pytest.param(zoo.MODELS, id="full", marks=pytest.mark.full(shard="zoo")),
]
IMAGES = {2: (Dim("height", min=32), 32, 72), 3: (Dim("width", min=32), 32, 104)}
TOKENS = {1: (Dim("length", max=512), 1, 37)}
# For each dynamic axis beyond the batch: its Dim, its smallest size and another size.
DYNAMIC_AXES = {
    **dict.fromkeys(("resnet50", "unet", "segformer_b0"), IMAGES),
    **dict.fromkeys(("minilm", "distilgpt2", "smollm_135m", "bilstm_tagger"), TOKENS),
    "wav2vec2_base": {1: (Dim("samples", min=400), 400, 4321)},
}


def at_sizes(args, sizes):
    for axis, size in sizes.items():
        args = [resized(x, axis, size) for x in args]
    return [x + 0.1 * torch.randn_like(x) if x.is_floating_point() else x for x in args]


@pytest.mark.parametrize("models", SIZES)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_it_matches_pytorch_in_the_interpreter_and_in_tensorflow(name, models):
    model, args = zoo.build(name, models)
    lowered = penlight.lower(model, args)
    edge = penlight.load(lowered.to_flatbuffer())

    assert_parity(edge, model, args, tolerance=1e-3)
    assert_parity(lowered, model, args, tolerance=1e-3)
    assert not {"GATHER_ND", "BROADCAST_TO"} & edge.report.op_counts.keys()


@pytest.mark.parametrize("models", SIZES)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_it_matches_pytorch_at_three_sizes(name, models):
    model, args = zoo.build(name, models)
    axes = {0: (Dim("batch"), 1, 3), **DYNAMIC_AXES.get(name, {})}
    lowered = penlight.lower(model, args, dynamic_shapes=({axis: dim for axis, (dim, *_) in axes.items()},) * len(args))
    edge = penlight.load(lowered.to_flatbuffer())

    for sizes in ({0: 2}, *({axis: entry[choice] for axis, entry in axes.items()} for choice in (1, 2))):
        inputs = at_sizes(args, sizes)
        assert_parity(edge, model, inputs, tolerance=1e-3)
    assert_parity(lowered, model, inputs, tolerance=1e-3)
