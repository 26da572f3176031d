"""`target="gpu"`, against LiteRT's real GPU accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import penlight
from penlight.flatbuffer.reader import read_model
from penlight.flatbuffer.soundness import read_sound_model
from penlight.targets.accelerator import has_gpu
from penlight.targets.classic_gpu import classic_obstacles
from penlight.targets.gpu import gpu_obstacles
from tests.models import reported_cases
from tests.models.small_zoo import SMALL
from tests.targets import kernel_cases, sweep
from tests.targets.kernel_cases import HALF, KERNELS, Function

SCHEMES = ("float", "fp16", "dynamic_int8", "int8")
REFUSED = {
    "rank_six_broadcast": "at most 4 axes",
    "conv_3d": "at most 4 axes",
    "scatter": "no SCATTER_ND",
    "atan2": "no ATAN2",
}
ONCE_WRONG = [
    *("gram_matrix", "nan_to_num", "camera_normalization", "logarithm_into_reductions", "convolution_of_a_constant"),
    *("transposed_operands", "positions_from_mask", "arg_max", "update_slice", "rounding"),
]


@pytest.fixture(scope="module")
def bench():
    made = sweep.Bench()
    assert made.child.call(has_gpu), "no Vulkan driver; `.ci/run` installs one"
    yield made
    made.child.stop()


def assert_gpu_gives_pytorchs_answers(bench, models, schemes=("float",), runtime="gpu"):
    subjects = {name: sweep.Subject(*case, "gpu") for name, case in models.items()}
    faults = {(name, scheme): bench.fault(subjects[name], scheme, runtime) for name in subjects for scheme in schemes}
    assert {key: fault for key, fault in faults.items() if fault} == {}
    return subjects


@pytest.mark.full(shard="gpu")
@pytest.mark.parametrize("name", sorted(KERNELS.keys() - REFUSED.keys()))
def test_each_kernel_under_each_scheme(bench, name):
    assert_gpu_gives_pytorchs_answers(bench, {name: kernel_cases.build(KERNELS, name)}, SCHEMES)


@pytest.mark.full(shard="gpu")
@pytest.mark.parametrize("name", SMALL)
def test_the_zoo_under_each_scheme(bench, name):
    """In float32, since deep networks with random weights magnify any rounding."""
    subject = sweep.from_zoo(name, "gpu")

    assert [bench.fault(subject, scheme, "gpu-float32") for scheme in SCHEMES] == [None] * len(SCHEMES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strided_shortcut", "grouped_mixer"])
def test_a_1x1_convolution_with_int8_weights(bench, name):
    assert_gpu_gives_pytorchs_answers(bench, {name: kernel_cases.build(KERNELS, name)}, ["dynamic_int8"])


@pytest.mark.full(shard="torchvision")
@pytest.mark.parametrize("name", ["edgenext_xx_small", "xcit_nano_12_p16_224"])
def test_models_that_convolve_a_table_of_positions(bench, name):
    import timm

    model = timm.create_model(name, ls_init_value=0.5) if "edge" in name else timm.create_model(name, depth=2)
    assert_gpu_gives_pytorchs_answers(bench, {name: (model.eval(), (torch.randn(1, 3, 96, 96),))})


@pytest.mark.parametrize("name", REFUSED)
def test_the_other_kernels_are_refused(name):
    with pytest.raises(penlight.UnsupportedOpsError, match=REFUSED[name]):
        penlight.convert(*kernel_cases.build(KERNELS, name), target="gpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ONCE_WRONG)
def test_what_the_accelerator_mishandles_is_spelled_otherwise(bench, name):
    assert_gpu_gives_pytorchs_answers(bench, {name: kernel_cases.build(KERNELS, name)})


@pytest.mark.slow
@pytest.mark.parametrize("name", HALF)
def test_steps_stay_within_float16_and_mean_the_same_in_float32(bench, name):
    (subject,) = assert_gpu_gives_pytorchs_answers(bench, {name: kernel_cases.build(HALF, name)}).values()

    assert subject.fault("float", subject.answers(subject.float)) is None


@pytest.mark.slow
def test_without_those_spellings_float16_overflows(bench):
    subject = sweep.Subject(*kernel_cases.build(HALF, "rms_norm"), "gpu-float32")

    assert bench.fault(subject, "float", "gpu") and not bench.fault(subject, "float", "gpu-float32")


@pytest.mark.slow
def test_a_layer_that_the_gpu_has_no_kernel_for_is_stored_otherwise(bench):
    edge = penlight.convert(*kernel_cases.build(KERNELS, "depthwise"), target="gpu", quantize="dynamic_int8")

    assert "no DEPTHWISE_CONV_2D with weight_int8 weights, so those are stored as fp16" in str(edge.report)
    assert edge.report.checked_on["the GPU accelerator, in float16"].startswith("within")
    assert "the classic GPU delegate" in edge.report.not_checked_on


@pytest.mark.slow
def test_an_activation_beyond_float16_is_named_with_the_remedy(bench):
    def forward(x, wide, narrow):
        return narrow(wide(x).exp())

    model, x = Function(forward, wide=nn.Linear(8, 8), narrow=nn.Linear(8, 2)), torch.randn(4, 8) * 16

    with pytest.raises(penlight.UnsupportedOpsError, match=r'(?s)aten\.exp.*wide\(x\).*65504.*target="gpu-float32"'):
        penlight.convert(model, x, target="gpu")


def _best_rows(scores, rows):
    return rows[scores.topk(4).indices]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        pytest.param(lambda lost, y: lost, id="output"),
        pytest.param(lambda lost, y: (lost, y.argmax(1)), id="beside_an_argmax"),
        pytest.param(lambda lost, y: lost.argmax(1), id="under_an_argmax"),
        pytest.param(lambda lost, y: lost > 0, id="under_a_threshold"),
        pytest.param(lambda lost, y: _best_rows(lost[:, 0], y.sin()), id="scores_of_rows"),
        pytest.param(lambda lost, y: _best_rows(lost[:15, 0], y.sin()), id="padded_scores"),
        pytest.param(lambda lost, y: _best_rows(y[:, 0] + 9000, lost), id="rows_of_tied_scores"),
    ],
)
def test_an_answer_that_float16_rounds_away_is_refused_with_the_remedy(bench, head):
    def forward(x, y, other):
        return head(x.relu() - y.relu(), other)

    x = 1000 + torch.randn(16, 8)
    samples = x, x + torch.randn(16, 8) / 10, torch.randn(16, 8)

    with pytest.raises(penlight.ParityError, match=r'(?s)not in float16.*target="gpu-float32"'):
        penlight.convert(forward, samples, target="gpu")
    assert penlight.convert(forward, samples, target="gpu-float32").report.checked_on


@pytest.mark.slow
def test_a_near_tie_that_float16_breaks_another_way_is_no_loss(bench):
    def forward(scores, rows):
        return _best_rows(scores.relu(), rows.tanh()), scores.relu().argmax()

    samples = 1 + torch.arange(16) / 1e5, torch.randn(16, 8)

    with pytest.warns(UserWarning, match="On the GPU in float16"):
        edge = penlight.convert(forward, samples, target="gpu")
    assert "rounding changes integers" in edge.report.checked_on["the GPU accelerator, in float16"]


@pytest.mark.slow
def test_without_a_gpu_the_report_says_so(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "")
    monkeypatch.setenv("VK_LOADER_DRIVERS_DISABLE", "*")

    report = penlight.convert(torch.tanh, torch.randn(1, 4), target="gpu").report

    assert report.not_checked_on["the GPU accelerator, in float16"] == "no GPU was found"


@pytest.mark.parametrize("recipe", ["int4", "int16x8", "weight_int8", penlight.Recipe("fp16", sparse=True)])
def test_a_scheme_that_the_gpu_lacks_is_refused_before_any_work(recipe):
    with pytest.raises(penlight.UsageError, match=r"The GPU accelerator (has|takes) no"):
        penlight.convert(lambda x: 1 / 0, torch.randn(1), target="gpu", quantize=recipe, calibration=[])


@pytest.mark.parametrize("name", ["transposed_operands", "rounding", "comparisons"])
def test_files_keep_to_the_classic_delegate_too(name):
    case = kernel_cases.build(KERNELS, name)

    def obstacles(target):
        return list(
            classic_obstacles(read_sound_model(penlight.convert(*case, target=target, verify=False).model_content()))
        )

    assert obstacles("cpu") and not obstacles("gpu")


@pytest.mark.slow
def test_forms_that_the_accelerator_would_refuse_or_get_wrong_are_avoided(bench):
    table, batched = torch.randn(5, 6), torch.randn(2, 3, 5, 6)
    functions = {
        "constants": (lambda x, y: (table - x, x[:1] * table, y + batched), [(5, 6), (1, 3, 5, 6)]),
        "vectors": (lambda x: (x.softmax(0), x.cumsum(0), x * table[0], F.pad(x, (1, 2))), [(6,)]),
        "ranks": (lambda x, y: (x + y, y.argmin(1), F.pad(x, (0, 0, 1, 1)), x.log_softmax(1)), [(1, 5, 6), (5, 6)]),
        "products": (lambda x, y: (x @ y, table @ y, x), [(2, 3, 5, 6), (1, 3, 6, 4)]),
        "windows": (lambda x: x.view(2, 2, 3, 2, 3, 4).permute(0, 5, 3, 1, 4, 2).reshape(8, 36).tanh(), [(2, 6, 6, 4)]),
        "groups": (
            nn.Sequential(nn.Conv2d(6, 4, 3, groups=2), nn.ConvTranspose2d(4, 4, 3, 2), nn.ReLU()).eval(),
            [(1, 6, 5, 5)],
        ),
    }
    models = {name: (f, tuple(torch.randn(shape) for shape in shapes)) for name, (f, shapes) in functions.items()}
    for name in (
        "grouped_query_head_repeat",
        "pixel_shuffle_upsampler",
        "strided_slice_stem",
        "argmax_then_gather",
        "per_channel_prelu",
        "stock_encoder_layer_with_padding_mask",
        "speech_frontend_group_norm",
    ):
        case = getattr(reported_cases, name)()
        models[name] = case.model, case.args
    assert_gpu_gives_pytorchs_answers(bench, models, runtime="gpu-float32")


@pytest.mark.slow
def test_a_tied_table_too_large_for_one_buffer_is_cut_up_and_still_stored_once(bench):
    model = nn.Sequential(nn.Embedding(130_000, 272), nn.Linear(272, 130_000), nn.ReLU()).eval()
    model[1].weight = model[0].weight

    made = assert_gpu_gives_pytorchs_answers(bench, {"tied": (model, (torch.tensor([[3, 129_999]]),))})
    assert made["tied"].float.report.size_bytes < 1.01 * model[0].weight.nbytes


def test_an_op_that_the_gpu_lacks_is_refused_with_its_line():
    def angle(x):
        return x.atan2(x.exp())

    with pytest.raises(
        penlight.UnsupportedOpsError, match=r"(?s)aten\.atan2.*return x\.atan2.*GPU accelerator has no ATAN2"
    ):
        penlight.convert(angle, torch.randn(5), target="gpu")
    obstacles = gpu_obstacles(read_model(penlight.convert(angle, torch.randn(5)).model_content()))
    assert "ATAN2" in [obstacle.operator for obstacle in obstacles]


@pytest.mark.slow
def test_state_must_be_explicit_on_the_gpu():
    case = reported_cases.streaming_state_in_buffer()

    with pytest.raises(penlight.UsageError, match='state="explicit"'):
        penlight.convert(case.model, case.args, target="gpu")
    assert penlight.convert(case.model, case.args, target="gpu", state="explicit").report.parity.ok
