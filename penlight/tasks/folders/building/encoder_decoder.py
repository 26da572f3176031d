"""A model with an encoder and a decoder, behind the signatures `encode` and `decode`.

`encode` gives each layer's cross-attention keys and values, so `decode` computes one token and nothing of the source.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from penlight.errors import ConversionError
from penlight.pretrained import layers
from penlight.pretrained.cache import FixedCache, LayerKind, Slot, names_of
from penlight.pretrained.scores import FLOAT_TOLERANCE, score_error
from penlight.pretrained.signatures import DECODE, LOGITS, MASK, MASKED, POSITIONS, TOKENS, step_inputs
from penlight.tasks.folders.building.job import Job
from penlight.tasks.folders.running.greedy import Rules
from penlight.tasks.folders.running.seq2seq import ENCODE, Seq2Seq

_SOURCE_MASK = "source_mask"
_LONGEST_REPLY, _VERIFIED_TOKENS = 512, 16
_UNSET_MAX_LENGTH = 20
"""What older releases of transformers wrote into every config."""


def _listed(tokens: int | Sequence[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def rules_of(model: PreTrainedModel) -> Rules:
    config, decoder = model.generation_config, model.config.get_text_config(decoder=True)
    starts = config.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None), config.bos_token_id
    if (start := next((token for token in starts if token is not None), None)) is None:
        raise ConversionError("The model names no token to start from. Set its config's decoder_start_token_id.")
    positions = getattr(decoder, "max_target_positions", None) or getattr(decoder, "max_position_embeddings", None)
    asked = (config.max_new_tokens + 1) if config.max_new_tokens else config.max_length or 0
    cache_length = min(positions or max(asked, _LONGEST_REPLY), max(asked, _LONGEST_REPLY))
    return Rules(
        start=start,
        ends=_listed(config.eos_token_id),
        max_length=min(asked, cache_length) if config.max_new_tokens or asked > _UNSET_MAX_LENGTH else cache_length,
        min_length=config.min_new_tokens + 1 if config.min_new_tokens else config.min_length or 0,
        forced_first=config.forced_bos_token_id,
        forced_last=_listed(config.forced_eos_token_id),
        suppressed=_listed(config.suppress_tokens),
        suppressed_first=_listed(config.begin_suppress_tokens),
        banned=config.bad_words_ids or [],
        no_repeat=config.no_repeat_ngram_size or 0,
        no_source_repeat=config.encoder_no_repeat_ngram_size or 0,
        repetition_penalty=config.repetition_penalty or 1.0,
    )


class EncoderDecoder:
    def __init__(self, job: Job, model: PreTrainedModel) -> None:
        self._job, self._model, self.rules = job, model, rules_of(model)
        positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self._cache_length = max(self.rules.max_length, min(positions or 0, _LONGEST_REPLY))
        self.settings: dict[str, Any] = {"rules": dataclasses.asdict(self.rules)}

    def rehearse(self, inputs: Mapping[str, Tensor], prompt_length: int = 1, **options: Any) -> None:
        """Keeps what transformers generates from `inputs`, with its scores."""
        count = min(_VERIFIED_TOKENS, self.rules.max_length - prompt_length)
        self._encoded = self._model.get_encoder()(**inputs, return_dict=True)
        states = self._states()
        options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": True}
        source = {name: x for name, x in inputs.items() if name == "input_ids"}
        sequence = self._model.generate(**source, encoder_outputs=states, max_new_tokens=count, **options).sequences
        self._tokens = sequence[0].tolist()
        self._scores = self._model(encoder_outputs=self._states(), decoder_input_ids=sequence[:, :-1]).logits[0].numpy()
        words = source["input_ids"][0].tolist() if source else []
        for end in range(prompt_length, len(self._tokens)):
            history, scores = self._tokens[:end], self._scores[end - 1]
            allowed = self.rules.apply(scores, history, prompt_length, prompt_length + count, words)
            if not allowed[self._tokens[end]] >= allowed.max() - FLOAT_TOLERANCE * scores.std():
                raise ValueError("its generation config has a rule that Penlight does not follow")

    def _states(self) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=self._encoded.last_hidden_state)

    def error_of(self, opened: Seq2Seq) -> float:
        """Once `opened` has encoded the same input."""
        ends = range(1, len(self._tokens))
        return score_error(self._scores, np.stack([opened.stepper.next_logits(self._tokens[:end]) for end in ends]))

    def add_signatures(
        self, name: str, sample: Tensor, prepare: Callable[[Tensor], Tensor] | None = None, longest: int | None = None
    ) -> None:
        """`prepare` makes the encoder's input of the one named `name`. With `longest`, its length varies up to that."""
        model = self._model
        layers.adopt(model)

        def encode(**inputs: Tensor) -> list[Tensor]:
            source = inputs[name] if prepare is None else prepare(inputs[name])
            states = model.get_encoder()(source, return_dict=True).last_hidden_state
            pairs = self._crossed(states)[1]
            if longest is None:
                return [x for keys, values in pairs for x in (keys, values.mT)]
            room = longest - states.shape[1]
            padded = [[functional.pad(x, (0, 0, 0, room)) for x in pair] for pair in pairs]
            mask = torch.where(torch.arange(longest) < states.shape[1], 0.0, MASKED).view(1, 1, 1, -1)
            return [*(x for keys, values in padded for x in (keys, values.mT)), mask]

        own, pairs = self._crossed(self._encoded.last_hidden_state)
        length = longest or self._encoded.last_hidden_state.shape[1]
        crossed = _empty(pairs, length, [f"cross_{part}_{index}" for index in range(len(pairs)) for part in "kv"])
        crossed |= {} if longest is None else {_SOURCE_MASK: torch.zeros(1, 1, 1, longest)}
        slots = [Slot(index, part) for index in range(len(own)) for part in ("keys", "values")]
        cached = _empty(own, self._cache_length, names_of(slots))
        width = self._encoded.last_hidden_state.shape[2]

        def decode(**inputs: Tensor) -> list[Tensor]:
            positions, mask = inputs[POSITIONS], inputs[MASK]
            held = zip(slots, (inputs[name] for name in cached), strict=True)
            cache = FixedCache([LayerKind(attends=True)] * len(own), held, mask.shape[-1], positions)
            cache.count_as_size()
            source = [_filled(inputs[f"cross_k_{i}"], inputs[f"cross_v_{i}"].mT) for i in range(len(pairs))]
            with layers.stepping(layers.Step(positions, mask, trims=True)):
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

        dynamic = None if longest is None else {1: torch.export.Dim("length", min=1, max=longest)}
        step = {name: torch.from_numpy(x) for name, x in step_inputs([0], 0, 1, self._cache_length).items()}
        self._job.signature(ENCODE, encode, {name: sample}, list(crossed), dynamic)
        self._job.signature(DECODE, decode, step | cached | crossed, [LOGITS, *cached])

    def _crossed(self, states: Tensor) -> tuple[list[tuple[Tensor, Tensor]], ...]:
        """Each layer's keys and values after one token: its own, and those of the source."""
        own, crossed = DynamicCache(), DynamicCache()
        self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=torch.full((1, 1), self.rules.start),
            cache=EncoderDecoderCache(own, crossed),
            use_cache=True,
        )
        if not crossed.layers:
            raise ConversionError(
                f"{type(self._model).__name__} keeps no cross-attention keys in transformers' cache. Convert its parts "
                "with penlight.convert."
            )
        return tuple([(layer.keys, layer.values) for layer in cache.layers] for cache in (own, crossed))


def _empty(pairs: Sequence[tuple[Tensor, Tensor]], length: int, names: Sequence[str]) -> dict[str, Tensor]:
    shapes = [s for k, v in pairs for s in ((*k.shape[:2], length, k.shape[3]), (*v.shape[:2], v.shape[3], length))]
    return {name: torch.zeros(shape) for name, shape in zip(names, shapes, strict=True)}


def _filled(keys: Tensor, values: Tensor) -> DynamicLayer:
    layer = DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    return layer
