"""A model with an encoder and a decoder, behind the signatures `encode` and `decode`.

`encode` gives each layer's cross-attention keys and values, so `decode` computes one token and nothing of the source.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from penlight.errors import ConversionError
from penlight.tasks.decoder import generation_config, layers
from penlight.tasks.decoder.cache import FixedCache, LayerKind, Slot, names_of
from penlight.tasks.decoding.signatures import DECODE, LOGITS, MASK, MASKED, POSITIONS, TOKENS, step_inputs
from penlight.tasks.encoder.run import ENCODE
from penlight.tasks.host import masked
from penlight.tasks.job import Job
from penlight.tasks.referee import Replay
from penlight.tasks.seq2seq.residuals import keep_in_half

_SOURCE_MASK, _SHOWN = "source_mask", "attention_mask"
_LONGEST_REPLY = 512


class EncoderDecoder:
    def __init__(self, job: Job, model: PreTrainedModel) -> None:
        self._job, self._model = job, model
        config, decoder = model.generation_config, model.config.get_text_config(decoder=True)
        starts = (
            config.decoder_start_token_id,
            getattr(model.config, "decoder_start_token_id", None),
            config.bos_token_id,
        )
        if (start := next((token for token in starts if token is not None), None)) is None:
            raise ConversionError("The model names no token to start from. Set its config's decoder_start_token_id.")
        if not isinstance(start, int):
            raise generation_config.refusal("decoder_start_token_id", start)
        self.start, self.decoding = start, generation_config.decoding_of(config)
        positions = getattr(decoder, "max_target_positions", None) or getattr(decoder, "max_position_embeddings", None)
        wanted = max((self.decoding.limit(1) or 0) + 1, _LONGEST_REPLY)
        self.cache_length = min(positions or wanted, wanted)
        job.settings |= {"start": start, "decoding": generation_config.as_json(self.decoding)}

    def replay(
        self, owner: nn.Module, what: str, arguments: Sequence[object], inputs: dict[str, Tensor], **options: object
    ) -> Replay:
        """The folder is to take `arguments` and `options` where `generate` takes `inputs`."""
        count = min(generation_config.CHECKED_TOKENS, self.cache_length - 1)
        options |= {"max_new_tokens": count, **generation_config.REPLAY_OPTIONS}
        replay = Replay(lambda opened: opened(*arguments, **options).tokens, what)
        sequence = generation_config.generate(
            owner, replay, {**inputs, "decoder_start_token_id": self.start, "max_new_tokens": count}
        )
        replay.expected = generation_config.without_end(sequence[1:], self.decoding)
        return replay

    def add_signatures(
        self, name: str, sample: Tensor, prepare: Callable[[Tensor], Tensor] | None = None, longest: int | None = None
    ) -> None:
        """`prepare` makes the encoder's input of the one named `name`. With `longest`, its length varies up to that."""
        model, is_fixed = self._model, self._job.is_fixed
        layers.adopt(model)
        self._job.rotate_inputs()
        if self._job.options.target.name == "gpu":
            keep_in_half(model)

        def encode(**inputs: Tensor) -> list[Tensor]:
            source = inputs[name] if prepare is None else prepare(inputs[name])
            shown = {_SHOWN: inputs[_SHOWN].long()} if _SHOWN in inputs else {}
            states = model.get_encoder()(source, **shown, return_dict=True).last_hidden_state
            pairs = self._crossed(states)[1]
            if longest is None:
                return [x for keys, values in pairs for x in (keys, values.mT)]
            room = longest - states.shape[1]
            padded = [[functional.pad(x, (0, 0, 0, room)) for x in pair] for pair in pairs]
            is_shown = (
                functional.pad(inputs[_SHOWN].float(), (0, room)) > 0
                if shown
                else torch.arange(longest) < states.shape[1]
            )
            mask = torch.where(is_shown, 0.0, MASKED).view(1, 1, 1, -1)
            return [*(x for keys, values in padded for x in (keys, values.mT)), mask]

        states = model.get_encoder()(sample if prepare is None else prepare(sample), return_dict=True).last_hidden_state
        (own, pairs), length, width = self._crossed(states), longest or states.shape[1], states.shape[2]
        crossed = _empty(pairs, length, [f"cross_{part}_{index}" for index in range(len(pairs)) for part in "kv"])
        crossed |= {} if longest is None else {_SOURCE_MASK: torch.zeros(1, 1, 1, longest)}
        slots = [Slot(index, part) for index in range(len(own)) for part in ("keys", "values")]
        cached = _empty(own, self.cache_length, names_of(slots))

        biases = _biases_by_distance(model.get_decoder(), self.cache_length)

        def decode(**inputs: Tensor) -> list[Tensor]:
            positions, mask = inputs[POSITIONS], inputs[MASK]
            held = zip(slots, (inputs[name] for name in cached), strict=True)
            cache = FixedCache([LayerKind(attends=True)] * len(own), held, mask.shape[-1], positions)
            cache.count_as_size()
            source = [_filled(inputs[f"cross_k_{i}"], inputs[f"cross_v_{i}"].mT) for i in range(len(pairs))]
            with (
                layers.stepping(layers.StepInputs(positions, mask, trims=not is_fixed)),
                _looking_up(biases, positions),
            ):
                logits = model(
                    **({} if longest is None else {"attention_mask": inputs[_SOURCE_MASK]}),
                    # No layer reads these, as each has its keys and values.
                    encoder_outputs=BaseModelOutput(last_hidden_state=mask.new_zeros(()).expand(1, length, width)),
                    decoder_input_ids=inputs[TOKENS],
                    decoder_attention_mask=mask,
                    cache=EncoderDecoderCache(cache, Cache(layers=source)),
                    use_cache=True,
                ).logits
            return [logits, *cache.tensors().values()]

        dynamic = None if longest is None else {name: {1: torch.export.Dim("length", min=1, max=longest)}}
        step = {name: torch.from_numpy(x) for name, x in step_inputs([0], 0, 1, self.cache_length).items()}
        if longest is None or not is_fixed:
            self._job.signature(ENCODE, encode, {name: sample}, list(crossed), dynamic)
        for room in self._job.text_lengths(longest, 32) if longest and is_fixed else ():
            samples = {key: torch.from_numpy(x) for key, x in masked(name, sample[:, :room].numpy(), room).items()}
            self._job.signature(f"{ENCODE}_{room}", encode, samples, list(crossed))
        self._job.signature(DECODE, decode, step | cached | crossed, [LOGITS, *cached])

    def _crossed(self, states: Tensor) -> tuple[list[tuple[Tensor, Tensor]], ...]:
        """Each layer's keys and values after one token: its own, and those of the source."""
        own, crossed = DynamicCache(), DynamicCache()
        self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=torch.full((1, 1), self.start),
            cache=EncoderDecoderCache(own, crossed),
            use_cache=True,
        )
        if not crossed.layers:
            raise ConversionError(
                f"{type(self._model).__name__} keeps no cross-attention keys in transformers' cache. Convert its parts "
                "with penlight.convert."
            )
        return tuple([(layer.keys, layer.values) for layer in cache.layers] for cache in (own, crossed))


