"""What a released Penlight stored still opens, and what it documented can still be called."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import penlight
from penlight import llm
from penlight.cli.parser import build_parser
from tests.cli.support import cli_fixture  # noqa: F401
from tests.stored import models, write
from tests.support import assert_close, assert_parity

STORED = Path(__file__).parent / "3896b47"
SURFACE = json.loads((STORED / "surface.json").read_text())
CASES = {
    "classifier": (models.Classifier, [models.IMAGE]),
    "micro": (models.Classifier, [models.IMAGE]),
    "tagger": (models.Tagger, [models.ids(5), models.ids(2), models.ids(12)]),
    "variable": (models.Smoother, [models.SIGNAL] * 3),
    "explicit": (models.Smoother, [models.SIGNAL] * 3),
}


def assert_gives_the_models_answers(converted, name):
    kind, calls = CASES[name]
    model = models.with_fixed_weights(kind())
    for x in calls:
        assert_parity(converted, model, (x,))


@pytest.mark.parametrize("name", CASES)
def test_a_file_opens_whole(name):
    assert_gives_the_models_answers(penlight.load(STORED / f"{name}.tflite"), name)


def test_a_file_keeps_its_ranges_and_its_scales():
    with pytest.raises(penlight.InputError, match="range 1 to 12"):
        penlight.load(STORED / "tagger.tflite")(models.ids(13))
    edge = penlight.load(STORED / "int8.tflite")
    assert list(edge.scales()) == ["image", "scores"]
    assert edge.raw(models.IMAGE)["scores"].dtype == "int8"
    assert_parity(edge, models.with_fixed_weights(models.Classifier()), (models.IMAGE,), tolerance=0.03)


@pytest.mark.parametrize("name", CASES)
def test_a_bundle_converts(name):
    lowered = penlight.MlirLowered.load(STORED / f"{name}.bundle")
    assert_gives_the_models_answers(penlight.load(lowered.to_flatbuffer()), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_bundle_runs_in_tensorflow_and_saves_again(name, tmp_path):
    lowered = penlight.MlirLowered.load(STORED / f"{name}.bundle")
    described = json.loads((STORED / f"{name}.bundle" / "signatures.json").read_text())["inputs"]
    assert [(v.input_spec.name, v.shape) for v in lowered.input_signature] == [
        (v["name"], v["shape"]) for v in described
    ]
    lowered.save(tmp_path / "again")
    assert penlight.MlirLowered.load(tmp_path / "again").to_flatbuffer() == lowered.to_flatbuffer()
    assert_gives_the_models_answers(lowered, name)


def test_a_dynamic_bundle_can_be_specialized():
    fixed = penlight.MlirLowered.load(STORED / "tagger.bundle").specialize(length=7)
    assert fixed.output_signature[0].shape == [7, 1, 4]
    assert_parity(penlight.load(fixed.to_flatbuffer()), models.with_fixed_weights(models.Tagger()), (models.ids(7),))


def test_a_recipe_keeps_its_patterns_in_order():
    recipe = penlight.Recipe.load(STORED / "recipe.json")
    assert recipe.scheme == "dynamic_int8"
    assert list(recipe.layers.items()) == [("head", "fp16"), ("*", "float"), ("conv", "weight_int8")]


def test_a_language_models_folder_generates_the_same_tokens():
    expected, model = json.loads((STORED / "llm_greedy.json").read_text()), llm.load(STORED / "llm", num_threads=1)
    assert model.encode("Hello") == expected["prompt"]
    generation = model.generate("Hello", max_new_tokens=6, stop_tokens=[])
    generation.text()
    assert generation.tokens == expected["tokens"]


def test_the_scripts_of_repro_folders_run(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["repro.py"])
    with pytest.raises(penlight.UnsupportedOpsError, match="linalg_eigh"), torch.random.fork_rng():
        runpy.run_path(str(STORED / "refusal" / "repro.py"))
    runpy.run_path(str(STORED / "failed_pass" / "repro.py"))
    assert "did not repeat" in capsys.readouterr().out


FREE_KEYS = {"ops", "float_ops", "by_kind", "by_op", "weights", "activations", "seconds"}
"""Their keys are data."""


def assert_same_form(new, old, path):
    if isinstance(old, dict):
        assert isinstance(new, dict), path
        for key in () if path.rpartition(".")[2] in FREE_KEYS else old:
            assert key in new, f"{path}.{key}"
            assert_same_form(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        assert isinstance(new, list), path
        for pair in zip(new[:1], old[:1], strict=False):
            assert_same_form(*pair, path)
    elif old is not None:
        assert type(new) is type(old), path


@pytest.mark.slow
@pytest.mark.parametrize("name", write.COMMANDS)
def test_a_commands_json_keeps_its_keys_and_types(name, cli, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "source.py").write_text(write.SOURCE)
    new = json.loads(cli(*write.COMMANDS[name].split(), "--json").out)
    old = json.loads((STORED / "cli.json").read_text())[name]
    assert_same_form(new, old, name)
    assert_close([new["version"], new["ok"]], [old["version"], old["ok"]])


def test_every_name_still_takes_its_arguments():
    now = write.public_names()
    for name, old in SURFACE["names"].items():
        assert name in now
        new = now[name] or []
        by_position = [parameter for parameter in old or () if parameter[1].startswith("POSITIONAL")]
        assert new[: len(by_position)] == by_position, name
        assert all(parameter in new for parameter in old or ()), name
        added = [p for p in new if old is not None and p not in old and not p[1].startswith("VAR_")]
        assert all(default is not None for _, _, default in added), name


def test_every_option_is_still_taken(tmp_path):
    options = {"enable_x64": True, "state": "explicit", "target": "cpu", "unroll_rnn": True, "rtol": 1e-3, "atol": 0.1}
    names = {"input_names": ["a"], "output_names": ["b"], "debug_dir": tmp_path / "d", "repro_dir": tmp_path / "r"}
    report = penlight.convert(torch.sin, torch.ones(2), integer_only=False, **options, **names).report
    assert report.parity.ok and report.op_counts == {"SIN": 1}
    assert (
        report.size_bytes and report.notes == [] and {"export", "lower", "convert", "verify"} <= report.timings.keys()
    )


def test_every_flag_still_takes_its_values():
    now = write.flags_of(build_parser())
    for flag, choices in SURFACE["flags"].items():
        assert flag in now
        assert not now[flag] or (choices and set(choices) <= set(now[flag])), flag
