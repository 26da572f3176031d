"""`target="gpu"`, against LiteRT's real GPU accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import penlight
from benchmarks import zoo
from penlight.flatbuffer.reader import read_model
from penlight.targets.gpu import gpu_obstacles
from tests.models import reported_cases
from tests.models.small_zoo import SMALL
from tests.support import assert_close, interpreter_of
from tests.targets.gpu import driver_environment, try_on_gpu

needs_driver = pytest.mark.skipif(driver_environment() is None, reason="no Vulkan driver; `.ci/run` installs one")


def assert_gpu_gives_pytorchs_answers(models, folder):
    jobs = []
    for name, (model, args) in models.items():
        edge = penlight.convert(model, args, target="gpu", verify=False)
        edge.export(folder / f"{name}.tflite")
        inputs = [detail["name"] for detail in interpreter_of(edge).get_input_details()]
        jobs.append((folder / f"{name}.tflite", {key: x.numpy() for key, x in zip(inputs, args, strict=True)}))
        assert gpu_obstacles(read_model(edge.model_content())) == [], name
    problems = {}
    for (name, (model, args)), verdict in zip(models.items(), try_on_gpu(jobs), strict=True):
        try:
            assert verdict.accepted, verdict.log[-400:]
            assert_close([verdict.outputs[key] for key in sorted(verdict.outputs)], model(*args), tolerance=1e-3)
        except AssertionError as problem:
            problems[name] = str(problem)
    assert not problems


@needs_driver
@pytest.mark.slow
def test_the_accelerator_runs_the_whole_zoo(tmp_path):
    assert_gpu_gives_pytorchs_answers({name: zoo.build(name, SMALL) for name in SMALL}, tmp_path)


@needs_driver
@pytest.mark.slow
def test_forms_that_the_accelerator_would_refuse_or_get_wrong_are_avoided(tmp_path):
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
    assert_gpu_gives_pytorchs_answers(models, tmp_path)


@needs_driver
@pytest.mark.slow
def test_a_tied_table_too_large_for_one_buffer_is_cut_up_and_still_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(130_000, 272), nn.Linear(272, 130_000), nn.ReLU()).eval()
    model[1].weight = model[0].weight

    assert_gpu_gives_pytorchs_answers({"tied": (model, (torch.tensor([[3, 129_999]]),))}, tmp_path)
    assert (tmp_path / "tied.tflite").stat().st_size < 1.01 * model[0].weight.nbytes


def test_an_op_that_the_gpu_lacks_is_refused_with_its_line():
    def best(x):
        return x.exp().topk(2).values

    with pytest.raises(
        penlight.UnsupportedOpsError, match=r"(?s)aten\.topk.*return x\.exp\(\)\.topk.*GPU accelerator has no TOPK_V2"
    ):
        penlight.convert(best, torch.randn(5), target="gpu")
    obstacles = gpu_obstacles(read_model(penlight.convert(best, torch.randn(5)).model_content()))
    assert "TOPK_V2" in [obstacle.operator for obstacle in obstacles]


def test_state_must_be_explicit_on_the_gpu():
    case = reported_cases.streaming_state_in_buffer()

    with pytest.raises(penlight.UsageError, match='state="explicit"'):
        penlight.convert(case.model, case.args, target="gpu")
    assert penlight.convert(case.model, case.args, target="gpu", state="explicit").report.parity.ok
