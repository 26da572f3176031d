"""Any model type of transformers, cut down by the names of its settings, with inputs chosen by those of `forward`."""

import inspect
import re

import torch
import transformers as hf

from tests.models.families import First

_SIZES = {
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim)|dim": 32,
    r"(.*_)?(intermediate_size|ffn_dim|d_ff|d_inner|n_inner|mlp_dim|intermediate_size_mlp|intermediate_dim)": 24,
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 2,
    r"(.*_)?(attention_heads|key_value_heads|n_heads?|num_heads)": 2,
    r"(.*_)?(head_dim|d_kv|d_head|kv_channels|lora_rank)": 16,
    r"(.*_)?vocab_size(_per_layer_input)?": 99,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"image_size": 64,
    r"num_queries": 6,
}


def _shrunk(config):
    """The settings that differ from `config`'s."""
    settings = {}
    for name, value in vars(config).items():
        small = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value))
        elif type(value) is int and name.endswith("token_id") and value > 9:
            settings[name] = 1
        elif type(value) is int and small is not None:
            settings[name] = min(value, small)
        elif name == "depths":
            settings[name] = [1] * len(value)
        elif name == "use_cache":
            settings[name] = False
    return settings


def build(kind, most_weights=20e6):
    """The model, and a function that makes inputs for it."""
    config = hf.AutoConfig.for_model(kind, **_shrunk(hf.AutoConfig.for_model(kind)))
    found = hf.MODEL_MAPPING[type(config)]
    model_class = found[0] if isinstance(found, tuple) else found
    with torch.device("meta"):
        assert sum(weight.numel() for weight in model_class(config).parameters()) <= most_weights
    side = getattr(getattr(config, "vision_config", config), "image_size", 64)
    makers = {
        "input_ids": lambda: torch.randint(10, 50, (1, 8)),
        "pixel_values": lambda: torch.randn(1, 3, *([side] * 2 if isinstance(side, int) else side)),
        "input_values": lambda: torch.randn(1, 1600),
    }
    takes, main = inspect.signature(model_class.forward).parameters, model_class.main_input_name
    names = [main]
    if main == "input_ids":
        makers["attention_mask"] = lambda: (torch.arange(8) < torch.randint(4, 8, ()))[None].long()
        names += ["attention_mask"] * ("attention_mask" in takes)
        names += ["pixel_values"] * ("pixel_values" in takes and not hasattr(config, "image_token_id"))
    if "decoder_input_ids" in takes:
        makers["decoder_input_ids"] = lambda: torch.randint(10, 50, (1, 4))
        names.append("decoder_input_ids")
    makers = [makers[name] for name in names]
    return First(model_class(config), *names).eval(), lambda: tuple(make() for make in makers)
