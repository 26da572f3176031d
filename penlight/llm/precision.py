"""Where quantization would cost a language model the most, and what is done about it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from penlight.llm.decoder import Decoder
from penlight.quantize import Recipe


def centre_head(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """head(x) -> head(x - mean) + weight @ mean, if a few large and steady channels dominate `x`, as in GPT-2.

    The scores stay the same. But those channels no longer set the step in which `x` is rounded to eight bits, nor
    multiply the rounding error of the weights.
    """
    head, seen = model.get_output_embeddings(), []
    if not isinstance(head, nn.Linear):
        return
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].reshape(-1, head.in_features))):
        model(input_ids=torch.tensor([tokens]), use_cache=False)
    if not seen:
        return
    hidden = torch.cat(seen)
    mean = hidden.mean(0)
    if 2 * (hidden - mean).abs().amax(-1).mean() < hidden.abs().amax(-1).mean():
        head.bias = nn.Parameter(nn.functional.linear(mean, head.weight, head.bias), requires_grad=False)
        head.register_forward_pre_hook(lambda _, inputs: inputs[0] - mean)


def recipe_for(decoder: Decoder, scheme: str | None) -> Recipe | str | None:
    """In four bits the embeddings and the head cost more accuracy than their bytes are worth."""
    if scheme != "int4":
        return scheme
    ends = (decoder.model.get_input_embeddings(), decoder.model.get_output_embeddings())
    return Recipe("int4", {path: "dynamic_int8" for path, module in decoder.named_modules() if module in ends})
