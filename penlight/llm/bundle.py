"""Packs a model, its tokenizer and its chat settings into one `.litertlm` file."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2
from tokenizers import Tokenizer

from penlight.llm.folder import BUNDLE, EMBEDDER, VISION_ENCODER, ImageSettings, Manifest
from penlight.pretrained.folder import TOKENIZER
from penlight.pretrained.signatures import KEYS, STATE, VALUES


def write_bundle(
    folder: Path,
    decoder: Path,
    cached: Sequence[str],
    manifest: Manifest,
    template: str,
    tokenizer: Tokenizer,
    cache_length: int,
    image: ImageSettings | None = None,
) -> None:
    """`cached` has the names of the cache's tensors. The other parts are taken from `folder`."""
    metadata = llm_metadata_pb2.LlmMetadata(
        max_num_tokens=cache_length,
        jinja_prompt_template=template,
        supports_thinking=False,
        supports_function_calling=False,
    )
    generic = metadata.llm_model_type.generic_model
    generic.SetInParent()
    if image is not None:
        generic.image_enabled, generic.image_prefix, generic.image_suffix = True, image.prefix, image.suffix
        generic.delimiter_regex, generic.image_token_regex = f"({re.escape(image.marker)})", re.escape(image.marker)
        generic.image_tensor_height, generic.image_tensor_width = image.size
    for token in manifest.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    # The runtime puts the start token before whatever a template writes, and a template writes its own.
    probe = tokenizer.encode("a")
    if manifest.chat_template is None and probe.special_tokens_mask[:1] == [1]:
        metadata.start_token.token_ids.ids.append(probe.ids[0])
    with tempfile.TemporaryDirectory() as scratch, open(folder / BUNDLE, "wb") as file:
        builder = LitertLmFileBuilder()
        (path := Path(scratch, "metadata.pb")).write_bytes(metadata.SerializeToString())
        builder.add_llm_metadata(str(path))
        whole_images = image is not None and image.sees_itself_whole
        if whole_images or any(name.startswith(STATE) for name in cached):
            (path := Path(scratch, "executor.pb")).write_bytes(_executor_metadata(cached, whole_images))
            builder.add_executor_metadata(str(path))
        builder.add_hf_tokenizer(str(folder / TOKENIZER))
        builder.add_tflite_model(str(decoder), TfLiteModelType.PREFILL_DECODE)
        if image is not None:
            builder.add_tflite_model(str(folder / EMBEDDER), TfLiteModelType.EMBEDDER)
            builder.add_tflite_model(str(folder / VISION_ENCODER), TfLiteModelType.VISION_ENCODER)
        builder.build(file, validate_metadata=True)


def _executor_metadata(cached: Sequence[str], whole_images: bool) -> bytes:
    """What the runtime cannot guess from names."""
    metadata = executor_metadata_pb2.ExecutorMetadata()
    kinds: dict[str, dict[str, object]] = {
        KEYS: {"type": "TYPE_GLOBAL_KEY_CACHE", "sequence_axis": 2},
        VALUES: {"type": "TYPE_GLOBAL_VALUE_CACHE", "sequence_axis": 3},
        STATE: {"type": "TYPE_LINEAR_ATTENTION"},
    }
    for name in cached:
        ends = {f"{step}_{side}_name": name for step in ("prefill", "decode") for side in ("input", "output")}
        metadata.llm_executor_metadata.state_buffers.add(**ends, **kinds[name.rstrip("0123456789")])
    if whole_images:
        settings = metadata.llm_executor_metadata.attention_mask_settings
        settings.attention_mask_type = executor_metadata_pb2.ATTENTION_MASK_TYPE_VISION_BIDIRECTIONAL
    return bytes(metadata.SerializeToString())
