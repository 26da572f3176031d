"""Loads the parts of a Hugging Face model from a hub id or a folder. Only this module calls `from_pretrained`."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast
from unittest import mock

import torch

from penlight.errors import UsageError
from penlight.support.quiet import without_logs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Part = TypeVar("Part", covariant=True)


class Loader(Protocol[Part]):
    def from_pretrained(self, name: str, /, **options: object) -> Part: ...


class LoadedModel(NamedTuple):
    model: PreTrainedModel
    missing: list[str]
    """The weights that the checkpoint lacks, which transformers has made up."""
    unused: list[str]
    """The weights of the checkpoint that the model has no place for."""


def import_transformers() -> ModuleType:
    try:
        with without_logs():
            import transformers
    except ImportError:
        raise UsageError("Hugging Face models need transformers. Run: pip install 'penlight[transformers]'") from None
    return transformers


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides its advice and its progress bars. The hub still shows downloads."""
    set_hook = import_transformers().utils.logging.set_tqdm_hook
    previous = set_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        with without_logs():
            yield
    finally:
        set_hook(previous)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A hub id or a folder."""
    trust_remote_code: bool = False

    def load(self, loader: Loader[Part], what: str, advice: str = "", **options: object) -> Part:
        # Or transformers would ask the hub to open a pull request that converts pickled weights.
        no_conversion = mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1")
        try:
            with quiet_transformers(), no_conversion:
                path = os.path.expanduser(self.name)
                return loader.from_pretrained(path, trust_remote_code=self.trust_remote_code, **options)
        except Exception as error:  # the hub, safetensors and each tokenizer have error classes of their own
            cause = " ".join(str(error).split())[:400]
            if "trust_remote_code" in str(error):
                advice = "It comes with code of its own, which `penlight convert` runs if you add --trust-remote-code."
            elif "Weights only load failed" in str(error):
                advice, cause = "Its pickle holds more than tensors, and could run code.", "Use .safetensors weights."
            elif "gated" in cause.lower():
                advice = "It is gated. Accept its terms on its Hugging Face page, and log in with `hf auth login`."
            elif isinstance(error, OSError) and not os.path.isdir(os.path.expanduser(self.name)):
                advice = (
                    "It is no file or folder here, and the Hugging Face hub does not give it. If it is private or "
                    f"gated, log in with `hf auth login`. {advice}"
                )
            raise UsageError(f"Cannot load the {what} of {self.name!r}. {advice}\n  {cause}") from error

    def optional(self, loader: Loader[Part]) -> Part | None:
        """Many folders hold a model without its processor."""
        try:
            return self.load(loader, "processor")
        except UsageError:
            return None

    def file(self, name: str) -> Path | None:
        """One of its files, if it has that."""
        try:
            with quiet_transformers():
                found = import_transformers().utils.cached_file(os.path.expanduser(self.name), name)
        except (OSError, ValueError):
            return None
        return found and Path(found)

    def json(self, name: str) -> Any:
        """None if it has no such file."""
        try:
            return (path := self.file(name)) and json.loads(path.read_bytes())
        except ValueError as error:
            raise UsageError(f"{name} of {self.name!r} is not JSON ({error}). Mend it, or save it again.") from error

    def config(self) -> PreTrainedConfig:
        advice = "Give a Hugging Face id, or a folder that save_pretrained wrote, of a type that transformers has."
        return self.load(import_transformers().AutoConfig, "config", advice)

    def model(self, model_class: type[PreTrainedModel]) -> LoadedModel:
        """In float32. Pickled weights are read by torch's weights-only loader, which runs no code."""
        options = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}
        loader = cast("Loader[tuple[PreTrainedModel, dict[str, list[str]]]]", model_class)
        model, found = self.load(loader, "weights", "Check its files.", **options)
        return LoadedModel(model, sorted(found["missing_keys"]), sorted(found["unexpected_keys"]))
