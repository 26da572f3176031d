"""Gemma 3 with its vision tower, from a small config, in `run` and in LiteRT-LM."""

import litert_lm
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

import penlight
from tests.llm import tiny
from tests.llm.runtime import open_engine, printable

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'][0] }}:{% for part in message['content'] %}"
    "{{ '<boi>' if part['type'] == 'image' else part['text'] }}{% endfor %}{{ eos_token }}{% endfor %}a:"
)


@pytest.mark.slow
def test_gemma_3_sees_a_photo_as_in_transformers(tmp_path):
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=names,
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)
    layers = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.SIZES | layers | {"vocab_size": 264},
        vision_config=vision | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5 if weight.ndim == 1 else 0.2)
    model.lm_head.weight.data[94:] *= 0.1  # so that it writes ASCII

    folder = penlight.export(model, tmp_path / "out", processor=processor, quantize=None)

    exported, replies = penlight.load_folder(folder), set()
    with open_engine(folder, vision_backend=litert_lm.Backend.CPU()) as engine:
        for photo in (data.astronaut(), data.rocket()):
            (picture := Image.fromarray(photo).resize((32, 32))).save(path := tmp_path / "photo.png")
            inputs = processor(
                text="<s>u:<boi>What?</s>a:", images=picture, add_special_tokens=False, return_tensors="pt"
            )
            expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs.input_ids.shape[1] :]
            answer = exported(path, "What?", max_new_tokens=16)
            assert answer.tokens == expected.tolist()
            replies.add(printable(answer.text))
            with engine.create_conversation(max_output_tokens=16) as conversation:
                content = [{"type": "image", "path": str(path)}, {"type": "text", "text": "What?"}]
                reply = conversation.send_message({"role": "user", "content": content})
            assert printable(str(reply)).strip() == printable(answer.text)
    assert len(replies) == 2 and any(replies)
