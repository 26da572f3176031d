"""A transformers model behind LiteRT-LM's signatures."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from penlight.llm import architecture, layers
from penlight.llm.signatures import step_inputs
from penlight.pretrained.cache import FixedCache


def working_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A float32 model in eval mode whose settings we may change. It shares the weights that are float32 already."""
    shared = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        value = tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
        is_weight = isinstance(tensor, nn.Parameter)
        shared[id(tensor)] = nn.Parameter(value, requires_grad=False) if is_weight else value.clone()
    return copy.deepcopy(model, shared).eval()


class Decoder(nn.Module):
    """One step over any number of tokens. It takes over `model`, so give it a working copy."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._stored = architecture.stored_layers(model.config)
        model.set_attn_implementation(layers.IMPLEMENTATION)
        model.set_experts_implementation(layers.IMPLEMENTATION)
        self._own_attention = model.config._attn_implementation != layers.IMPLEMENTATION
        if self._own_attention and getattr(model.config, "sliding_window", None):  # our mask would replace its window
            raise architecture.refusal(
                model.config, "it has a sliding window outside transformers' attention interface"
            )
        for module in model.modules():
            _fix_rotary_frequencies(module)

    def forward(self, tokens: Tensor, input_pos: Tensor, mask: Tensor, *cached: Tensor) -> tuple[Tensor, ...]:
        """The logits, and then the cache's tensors. Without `cached`, it starts from an empty cache."""
        cache = FixedCache(self._stored, cached, mask.shape[-1], input_pos[0])
        with layers.masking_with(input_pos, mask):
            output = self.model(
                input_ids=tokens,
                attention_mask=mask if self._own_attention else None,
                position_ids=input_pos[None],
                cache=cache,
                use_cache=True,
                return_dict=True,
            )
        return output.logits, *cache.tensors()

    def prefill(self, tokens: Tensor, input_pos: Tensor, mask: Tensor, *cached: Tensor) -> tuple[Tensor, ...]:
        """Only the cache, so the converter drops all that follows the last layer's keys and values."""
        return self(tokens, input_pos, mask, *cached)[1:]


def _fix_rotary_frequencies(module: Any) -> None:
    """Some rotary embeddings look at the positions, to rescale beyond a length that the cache does not reach."""
    kind = getattr(module, "rope_type", None)
    if isinstance(kind, dict):
        module.rope_type = dict.fromkeys(kind, "default")
    elif isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind):
        module.rope_type = "default"


def step_tensors(tokens: Sequence[int], start: int, length: int, cache_length: int) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, step_inputs(tokens, start, length, cache_length)))
