"""A converted model: call it like the torch model, or export it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

from penlight.flatbuffer.reader import count_operators
from penlight.runtime import calls
from penlight.runtime.executable import Executable
from penlight.runtime.interface import Interface
from penlight.runtime.report import Report
from penlight.runtime.storage import Storage
from penlight.support.files import atomic_file


class EdgeModel:
    """A `.tflite` model. Get one from `penlight.convert` or `penlight.load`."""

    def __init__(
        self, storage: Storage, interfaces: Mapping[str, Interface] | None = None, num_threads: int | None = None
    ) -> None:
        self.executable = Executable(storage, interfaces, num_threads)
        """For Penlight's own use."""

    @functools.cached_property
    def report(self) -> Report:
        """Size and op counts. After `convert`, also parity, time per stage and notes."""
        return Report(
            len(self.executable.storage.content),
            count_operators(self.executable.storage.content, self.executable.storage.label),
        )

    @property
    def signatures(self) -> list[str]:
        return list(self.executable.interfaces)

    def __call__(self, /, *args: Any, signature_name: str | None = None, **kwargs: Any) -> Any:
        """Takes the torch model's arguments, as tensors or arrays, and returns its structure with NumPy arrays."""
        chosen = self.executable.interface(signature_name)
        return calls.call(chosen, functools.partial(self.executable.run, chosen), args, kwargs)

    def raw(self, /, *args: Any, signature_name: str | None = None, **kwargs: Any) -> Any:
        """A call that returns quantized outputs as the file's integers. Any call takes integers for such inputs."""
        chosen = self.executable.interface(signature_name)
        return calls.call(chosen, functools.partial(self.executable.run, chosen), args, kwargs, raw=True)

    def scales(self, signature_name: str | None = None) -> dict[str, tuple[float, int]]:
        """The scale and zero point of each quantized input and output."""
        chosen = self.executable.interface(signature_name)
        return {info.name: (info.scale, info.zero_point) for info in (*chosen.inputs, *chosen.outputs) if info.scale}

    def reset_state(self) -> None:
        """Restores every mutated buffer to the value that it had at conversion."""
        self.executable.reset_state()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the file. It appears whole or not at all, and missing folders are made."""
        with atomic_file(path) as file:
            self.executable.storage.copy_to(file)

    def model_content(self) -> bytes:
        return bytes(self.executable.storage.content)

    def __repr__(self) -> str:
        return f"<EdgeModel of {len(self.executable.storage.content)} bytes, signatures {self.signatures}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_content, (self.model_content(), self.executable.num_threads)


def _from_content(content: bytes, num_threads: int | None) -> EdgeModel:
    return EdgeModel(Storage(content), num_threads=num_threads)


def load(path: str | os.PathLike[str] | bytes, *, num_threads: int | None = None) -> EdgeModel:
    """Opens any `.tflite` file, or its bytes. One of ours gets its call structure back."""
    if isinstance(path, bytes | bytearray | memoryview):
        return _from_content(bytes(path), num_threads)
    return EdgeModel(Storage.of_path(path), num_threads=num_threads)
