"""The MlirLowered bundle, and its reading in TensorFlow."""

import numpy as np
import pytest
import torch
from torch import nn

import penlight
from tests.support import assert_close, assert_parity


@pytest.fixture
def model():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2)).eval()
    model[1].running_var.uniform_(0.5, 2)
    return model


@pytest.fixture
def image():
    return torch.randn(1, 3, 6, 5)


def test_the_state_dict_is_exactly_the_modules_parameter_arguments(model, image):
    lowered = penlight.lower(model, image)

    *parameters, last = lowered.input_signature
    assert list(lowered.state_dict) == ["0.weight", "0.bias", "4.weight", "4.bias"]
    assert [(p.input_spec.name, p.shape, p.dtype, p.input_spec.is_parameter) for p in parameters] == [
        (name, list(tensor.shape), tensor.dtype, True) for name, tensor in lowered.state_dict.items()
    ]
    assert (last.shape, last.input_spec.is_user_input) == ([1, 3, 6, 5], True)
    assert lowered.output_signature == [penlight.VariableSignature([1, 2], torch.float32)]


def test_the_module_is_plain_stablehlo_with_locations(model, image):
    lowered = penlight.lower(lambda x: model(x), image)

    assert lowered.module.operation.verify()
    assert 'stablehlo.composite "tfl.conv_2d"' in str(lowered)
    assert "custom_call" not in str(lowered)
    assert "loc(" not in lowered.get_text()
    assert '"model.4"' in lowered.get_text(enable_debug_info=True)
    assert "test_lowered.py" in lowered.get_text(enable_debug_info=True)
    assert lowered.module_bytecode.startswith(b"ML\xefR")


def test_lowering_and_converting_take_the_same_path(model, image):
    direct = penlight.convert(model, image).model_content()
    assert penlight.lower(model, image).to_flatbuffer() == direct
    assert_parity(
        penlight.load(penlight.exported_program_to_mlir(torch.export.export(model, (image,))).to_flatbuffer()),
        model,
        (image,),
    )


def test_changing_the_model_afterwards_changes_nothing(model, image):
    expected, lowered, edge = model(image), penlight.lower(model, image), penlight.convert(model, image, verify=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()

    assert_close(edge(image), expected)
    assert_close(penlight.load(lowered.to_flatbuffer())(image), expected)


def test_edits_to_the_state_dict_reach_the_file(model, image):
    lowered = penlight.lower(model, image)
    lowered.state_dict["4.bias"] += 1
    assert_close(penlight.load(lowered.to_flatbuffer())(image), model(image) + 1)


@pytest.mark.slow
def test_tensorflow_runs_the_vhlo_the_function_and_the_saved_model(model, image, tmp_path):
    lowered = penlight.lower(model, image)
    assert_parity(lowered, model, (image,))
    assert_close(lowered.tf_function(image.numpy()).numpy(), model(image))

    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla

    arguments = [*(tensor.numpy() for tensor in lowered.state_dict.values()), image.numpy()]
    (direct,) = xla.call_module(
        arguments, version=9, module=lowered.module_bytecode_vhlo, platforms=["CPU"], Tout=[tf.float32], Sout=[[1, 2]]
    )
    assert_close(np.asarray(direct), model(image))

    lowered.to_saved_model(tmp_path / "saved")
    served = tf.saved_model.load(str(tmp_path / "saved")).signatures["serving_default"](
        input=tf.constant(image.numpy())
    )
    assert_close(served["output_0"].numpy(), model(image))
