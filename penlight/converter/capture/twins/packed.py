"""Quantized weights as integers and scales in ordinary buffers."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor, nn

GRID_ATTRIBUTES = ("scale", "zero_point")
"""Where a quantized layer keeps the grid of its result."""


def decomposed_ops() -> torch._ops._OpNamespace:
    """The ops of PT2E, for which there are lowerings. The one use of the private module that defines them."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    return torch.ops.quantized_decomposed


class QuantizedWeight(nn.Module):
    integers: Tensor
    scales: Tensor
    zero_points: Tensor

    def __init__(self, integers: Tensor, scales: Tensor, zero_points: Tensor, axis: int = 0) -> None:
        """One scale and zero point, or one for each place along `axis`."""
        super().__init__()
        self.axis, self.training = axis, False
        self.register_buffer("integers", integers)
        self.register_buffer("scales", scales.float().flatten().expand(integers.shape[axis]).contiguous())
        self.register_buffer("zero_points", zero_points.flatten().expand(integers.shape[axis]).contiguous())

    def forward(self) -> Tensor:
        dtype, limits = self.integers.dtype, torch.iinfo(self.integers.dtype)
        return decomposed_ops().dequantize_per_channel(
            self.integers, self.scales, self.zero_points, self.axis, limits.min, limits.max, dtype
        )


class FloatWeight(nn.Module):
    """For a grid that TFLite has no counterpart of. The values are still those of the grid."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)

    def forward(self) -> Tensor:
        return self.values


def weight_of(tensor: Tensor) -> QuantizedWeight | FloatWeight:
    if tensor.dtype not in (torch.qint8, torch.quint8) or tensor.qscheme() == torch.per_channel_affine_float_qparams:
        return FloatWeight(tensor.dequantize())
    if tensor.qscheme() == torch.per_tensor_affine:
        return QuantizedWeight(tensor.int_repr(), torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point()))
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return QuantizedWeight(tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis())


class Unpacked(nn.Module):
    """Stands for the opaque object in which a quantized layer keeps its weight, bias and geometry."""

    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, **geometry: object) -> None:
        super().__init__()
        self.weight, self.geometry, self.training = weight_of(weight), geometry, False
        self.register_buffer("bias", None if bias is None else bias.detach())


def unpacked(value: object) -> object:
    """Anything but packed parameters is returned as it is."""
    if not isinstance(value, torch.ScriptObject):
        return value
    kind = value._type().qualified_name().removeprefix("__torch__.torch.classes.quantized.")  # type: ignore[attr-defined]
    if kind == "LinearPackedParamsBase":
        return Unpacked(*torch.ops.quantized.linear_unpack(value))
    if kind == "EmbeddingPackedParamsBase":
        return Unpacked(torch.ops.quantized.embedding_bag_unpack(value), None)
    if kind.endswith("rnn.CellParamsBase"):
        *_, layers = value.__getstate__()[0]  # type: ignore[index]
        weights = (torch.ops.quantized.linear_unpack(layer) for layer in layers)
        return nn.ModuleList(Unpacked(weight, bias) for weight, bias in weights)
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        names = ("stride", "padding", "dilation", "transpose", "output_padding", "groups")
        return Unpacked(*value.unpack(), **{name: getattr(value, name)() for name in names})  # type: ignore[attr-defined]
    return value
