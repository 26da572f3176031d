"""The module is the truth: files are read from it, edits included."""

import numpy as np
import pytest
import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from torch import nn
from torch.export import Dim

import penlight
from benchmarks import zoo
from penlight import MlirLowered
from penlight.converter.stablehlo.modules import functions_of, main_of, walk
from tests.models.small_zoo import SMALL
from tests.support import assert_close

pytestmark = pytest.mark.slow  # the module needs JAX
BATCH = {"dynamic_shapes": ({0: Dim("batch")},)}


def change_result(lowered, change):
    main = main_of(lowered.module)
    end = list(main.entry_block)[-1]
    with lowered.module.context, ir.Location.unknown(), ir.InsertionPoint(end):
        end.operands[0] = change(end.operands[0])
        main.function_type = ir.TypeAttr.get(ir.FunctionType.get(main.type.inputs, [x.type for x in end.operands]))


def assert_both_give(lowered, x, expected):
    assert_close(lowered(x), expected)
    assert_close(penlight.load(lowered.to_flatbuffer())(x), expected)


@pytest.mark.parametrize("options", [{}, BATCH], ids=["static", "dynamic"])
def test_an_edit_reaches_tensorflow_the_file_a_bundle_and_specialize(options, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 20), nn.Tanh()), torch.randn(2, 3)
    lowered = penlight.lower(model, x, **options)
    assert_both_give(lowered, x, model(x))

    change_result(lowered, stablehlo.negate)
    lowered.save(tmp_path / "bundle")

    for each in (lowered, MlirLowered.load(tmp_path / "bundle"), lowered.specialize()):
        assert_both_give(each, x, -model(x))


def test_an_edit_may_change_the_type_of_a_result():
    x = torch.randn(2, 3)
    lowered = penlight.lower(torch.sin, x)

    change_result(lowered, lambda y: stablehlo.transpose(y, [1, 0]))

    assert lowered.output_signature[0].shape == [3, 2]
    assert_both_give(lowered, x, x.sin().T)


def test_an_edit_inside_a_kernels_definition_counts_too(tmp_path):
    x = torch.randn(4)
    lowered = penlight.lower(lambda x: x.sin() + 1, x)
    (sine,) = (op for op in walk(lowered.module.operation) if op.operation.name == "stablehlo.sine")
    with lowered.module.context, sine.location, ir.InsertionPoint(sine):
        sine.result.replace_all_uses_with(stablehlo.cosine(sine.operands[0]))

    lowered.save(tmp_path / "bundle")

    assert_both_give(lowered, x, x.cos() + 1)
    assert_both_give(MlirLowered.load(tmp_path / "bundle"), x, x.cos() + 1)


def test_edits_of_the_weights_and_of_the_module_add_up():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    lowered = penlight.lower(model, x)
    assert_close(lowered(x), model(x))

    change_result(lowered, stablehlo.abs)
    lowered.state_dict["bias"] += 1

    assert_both_give(lowered, x, (model(x) + 1).abs())


def test_an_edit_that_has_no_spelling_runs_in_tensorflow_and_is_refused_by_name():
    x = torch.randn(4)
    lowered = penlight.lower(torch.sin, x)

    change_result(lowered, lambda y: stablehlo.reduce_precision(y, 5, 10))

    np.testing.assert_allclose(lowered(x), x.sin().half(), atol=1e-6)
    with pytest.raises(penlight.UnsupportedOpsError, match=r"stablehlo\.reduce_precision"):
        lowered.to_flatbuffer()


def test_an_edit_that_breaks_the_module_is_refused():
    lowered = penlight.lower(torch.sin, torch.randn(2, 3))
    end = list(functions_of(lowered.module)["main"].entry_block)[-1]
    with lowered.module.context, ir.Location.unknown(), ir.InsertionPoint(end):
        end.operands[0] = stablehlo.transpose(end.operands[0], [1, 0])

    with pytest.raises(penlight.UsageError, match="not valid"):
        lowered.to_flatbuffer()


def selection(x):
    kept = x[x[:, 0] > 0]
    return torch.cond(kept.sum() > 0, lambda y: y[1:] * 2, lambda y: y.cos(), (x,)), kept.flatten()


def assert_one_file(model, args, tmp_path, **options):
    direct = penlight.convert(model, args, verify=False, **options).model_content()
    lowered = penlight.lower(model, args, **options)
    lowered.save(tmp_path / "bundle")
    loaded = MlirLowered.load(tmp_path / "bundle")

    assert loaded.to_flatbuffer() == direct
    if "dynamic_shapes" in options:
        assert (
            loaded.specialize().to_flatbuffer() == penlight.lower(model, args, **options).specialize().to_flatbuffer()
        )


def test_sizes_that_depend_on_data_are_read_back(tmp_path):
    assert_one_file(selection, (torch.randn(5, 3),), tmp_path, **BATCH)


IN_CI = {("convnext_tiny", "cpu"), ("minilm", "dynamic"), ("mobilenet_v2", "gpu")}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=() if (name, kind) in IN_CI else pytest.mark.full(shard="modules"))
        for name in zoo.MODELS
        for kind in ("cpu", "dynamic", "gpu")
    ],
)
def test_the_shortcut_past_the_module_gives_the_same_bytes(name, kind, tmp_path):
    model, args = zoo.build(name, SMALL)
    options = {"dynamic_shapes": ({0: Dim("batch")},) * len(args)} if kind == "dynamic" else {"target": kind}
    assert_one_file(model, args, tmp_path, **options)
