"""Writes a model one buffer at a time, so that memory does not grow with its weights.

The tables come first and the buffers after them. Below 2 GB each buffer is an ordinary flatbuffer vector, which
every runtime reads. Above that, large buffers are stored by offset.
"""

from __future__ import annotations

import copy
import struct
import zipfile
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.flatbuffer.names import text
from penlight.flatbuffer.reader import ATTACHMENT_PREFIX

INLINE_LIMIT = 2**31 - 2**26
_LARGE_BUFFER = 1 << 16
_CHUNK_BYTES = 1 << 24


class Deferred(NamedTuple):
    """May stand for a buffer's `data`. It is computed when it is written, and then dropped."""

    nbytes: int
    load: Callable[[], np.ndarray]


def buffer_size(buffer: schema.BufferT) -> int:
    data = buffer.data
    return 0 if data is None else len(data) if isinstance(data, bytes | bytearray) else int(data.nbytes)


def buffer_array(buffer: schema.BufferT) -> np.ndarray:
    """The contents, as bytes or in the type that they were given in."""
    data = buffer.data
    if isinstance(data, Deferred):
        return data.load()
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray) else data


def _field_position(buffer: schema.Buffer, slot: int) -> int:
    """Where a field of a Buffer table lies in the file. Wraps the generated code's private table."""
    return int(buffer._tab.Pos + buffer._tab.Offset(4 + 2 * slot))


def _write_array(file: BinaryIO, array: np.ndarray) -> None:
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    elif len(array) == 1:
        _write_array(file, array[0])
    else:
        rows = max(_CHUNK_BYTES // array[0].nbytes, 1)
        for first in range(0, len(array), rows):
            _write_array(file, array[first : first + rows])


def write_model(model: schema.ModelT, file: BinaryIO, inline_limit: int = INLINE_LIMIT) -> None:
    """A buffer's `data` may be bytes, an array of any type and strides, or a `Deferred`."""
    attached = {m.buffer: text(m.name) for m in model.metadata or () if text(m.name).startswith(ATTACHMENT_PREFIX)}
    sizes = [0 if index in attached else buffer_size(buffer) for index, buffer in enumerate(model.buffers)]
    by_offset = [size >= _LARGE_BUFFER for size in sizes] if sum(sizes) > inline_limit else [False] * len(sizes)
    tables = copy.copy(model)
    tables.metadata = model.metadata and [entry for entry in model.metadata if entry.buffer not in attached]
    tables.buffers = [schema.BufferT() for _ in sizes]
    for stub, size, outside in zip(tables.buffers, sizes, by_offset, strict=True):
        if outside:
            stub.offset, stub.size = 2, size  # not 0, which would leave the field out
        elif size:
            stub.data = np.zeros(0, np.uint8)
    packer = flatbuffers.Builder(1 << 16)
    packer.Finish(tables.Pack(packer), file_identifier=b"TFL3")
    header = packer.Output()
    root = schema.Model.GetRootAs(header, 0)

    end, starts = len(header), {}
    for index in sorted((i for i, size in enumerate(sizes) if size), key=by_offset.__getitem__):
        alignment = 64 if sizes[index] >= _LARGE_BUFFER else 16
        start = starts[index] = -(-(end + 4) // alignment) * alignment  # the length comes just before the data
        field = _field_position(root.Buffers(index), slot=1 if by_offset[index] else 0)
        struct.pack_into(
            *(("<Q", header, field, start) if by_offset[index] else ("<I", header, field, start - 4 - field))
        )
        end = start + sizes[index]

    file.write(header)
    end = len(header)
    for index, start in starts.items():
        file.write(bytes(start - 4 - end) + struct.pack("<I", 0 if by_offset[index] else sizes[index]))
        array = buffer_array(model.buffers[index])
        if array.nbytes != sizes[index]:
            raise AssertionError(f"buffer {index} has {array.nbytes} bytes, not the {sizes[index]} that were announced")
        _write_array(file, array)
        end = start + sizes[index]
    if attached:
        with zipfile.ZipFile(file, "w") as archive:  # not compressed, which MediaPipe requires
            for index, name in attached.items():
                member = zipfile.ZipInfo(name.removeprefix(ATTACHMENT_PREFIX))
                archive.writestr(member, buffer_array(model.buffers[index]).tobytes())
