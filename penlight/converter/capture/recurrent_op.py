"""A stand-in op for nn.LSTM, nn.GRU and nn.RNN while tracing, on padded and on packed sequences.

torch works out their shapes by unrolling them, which takes time in proportion to the length and fixes it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}

torch.library.define(
    "penlight::recurrent",
    "(str cell, Tensor x, Tensor[] state, Tensor[] weights, bool has_biases, int layers, float dropout, "
    "bool training, bool bidirectional, bool batch_first, Tensor? present=None) -> Tensor[]",
)


@torch.library.impl("penlight::recurrent", "CPU")
def _run(cell: str, x: torch.Tensor, state: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    """`present` is [time, batch], and marks the steps of a packed sequence."""
    layer, hidden = getattr(torch, cell), state if cell == "lstm" else state[0]
    if len(rest) < 8 or (present := rest[7]) is None:
        return list(layer(x, hidden, *rest[:7]))
    packed = rnn.pack_padded_sequence(x, present.sum(0))
    data, *final = layer(packed.data, packed.batch_sizes, hidden, *rest[:6])
    return [rnn.pad_packed_sequence(rnn.PackedSequence(data, packed.batch_sizes), total_length=len(x))[0], *final]


@torch.library.register_fake("penlight::recurrent")
def _shapes(cell: str, x: torch.Tensor, state: Sequence[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    directions = 2 if rest[5] else 1
    return [x.new_empty(*x.shape[:2], directions * state[0].shape[2]), *(x.new_empty(part.shape) for part in state)]


@contextlib.contextmanager
def without_size_checks(layers: Sequence[nn.RNNBase]) -> Iterator[None]:
    """For a packed sequence, a layer's check of its arguments calls int() on the batch size, which would fix it."""
    plain = [layer for layer in layers if "check_forward_args" not in vars(layer)]
    for layer in plain:
        vars(layer)["check_forward_args"] = _for_padded_only(layer.check_forward_args)
    try:
        yield
    finally:
        for layer in plain:
            vars(layer).pop("check_forward_args", None)


def _for_padded_only(check: Callable[..., None]) -> Callable[..., None]:
    return lambda x, hidden, batch_sizes: check(x, hidden, None) if batch_sizes is None else None


def _write_count(tensor: torch.Tensor) -> int:
    """Wraps torch's private version counter."""
    return tensor._version


@dataclass
class _Packing:
    """The padded form behind a packed sequence. Unless the model reads the packed rows, the file holds only this."""

    batch_sizes: torch.Tensor
    present: torch.Tensor
    known: list[tuple[torch.Tensor, int, torch.Tensor]]
    """Packed rows, how often they had been written, and their padded form."""

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        rows = padded[self.present]
        self.known.append((rows, _write_count(rows), padded.clone()))
        return rows

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        """The places that are not present hold arbitrary rows."""
        for packed, writes, padded in self.known:
            if packed is rows and writes == _write_count(rows):
                return padded
        return rows[(self.present.flatten().cumsum(0) - 1).view(self.present.shape)]


class StandIn(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.packings: list[_Packing] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if kwargs:
            return func(*args, **kwargs)
        if func in _CELLS:
            return self._layer(func, *args)
        if name == "_pack_padded_sequence":
            return self._pack(*args)
        if name == "_pad_packed_sequence":
            return self._pad(*args)
        if name == "__getitem__" and type(args[1]) is int and args[1] == 0 and (packing := self._find(args[0])):
            return packing.present.shape[1]
        return func(*args)

    def _find(self, batch_sizes: torch.Tensor) -> _Packing | None:
        return next((packing for packing in self.packings if packing.batch_sizes is batch_sizes), None)

    def _packing(self, batch_sizes: torch.Tensor) -> _Packing:
        if (packing := self._find(batch_sizes)) is None:  # the model built its PackedSequence by hand
            packing = _Packing(batch_sizes, torch.arange(batch_sizes[0].item()) < batch_sizes[:, None], [])
            self.packings.append(packing)
        return packing

    def _layer(self, func: Any, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        packing = None if isinstance(rest[2], bool) else self._packing(rest[0])
        state, *settings = rest[1:] if packing else rest
        state = list(state) if func is torch.lstm else [state]
        if packing is None:
            return tuple(torch.ops.penlight.recurrent(_CELLS[func], x, state, *settings))
        y, *final = torch.ops.penlight.recurrent(
            _CELLS[func], packing.unpack(x), state, *settings, False, packing.present
        )
        return packing.pack(y), *final

    def _pack(self, x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        present = torch.arange(x.shape[0])[:, None] < lengths
        counts = present.sum(1)
        packing = _Packing(counts[counts > 0], present, [])
        torch._check(packing.batch_sizes.shape[0] >= 1)
        torch._check(packing.batch_sizes.shape[0] <= x.shape[0])
        self.packings.append(packing)
        return packing.pack(x), packing.batch_sizes

    def _pad(
        self, rows: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, fill: float, length: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        packing = self._packing(batch_sizes)
        padded, present = packing.unpack(rows), packing.present
        padded = padded.masked_fill(~present.view(*present.shape, *(1,) * (padded.dim() - 2)), fill)
        padded = torch.constant_pad_nd(padded, [0, 0] * (padded.dim() - 1) + [0, length - padded.shape[0]], fill)
        return padded.transpose(0, 1) if batch_first else padded, present.sum(0)
