"""Where quantization would cost a language model the most, and what is done about it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from penlight.quantize import Recipe
from penlight.quantize.calibration.observed import Observed
from penlight.tasks.decoder import architecture
from penlight.tasks.observing import choose_rotations, linear_layers, observing

_GENERATED_TEXTS, _GENERATED_LENGTH, _SENSITIVITY_TEXTS = 28, 32, 3
_SHARE_IN_EIGHT_BITS = 0.04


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


def calibrate(
    model: PreTrainedModel, scheme: str, texts: Sequence[Sequence[int]], generates: bool, looks_up: bool, rotates: bool
) -> tuple[Recipe, Observed]:
    """`texts` are tokens. With `generates` they are only openings, which the model continues.

    Without `looks_up`, the table of embeddings is in another file.
    """
    owner = nn.ModuleDict({"model": model})  # for the paths that layers have in the Decoder
    with observing(owner, with_products=scheme == "int4") as observed:
        if generates:
            texts = _continued(model, texts)
        else:
            for tokens in texts:
                model(input_ids=torch.tensor([tokens]), use_cache=False)
    if rotates:
        choose_rotations(owner, observed, scheme)
    if scheme != "int4":
        return Recipe(scheme), observed
    # In four bits the embeddings and the head cost more accuracy than their bytes are worth.
    ends = (model.get_input_embeddings() if looks_up else None, model.get_output_embeddings())
    precise = [path for path, module in owner.named_modules() if module in ends]
    precise += _most_sensitive(owner, texts, set(precise))
    return Recipe("int4", dict.fromkeys(precise, "dynamic_int8"), block_size=None), observed


def _continued(model: PreTrainedModel, openings: Sequence[Sequence[int]]) -> list[list[int]]:
    """Samples from the model's own distribution, the same at every export. A long opening is fed as the others grow."""
    room = (architecture.longest_context(model.config) or _GENERATED_LENGTH) - 1
    texts = [list(opening[:room]) for opening in itertools.islice(itertools.cycle(openings), _GENERATED_TEXTS)]
    chance, cache = torch.Generator().manual_seed(0), DynamicCache(config=model.config)
    for place in range(min(_GENERATED_LENGTH, room)):
        latest = torch.tensor([[text[place]] for text in texts])
        logits = model(input_ids=latest, cache=cache, use_cache=True).logits[:, -1]
        scores = logits.topk(min(50, logits.shape[-1]))
        drawn = scores.indices.gather(1, torch.multinomial(scores.values.softmax(-1), 1, generator=chance))
        for text, (token,) in zip(texts, drawn.tolist(), strict=True):
            text += [token] * (len(text) == place + 1)
    return texts


def _most_sensitive(owner: nn.ModuleDict, texts: Sequence[Sequence[int]], excluded: Collection[str]) -> list[str]:
    """The layers where eight bits buy the most for their bytes.

    A layer's harm is its rounding noise, which grows with its input and weights, times the loss's slope at its output.
    """
    layers = {path: layer for path, layer in linear_layers(owner).items() if path not in excluded}
    harm = dict.fromkeys(layers, 0.0)

    def watch(path: str, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        noise = inputs[0].detach().abs().mean(-1).square() * layer.weight.square().mean() * inputs[0].shape[-1]

        def add(slope: Tensor) -> None:
            harm[path] += float((slope.square().sum(-1) * noise).sum())

        output.requires_grad_().register_hook(add)

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(watch, path)))
        for text in texts[:_SENSITIVITY_TEXTS]:
            ids = torch.tensor(text[:_GENERATED_LENGTH])
            logits = owner["model"](input_ids=ids[None, :-1], use_cache=False).logits[0]
            nn.functional.cross_entropy(logits, ids[1:], reduction="sum").backward()
    sizes = {path: layer.weight.numel() for path, layer in layers.items()}
    chosen, room = list[str](), _SHARE_IN_EIGHT_BITS * sum(sizes.values())
    for path in sorted(layers, key=lambda path: -harm[path] / sizes[path]):
        if harm[path] > 0 and sizes[path] <= room:
            chosen, room = [*chosen, path], room - sizes[path]
    return chosen