def _biases_by_distance(decoder: nn.Module, length: int) -> dict[nn.Module, Tensor]:
    """Of T5's family, as [place, head] for the last position. The model computes them in int64, which a GPU lacks."""
    found: list[Any] = [
        x for x in decoder.modules() if hasattr(x, "relative_attention_bias") and hasattr(x, "compute_bias")
    ]
    return {layer: layer.compute_bias(length, length)[0, :, -1].T.contiguous() for layer in found}


@contextlib.contextmanager
def _looking_up(biases: Mapping[nn.Module, Tensor], positions: Tensor) -> Iterator[None]:
    def bias(table: Tensor, *_: object, **__: object) -> Tensor:
        last = len(table) - 1
        places = (torch.arange(last, 2 * last + 1, dtype=positions.dtype) - positions).clamp(max=last)
        return table.index_select(0, places).T[None, :, None]

    with contextlib.ExitStack() as patches:
        for layer, table in biases.items():
            patches.enter_context(mock.patch.object(layer, "compute_bias", functools.partial(bias, table)))
        yield


def _empty(pairs: Sequence[tuple[Tensor, Tensor]], length: int, names: Sequence[str]) -> dict[str, Tensor]:
    shapes = [s for k, v in pairs for s in ((*k.shape[:2], length, k.shape[3]), (*v.shape[:2], v.shape[3], length))]
    return {name: torch.zeros(shape) for name, shape in zip(names, shapes, strict=True)}


def _filled(keys: Tensor, values: Tensor) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
