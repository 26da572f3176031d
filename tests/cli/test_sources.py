"""Hugging Face models on the command line."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.cli.support import cli_fixture  # noqa: F401

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VISION = {**SMALL, "image_size": 24, "patch_size": 8}
WHISPER = {
    **{"d_model": 16, "num_mel_bins": 8, "max_source_positions": 20, "vocab_size": 60, "suppress_tokens": None},
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 2))},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
}
WAV2VEC = {**SMALL, "conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [20, 20], "num_conv_pos_embeddings": 8}
TEXT = {"input_ids": [1, 128], "attention_mask": [1, 128]}
FOLDERS = {
    "BertForSequenceClassification": (
        {**SMALL, "vocab_size": 50, "max_position_embeddings": 34},
        {"input_ids": [1, 32], "attention_mask": [1, 32]},
    ),
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50}, TEXT),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
        {**TEXT, "decoder_input_ids": [1, 16]},
    ),
    "ViTForImageClassification": (VISION, {"pixel_values": [1, 3, 24, 24]}),
    "CLIPModel": (
        {"text_config": {**SMALL, "vocab_size": 50, "eos_token_id": 2}, "vision_config": VISION},
        {"input_ids": [1, 75], "pixel_values": [1, 3, 24, 24], "attention_mask": [1, 75]},
    ),
    "WhisperForConditionalGeneration": (WHISPER, {"input_features": [1, 8, 40], "decoder_input_ids": [1, 16]}),
    "Wav2Vec2ForCTC": (WAV2VEC, {"input_values": [1, 16000]}),
}


def saved(name, folder="model"):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**FOLDERS[name][0]))
    model.save_pretrained(folder)
    return model


def shapes(found):
    return {end["name"]: end["shape"] for end in found["inputs"]}


@pytest.mark.parametrize("name", FOLDERS)
def test_sample_inputs_follow_from_the_config(cli, name):
    saved(name)

    found = cli.json("convert", "model", "-o", "m.tflite")

    assert shapes(found) == FOLDERS[name][1]
    assert found["parity"]["relative_error"] < 1e-3


def test_a_text_model_from_the_hub_takes_shapes_and_lines_of_text(cli):
    # The lines fill all 24 tokens: what MiniLM gives for padding swings with the least change to its weights.
    line = "Caf\u00e9 number {} is open from dawn until the last train has left, for soup, tea, or a nap.\r\n"
    Path("lines.txt").write_text("\r\n".join(map(line.format, range(12))), "utf-16")
    options = ["--shape", "1x24", "--dynamic", "1=length:1..64", "--quantize", "weight_int8"]

    found = cli.json("convert", MINILM, *options, "--calibration", "lines.txt", "-o", "m.tflite")

    assert shapes(found) == {name: [1, "length"] for name in ("input_ids", "attention_mask", "token_type_ids")}
    assert found["quantization"]["cosine"] > 0.99
    assert any(f"penlight export {MINILM}" in note for note in found["notes"])
    assert cli.json("verify", "m.tflite", MINILM, "--min-cosine", "0.98")["ok"]


def test_a_vision_model_is_calibrated_through_its_processor(cli):
    saved("ViTForImageClassification")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 24}}
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    os.mkdir("photos")
    for n in range(10):
        Image.fromarray(np.random.default_rng(n).integers(256, size=(30 + n, 40, 3), dtype=np.uint8)).save(
            f"photos/{n}.png"
        )
    quantized = ["--quantize", "int8", "--integer-only", "--calibration", "photos"]

    found = cli.json("convert", "model", "--channels-last", *quantized, "-o", "m.tflite")

    assert shapes(found) == {"pixel_values": [1, 24, 24, 3]}
    # The processor normalizes to -1..1, which plain scaling to 0..1 would not reach.
    assert cli.json("inspect", "m.tflite")["signatures"][0]["inputs"][0]["scale"] > 1.4 / 255


def test_remote_code_runs_only_when_asked(cli, monkeypatch, tmp_path):
    import transformers.dynamic_module_utils

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    saved("ViTForImageClassification")
    Path("model/own.py").write_text(
        "import os, transformers\n"
        "os.makedirs('ran', exist_ok=True)\n"
        "class OwnConfig(transformers.ViTConfig):\n    model_type = 'own'\n"
        "class Own(transformers.ViTForImageClassification):\n    config_class = OwnConfig\n"
    )
    config = json.loads(Path("model/config.json").read_text())
    remote = {"AutoConfig": "own.OwnConfig", "AutoModelForImageClassification": "own.Own"}
    Path("model/config.json").write_text(
        json.dumps(config | {"model_type": "own", "architectures": ["Own"], "auto_map": remote})
    )

    assert "--trust-remote-code" in cli.refusal("convert", "model", "-o", "m.tflite")
    assert not os.path.exists("ran")
    assert cli.json("convert", "model", "--trust-remote-code", "-o", "m.tflite")["outputs"][0]["name"] == "logits"


def test_pickled_weights_are_read_and_missing_or_unused_ones_are_told_of(cli):
    model = saved("BertForSequenceClassification")
    found = cli.json("convert", "model", "--auto-class", "AutoModelForQuestionAnswering", "-o", "m.tflite")
    os.remove("model/model.safetensors")
    torch.save(model.state_dict(), "model/pytorch_model.bin")

    assert "They are random" in found["notes"][0]
    assert "does not use: bert.pooler.dense.bias" in found["notes"][1]
    assert not any("weights" in note for note in cli.json("convert", "model", "-o", "m.tflite")["notes"])


def test_masks_follow_a_dynamic_axis_of_their_ids(cli):
    saved("T5ForConditionalGeneration")

    found = cli.json("convert", "model", "--dynamic", "input_ids:1=length:1..512", "-o", "m.tflite")

    assert shapes(found) == {"input_ids": [1, "length"], "attention_mask": [1, "length"], "decoder_input_ids": [1, 16]}
