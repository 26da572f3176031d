"""Where a model's bytes live: in memory if they are few, in a file if they are many."""

from __future__ import annotations

import io
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, BinaryIO, cast

from ai_edge_litert import schema_py_generated as schema

from penlight.errors import ModelFileError
from penlight.flatbuffer.reader import Content
from penlight.flatbuffer.writer import buffer_size, write_model

IN_MEMORY_LIMIT = 32 << 20
CAN_REMOVE_OPEN_FILES = os.name != "nt"
_COPY_BYTES = 1 << 24


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves its parent's file alone
        Path(path).unlink(missing_ok=True)


class Storage:
    def __init__(self, content: Content, label: str = "The model", file: IO[bytes] | None = None) -> None:
        self.content, self.label, self._file = content, label, file
        self._path: str | None = None
        if file is not None:
            weakref.finalize(self, file.close)

    @classmethod
    def of_path(cls, path: str | os.PathLike[str]) -> Storage:
        resolved = Path(path).expanduser().absolute()
        if resolved.is_dir():
            raise ModelFileError(
                f"{path} is a folder. Give a .tflite file, or open an export with penlight.load_folder."
            )
        if resolved.stat().st_size <= IN_MEMORY_LIMIT:
            return cls(resolved.read_bytes(), str(path))
        storage = cls._mapping(open(resolved, "rb"), str(path))  # noqa: SIM115  (closed with the Storage)
        storage._path = str(resolved)
        return storage

    @classmethod
    def _mapping(cls, file: IO[bytes], label: str = "The model") -> Storage:
        return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), label, file)

    @classmethod
    def of_model(cls, model: schema.ModelT) -> Storage:
        if sum(map(buffer_size, model.buffers)) <= IN_MEMORY_LIMIT:
            output = io.BytesIO()
            write_model(model, output)
            return cls(output.getvalue())
        if not CAN_REMOVE_OPEN_FILES:  # the system removes this kind when its last handle closes
            unnamed = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the Storage)
            write_model(model, cast(BinaryIO, unnamed))
            unnamed.flush()
            return cls._mapping(unnamed)
        descriptor, path = tempfile.mkstemp(prefix="penlight-", suffix=".tflite")
        try:
            with os.fdopen(descriptor, "wb") as file:
                write_model(model, file)
            storage = cls.of_path(path)
        except BaseException:
            os.unlink(path)
            raise
        storage.label = "The model"
        weakref.finalize(storage, _remove, path, os.getpid())
        return storage

    def interpreter_source(self) -> dict[str, str | bytes]:
        """The interpreter maps a path, unless the file there has been replaced since."""
        path, file = self._path, self._file
        if path and file and os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            return {"model_path": path}
        return {"model_content": bytes(self.content)}

    def copy_to(self, target: BinaryIO) -> None:
        if not isinstance(self.content, mmap.mmap):
            target.write(self.content)
            return
        for start in range(0, len(self.content), _COPY_BYTES):
            target.write(self.content[start : start + _COPY_BYTES])
            self.release()

    def release(self) -> None:
        """Lets go of the pages that were read, which would count as this process's memory."""
        if isinstance(self.content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.content.madvise(mmap.MADV_DONTNEED)
