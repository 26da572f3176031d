"""Short, empty and huge inputs, and models that take other paths at other sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import penlight
from penlight.converter.capture.pooling import exact_pooling
from penlight.converter.ir import size_search
from penlight.support import formula
from tests.support import assert_close, assert_parity, check

LENGTH = ({0: Dim("n")},)


def test_as_linear_reads_the_structure():
    assert formula.as_linear(["+", ["*", 2, ["+", "n", 3]], "n", -1]) == ("n", 3, 5)
    for bent in (["min", "n", 2000], ["%", "n", 5000], ["*", "n", "n"], ["+", "n", ["//", "n", 4096]], ["*", -1, "n"]):
        assert formula.as_linear(bent) is None


def in_int32(function):
    def checked(a, b):
        result = function(a, b)
        assert -(2**31) <= result < 2**31
        return result

    return checked


@given(st.integers(1, 1 << 28), st.integers(-(1 << 26), 1 << 26), st.integers(1, 1 << 26), st.sampled_from(["//", "%"]))
def test_scaling_a_size_stays_within_int32(n, factor, divisor, name):
    spelled = [name, ["+", ["*", factor, "n"], 7], divisor]
    if abs(factor) > 8 and abs(n * factor // divisor) < 1 << 29 and abs(factor) * (n // divisor + 1) < 1 << 30:
        operators = {key: in_int32(function) for key, function in formula.OPERATORS.items()}
        assert formula.evaluate(formula.without_overflow(spelled), {"n": n}, operators) == formula.evaluate(
            spelled, {"n": n}
        )


def test_a_counterexample_is_found_between_the_round_numbers():
    assert size_search.counterexample(["!=", ["//", "n", 7], 150], {}, {"n": 12}) == {"n": 1050}
    assert size_search.counterexample([">=", ["+", "n", ["%", ["*", -1, "n"], 4]], "n"], {}, {"n": 12}) is None


def slices(x):
    n = x.shape[0]
    return x[5:], x[:-4], x[-6:], x[:3], x[3:-2:2], x[: n - 4], x[n - 7 :], x[2:][:-2].sum(0), torch.arange(9.0)[:n]


@pytest.mark.slow
def test_slices_clamp_as_pythons_do():
    edge = penlight.convert(slices, torch.randn(12, 2), dynamic_shapes=LENGTH)
    for x in (torch.randn(n, 2) for n in range(1, 14)):
        assert_close(edge(x), slices(x))


@pytest.mark.slow
def test_an_op_that_needs_a_slice_whole_gets_a_condition():
    edge = penlight.convert(lambda x: x[:3].unbind()[2], torch.randn(5, 2), dynamic_shapes=LENGTH)

    assert edge(torch.ones(3, 2)).tolist() == [1, 1]
    with pytest.raises(penlight.InputError):
        edge(torch.ones(2, 2))


@pytest.mark.slow
def test_scaled_sizes_round_as_in_float64():
    def lengths(x):
        n = x.shape[0]
        return [
            x.new_ones(size)
            for size in (math.floor(n * 0.7), math.floor(n / 1.1), math.ceil(n * 1.1), math.floor(n * 0.70710678))
        ]

    edge = penlight.convert(lengths, torch.ones(800), dynamic_shapes=({0: Dim.AUTO},))
    for x in (torch.ones(n) for n in (*range(10, 400, 10), *range(11, 400, 11), 5_000_010, 16_777_299)):
        assert [len(y) for y in edge(x)] == [len(y) for y in lengths(x)], len(x)


def mean_or_zeros(x):
    return x.new_zeros(2) if x.shape[0] == 0 else x.mean(0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [nn.Linear(2, 3).eval(), lambda x: x.sum(0), mean_or_zeros])
def test_an_input_may_be_empty(function):
    edge = penlight.convert(function, torch.randn(4, 2), dynamic_shapes=({0: Dim("n", min=0)},))
    for n in (0, 3, 0, 1):
        assert_parity(edge, function, (torch.randn(n, 2),))


def by_length(x):
    if x.shape[0] > 8:
        return x[::2].cumsum(0)
    return x.flip(0) if x.shape[0] % 2 else x.sum(0, keepdim=True)


@pytest.mark.slow
def test_every_path_is_in_the_file_until_the_size_is_fixed():
    lowered = penlight.lower(by_length, torch.randn(12, 2), dynamic_shapes=LENGTH)
    edge, fixed = penlight.load(lowered.to_flatbuffer()), penlight.load(lowered.specialize(n=5).to_flatbuffer())

    for n in range(1, 12):
        assert_parity(edge, by_length, (torch.randn(n, 2),))
    assert fixed.report.op_counts == {"REVERSE_V2": 1}


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.mix = kind(3, 4, 2, bidirectional=True), nn.Linear(3, 3)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, final = self.layer(packed._replace(data=self.mix(packed.data)))
        return rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1.0), final, output.data.mean(0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_of_any_lengths_and_order(kind):
    model, batch = Packed(kind).eval(), Dim("batch")
    shapes = ({0: batch, 1: Dim("time")}, {0: batch}) if kind is nn.LSTM else None
    edge = check(model, torch.randn(3, 6, 3), torch.tensor([4, 6, 2]), dynamic_shapes=shapes)

    assert_parity(edge, model, (torch.randn(3, 6, 3), torch.tensor([1, 3, 3])))
    if shapes:
        assert_parity(edge, model, (torch.randn(2, 9, 3), torch.tensor([7, 8])))
    assert "check_forward_args" not in vars(model.layer)


@pytest.mark.slow
def test_uneven_pooling_and_antialiasing_cost_no_dense_matrix():
    def shrink(x):
        return F.adaptive_avg_pool2d(x, (3, 999)), F.interpolate(x, (2, 999), mode="bicubic", antialias=True)

    assert check(shrink, torch.randn(1, 2, 4, 4001)).report.size_bytes < 400_000


def test_uneven_pooling_keeps_infinity_in_its_cell():
    x = torch.tensor([[[-math.inf, 1, 2, 3, 4, 5, 6]]])
    assert check(nn.AdaptiveAvgPool1d(3).eval(), x)(x).tolist() == [[[-math.inf, 3, 5]]]


@pytest.mark.slow
def test_filling_rows_is_one_concatenation():
    def fill(x):
        y = torch.zeros(24, 2000)
        for i in range(0, 24, 2):
            y[i] = x[i] + y[i - 2] / 2
            y[i, :5] += 1
        return y

    report = check(fill, torch.randn(24, 2000)).report

    assert report.size_bytes < 40_000
    assert report.op_counts["CONCATENATION"] <= 13


@pytest.mark.slow
@pytest.mark.parametrize("sample_size", [4, 6])
def test_a_sample_whose_slice_is_empty_or_one_row_fixes_nothing(sample_size):
    edge = penlight.convert(lambda x: x[5:] * 2, torch.randn(sample_size, 2), dynamic_shapes=LENGTH)
    assert [len(edge(torch.ones(n, 2))) for n in (1, 5, 6, 12)] == [0, 0, 1, 7]


@pytest.mark.slow
def test_sizes_as_numbers_may_pass_int32():
    def numbers(x):
        n = x.shape[0]
        return x.new_full((2,), n * n, dtype=torch.long), torch.arange(3) * (n * 40000), x[: n**2 % 5 + 2]

    edge = penlight.convert(numbers, torch.randn(12), dynamic_shapes=({0: Dim.AUTO},))
    assert_parity(edge, numbers, (torch.randn(100_003),))


def test_softmax_of_an_empty_selection():
    assert check(lambda x: x[x > 0].softmax(0), torch.rand(4))(-torch.ones(4)).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("some_rows", [lambda x: x[4:], lambda x: x[x[:, 0] > 0]], ids=["slice", "selection"])
def test_a_matrix_of_a_product_may_be_empty(some_rows):
    def products(x):
        rows = some_rows(x)
        attended = F.scaled_dot_product_attention(rows[None], rows[None], rows[None], is_causal=True)
        return rows.T @ rows, rows @ x.T, x @ rows.T, attended

    edge = penlight.convert(products, torch.randn(12, 4), dynamic_shapes=LENGTH)
    for x in (-torch.rand(3, 4), torch.randn(9, 4)):
        assert_parity(edge, products, (x,))


@given(st.data(), st.integers(1, 3), st.sampled_from(["max", "avg"]), st.booleans())
def test_a_pooling_with_ceil_mode_keeps_its_windows(data, count, kind, counts_padding):
    window, stride = (data.draw(st.lists(st.integers(1, 4), min_size=count, max_size=count)) for _ in range(2))
    x = torch.randn(2, 3, *(data.draw(st.integers(n, 9)) for n in window))
    pool, args = (
        getattr(F, f"{kind}_pool{count}d"),
        (x, window, stride, [data.draw(st.integers(0, n // 2)) for n in window]),
    )
    options = {"ceil_mode": True} | ({"count_include_pad": counts_padding} if kind == "avg" else {})

    found = exact_pooling(pool, args, options)

    assert_close(pool(*args, **options) if found is NotImplemented else found, pool(*args, **options))


@pytest.mark.parametrize("pool", [F.avg_pool1d, F.max_pool1d])
def test_a_pooling_that_may_drop_its_last_window_takes_odd_and_even_sizes(pool):
    def model(x):
        return pool(x.T, 2, 2, 1, ceil_mode=True)

    edge = penlight.convert(model, torch.randn(7, 2), dynamic_shapes=LENGTH)
    for n in range(1, 6):
        assert_parity(edge, model, (torch.randn(n, 2),))


def test_a_strided_slice_is_reshaped_at_odd_and_even_sizes():
    def model(x):
        return x.T.contiguous()[:, ::2].flatten(), x.T.contiguous()[:, 1::3].reshape(-1)

    edge = penlight.convert(model, torch.randn(12, 2), dynamic_shapes=LENGTH)
    for n in range(2, 8):
        assert_parity(edge, model, (torch.randn(n, 2),))


@pytest.mark.parametrize("is_wide", [lambda h, w: w / h > 1.5, lambda h, w: w >= h * 1.5, lambda h, w: h / w <= 0.7])
def test_a_branch_on_a_ratio_of_sizes_is_exact_at_its_border(is_wide):
    def model(x):
        return x.sum(0).sum()[None] if is_wide(*x.shape) else x.amax()[None]

    edge = penlight.convert(model, torch.randn(5, 6), dynamic_shapes=({0: Dim("h"), 1: Dim("w")},))
    for shape in ((4, 6), (4, 7), (4, 5), (7, 10), (63, 90), (8, 11)):
        assert_parity(edge, model, (torch.randn(shape),))


def test_masked_scatter_takes_an_empty_selection():
    def model(x):
        return x.masked_scatter(x > 0, x[x > 0].exp())

    assert_parity(penlight.convert(model, torch.randn(6)), model, (-torch.ones(6),))
