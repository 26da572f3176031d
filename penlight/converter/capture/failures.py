"""Explains why a model cannot be traced, in a few lines."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from penlight.converter.capture.locations import source_of, users_frame, users_path
from penlight.converter.capture.mutation import storages
from penlight.converter.registry import schema_of
from penlight.errors import CaptureError, Problem, Source, UnsupportedOpsError

_REMEDIES = {
    "Could not guard on data-dependent": (
        "This line branches on the values in a tensor, which tracing cannot follow.",
        "Use torch.cond or torch.where for an `if`, and torch.while_loop for a loop.",
    ),
    "data-dependent": (
        "This line needs a Python value that depends on the values in a tensor.",
        "Keep the value in a tensor, or state what holds of it with torch._check.",
    ),
    ".numpy()": ("This line leaves PyTorch for NumPy, which tracing cannot follow.", "Write the step with torch ops."),
    "data pointer": (
        "This line reads a tensor's memory, which tracing cannot follow.",
        "Write the step with torch ops.",
    ),
    "register it as buffer": (
        "The model changes a tensor that is not a buffer.",
        "Register it with register_buffer, and it becomes state.",
    ),
    "fake impl": ("A custom op does not say what shapes it returns.", "Add torch.library.register_fake for it."),
}
_PACKED_SEQUENCE = (
    "The model uses a packed sequence, which torch.export cannot trace.",
    "Give the layer a plain tensor. With a dynamic length, a single sequence needs no padding.",
)
_EAGER_QUANTIZED = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")
_RANDOM_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def failing_line(error: BaseException) -> Source:
    frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]
    file, line, code = users_frame((frame.filename, frame.lineno or 0, frame.line or "") for frame in frames)
    return Source(file=file, line=line, code=code)


def _holds_packed_sequence(error: BaseException) -> bool:
    """Packing itself traces. What fails is the layer that gets the result, with an error that does not say why."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(isinstance(x, nn.utils.rnn.PackedSequence) for frame in frames for x in frame.f_locals.values())


def _opaque_layer(owner: nn.Module) -> tuple[str, str] | None:
    """torch.export fails on these with errors about its own internals."""
    for path, module in owner.named_modules():
        name = users_path(path) or "the model"
        if isinstance(module, torch.jit.ScriptModule):
            return f"The layer {name} is TorchScript.", "Use the original nn.Module in its place."
        if type(module).__module__.startswith(_EAGER_QUANTIZED):
            return (
                f"The layer {name} was quantized by torch.ao.quantization.",
                "Convert the float model with quantize=, or quantize it with PT2E.",
            )
    return None


def explain(error: BaseException, owner: nn.Module | None = None) -> CaptureError:
    source = failing_line(error)
    text = str(error).strip()
    first_line = f"{type(error).__name__}: {text.partition(chr(10))[0][:300]}"
    fallback = (_opaque_layer(owner) if owner is not None else None) or (
        first_line,
        "Check that the model runs on these samples; if it does, rewrite this line with plain torch ops.",
    )
    what, remedy = next((advice for sign, advice in _REMEDIES.items() if sign in text), fallback)
    if _holds_packed_sequence(error):
        what, remedy = _PACKED_SEQUENCE
    place = f"  {source.describe_line()}\n" if source.file else ""
    return CaptureError(f"torch.export cannot trace the model.\n{place}  {what}\n  {remedy}")


def _changes_in_training(module: nn.Module) -> bool:
    if isinstance(module, _RANDOM_LAYERS):
        return module.p > 0
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0 and getattr(module, "num_layers", 2) > 1
    return isinstance(module, nn.RReLU) or bool(getattr(module, "track_running_stats", False))


def refuse_training_mode(owner: nn.Module) -> None:
    layers = [
        f"{users_path(path) or 'the model'} ({type(module).__name__})"
        for path, module in owner.named_modules()
        if module.training and _changes_in_training(module)
    ]
    if layers:
        more = f" and {len(layers) - 5} more" if len(layers) > 5 else ""
        raise CaptureError(
            f"These layers are in training mode: {', '.join(layers[:5])}{more}. Call model.eval() first."
        )


def refuse_reading_around_samples(program: torch.export.ExportedProgram, samples: Sequence[Any]) -> None:
    """as_strided addresses memory, and a file's input lacks the layout of a sample that is a view."""
    readers = [node for node in program.graph.nodes if str(node.target).startswith("aten.as_strided")]
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    problems = []
    for node, (placeholder, sample) in itertools.product(readers, zip(inputs, samples, strict=False)):
        if not isinstance(sample, torch.Tensor) or not storages(node.all_input_nodes[0]) & storages(placeholder):
            continue
        offset = node.args[-1] if len(node.args) == len(schema_of(node.target).arguments) else None
        if not sample.is_contiguous() or (sample.storage_offset() and offset is not None):
            advice = "It addresses the memory around a sample that is a view. Pass sample.contiguous().clone()."
            problems.append(Problem(source_of(node, [node.all_input_nodes[0].meta["val"]], Source()), advice))
    if problems:
        raise UnsupportedOpsError(problems)
