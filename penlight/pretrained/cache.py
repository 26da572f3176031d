"""A transformers cache over tensors of fixed length, laid out as LiteRT-LM expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer

from penlight.converter import ops
from penlight.extension import lowers


@torch.library.custom_op("penlight::write_cache", mutates_args=())
def write_cache(cache: Tensor, update: Tensor, axis: int, start: Tensor) -> Tensor:
    """torch has no op that overwrites a slice whose start is a tensor."""
    return cache.slice_scatter(update, axis, int(start), int(start) + update.shape[axis])


write_cache.register_fake(lambda cache, update, axis, start: torch.empty_like(cache))
lowers(write_cache)(ops.update_slice)


class FixedLayer(CacheLayerMixin):
    """Keys are [1, heads, length, dim] and values [1, heads, dim, length].

    Layers with a sliding window keep the whole length too. Their mask does the sliding.
    """

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, length: int, start: Tensor) -> None:
        super().__init__()
        self._length, self._start = length, start
        self.is_initialized = False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys = keys.new_zeros(*keys.shape[:2], self._length, keys.shape[-1])
        self.values = values.new_zeros(*values.shape[:2], values.shape[-1], self._length)
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        self.keys = write_cache(self.keys, keys, 2, self._start)
        self.values = write_cache(self.values, values.mT, 3, self._start)
        return self.keys, self.values.mT  # the product that reads it absorbs this transpose

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length, 0

    def get_seq_length(self) -> Tensor:
        return self._start

    def get_max_length(self) -> int:
        return self._length


class FixedCache(Cache):
    def __init__(self, stored: Sequence[bool], tensors: Sequence[Tensor], length: int, start: Tensor) -> None:
        """`stored` says which layers keep anything. Without `tensors`, each starts from zeros of the size it needs."""
        super().__init__(layers=[FixedLayer(length, start) if keeps else DummyLayer() for keeps in stored])
        self._fixed = [layer for layer in self.layers if isinstance(layer, FixedLayer)]
        for layer, keys, values in zip(self._fixed, tensors[::2], tensors[1::2], strict=False):
            layer.keys, layer.values, layer.is_initialized = keys, values, True

    def tensors(self) -> tuple[Tensor, ...]:
        if not all(layer.is_initialized for layer in self._fixed):
            raise NotImplementedError("not all of its layers keep keys and values in transformers' cache")
        return tuple(tensor for layer in self._fixed for tensor in (layer.keys, layer.values))
