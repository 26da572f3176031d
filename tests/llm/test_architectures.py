"""Each kind of decoder, exported from a tiny config and compared with Hugging Face's generate()."""

import pytest
import torch
import transformers

from penlight import ConversionError, llm
from tests.llm import tiny

WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
SHARED_CACHE = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": WINDOW["layer_types"] * 2,
    "head_dim": 8,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 258,
}

IN_CI = {
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "qwen2": WINDOW | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "gemma2": WINDOW | {"head_dim": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": WINDOW | {"head_dim": 8, "num_key_value_heads": 1, "query_pre_attn_scalar": 8},
    "phi": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
    "gpt2": {},
    "gpt_oss": WINDOW | EXPERTS | {"head_dim": 8},  # attention sinks, and experts with biases
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
OTHERS = {
    "codegen": {"rotary_dim": 4},
    "cohere2": WINDOW,
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
    "falcon": {},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64, "head_dim": 8},
    "falcon_mamba": {"state_size": 4},
    "gemma": {"head_dim": 8},
    "gemma3n_text": WINDOW | SHARED_CACHE | {"laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": WINDOW | SHARED_CACHE | {"global_head_dim": 16},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 4},  # has attention of its own
    "granite": {},
    "granitemoehybrid": MAMBA2 | EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "llama4_text": EXPERTS | {"head_dim": 8, "attention_chunk_size": 8, "intermediate_size_mlp": 32},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
    "mistral": {"sliding_window": 6},
    "mixtral": EXPERTS,
    "olmo2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16} | DELTA,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
    "stablelm": {},
    "starcoder2": {"sliding_window": 6},
}


def assert_generates_as_hugging_face(model, folder):
    prompt = torch.randint(256, (21,)).tolist()  # two chunks and a padded one, and longer than any window
    llm.export(model, folder, tokenizer=tiny.tokenizer(), quantize=None, prefill_lengths=8, cache_length=48)
    exported = llm.load(folder, num_threads=1)

    generation = exported.generate(prompt, max_new_tokens=16, stop_tokens=[])
    generation.text()

    assert generation.tokens == tiny.greedy(model, prompt, 16)
    text = prompt + generation.tokens
    assert exported.perplexity(text) == pytest.approx(tiny.perplexity(model, text), rel=1e-4)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.full(shard="llm"))
        for name in IN_CI | OTHERS
    ],
)
def test_architecture_generates_as_hugging_face(model_type, tmp_path):
    assert_generates_as_hugging_face(tiny.model(model_type, **(IN_CI | OTHERS)[model_type]), tmp_path)


@pytest.mark.full(shard="llm")
def test_the_text_decoder_of_a_vision_model_generates_as_hugging_face(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.SIZES | IN_CI["gemma3_text"],
        vision_config=vision | {"image_size": 32, "patch_size": 16},
        mm_tokens_per_image=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    with pytest.warns(UserWarning, match="Only the text decoder"):
        assert_generates_as_hugging_face(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "T5 .* has an encoder"),
        ("vit", "ViT .* no causal language model"),
    ],
)
def test_an_architecture_is_refused_by_name_from_its_config_alone(model_type, reason, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "config")

    with pytest.raises(ConversionError, match=reason):
        llm.export(tmp_path / "config", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("bloom", "Bloom .* fails with a cache of fixed length"),
        ("bert", "Bert .* with a cache of fixed length"),
        ("rwkv", "Rwkv .* not all of its layers keep keys and values"),
        pytest.param("mpt", "(?s)Mpt .* cannot be traced.*modeling_mpt.py", marks=pytest.mark.full(shard="llm")),
    ],
)
def test_a_model_that_fails_its_first_check_is_refused_by_name(model_type, reason, tmp_path):
    with pytest.raises(ConversionError, match=reason):
        llm.export(tiny.model(model_type), tmp_path, tokenizer=tiny.tokenizer())
