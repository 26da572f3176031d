"""Prepares one call of a file for `run`, `bench` and `verify`, and makes it where a crash cannot reach."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from penlight.data import arrays
from penlight.data.arrays import Given
from penlight.data.framing import Framing, PerChannel, photo_as_input
from penlight.data.paths import PathLike, existing_file
from penlight.errors import InputError, ModelFileError, UsageError
from penlight.flatbuffer.names import type_name
from penlight.flatbuffer.reader import refusing_damage
from penlight.flatbuffer.soundness import is_quantized, read_sound_model
from penlight.inspection.summary import entries
from penlight.runtime import calls
from penlight.runtime.edge_model import EdgeModel, load
from penlight.runtime.interface import Interface, TensorInfo
from penlight.runtime.noise import Noise, with_noise
from penlight.runtime.storage import Storage
from penlight.support.isolation import CrashError, call_isolated
from penlight.targets.runtimes import on_runtime

Result = TypeVar("Result")


class Signature(NamedTuple):
    path: str
    interface: Interface
    default_shapes: dict[str, list[int]]
    """With dynamic sizes as the file starts out with them."""
    quantized: bool
    stateful: bool


def apart(function: Callable[..., Result], path: str, *arguments: Any) -> Result:
    try:
        return call_isolated(function, path, *arguments)
    except CrashError as error:
        raise ModelFileError(
            f"The interpreter failed on {path}: {error}. The file is damaged, or an input is out of range. "
            "With --on, that runtime may not take it."
        ) from None


def _interfaces(path: str) -> dict[str, Interface]:
    return load(path).executable.interfaces


def _default_shapes(model: schema.ModelT, interface: Interface) -> dict[str, list[int]]:
    inputs = {entry.name or interface.name: entry.inputs for entry in entries(model)}[interface.name]
    return {info.name: dict(inputs).get(info.name, inputs[i][1]).shape for i, info in enumerate(interface.inputs)}


def open_signature(file: PathLike, name: str | None) -> Signature:
    existing_file(path := os.fspath(file), "a .tflite file")
    model = read_sound_model(Storage.of_path(path).content, path)
    interfaces = apart(_interfaces, path)
    if name is None and len(interfaces) == 1:
        (name,) = interfaces
    if (chosen := interfaces.get("serving_default" if name is None else name)) is None:
        problem = "has several signatures" if name is None else f"has no signature {name!r}"
        raise UsageError(f"{path} {problem}. Choose with --signature, from: {', '.join(interfaces)}.")
    with refusing_damage(path):
        shapes = _default_shapes(model, chosen)
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    quantized = any(is_quantized(tensor) or type_name(tensor) == "float16" for tensor in tensors)
    stateful = bool(chosen.state) or any(type_name(tensor) == "resource" for tensor in tensors)
    return Signature(path, chosen, shapes, quantized, stateful)


def _from_photo(
    signature: Signature, info: TensorInfo, photo: str, mean: PerChannel | None, std: PerChannel | None
) -> np.ndarray:
    if (framing := Framing.in_file(Storage.of_path(signature.path).content, signature.path)) is None:
        dtype = "uint8" if info.dtype == "uint8" and mean is None and std is None else info.source_dtype
        return photo_as_input(photo, signature.default_shapes[info.name], dtype, mean, std)
    if mean is not None or std is not None:
        raise UsageError(f"--mean and --std would have no effect: {signature.path} says how its photos are prepared.")
    return framing.pixels(photo, info.dtype)


def inputs_for(
    signature: Signature, given: Sequence[Given], mean: PerChannel | None = None, std: PerChannel | None = None
) -> tuple[calls.Arrays, list[str]]:
    """The checked inputs, and the names of those that were made up."""
    interface = signature.interface
    named = arrays.by_name(given, [info.name for info in interface.user_inputs])
    has_data = any(item.array is not None or item.photo for item in given)
    with refusing_damage(signature.path):
        sizes = {
            name: n for name, (n, _) in calls.solve_sizes(interface, {k: v.shape for k, v in named.items()}).items()
        }
    found, invented = {}, []
    for info in interface.user_inputs:
        item = named.get(info.name)
        if item is not None and item.photo is not None:
            found[info.name] = _from_photo(signature, info, item.photo, mean, std)
            continue
        if item is not None and item.array is not None:
            stays_integer = info.scale and item.array.dtype.name == info.dtype
            found[info.name] = (
                item.array if stays_integer else arrays.as_dtype(info.name, item.array, info.source_dtype)
            )
            continue
        if item is None and has_data:
            raise UsageError(f"Input {info.name!r} is missing. Add --input {info.name}=FILE, or --shape to make it up.")
        pairs = zip(info.shape, signature.default_shapes[info.name], strict=False)
        shape = item.shape if item else [sizes.get(dim, n) if isinstance(dim, str) else n for dim, n in pairs]
        found[info.name] = arrays.made_up(info.name, shape, (item and item.dtype) or info.source_dtype)
        invented.append(info.name)
    return checked(signature, found), invented


def example_inputs(edge: EdgeModel) -> calls.Arrays:
    """Zeros of the shapes and types that the file takes."""
    if len(edge.signatures) > 1:
        raise UsageError("The file has several signatures. Calibrate it in Python, with samples for each.")
    interface = edge.executable.interface(None)
    shapes = _default_shapes(read_sound_model(edge.executable.storage.content), interface)
    return {info.name: np.zeros(shapes[info.name], info.dtype) for info in interface.user_inputs}


def checked(signature: Signature, inputs: dict[str, Any]) -> calls.Arrays:
    try:
        return calls.check_inputs(signature.interface, inputs)
    except InputError:
        raise
    except Exception:
        with refusing_damage(signature.path):
            raise


def _outputs(
    path: str, signature: str, inputs: Sequence[calls.Arrays], threads: int, runtime: str, noise: Noise | None
) -> list[calls.Arrays]:
    edge = load(path, num_threads=threads)
    edge = on_runtime(with_noise(edge, noise) if noise else edge, runtime)
    interface = edge.executable.interface(signature)
    results = [edge.executable.run(interface, arrays) for arrays in inputs]
    with refusing_damage(path):
        return [{info.name: calls.as_in_torch(raw[info.name], info) for info in interface.outputs} for raw in results]


def outputs_of(
    signature: Signature,
    inputs: Sequence[calls.Arrays],
    threads: int = 1,
    runtime: str = "cpu",
    noise: Noise | None = None,
) -> list[calls.Arrays]:
    """Of calls in a row. Quantized outputs come as floats."""
    return apart(_outputs, signature.path, signature.interface.name, inputs, threads, runtime, noise)
