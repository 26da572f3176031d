"""Language models, from a Hugging Face id to text generated on LiteRT. Needs the extra `penlight[llm]`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from penlight.errors import UsageError
from penlight.support.quiet import import_quietly

if TYPE_CHECKING:
    from penlight.llm.exporting import export
    from penlight.llm.generation import Generation
    from penlight.llm.language_model import LanguageModel, load

# Loaded on first use, so that generating needs neither torch nor transformers.
_HOMES = {
    "export": "exporting",
    "Generation": "generation",
    "LanguageModel": "language_model",
    "load": "language_model",
}
_EXTRA = {"google", "jinja2", "litert_lm_builder", "tokenizers", "transformers"}

__all__ = ["Generation", "LanguageModel", "export", "load"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'penlight.llm' has no attribute {name!r}")
    try:
        return getattr(import_quietly(f"penlight.llm.{_HOMES[name]}"), name)
    except ImportError as error:
        if (package := str(error.name).partition(".")[0]) not in _EXTRA:
            raise
        raise UsageError(
            f"penlight.llm.{name} needs {package}, which is missing or too old. Run: pip install 'penlight[llm]'"
        ) from error


def __dir__() -> list[str]:
    return list(__all__)
