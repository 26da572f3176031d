"""The files of an exported language model. docs/llm.md describes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from penlight.pretrained.folder import MODEL, TOKENIZER, FolderFormat

BUNDLE = "model.litertlm"
EMBEDDER, VISION_ENCODER = "embedder.tflite", "vision.tflite"
FORMAT = FolderFormat("penlight_llm.json", version=1, files=(MODEL, TOKENIZER), command="penlight llm export")


@dataclass(frozen=True)
class Manifest:
    """What generation needs besides the model and the tokenizer."""

    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """The variables that a template may name, such as `bos_token`."""

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Manifest:
        if not isinstance(template := document["chat_template"], str | None):
            raise TypeError("chat_template is not text")
        return cls(list(map(int, document["stop_tokens"])), template, dict(document["special_tokens"]))


@dataclass(frozen=True)
class ImageSettings:
    """How a photo enters a chat."""

    size: tuple[int, int]
    rows: int
    marker: str
    """What the chat template writes for it."""
    prefix: str
    suffix: str
    """The text around its rows, which together replace the marker."""
    sees_itself_whole: bool
    """Whether each of its rows attends to the later ones too."""
