"""A SOURCE as a model with sample inputs."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from penlight.cli import arrays
from penlight.cli.arrays import Given
from penlight.cli.user_code import Loaded, load_code
from penlight.conversion.channel_last import to_channel_last_io
from penlight.conversion.parity.eager import as_array, borrowed_modules, without_fast_path
from penlight.converter.capture.dynamic import resized
from penlight.converter.capture.samples import Samples, as_arguments, as_tensor, flatten
from penlight.converter.capture.twins import twin_of
from penlight.converter.capture.wrapper import owner_of, signature_of
from penlight.errors import PenlightError, UsageError
from penlight.runtime.structure import Structure
from penlight.support.quiet import without_logs

if TYPE_CHECKING:
    from penlight.cli.hub import Preprocessor

IMAGE_RANKS = (4, 5)


@dataclass
class Source:
    model: Any
    samples: Samples
    notes: list[str] = field(default_factory=list)
    preprocessor: Preprocessor | None = None
    _module: Any = None

    def function(self) -> Callable[..., Any]:
        return self.model if self._module is None else self._module  # type: ignore[no-any-return]

    def arguments(self) -> tuple[Any, Any]:
        return self.samples.call(lambda *args, **kwargs: (args, kwargs), self.samples.tensors)  # type: ignore[no-any-return]

    def inputs(self) -> dict[str, np.ndarray]:
        return dict(zip(self.samples.input_names(), map(as_array, self.samples.tensors), strict=True))

    def run(self) -> tuple[Structure, list[Any]]:
        """The structure of the model's result on the samples, and its tensors."""
        try:
            with torch.no_grad(), without_fast_path(owner_of(self.function())):
                result = self.samples.call(self.function(), [tensor.clone() for tensor in self.samples.tensors])
        except PenlightError:
            raise
        except Exception as error:
            raise UsageError(f"PyTorch cannot run the model on these inputs: {error}") from error
        return flatten(result, "outputs")

    def float_types(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in owner_of(self.function()).parameters()}


def _load_program(path: str) -> Loaded:
    try:
        with open(Path(path).expanduser(), "rb") as file, without_logs():
            program = torch.export.load(file)
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"torch {torch.__version__} cannot load {path}: {reason}\nIf the file is whole, export it again with this "
            "torch. If it has custom ops, load it in a file.py that defines them, and give file.py:name."
        ) from error
    return Loaded(program)


def _load_script(path: str) -> Loaded:
    try:
        with open(Path(path).expanduser(), "rb") as file, warnings.catch_warnings(action="ignore"):
            return Loaded(torch.jit.load(file, map_location="cpu"))
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(
            f"torch {torch.__version__} cannot load {path}: {reason}\nIf it has custom ops, as torchvision has, "
            "load it in a file.py that imports them, and give file.py:name."
        ) from error


def _tensor(name: str, item: Given, like: torch.Tensor | None, floats: torch.dtype) -> torch.Tensor:
    """`like` is the model's own sample, whose values are valid for it."""
    dtype = item.dtype or (like is not None and str(like.dtype).removeprefix("torch."))
    if item.array is not None:
        tensor = as_tensor(arrays.as_dtype(name, item.array, dtype) if dtype else item.array)
    else:
        tensor = as_tensor(arrays.made_up(name, item.shape, dtype or "float32"))
    if like is None:
        return tensor.to(floats) if tensor.is_floating_point() and not item.dtype else tensor
    if item.array is None and like.dim() == len(item.shape) and like.numel() and not like.is_floating_point():
        for axis, size in enumerate(item.shape):
            like = resized(like, axis, size)
        return like.to(tensor.dtype)
    return tensor if item.dtype else tensor.to(like.dtype)


def _signature(function: Callable[..., object]) -> inspect.Signature:
    if isinstance(function, torch.jit.ScriptModule) and (twin := twin_of(function)) is not None:
        return signature_of(twin.traceable)
    return signature_of(function)


def _made_samples(function: Any, given: Sequence[Given], by_position: bool) -> Samples:
    """For a model that brings none."""
    signature = _signature(function)
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        positional += [f"args_{index}" for index in range(len(given))]
    names = [*positional, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)]
    if by_position and not {item.name for item in given} <= set(names):
        given = [item._replace(name=None) for item in given]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names += [item.name for item in given if item.name and item.name not in names]
    floats = next((p.dtype for p in owner_of(function).parameters() if p.is_floating_point()), torch.float32)
    tensors = {name: _tensor(name, item, None, floats) for name, item in arrays.by_name(given, names).items()}
    if missing := [p.name for p in parameters if p.name in names and p.default is p.empty and p.name not in tensors]:
        raise UsageError(
            f"The model's input {missing[0]!r} needs a sample. Add --shape {missing[0]}=1x3x224x224 with its real "
            f"sizes (and :int64 for indices), or --input {missing[0]}=FILE.npy."
        )
    args = [tensors.pop(name) for name in list(itertools.takewhile(tensors.__contains__, positional))]
    return Samples.of(signature, args, tensors)


