"""Models of transformers, from small configs, whose Python looks at the values in tensors or keeps state."""

import torch
import transformers as hf
from torch import nn

TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {
    **TEXT,
    "num_key_value_heads": 2,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EAGER_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
SPEECH = {**TEXT, "conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embedding_groups": 2}


class First(nn.Module):
    """Names the inputs, and returns the first output."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _ids(length=8):
    return torch.randint(3, 50, (1, length))


def _mask(length=8):
    return (torch.arange(length) < torch.randint(length // 2, length, ()))[None].long()


def _model(kind, **settings):
    config = hf.AutoConfig.for_model(kind, **settings)
    found = hf.MODEL_MAPPING[type(config)]  # AutoModel would import every family
    return (found[0] if isinstance(found, tuple) else found)(config)


def _text(kind, **settings):
    return lambda: (First(_model(kind, **settings), "input_ids", "attention_mask"), lambda: (_ids(), _mask()))


def _translation(kind, **settings):
    names = ("input_ids", "attention_mask", "decoder_input_ids")
    return lambda: (First(_model(kind, **settings), *names), lambda: (_ids(), _mask(), _ids(4)))


def _sound(kind, **settings):
    names = ("input_values", "attention_mask")
    return lambda: (First(_model(kind, **settings), *names), lambda: (torch.randn(1, 160), _mask(160)))


def _image(kind, size=32, **settings):
    return lambda: (First(_model(kind, **settings), "pixel_values"), lambda: (torch.randn(1, 3, size, size),))


def _codec(kind, **settings):
    return lambda: (First(_model(kind, **settings), "input_values"), lambda: (torch.randn(1, 1, 64),))


FAMILIES = {
    "qwen3_moe": _text(
        "qwen3_moe", **DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=8
    ),
    "mixtral": _text("mixtral", **DECODER, **EAGER_EXPERTS, num_local_experts=4),
    "olmoe": _text("olmoe", **DECODER, num_experts=4, num_experts_per_tok=2),
    "granitemoe": _text("granitemoe", **DECODER, num_local_experts=3, num_experts_per_tok=2),
    "jetmoe": _text("jetmoe", **DECODER, num_local_experts=3, num_experts_per_tok=2, kv_channels=8),
    "phimoe": _text("phimoe", **DECODER, num_local_experts=3, num_experts_per_tok=2),
    "gpt_oss": _text("gpt_oss", **DECODER, num_local_experts=3, num_experts_per_tok=2, head_dim=8),
    "llama_dynamic_rope": _text(
        "llama", **DECODER, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "big_bird": _text("big_bird", **TEXT, block_size=2, num_random_blocks=1),
    "esm": _text("esm", **TEXT, position_embedding_type="rotary", pad_token_id=1, mask_token_id=2),
    "ibert": _text("ibert", **TEXT),
    "xlm": _text("xlm", vocab_size=50, emb_dim=16, n_layers=1, n_heads=2),
    "flaubert": _text("flaubert", vocab_size=50, emb_dim=16, n_layers=1, n_heads=2),
    "rwkv": _text("rwkv", vocab_size=50, hidden_size=16, num_hidden_layers=2, use_cache=False),
    "funnel": _text(
        "funnel",
        vocab_size=50,
        block_sizes=[1, 1],
        d_model=16,
        n_head=2,
        d_head=8,
        d_inner=24,
        architectures=["FunnelModel"],
    ),
    "switch_transformers": _translation(
        "switch_transformers",
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_decoder_layers=1,
        num_heads=2,
        num_experts=3,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        use_cache=False,
    ),
    "prophetnet": _translation(
        "prophetnet",
        vocab_size=50,
        hidden_size=16,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
        num_encoder_layers=1,
        num_decoder_layers=1,
        num_encoder_attention_heads=2,
        num_decoder_attention_heads=2,
        use_cache=False,
    ),
    "wav2vec2_conformer": _sound("wav2vec2-conformer", **SPEECH, position_embeddings_type="rotary"),
    "wavlm": _sound("wavlm", **SPEECH),
    "sew_d": _sound("sew-d", **SPEECH),
    "encodec": _codec(
        "encodec",
        hidden_size=8,
        num_filters=4,
        upsampling_ratios=[2, 2],
        codebook_size=16,
        target_bandwidths=[48.0],
        num_lstm_layers=1,
    ),
    "vitdet": _image(
        "vitdet", **TEXT, image_size=32, pretrain_image_size=32, patch_size=8, use_relative_position_embeddings=True
    ),
}


def vits():
    """It draws each sound's length, and the noise in its waveform."""
    return _model(
        "vits",
        **{**TEXT, "ffn_dim": 16, "flow_size": 8, "spectrogram_bins": 8, "upsample_initial_channel": 8},
        upsample_rates=[2],
        upsample_kernel_sizes=[4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        duration_predictor_num_flows=2,
        depth_separable_num_layers=1,
        duration_predictor_filter_channels=8,
    ).eval()
