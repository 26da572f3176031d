"""The zoo's architectures, cut down so that each converts in a second or two."""

import torch
import transformers as hf

from benchmarks import zoo

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def _text(model, **fixed):
    wrapped, (ids, mask) = zoo.text(model, **fixed)
    return wrapped, (ids[:, :12].clone(), mask[:, 91:103].clone())


def _whisper():
    config = hf.WhisperConfig(
        d_model=24,
        encoder_layers=1,
        decoder_layers=0,
        encoder_attention_heads=2,
        encoder_ffn_dim=32,
        max_source_positions=20,
    )
    encoder = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    return zoo.First(encoder, "input_features"), (torch.randn(1, 80, 40),)


def _wav2vec2():
    config = hf.Wav2Vec2Config(
        **_LAYERS,
        conv_dim=(16,) * 3,
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 2),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
    )
    return zoo.First(hf.Wav2Vec2ForCTC(config), "input_values"), (torch.randn(1, 800),)


SMALL = {
    "resnet50": lambda: zoo.image(
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])), 48
    ),
    "mobilenet_v2": lambda: zoo.image(
        hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.25)), 64
    ),
    "convnext_tiny": lambda: zoo.image(
        hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5)
        ),
        32,
    ),
    "mobilevit_small": lambda: zoo.image(
        hf.MobileViTForImageClassification(
            hf.MobileViTConfig(hidden_sizes=[16, 16, 16], neck_hidden_sizes=[8, 8, 8, 8, 16, 16, 16], expand_ratio=1.0)
        ),
        128,
    ),
    "swin_tiny": lambda: zoo.image(
        hf.SwinForImageClassification(
            hf.SwinConfig(image_size=64, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4)
        ),
        64,
    ),
    "vit_base": lambda: zoo.image(hf.ViTForImageClassification(hf.ViTConfig(**_LAYERS, image_size=48)), 48),
    "segformer_b0": lambda: zoo.image(
        hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 8, 10, 16], decoder_hidden_size=16)
        ),
        64,
    ),
    "unet": lambda: (zoo.UNet((8, 16, 16)), (torch.randn(1, 3, 32, 32),)),
    "minilm": lambda: _text(hf.BertModel(hf.BertConfig(**_LAYERS, vocab_size=1000))),
    "distilgpt2": lambda: _text(
        hf.GPT2LMHeadModel(
            hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0)
        ),
        use_cache=False,
    ),
    "smollm_135m": lambda: _text(
        hf.LlamaForCausalLM(
            hf.LlamaConfig(**_LAYERS, vocab_size=1000, num_key_value_heads=2, tie_word_embeddings=True)
        ),
        use_cache=False,
    ),
    "whisper_tiny_encoder": _whisper,
    "wav2vec2_base": _wav2vec2,
    "bilstm_tagger": lambda: (zoo.Tagger(), (torch.randint(0, 5000, (1, 6)),)),
}
