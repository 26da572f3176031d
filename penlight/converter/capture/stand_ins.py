"""What takes the place of torch's own functions while a model is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from penlight.converter.capture import recurrent_op
from penlight.converter.capture.slicing import ExactSlices


@contextlib.contextmanager
def stand_ins(owner: nn.Module, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Wrap the call of the model in it. `tensors` are the fake inputs."""
    layers = [module for module in owner.modules() if isinstance(module, nn.RNNBase)]
    is_dynamic = any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape)
    with contextlib.ExitStack() as stack:
        if is_dynamic:
            stack.enter_context(ExactSlices())
            stack.enter_context(recurrent_op.without_size_checks(layers))
        if layers:
            stack.enter_context(recurrent_op.StandIn())
        yield
