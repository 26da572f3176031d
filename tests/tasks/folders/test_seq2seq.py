"""Text to text and image to text, against transformers' generate()."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import penlight
from penlight.tasks.folders.building.encoder_decoder import rules_of
from penlight.tasks.folders.building.pixels import Pixels
from tests.tasks.folders import tiny

SHARD = pytest.mark.full(shard="folders")
T5 = tiny.IDS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
T5 |= {"tie_word_embeddings": False, "initializer_factor": 1.5}
POSITIONS = {"max_position_embeddings": 300}
VIT = tiny.ENCODER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
TROCR = {name: x for name, x in tiny.BART.items() if "encoder" not in name} | {"max_position_embeddings": 40}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("bart", tiny.BART | POSITIONS, marks=pytest.mark.slow),
        *(pytest.param(name, T5, marks=SHARD) for name in ("t5", "mt5", "umt5")),
        *(
            pytest.param(name, tiny.BART | POSITIONS, marks=SHARD)
            for name in ("mbart", "marian", "pegasus", "m2m_100", "blenderbot", "blenderbot-small", "plbart")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_text_model_gives_transformers_tokens(model_type, settings, tmp_path):
    model, tokenizer = tiny.built(transformers.AutoModelForSeq2SeqLM, model_type, **settings), tiny.tokenizer()
    model.generation_config.update(no_repeat_ngram_size=2, forced_eos_token_id=257, min_length=4)

    exported = penlight.load_folder(penlight.export(model, tmp_path, processor=tokenizer, quantize=None))

    for text in ("A longer text than the sample. " * 9, "a", "Good morning."):
        assert exported(text, max_new_tokens=12).tokens == tiny.greedy(
            model, input_ids=torch.tensor([tokenizer.encode(text)])
        )
    with pytest.raises(penlight.InputError, match="602 tokens, which is beyond the model's limit of"):
        exported("x" * 600)
    assert exported("x" * 600, truncate=True, max_new_tokens=3).finish_reason == "length"


@pytest.mark.parametrize(
    ("decoder_type", "settings"),
    [
        pytest.param("trocr", TROCR, marks=pytest.mark.slow),
        pytest.param("gpt2", tiny.TEXT | tiny.IDS, marks=SHARD),
        pytest.param("bert", tiny.TEXT | tiny.IDS, marks=SHARD),
    ],
)
def test_an_image_model_gives_transformers_tokens(decoder_type, settings, tmp_path):
    decoder = transformers.AutoConfig.for_model(decoder_type, **settings)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VIT), decoder
    )
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(decoder_start_token_id=257, eos_token_id=257, pad_token_id=0)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    for part in (model, processor, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "source")

    exported = penlight.load_folder(penlight.export(tmp_path / "source", tmp_path / "out", quantize=None))

    for photo in (data.astronaut(), data.rocket()):
        assert exported(photo, max_new_tokens=12).tokens == tiny.greedy(model, **processor(photo, return_tensors="pt"))


@pytest.mark.parametrize("name", ["ViT", "CLIP", "DeiT", "Siglip"])
def test_a_photo_is_prepared_as_its_processor_does(name):
    processor, photo = getattr(transformers, f"{name}ImageProcessorPil")(), Image.fromarray(data.rocket())
    pixels = Pixels(processor)

    ours = pixels.normalized(torch.from_numpy(pixels.framing.pixels(photo)))

    torch.testing.assert_close(ours, processor(photo, return_tensors="pt").pixel_values, atol=1e-4, rtol=0)


def test_a_processor_that_pads_is_refused():
    with pytest.raises(penlight.UsageError, match="DonutImageProcessorPil pads"):
        Pixels(transformers.DonutImageProcessorPil(size={"height": 96, "width": 64}))


TOKEN = st.integers(0, 5)
RULES = {
    "no_repeat_ngram_size": st.integers(1, 3),
    "encoder_no_repeat_ngram_size": st.integers(2, 3),
    "min_length": st.integers(1, 6),
    "forced_bos_token_id": TOKEN,
    "forced_eos_token_id": st.just(1),
    "repetition_penalty": st.sampled_from([0.5, 1.7]),
    "suppress_tokens": st.lists(st.integers(6, 8), min_size=1, max_size=2),
    "begin_suppress_tokens": st.lists(st.integers(6, 8), min_size=1, max_size=2),
    "bad_words_ids": st.lists(st.lists(st.integers(2, 8), min_size=1, max_size=2), min_size=1, max_size=3),
}
SMALL = {"vocab_size": 16, "eos_token_id": 1, "bos_token_id": 0, "decoder_start_token_id": 2, "encoder_layers": 1}


@pytest.mark.slow
@given(st.fixed_dictionaries({}, optional=RULES), st.lists(TOKEN, min_size=3, max_size=6))
def test_the_rules_choose_as_generate_does(settings, source):
    model = tiny.built(transformers.AutoModelForSeq2SeqLM, "bart", **tiny.BART | SMALL | {"decoder_layers": 1})
    model.generation_config.update(**{"forced_eos_token_id": None} | settings)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    result, rules = model.generate(torch.tensor([source]), **options), rules_of(model)
    tokens = result.sequences[0].tolist()

    chosen = [rules.apply(x[0].numpy(), tokens[: i + 1], 1, 7, source) for i, x in enumerate(result.logits)]

    assert np.argmax(chosen, 1).tolist() == tokens[1:]
