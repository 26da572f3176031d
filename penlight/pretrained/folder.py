"""An exported folder: model files, a tokenizer, and a versioned manifest that marks it as whole."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from penlight.errors import ModelFileError, PenlightError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MODEL, TOKENIZER = "model.tflite", "tokenizer.json"
Settings = TypeVar("Settings")


@dataclass(frozen=True)
class FolderFormat:
    manifest: str
    """The manifest's file name."""
    version: int
    files: tuple[str, ...]
    """What else the folder must hold."""
    command: str
    """What writes such a folder."""

    def write_manifest(self, folder: Path, settings: Mapping[str, object]) -> None:
        document = {"version": self.version, **settings}
        (folder / self.manifest).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    def read(self, folder: Path, parse: Callable[[dict[str, Any]], Settings]) -> Settings:
        """`parse` takes the manifest's JSON, and may raise whatever damage makes it raise."""
        if not (path := folder / self.manifest).is_file():
            what = "is a folder that has" if folder.is_dir() else "is no folder, so it has"
            raise ModelFileError(f"{folder} {what} no {self.manifest}. Give one that `{self.command}` wrote.")
        try:
            if (version := (document := json.loads(path.read_bytes()))["version"]) > self.version:
                raise ModelFileError(f"{path} was written by a newer Penlight (format {version}). Upgrade it.")
            for name in self.files:
                existing(folder, name)
            return parse(document)
        except PenlightError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ModelFileError(f"{path} is damaged ({error!r}). Export the model again.") from error


def existing(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise ModelFileError(f"{folder} has no {name}. Export the model again.")
    return folder / name


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / TOKENIZER).write_bytes(tokenizer.to_str().encode())


def read_tokenizer(folder: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    path = existing(folder, TOKENIZER)
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise ModelFileError(f"{path} is damaged ({error}). Export the model again.") from error
