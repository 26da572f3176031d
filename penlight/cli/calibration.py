"""`--calibration`: arrays, images or text, as samples of a model's inputs."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from penlight.cli import arrays, calls, flags, images
from penlight.cli.paths import existing_file
from penlight.cli.text import read_texts
from penlight.errors import UsageError
from penlight.runtime.edge_model import EdgeModel
from penlight.tasks.vision.photos import as_picture, find_photos
from penlight.tasks.vision.predicting import PhotoReader

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

    from penlight.cli.hub import Preprocessor

Item = TypeVar("Item")
USUAL_LIMIT = 200
Inputs = Mapping[str, np.ndarray]


@dataclass
class Data:
    path: str
    arrays: dict[str | None, np.ndarray] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class LazySamples:
    """Each is made when it is needed, so that images never fill the memory."""

    items: Sequence[Any]
    make: Callable[[Any], Inputs]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Inputs]:
        return map(self.make, self.items)


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """From all through the data, which is often sorted by class."""
    count = min(limit, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def read_calibration(arguments: argparse.Namespace) -> Data:
    return read_data(arguments.calibration, arguments.text_column, arguments.encoding)


def read_data(path: str, column: str | None = None, encoding: str | None = None) -> Data:
    found = Path(path).expanduser()
    if path and found.is_dir():
        if not (paths := find_photos(found)):
            raise UsageError(
                f"{path} holds no images. Give a folder of .jpg or .png files, a .npz file or a text file."
            )
        return Data(path, images=paths)
    with open(existing_file(path, "a .npz file, a folder of images or a text file"), "rb") as file:
        is_numpy = found.suffix.lower() in (".npz", ".npy") or file.read(6) == b"\x93NUMPY"
    if is_numpy:
        return Data(path, arrays=arrays.load_arrays(path))
    return Data(path, texts=read_texts(path, column, encoding))


def _stacked(name: str, array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """With one call's input in each row. Batches of one stand for any batch size."""
    if array.ndim == like.ndim == 4 and array.shape[1:] != like.shape[1:]:
        array = next(
            (x for x in (np.moveaxis(array, 3, 1), np.moveaxis(array, 1, 3)) if x.shape[1:] == like.shape[1:]), array
        )
    if array.ndim not in (like.ndim, like.ndim + 1) or not array.size or not array.ndim:
        raise UsageError(
            f"The calibration data for {name!r} has the shape {list(array.shape)}, and the input {list(like.shape)}. "
            "Stack the samples along the first axis."
        )
    array = arrays.as_dtype(name, array, like.dtype.name)
    if array.ndim > like.ndim:
        return array
    batch = min(len(like), len(array))
    return array[: len(array) // batch * batch].reshape(-1, batch, *array.shape[1:])


def from_arrays(data: Data, inputs: Inputs, limit: int) -> LazySamples:
    found: dict[Any, np.ndarray] = {name: data.arrays[name] for name in inputs if name in data.arrays}
    if not found:  # labels may lie beside the inputs
        fitting = [x for x in data.arrays.values() if all(x.ndim >= like.ndim for like in inputs.values())]
        by_position = all(key is None or key.startswith("arr_") for key in data.arrays)
        found = dict(
            zip(inputs, fitting if len(fitting) == 1 else data.arrays.values() if by_position else (), strict=False)
        )
    if missing := [name for name in inputs if name not in found]:
        held = ", ".join(f"{name or 'an array'}{list(array.shape)}" for name, array in data.arrays.items())
        raise UsageError(f"{data.path} has no array for the input {missing[0]!r}. It holds {held}.")
    stacks = {name: _stacked(name, found[name], like) for name, like in inputs.items()}
    if len({len(stack) for stack in stacks.values()}) != 1:
        counts = ", ".join(f"{len(stack)} for {name}" for name, stack in stacks.items())
        raise UsageError(f"{data.path} must hold as many samples for each input, but has {counts}.")
    rows = spread(range(min(map(len, stacks.values()))), limit)
    return LazySamples(rows, lambda row: {name: stack[row] for name, stack in stacks.items()})


def _completed(inputs: Inputs, own: Inputs) -> Inputs:
    """Each sample fills a batch. The inputs that it says nothing of keep their sample values."""
    return {
        name: np.repeat(own[name], len(like), 0).astype(like.dtype) if name in own else like
        for name, like in inputs.items()
    }


def photo_as_input(
    path: Path | str, like: np.ndarray, mean: str | None, std: str | None, processor: BaseImageProcessor | None
) -> np.ndarray:
    """A batch of one. `mean` and `std` each override the processor's own."""
    shape = (1, *like.shape[1:])
    if processor is not None and (mean, std) == (None, None):
        pixels = np.asarray(processor(images=as_picture(path), return_tensors="pt")["pixel_values"])
        if pixels.shape == shape:
            return pixels
    if processor is not None:
        from penlight.tasks.vision.defaults import of_processor

        own = {name: ",".join(map(str, np.ravel(x))) for name, x in of_processor(processor).items()}  # type: ignore[call-overload]
        mean, std = mean or own.get("mean"), std or own.get("std")
    return images.as_input(path, shape, like.dtype.name, mean, std)


def _from_images(
    data: Data, inputs: Inputs, arguments: argparse.Namespace, processor: BaseImageProcessor | None
) -> LazySamples:
    names = [name for name, like in inputs.items() if images.channel_axis(like.shape)]
    if len(names) != 1:
        raise UsageError(f"Images need a model with one image input, but this one has {len(names)}. Give a .npz file.")
    name, like = names[0], inputs[names[0]]
    if (arguments.mean, arguments.std, processor) == (None, None, None) and like.dtype.kind == "f":
        data.notes.append(images.UNNORMALIZED)

    def make(path: Path) -> Inputs:
        return _completed(inputs, {name: photo_as_input(path, like, arguments.mean, arguments.std, processor)})

    make(data.images[0])  # so that a wrong option is refused before the conversion
    return LazySamples(spread(data.images, arguments.calibration_limit or USUAL_LIMIT), make)


def samples_for(
    data: Data, inputs: Inputs, arguments: argparse.Namespace, preprocessor: Preprocessor | None
) -> LazySamples:
    """`inputs` has one sample of each input, by name."""
    if data.images:
        return _from_images(data, inputs, arguments, preprocessor and preprocessor.images)
    if data.arrays:
        return from_arrays(data, inputs, arguments.calibration_limit or USUAL_LIMIT)
    if preprocessor is None or preprocessor.tokenizer is None:
        raise UsageError(f"{data.path} is text, and only a Hugging Face text model has a tokenizer. Give a .npz file.")
    length = inputs["input_ids"].shape[1]
    texts = spread(data.texts, arguments.calibration_limit or USUAL_LIMIT)
    return LazySamples(texts, lambda text: _completed(inputs, preprocessor.tokens(text, length)))


def samples_for_file(data: Data, edge: EdgeModel, arguments: argparse.Namespace) -> LazySamples:
    """Photos are prepared as the file's metadata says, if it does."""
    inputs, storage = calls.example_inputs(edge), edge.executable.storage
    if (
        not data.images
        or (reader := PhotoReader.of(storage.content, storage.label, edge.executable.interface(None))) is None
    ):
        return samples_for(data, inputs, arguments, None)
    flags.refuse(arguments, ("mean", "std"), f"{storage.label} says how its photos are prepared")
    paths = spread(data.images, arguments.calibration_limit or USUAL_LIMIT)
    return LazySamples(paths, lambda path: dict.fromkeys(inputs, reader.pixels(as_picture(path))))


def with_channels_last(samples: LazySamples, names: Sequence[str]) -> LazySamples:
    def make(item: Any) -> Inputs:
        return {name: np.moveaxis(x, 1, -1) if name in names else x for name, x in samples.make(item).items()}

    return LazySamples(samples.items, make)
