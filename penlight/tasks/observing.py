"""Watches what the linear layers of a running model take, for the quantizer."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from penlight.quantize.calibration.calibrate import PRODUCT_ELEMENTS, WIDEST_PRODUCTS
from penlight.quantize.calibration.compensate import Moments
from penlight.quantize.calibration.observed import Inputs, Observed
from penlight.quantize.calibration.rotation import FOR_FOUR_BITS

_GROUP_OF_HEAD, _GROUP_IN_EIGHT_BITS = 64, 16


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}


class _InputWatcher:
    def __init__(self, with_products: bool) -> None:
        self.found, self._room = Observed(), PRODUCT_ELEMENTS if with_products else 0
        self.rows: dict[Inputs, int] = {}
        self._last: tuple[Tensor, Inputs] | None = None

    def see(self, path: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if not arguments or not (x := arguments[0]).numel():
            return
        if self._last is not None and self._last[0] is x:  # as a query, a key and a value do
            self.found.setdefault(path, self._last[1])
            return
        if path not in self.found:
            self.found[path] = self._start(x.shape[-1])
        inputs, rows = self.found[path], x.detach().reshape(-1, x.shape[-1])
        # Each row is rounded on its own, so each counts alike. The fourth power favours a channel's peaks.
        # Unscaled, the huge values of a text's first token would also decide how all weights are rounded.
        rows = rows * (rows.square().mean(-1, keepdim=True) + torch.finfo(rows.dtype).tiny).rsqrt()
        inputs.loudness += rows.square().square_().sum(0).numpy()
        self.rows[inputs] = self.rows.get(inputs, 0) + len(rows)
        if inputs.moments is not None:
            inputs.moments.add(rows.numpy())
        self._last = x, inputs

    def _start(self, width: int) -> Inputs:
        affordable = width <= WIDEST_PRODUCTS and width**2 <= self._room
        self._room -= width**2 * affordable
        return Inputs(np.zeros(width), Moments(width, True) if affordable else None)


@contextlib.contextmanager
def observing(model: nn.Module, with_products: bool = False) -> Iterator[Observed]:
    """Yields what is complete once the block ends. `with_products` is for compensated rounding, as int4 needs."""
    watcher = _InputWatcher(with_products)
    with contextlib.ExitStack() as hooks:
        for path, layer in linear_layers(model).items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(watcher.see, path)))
        yield watcher.found
    for inputs, count in watcher.rows.items():
        inputs.loudness = (inputs.loudness / count) ** 0.25


def choose_rotations(owner: nn.ModuleDict, observed: Observed, scheme: str) -> None:
    """Rotating costs a prompt's every token some time. So in eight bits only those layers do that gain the most:
    the head, which no prompt runs, and the last of each MLP, whose input is a product with rare, large values.
    """
    model: Any = owner["model"]
    head = model.get_output_embeddings()
    width = head.in_features if isinstance(head, nn.Linear) else math.inf
    for path, layer in linear_layers(owner).items():
        if (inputs := observed.get(path)) is None:
            continue
        narrows = len(inputs.loudness) > width
        group = (
            _GROUP_OF_HEAD if layer is head else FOR_FOUR_BITS if scheme == "int4" else _GROUP_IN_EIGHT_BITS * narrows
        )
        inputs.rotation = max(inputs.rotation, group if group and not len(inputs.loudness) % group else 0)
