"""A language model and its tokenizer, given by name or as objects."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeGuard

import transformers
from tokenizers import Tokenizer
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from penlight.errors import UsageError
from penlight.llm import architecture
from penlight.llm.folder import Manifest
from penlight.pretrained.loading import Checkpoint

Name = str | os.PathLike[str]


def _is_name(source: object) -> TypeGuard[Name]:
    return isinstance(source, str | os.PathLike)


def config_of(model: Name | PreTrainedModel) -> PreTrainedConfig:
    if _is_name(model):
        return Checkpoint(os.fspath(model)).config()
    if not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(f"Expected a Hugging Face id, a folder or a transformers model, but got {model!r:.80}.")
    if not model.can_generate():
        raise UsageError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    return model.config


def model_of(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    if getattr(config, "quantization_config", None):
        raise UsageError("The model's weights are quantized already. Export the checkpoint that they came from.")
    if not _is_name(model):
        if any(weight.is_meta for weight in model.parameters()):
            raise UsageError("Some of the model's weights have no values. Load it without offloading, or give its id.")
        return model
    loaded, missing, _ = Checkpoint(os.fspath(model)).model(transformers.AutoModelForCausalLM)
    if missing:
        raise architecture.refusal(config, f"the checkpoint lacks {missing[0]}, which {type(loaded).__name__} needs")
    return loaded


def tokenizer_of(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> PreTrainedTokenizerBase:
    """A transformers tokenizer with a `tokenizers` backend. By default, the one stored with the model."""
    advice = "Name one with tokenizer= (--tokenizer on the command line)."
    if tokenizer is None:
        tokenizer = model if _is_name(model) else model.name_or_path
        if not os.fspath(tokenizer):
            raise UsageError(f"The model was not loaded by name, so it has no tokenizer. {advice}")
    if _is_name(tokenizer):
        name = os.fspath(tokenizer)
        tokenizer = Checkpoint(name).load(transformers.AutoTokenizer, "tokenizer", advice)
        if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what it makes of missing files
            raise UsageError(f"{Path(name)} has no tokenizer. {advice}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"A {type(tokenizer).__name__} cannot be stored as tokenizer.json. Give a transformers tokenizer that "
            "is backed by the tokenizers library."
        )
    return tokenizer


def backend_of(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """A copy that never cuts or pads a prompt, whatever the last call to `tokenizer` asked for."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def manifest_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Manifest:
    ends = model.generation_config.eos_token_id
    stop_tokens = [*(ends if isinstance(ends, list | tuple) else [ends]), tokenizer.eos_token_id]
    template = tokenizer.chat_template
    return Manifest(
        stop_tokens=[token for token in dict.fromkeys(stop_tokens) if token is not None],
        chat_template=template.get("default") if isinstance(template, dict) else template or None,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )
