"""What a config tells about whether and how a model can be exported, before any weight is read."""

from __future__ import annotations

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from penlight.errors import ConversionError


def refusal(config: PreTrainedConfig, reason: str, details: str = "") -> ConversionError:
    name = (config.architectures or [type(config).__name__.removesuffix("Config")])[0]
    return ConversionError(
        f"{name} (model type {config.model_type!r}) cannot be exported as a language model: {reason}. Choose a "
        "decoder whose only state is a key-value cache, or convert the model's parts with penlight.convert."
        + (details and f"\n\n{details}")
    )


def stored_layers(config: PreTrainedConfig) -> list[bool]:
    """For each layer, whether it keeps keys and values. Refuses a model that needs any other state."""
    if config.is_encoder_decoder:
        raise refusal(config, "it has an encoder as well as a decoder")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(config, "transformers has no causal language model of this type")
    text = config.get_text_config(decoder=True)
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        raise refusal(config, "its attention is not causal")
    try:
        layers = DynamicCache(config=config).layers
    except (AttributeError, KeyError, ValueError) as error:
        raise refusal(config, f"transformers' cache does not fit it ({error!r})") from error
    plain = (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer)
    if others := sorted({type(layer).__name__ for layer in layers if type(layer) not in plain}):
        raise refusal(config, f"it keeps other state than keys and values ({', '.join(others)})")
    return [not isinstance(layer, DummyLayer) for layer in layers]


def longest_context(config: PreTrainedConfig) -> int | None:
    """The number of positions that the model embeds, or up to which its rotary frequencies stay fixed."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    limits = [getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    limits += [
        kind.get("original_max_position_embeddings")
        for kind in (rope, *rope.values())
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope"
    ]
    return min((limit for limit in limits if limit and limit > 0), default=None)
