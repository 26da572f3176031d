import copy

import pytest
import torch
from flatbuffers import flexbuffers
from torch import nn

import penlight
from penlight import mark_composite
from tests.support import assert_parity, check, unpacked


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


class Gate(nn.Module):
    def forward(self, a, *, b):
        return {"difference": b - a.relu_(), "product": a * b}


def normed(attributes=None):
    return nn.Sequential(nn.Linear(6, 8), mark_composite(RMSNorm(8), "acme.rms_norm", attributes), nn.Linear(8, 3))


def composites(edge):
    """Each composite's options and the names of its operands."""
    return [
        (op.builtinOptions2, [graph.tensors[i].name.decode() for i in op.inputs])
        for graph in unpacked(edge).subgraphs
        for op in graph.operators
        if hasattr(op.builtinOptions2, "decompositionSubgraphIndex")
    ]


def test_a_marked_submodule_reaches_the_file_with_its_attributes_weights_and_decomposition():
    attributes = {"epsilon": 0.5, "axis": -1, "mode": 'a"b', "fused": True, "window": [2, 3], "scales": [0.5, 2]}
    edge = check(normed(attributes), torch.randn(2, 6))

    ((options, operands),) = composites(edge)
    assert options.name == b"acme.rms_norm"
    stored = flexbuffers.Loads(bytes(options.compositeAttributes))
    assert stored == attributes
    assert operands[1:] == ["1.weight"]
    assert len(unpacked(edge).subgraphs[0].operators) == 3
    assert len(unpacked(edge).subgraphs[options.decompositionSubgraphIndex].operators) > 3


def test_marking_changes_neither_the_model_nor_its_weights_names():
    plain, x = RMSNorm(4), torch.randn(3, 4)
    marked = copy.deepcopy(mark_composite(copy.deepcopy(plain), "acme.norm"))

    assert marked.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(marked(x), plain(x))
    assert len(composites(check(marked, x))) == 1


def test_operands_follow_the_call_and_each_call_is_one_op():
    gate = mark_composite(Gate(), "acme.gate")

    def twice(x, y):
        return gate(gate(x + 1, b=y)["difference"], b=x)

    edge = check(twice, torch.randn(5), torch.randn(5))

    assert [operands[1] for _, operands in composites(edge)] == ["y", "x"]


def test_composites_nest_and_survive_torch_export():
    model, x = nn.Sequential(mark_composite(normed(), "acme.block"), nn.Tanh()), torch.randn(2, 6)
    program = torch.export.export(model, (x,))

    edge = penlight.convert(program)

    assert {options.name for options, _ in composites(edge)} == {b"acme.block", b"acme.rms_norm"}
    assert_parity(edge, model, (x,))


def test_a_composite_that_keeps_state_still_updates_it():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total.add_(x)
            return self.total * 2

    edge = penlight.convert(mark_composite(Running(), "acme.running"), torch.ones(3))

    assert [edge(torch.ones(3))[0] for _ in range(3)] == [2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("batch")},)])
def test_a_composite_runs_in_tensorflow_and_with_dynamic_sizes(dynamic):
    assert penlight.compare(normed({"epsilon": 1e-6}), torch.randn(4, 6), dynamic_shapes=dynamic)


@pytest.mark.parametrize(
    ("name", "attributes"), [("norm", {}), ("tfl.mean", {}), ("a.b", {"x": None}), ("a.b", {"x": []}), ("a.b", [1])]
)
def test_a_bad_name_or_attribute_is_refused(name, attributes):
    with pytest.raises(penlight.UsageError, match=r"name|attribute"):
        mark_composite(nn.ReLU(), name, attributes)
