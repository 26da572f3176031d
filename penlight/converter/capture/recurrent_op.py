"""A stand-in op for nn.LSTM, nn.GRU and nn.RNN while tracing.

torch works out their shapes by unrolling them, which takes time in proportion to the length and fixes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}

torch.library.define(
    "penlight::recurrent",
    "(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool has_biases, int layers, float dropout, "
    "bool training, bool bidirectional, bool batch_first) -> Tensor[]",
)


@torch.library.impl("penlight::recurrent", "CPU")
def _run(cell: str, x: torch.Tensor, state: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return list(getattr(torch, cell)(x, state if cell == "lstm" else state[0], *rest))


@torch.library.register_fake("penlight::recurrent")
def _shapes(cell: str, x: torch.Tensor, state: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    directions = 1 + rest[-2]
    return [x.new_empty(*x.shape[:2], directions * state[0].shape[2]), *(x.new_empty(part.shape) for part in state)]


class StandIn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CELLS or kwargs or not isinstance(args[3], bool):  # a packed sequence has other arguments
            return func(*args, **(kwargs or {}))
        x, state, *rest = args
        return tuple(
            torch.ops.penlight.recurrent(_CELLS[func], x, list(state) if func is torch.lstm else [state], *rest)
        )
