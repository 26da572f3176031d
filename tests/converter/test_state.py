"""Mutated buffers and inputs, and files with several signatures."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import penlight
from tests.support import assert_close, assert_parity, check, interpreter_of


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0]))
        self.register_buffer("recent", torch.zeros(3, 2), persistent=False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.recent[1:] = self.recent[:-1].clone()
        self.recent[0] = x
        self.total = self.total * 0.5 + x
        self.calls += 1
        return self.total + self.recent.sum(0) / self.calls

    def peek(self, scale):
        return self.total * scale

    def clear(self):
        self.total.zero_()
        return self.calls + 0


@pytest.mark.parametrize("state", ["variable", "explicit"])
def test_state_lasts_between_calls_until_it_is_reset(state):
    model = Running()
    edge = penlight.load(penlight.convert(model, torch.ones(2), state=state).model_content())

    assert ("ASSIGN_VARIABLE" in edge.report.op_counts) == (state == "variable")
    for _ in range(2):
        reference = copy.deepcopy(model)
        for _ in range(4):
            assert_parity(edge, reference, (torch.randn(2),))
        edge.reset_state()


def test_verification_makes_several_calls_and_leaves_everything_as_it_was():
    model, x = Running(), torch.ones(2)
    total, random_state = model.total, torch.get_rng_state()

    edge = penlight.convert(model, x)

    assert [row.case for row in edge.report.parity.differences] == ["samples", "call 2", "call 3"]
    assert model.total is total
    assert (total.tolist(), model.calls.item(), model.recent.any().item()) == ([1, 2], 0, False)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_parity(edge, model, (x,))


def test_explicit_state_is_an_input_and_an_output():
    runner = interpreter_of(penlight.convert(Running(), torch.ones(2), state="explicit")).get_signature_runner()

    result = runner(
        x=np.float32([1, 1]), total=np.float32([4, 6]), recent=np.zeros((3, 2), np.float32), calls=np.array(9)
    )

    assert (result["total_out"].tolist(), result["calls_out"]) == ([3, 4], 10)


@pytest.mark.slow
def test_state_lasts_in_tensorflow_too():
    model = Running()
    lowered = penlight.lower(model, torch.ones(2))
    for _ in range(3):
        assert_parity(lowered, model, (torch.randn(2),))


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x[:].mul_(2)], ids=["whole", "view"])
def test_a_mutated_input_becomes_an_output(change):
    sample = torch.ones(2)
    edge = penlight.convert(lambda cache: change(cache).sum(), sample)
    array = np.float32([1, 2])

    assert sample.tolist() == [1, 1]
    assert interpreter_of(edge).get_signature_runner()(cache=array)["cache_out"].tolist() == [2, 4]
    assert edge(array) == 6
    assert array.tolist() == [2, 4]


def through_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row


def through_dropout(x):
    y = x * 2
    nn.functional.dropout(y, 0.5, False).relu_()
    return y


def through_split(x):
    y = x + 1
    y.chunk(2)[1].neg_()
    return y.t_()


def into_a_fresh_constant(x):
    y = torch.tensor([1.0, 2.0, 3.0])
    y += x[0]
    return y


def into_out(x):
    y = torch.empty(2, 3)
    with torch.enable_grad():
        torch.add(x, 1, out=y)
    return y


@pytest.mark.parametrize("function", [through_view, through_dropout, through_split, into_a_fresh_constant, into_out])
def test_a_write_is_seen_through_every_view(function):
    edge = check(function, torch.randn(2, 3))
    assert_parity(edge, function, (torch.randn(2, 3),))


@pytest.mark.parametrize("state", ["variable", "explicit"])
def test_signatures_share_their_state(state):
    model, x = Running(), torch.randn(2)
    edge = penlight.signature("peek", model.peek, x).signature("clear", model.clear).convert(model, x, state=state)

    assert edge.signatures == ["peek", "clear", "serving_default"]
    for name, method, args in [(None, model, (x,)), ("peek", model.peek, (x,)), ("clear", model.clear, ())] * 2:
        assert_close(edge(*args, signature_name=name), method(*args))
        assert_close(edge(x, signature_name="peek"), model.peek(x))


def test_signatures_store_a_tied_weight_once():
    table, norm = nn.Embedding(2000, 16).eval(), nn.LayerNorm(16).eval()
    nn.init.normal_(norm.weight)
    head = nn.Linear(16, 2000, bias=False).eval()
    head.weight = table.weight
    decoder, ids, x = nn.Sequential(norm, head), torch.tensor([3, 4]), torch.randn(2, 16)

    edge = penlight.signature("encode", table, ids).signature("decode", decoder, x).convert()

    assert edge.report.size_bytes < 1.2 * table.weight.nbytes
    assert_close(edge(x, signature_name="decode"), decoder(x))
    with pytest.raises(penlight.InputError, match=r"signature_name=, from \['encode', 'decode'\]"):
        edge(x)
    with pytest.raises(penlight.UsageError, match="'a' already"):
        penlight.signature("a", table, ids).signature("a", table, ids)


class Delay(nn.Module):
    def __init__(self, grows=False):
        super().__init__()
        self.grows = grows
        self.register_buffer("newer", torch.ones(2))
        self.register_buffer("older", torch.zeros(2))

    def forward(self, x):
        oldest, self.older, self.newer = self.older, self.newer, torch.cat([self.newer, x]) if self.grows else x + 1
        return oldest


def test_buffers_that_a_child_assigns_are_state_too():
    model = nn.Sequential(Delay(), Delay())
    edge = penlight.convert(model, torch.ones(2), verify=False)
    for _ in range(6):
        assert_parity(edge, model, (torch.randn(2),))


@pytest.mark.parametrize("in_place", [False, True])
def test_state_in_a_plain_attribute_converts_and_is_left_alone(in_place):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(2)

        def forward(self, x):
            self.total = self.total + x
            return self.total

    class InPlace(Counter):
        def forward(self, x):
            self.total[:1].add_(x[:1])
            return self.total * 2

    model = InPlace() if in_place else Counter()
    edge = penlight.convert(model, torch.ones(2))

    assert model.total.tolist() == [0, 0]
    for _ in range(3):
        assert_parity(edge, model, (torch.randn(2),))


def test_a_buffer_that_grows_is_refused():
    with pytest.raises(
        penlight.CaptureError, match=r"(?s)oldest, self.older, self.newer =.*state in 0\.\w+er.*keep its shape"
    ):
        penlight.convert(nn.Sequential(Delay(grows=True)), torch.ones(2))


def test_a_tensor_that_a_function_closes_over_may_be_state():
    total = torch.zeros(2)
    edge = penlight.convert(lambda x: total.add_(x) * 2, torch.ones(2))

    assert [edge(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2], [4, 4]]
    assert total.tolist() == [0, 0]


def _at_a_number(cache, place, x):
    cache[:, :, place.item()] = x[:, :, 0]


def _at_a_scalar(cache, place, x):
    cache[..., place[0], :] = x[:, :, 0]


def _in_one_layer(cache, place, x):
    cache[1, :, place] = x[0]


def _at_several_places(cache, place, x):
    cache[:, :, torch.cat([place - 2, place + 1])] = torch.cat([x, -x], 2)


WRITES = {
    "index_copy": lambda cache, place, x: cache.index_copy_(2, place + torch.arange(20), x.expand(-1, -1, 20, -1)),
    "scatter": lambda cache, place, x: cache.scatter_(2, place.view(1, 1, 1, 1).expand_as(x), x),
    **{write.__name__: write for write in (_at_a_number, _at_a_scalar, _in_one_layer, _at_several_places)},
}


class Streaming(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.zeros(2, 3, 512, 16))
        self.register_buffer("place", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.write(self.cache, self.place, x)
        self.place += 1
        return torch.arange(512.0) @ self.cache


@pytest.mark.parametrize("name", WRITES)
def test_a_large_state_of_zeros_is_not_stored_and_is_written_in_place(name):
    model = Streaming(WRITES[name])

    edge = penlight.convert(model, torch.randn(2, 3, 1, 16))

    assert edge.report.size_bytes < model.cache.nbytes / 10
    counts = edge.report.op_counts
    assert "DYNAMIC_UPDATE_SLICE" in counts and not {"GATHER", "TRANSPOSE", "UNSORTED_SEGMENT_MAX"} & set(counts)
    for _ in range(4):
        assert_parity(edge, model, (torch.randn(2, 3, 1, 16),))


@pytest.mark.parametrize("options", [{}, {"integer_only": True}])
def test_a_state_that_is_not_stored_is_quantized_too(options):
    class Echo(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.full((1, 512), 0.5))

        def forward(self, x):
            self.past = (self.past + x) / 2
            return self.past + x

    samples = [(torch.rand(1, 512),) for _ in range(16)]
    edge = penlight.convert(Echo(), samples[0], quantize="int8", calibration=samples, **options)

    np.testing.assert_allclose(edge(*samples[0]), Echo()(*samples[0]), atol=0.03)
