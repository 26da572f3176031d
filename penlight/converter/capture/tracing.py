"""Traces a module or a function."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from penlight.converter.capture import dynamic, failures, guards
from penlight.converter.capture.program import Captured, Weight, dissect
from penlight.converter.capture.samples import Samples, as_tensor
from penlight.converter.capture.wrapper import FlatModel, owner_of, signature_of
from penlight.converter.ir import dims
from penlight.converter.ir.constants import storage_key
from penlight.converter.scalars import expression_of
from penlight.errors import CaptureError, PenlightError, Source, UsageError


def trace(model: Any, args: Sequence[Any], kwargs: dict[str, Any], shapes: Any) -> Captured:
    owner = owner_of(model)
    failures.refuse_training_mode(owner)
    if empty := [
        name
        for name, tensor in owner.state_dict().items()
        if getattr(tensor, "is_meta", False) or nn.parameter.is_lazy(tensor)
    ]:
        raise UsageError(f"The weight {empty[0]} has no values yet. Load the weights, or run a lazy module once.")
    samples = Samples.of(signature_of(model), args, kwargs)
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(model, tuple(args), kwargs)
    given = samples.tensors
    samples.tensors = [as_tensor(tensor) for tensor in samples.tensors]
    declared = dynamic.declare(shapes, samples)
    # An AUTO axis of size 1 may be fixed by nature, as a grey image's channel is. Tiling it then breaks the model.
    doubtful = {axis for axis in declared.optional if samples.tensors[axis[0]].shape[axis[1]] == 1}
    attempts = dict.fromkeys(map(frozenset, ((), {axis for axis in doubtful if axis[1]}, doubtful)))
    errors = []
    for dropped in attempts:
        attempt, flat = declared.without(set(dropped)), FlatModel(model, samples)
        tensors = attempt.for_tracing(samples.tensors)
        try:
            program = _export(flat, tensors, attempt.for_torch(len(tensors)))
        except PenlightError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        failures.refuse_reading_around_samples(program, given)
        body, feeds, results, updates = dissect(program)
        _refuse_hidden_state(flat, body, feeds)
        try:
            captured = Captured(
                body, feeds, results, updates, samples, flat.result, attempt, lambda: model, lambda: owner
            )
        except guards.FixedSizeError as error:
            what, name, source = error.args
            source = source or _line_that_fails(flat, attempt.for_tracing(samples.tensors, grown=name))
            place = f"  {source.describe_line()}\n" if source else ""
            advice = "Compute that size from the tensor's shape, or leave it out of dynamic_shapes."
            raise CaptureError(f"{what}\n{place}  {advice}") from None
        if all(dims.symbols(expression_of(captured.inputs[i].shape[axis])) for i, axis in doubtful - dropped):
            return captured
    raise failures.explain(errors[-1], owner) from errors[-1]


def _export(flat: FlatModel, tensors: Sequence[torch.Tensor], shapes: Any = None) -> torch.export.ExportedProgram:
    # JAX installs opt_einsum, whose search for the best order of an einsum fixes every size.
    with torch.backends.opt_einsum.flags(enabled=False) if shapes else contextlib.nullcontext():
        return torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)


def _line_that_fails(flat: FlatModel, tensors: Sequence[torch.Tensor]) -> Source | None:
    try:
        _export(flat, tensors)
    except Exception as error:
        return failures.failing_line(error)
    return None


def _refuse_hidden_state(flat: FlatModel, body: Any, feeds: list[Any]) -> None:
    placeholders = body.graph.find_nodes(op="placeholder")
    read = {
        storage_key(feed.tensor)
        for feed, node in zip(feeds, placeholders, strict=True)
        # spectral_norm's attribute starts out as a view of its parameter.
        if isinstance(feed, Weight) and node.users and not isinstance(feed.tensor, nn.Parameter)
    }
    for path, tensor in flat.reassigned.items():
        if storage_key(tensor) in read:
            raise CaptureError(
                f"The model reads the attribute {path} and assigns it anew, which a trace would forget. "
                "Register it with register_buffer, and it becomes state."
            )
