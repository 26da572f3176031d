"""Packs a model, its tokenizer and its chat settings into one `.litertlm` file."""

from __future__ import annotations

import tempfile
from pathlib import Path

from litert_lm_builder import LitertLmFileBuilder, TfLiteModelType
from litert_lm_builder.runtime.proto import llm_metadata_pb2
from tokenizers import Tokenizer

from penlight.llm.folder import BUNDLE, MODEL, Manifest
from penlight.pretrained.folder import TOKENIZER


def write_bundle(folder: Path, manifest: Manifest, template: str, tokenizer: Tokenizer, cache_length: int) -> None:
    metadata = llm_metadata_pb2.LlmMetadata(
        max_num_tokens=cache_length,
        jinja_prompt_template=template,
        supports_thinking=False,
        supports_function_calling=False,
    )
    metadata.llm_model_type.generic_model.SetInParent()
    for token in manifest.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    # The runtime puts the start token before whatever a template writes, and a template writes its own.
    probe = tokenizer.encode("a")
    if manifest.chat_template is None and probe.special_tokens_mask[:1] == [1]:
        metadata.start_token.token_ids.ids.append(probe.ids[0])
    with tempfile.TemporaryDirectory() as scratch, open(folder / BUNDLE, "wb") as file:
        metadata_path = Path(scratch, "metadata.pb")
        metadata_path.write_bytes(metadata.SerializeToString())
        builder = LitertLmFileBuilder()
        builder.add_llm_metadata(str(metadata_path))
        builder.add_hf_tokenizer(str(folder / TOKENIZER))
        builder.add_tflite_model(str(folder / MODEL), TfLiteModelType.PREFILL_DECODE)
        builder.build(file, validate_metadata=True)