def _with_given(samples: Samples, given: Sequence[Given], in_step: bool) -> None:
    """With `in_step`, a new shape also holds for the inputs that had the same one, as a mask has that of its ids."""
    own = dict(zip(samples.input_names(), samples.tensors, strict=True))
    named = arrays.by_name(given, list(own))
    for name, item in list(named.items()) if in_step else ():
        for other, tensor in own.items():
            same_side = other.startswith("decoder_") == name.startswith("decoder_")
            if tensor.shape == own[name].shape and same_side:
                named.setdefault(other, Given(other, item.shape))
    if in_step and named and (batch := next(iter(named.values())).shape[:1]):
        named |= {name: Given(name, (*batch, *x.shape[1:])) for name, x in own.items() if name not in named}
    samples.tensors = [_tensor(name, named[name], x, x.dtype) if name in named else x for name, x in own.items()]


def open_source(
    arguments: argparse.Namespace, kind: str, given: Sequence[Given], wanted: Sequence[Given] = ()
) -> Source:
    """`wanted` are the inputs of a file that the model is to be compared with."""
    preprocessor = None
    if kind == "hub":
        from penlight.cli.hub import load_pretrained

        loaded, preprocessor = load_pretrained(arguments.source, arguments.auto_class, arguments.trust_remote_code)
    elif arguments.auto_class or arguments.trust_remote_code:
        raise UsageError("--auto-class and --trust-remote-code are for Hugging Face models, and SOURCE is none.")
    else:
        loaded = {"pt2": _load_program, "torchscript": _load_script, "code": load_code}[kind](arguments.source)
    model, args, kwargs, notes = loaded
    module = model.module(check_guards=False) if isinstance(model, ExportedProgram) else None
    if module is None:
        owner_of(model).eval()
    elif args is None and model.example_inputs:
        args, kwargs = model.example_inputs
    function = model if module is None else module
    if args is None:
        samples = _made_samples(function, given or wanted, by_position=not given)
    else:
        samples = Samples.of(signature_of(function), *as_arguments(args, kwargs))
        samples.tensors = [as_tensor(tensor) for tensor in samples.tensors]
        if not given and len(wanted) == len(samples.tensors):
            by_name = {item.name for item in wanted} == set(samples.input_names())
            own = dict(zip(samples.input_names(), samples.tensors, strict=True))
            renamed = wanted if by_name else [item._replace(name=name) for item, name in zip(wanted, own, strict=True)]
            given = [item._replace(dtype=None) for item in renamed if item.shape != own[str(item.name)].shape]
        _with_given(samples, given, in_step=kind == "hub")
    return Source(model, samples, list(notes), preprocessor, module)


def channels_last(source: Source, which: str) -> tuple[Source, list[str]]:
    """Moves the channels of each image: each tensor of 4 or 5 axes. Also returns the names of such inputs."""
    samples, function = source.samples, source.function()
    places = zip(samples.arguments.paths(), samples.tensors, strict=True)
    inputs = [path[0] for path, x in places if len(path) == 1 and x.dim() in IMAGE_RANKS and which != "outputs"]
    outputs: list[int] = []
    if which != "inputs":
        owner = owner_of(function)
        with borrowed_modules([owner], list(owner.buffers())):
            results = source.run()[1]
        outputs = [index for index, x in enumerate(results) if x.ndim in IMAGE_RANKS]
    if not inputs and not outputs:
        raise UsageError(f"--channels-last needs images, but none of the model's {which} has 4 or 5 axes.")
    names = samples.input_names()
    moved = [
        x.movedim(1, -1).contiguous() if name in inputs else x for name, x in zip(names, samples.tensors, strict=True)
    ]
    positions = [
        samples.positional.index(n) if n in samples.positional[: samples.given_by_position] else n for n in inputs
    ]
    wrapped: nn.Module = to_channel_last_io(function, positions, outputs)
    return Source(wrapped, dataclasses.replace(samples, tensors=moved), source.notes, source.preprocessor), inputs
