"""The fused ops that TorchScript records for torch's transformer layers in eval mode, spelled out."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1
"""The kind of mask that is [batch, keys]. The others broadcast against [batch, heads, queries, keys]."""


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_kind: int | None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == _KEY_PADDING else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if need_weights and average else weights


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Tensor) -> Tensor:
    projections, (gelu, norm_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = rest[15:]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]  # type: ignore[arg-type, call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *layers[:2])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *layers[2:])

    steps: list[Callable[[Tensor], Tensor]] = [attend, feed_forward]
    for step, weight, bias in zip(steps, norms[::2], norms[1::2], strict=True):
        if norm_first:
            x = x + step(functional.layer_norm(x, [width], weight, bias, float(eps)))
        else:
            x = functional.layer_norm(x + step(x), [width], weight, bias, float(eps))
    return x
