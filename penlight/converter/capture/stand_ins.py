"""What takes the place of torch's own functions while a model is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from penlight.converter.capture import recurrent_op


@contextlib.contextmanager
def stand_ins(owner: nn.Module, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Wrap the call of the model in it. `tensors` are the fake inputs."""
    recurrent = any(isinstance(module, nn.RNNBase) for module in owner.modules())
    with recurrent_op.StandIn() if recurrent else contextlib.nullcontext():
        yield
