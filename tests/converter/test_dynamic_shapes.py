"""One file for a range of sizes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import penlight
from penlight.converter.ir import dims
from penlight.support import formula
from tests.support import assert_close, assert_parity, check, interpreter_of

BATCH = Dim("batch", max=16)


class Sum(nn.Module):
    def forward(self, a, b):
        return torch.cat([a, b]).sum(0) * a.shape[0]


@pytest.mark.parametrize("dim", [Dim("batch"), Dim.AUTO, Dim.DYNAMIC], ids=["named", "auto", "dynamic"])
@pytest.mark.parametrize("sample_size", [1, 3])
def test_a_linear_layer_is_one_op_that_the_stock_interpreter_resizes(dim, sample_size):
    model = nn.Linear(4, 2).eval()
    edge = penlight.convert(model, torch.randn(sample_size, 4), dynamic_shapes={"input": {0: dim}})
    interpreter = interpreter_of(edge)

    assert edge.report.op_counts == {"FULLY_CONNECTED": 1}
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 4]
    assert len({row.case for row in edge.report.parity.differences}) > 1
    for x in (torch.randn(size, 4) for size in (1, 2, 9)):
        assert_close(interpreter.get_signature_runner()(input=x.numpy())["output_0"], model(x))
        assert_parity(edge, model, (x,))


def test_auto_leaves_an_axis_fixed_that_the_model_needs_at_size_1():
    model = nn.Conv2d(1, 2, 3).eval()
    edge = penlight.convert(model, torch.randn(1, 1, 5, 6), dynamic_shapes=([Dim.AUTO] * 4,))
    assert_parity(edge, model, (torch.randn(3, 1, 8, 4),))


@pytest.mark.parametrize(
    "shapes",
    [({0: BATCH}, None), (({0: BATCH}, None),), {"xs": [(BATCH, None), None]}, {"args_0": {-2: BATCH}}],
    ids=str,
)
def test_shapes_for_star_args_may_be_nested_or_flat(shapes):
    edge = check(lambda *xs: xs[0] + xs[1], torch.randn(2, 3), torch.randn(3), dynamic_shapes=shapes)
    assert edge(torch.zeros(5, 3), torch.ones(3)).shape == (5, 3)


def test_a_shapes_collection_is_understood():
    args, shapes = (torch.randn(2, 3), torch.randn(4, 3)), torch.export.ShapesCollection()
    shapes[args[1]] = {0: BATCH}
    assert_parity(check(Sum(), *args, dynamic_shapes=shapes), Sum(), (args[0], torch.randn(7, 3)))


@pytest.mark.parametrize("exported", [False, True])
def test_derived_dims_and_ranges_are_enforced(exported):
    args, shapes = (torch.randn(3, 2), torch.randn(7, 2)), ({0: BATCH}, {0: 2 * BATCH + 1})
    edge = (
        penlight.convert(torch.export.export(Sum(), args, dynamic_shapes=shapes))
        if exported
        else check(Sum(), *args, dynamic_shapes=shapes)
    )

    for size in (1, 16):
        assert_parity(edge, Sum(), (torch.randn(size, 2), torch.randn(2 * size + 1, 2)))
    with pytest.raises(penlight.InputError, match=r"'b' expects .* but got shape \[8, 2\], with \w+ = 3"):
        edge(torch.randn(3, 2), torch.randn(8, 2))
    with pytest.raises(penlight.InputError, match="must be in the range 1 to 16, and is 17"):
        edge(torch.randn(17, 2), torch.randn(35, 2))


def test_sizes_that_the_model_forces_to_be_equal_are_enforced():
    edge = check(torch.add, torch.randn(3), torch.randn(3), dynamic_shapes=({0: Dim("m")}, {0: Dim("n")}))

    assert edge(torch.ones(5), torch.ones(5)).tolist() == [2] * 5
    with pytest.raises(penlight.InputError, match="m = 5"):
        edge(torch.ones(5), torch.ones(4))


def even_rows_doubled(x):
    if x.shape[0] % 2 == 0:
        return x * 2
    return x


@pytest.mark.parametrize("dim", [BATCH, Dim.AUTO], ids=["named", "auto"])
def test_a_branch_on_a_size_keeps_both_sides(dim):
    edge = penlight.convert(even_rows_doubled, torch.ones(4), dynamic_shapes=({0: dim},))

    assert [edge(torch.ones(n)).tolist() for n in (1, 5, 6)] == [[1], [1] * 5, [2] * 6]


def pair_if_odd(x):
    if x.shape[0] % 2 == 0:
        return x * 2
    return x, x


def test_a_side_with_other_results_is_refused_with_its_line_or_becomes_a_condition():
    with pytest.raises(penlight.CaptureError, match=r"(?s)fails at batch = 5.*if x.shape\[0\] % 2 == 0"):
        penlight.convert(pair_if_odd, torch.ones(4), dynamic_shapes=({0: BATCH},), verify=False)
    with pytest.raises(penlight.InputError, match="% 2"):
        penlight.convert(pair_if_odd, torch.ones(4), dynamic_shapes=({0: Dim.AUTO},))(torch.ones(5))


def test_a_size_that_the_model_fixes_is_refused_with_its_line():
    with pytest.raises(penlight.CaptureError, match=r"(?s)fixes it at 4.*x.reshape\(2, 2\)"):
        penlight.convert(lambda x: x.reshape(2, 2), torch.ones(4), dynamic_shapes=({0: BATCH},))


def special_at_one(x):
    return x + 1 if x.shape[0] == 1 else x * 2


@pytest.mark.parametrize("sample_size", [1, 3])
def test_verification_finds_the_path_at_size_1(sample_size):
    edge = penlight.convert(special_at_one, torch.full((sample_size,), 5.0), dynamic_shapes=({0: Dim.AUTO},))

    assert [edge(torch.full((n,), 5.0)).tolist() for n in (1, 2)] == [[6], [10, 10]]


def test_size_1_is_refused_if_its_path_has_another_rank():
    with pytest.warns(UserWarning, match="another path at x_dim0=1"):
        edge = penlight.convert(lambda x: x.squeeze() + 1, torch.rand(3), dynamic_shapes=({0: Dim.AUTO},))

    assert edge(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(penlight.InputError):
        penlight.load(edge.model_content())(torch.ones(1))
    with pytest.raises(penlight.ParityError):
        penlight.convert(lambda x: x.squeeze() + 1, torch.rand(1), dynamic_shapes=({0: Dim.AUTO},))


SYMBOLIC = {
    "slices": lambda x: x[:, 1:, ::2] + x[:, :-1, ::2] * x[:, -1:, :1],
    "flatten": lambda x: x.flatten(0, 1).softmax(0).view_as(x),
    "sizes as numbers": lambda x: x / x.shape[1] ** 0.5 + x.shape[0] // 2,
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "pad to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)).unflatten(1, (-1, 4)).amax(2),
    "positions": lambda x: x * torch.arange(x.shape[1])[:, None].cumsum(0).flip(0),
    "resize": lambda x: F.interpolate(x[None], scale_factor=2, mode="bilinear"),
    "pool": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x[:, None], 2, ceil_mode=True), (2, 3)),
    "assign": lambda x: torch.slice_scatter(x, x[:, :1] * 2, 1, -1).roll(1, 1),
    "sort": lambda x: x.sort(1).values.repeat(1, 2, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SYMBOLIC)
def test_no_lowering_bakes_in_the_samples_size(name):
    function, shapes = SYMBOLIC[name], ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    lowered = penlight.lower(function, torch.randn(2, 7, 6), dynamic_shapes=shapes)
    edge = penlight.load(lowered.to_flatbuffer())

    assert edge.report.op_counts.get("SHAPE", 0) <= 1
    for x in (torch.randn(1, 5, 6), torch.randn(3, 10, 6)):
        assert_parity(edge, function, (x,))
        assert_parity(lowered, function, (x,))


def test_specialize_fixes_some_or_all_sizes():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    lowered = penlight.lower(model, torch.randn(2, 5, 8), dynamic_shapes=({0: BATCH, 1: Dim("length")},))

    partly, x = lowered.specialize({BATCH: 1}), torch.randn(1, 9, 8)
    static = penlight.load(partly.specialize(src=(1, 9, 8)).to_flatbuffer())

    assert partly.input_signature[-1].shape == [1, None, 8]
    assert lowered.specialize().output_signature[0].shape == [2, 5, 8]
    assert static.report.op_counts == penlight.convert(model, x).report.op_counts
    assert_parity(static, model, (x,))
    with pytest.raises(penlight.UsageError, match="range is 1 to 16"):
        lowered.specialize(batch=17)
    with pytest.raises(penlight.UsageError, match="Cannot fix 'width'"):
        lowered.specialize(width=3)


FORMULAS = st.recursive(
    st.sampled_from(["m", "n"]) | st.integers(-5, 9),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "*", "max", "min"]), inner, inner).map(list)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.integers(1, 5)).map(list)
    ),
    max_leaves=6,
)


@given(FORMULAS, st.integers(1, 40), st.integers(1, 40))
def test_simplifying_a_size_keeps_its_value(spelled, m, n):
    dim, sizes = dims.from_formula(spelled), {"m": m, "n": n}

    assert formula.evaluate(dims.to_formula(dim), sizes) == formula.evaluate(spelled, sizes)
    assert dims.substitute(dim, {dims.symbol("m"): m, dims.symbol("n"): n}) == formula.evaluate(spelled, sizes)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.transpose(1, 2).reshape(x.shape[3], *x.shape[:3]).transpose(1, 2), [(2, 3, 4, 5)]),
        (lambda x, weight: F.conv_transpose3d(x, weight), [(2, 4, 5, 5, 5), (4, 8, 3, 3, 3)]),
    ],
    ids=["reshape", "convolution"],
)
def test_transposes_around_a_reshape_of_unknown_sizes_do_not_cancel(function, shapes):
    axes = [dict.fromkeys(range(len(shape)), Dim.AUTO) for shape in shapes]

    check(function, *map(torch.randn, shapes), dynamic_shapes=axes)


def test_a_selection_of_five_axes_may_be_empty():
    def positive(x):
        return x[x.sum((1, 2, 3, 4)) > 0].transpose(1, 4)

    x = torch.rand(3, 2, 3, 2, 4)

    assert_parity(check(positive, x), positive, (-x,))
