"""A model, a bundle and a file all leave by the same end."""

import pytest
import torch
from torch import nn

import penlight
from penlight.converter import kernels as k
from penlight.converter.ir import builder
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import TensorType
from penlight.converter.ir.verify import verify_graph
from penlight.converter.passes import narrowing
from penlight.converter.passes.rewrite import Rules, rewrite
from penlight.faults.replay import replay
from tests.cli.support import cli_fixture  # noqa: F401

X = torch.randn(1, 64)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 64)).eval()


def test_a_model_a_lowered_one_and_a_file_are_checked_for_their_target_after_quantizing(model):
    for attempt in (
        lambda: penlight.convert(model, X, target="micro", quantize="dynamic_int8", verify=False),
        lambda: penlight.convert(penlight.lower(model, X, target="micro"), quantize="dynamic_int8", verify=False),
        lambda: penlight.quantize_file(penlight.lower(model, X, target="micro").to_flatbuffer(), "dynamic_int8"),
    ):
        with pytest.raises(penlight.UnsupportedOpsError, match="cannot mix float activations with integer weights"):
            attempt()


@pytest.mark.slow
def test_so_is_a_bundle_on_the_command_line(model, cli, tmp_path):
    penlight.lower(model, X, target="micro").save("bundle")

    message = cli.refusal("convert", "bundle", "--quantize", "dynamic_int8", "-o", "m.tflite", status=1)

    assert "TFLite Micro cannot mix" in message
    assert not (tmp_path / "m.tflite").exists()


def test_a_lowered_model_quantizes_to_the_same_file_as_the_model(model):
    options = {"quantize": "int8", "calibration": [torch.randn(1, 64) for _ in range(12)], "verify": False}

    direct = penlight.convert(model, X, target="micro", **options)

    assert (
        penlight.convert(penlight.lower(model, X, target="micro"), **options).model_content() == direct.model_content()
    )


def test_a_failure_of_the_narrowing_pass_replays(tmp_path, monkeypatch):
    monkeypatch.setattr(narrowing, "_interval", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        penlight.convert(lambda ids: ids + 1, torch.arange(3), repro_dir=tmp_path)

    with pytest.raises(ZeroDivisionError):
        replay(tmp_path / "kernels.json")


def test_rules_that_never_settle_are_named():
    rules = Rules()

    @rules(k.add)
    def swap_operands(a, b, **attributes):
        return k.add(b, a)

    graph = builder.trace(lambda a, b: [a + b], [TensorType((2,), F32)] * 2)
    with pytest.raises(AssertionError, match="still fire: swap_operands"):
        rewrite(graph, rules)


def test_a_malformed_graph_is_noticed():
    graph = builder.trace(lambda x: [k.cos(k.sin(x))], [TensorType((2,), F32)])
    verify_graph(graph)

    graph.nodes.reverse()

    with pytest.raises(AssertionError, match="cos reads a value that is not defined"):
        verify_graph(graph)
