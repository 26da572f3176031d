"""From a working copy of a decoder to its file. Vision chat takes the same steps."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from penlight.conversion.frontend import Converter
from penlight.errors import CaptureError, InputError, UsageError
from penlight.flatbuffer.writer import write_model
from penlight.quantize import Recipe
from penlight.quantize.calibration.observed import Observed
from penlight.runtime.edge_model import EdgeModel
from penlight.support import progress
from penlight.support.memory import release_memory
from penlight.targets.target import Target
from penlight.tasks.decoder import architecture, eight_bits, lengths, precision
from penlight.tasks.decoder.cache import names_of
from penlight.tasks.decoder.decoder import Decoder
from penlight.tasks.decoder.generation_config import decoding_of
from penlight.tasks.decoder.verification import Verifier
from penlight.tasks.decoding.adapter import AdapterRoom
from penlight.tasks.decoding.rules import Decoding
from penlight.tasks.decoding.signatures import (
    DECODE,
    EMBEDDINGS,
    LOGITS,
    MASK,
    POSITIONS,
    PREFILL_PREFIX,
    TOKENS,
    WHOLE_PREFIX,
)
from penlight.tasks.job import Job
from penlight.tasks.samples import SENTENCES
from penlight.tasks.tokenizing import template
from penlight.tasks.tokenizing.template import ChatFormat

_VERIFIED_TOKENS = 32
_CALIBRATION_WINDOW, _MOST_CALIBRATION_TOKENS = 256, 4096
_QUESTIONS = ("Explain how rain forms.", "Write a poem.", "What is a prime number?", "Give me advice on sleep.")


@dataclass(frozen=True)
class DecoderPlan:
    cache_length: int
    prefill_lengths: Sequence[int]
    quantize: str | None
    calibration: Sequence[str] | None
    static: bool
    target: Target
    eight_bits: bool = False
    """Of the cache."""

    @classmethod
    def of(cls, job: Job) -> DecoderPlan:
        """Refuses what is sure to fail, before any weight is read."""
        config, options = job.source.config, job.options.cache
        architecture.layer_kinds(config)
        cache = lengths.cache_length(options.cache_length, architecture.longest_context(config))
        if (texts := options.calibration) is not None:
            if job.scheme is None:
                raise UsageError("A float file needs no calibration. Leave it out, or quantize.")
            if not all(isinstance(text, str) for text in texts) or not any(text.strip() for text in texts):
                raise UsageError(f"calibration takes a text or several, but is {texts!r:.80}.")
        chunks = lengths.prefill_lengths(options.prefill_lengths, cache)
        if options.int8_cache and (job.is_fixed or job.scheme is None):
            raise UsageError("A cache of 8 bits is for a quantized file and the target cpu. Leave out int8_cache.")
        is_static = options.static or job.is_fixed
        return cls(cache, chunks, job.scheme, texts, is_static, job.options.target, options.int8_cache)


def decoding_for_chat(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: ChatFormat) -> Decoding:
    """A chat's turn ends with the tokenizer's end token, which the config of many a tuned model lacks."""
    decoding = decoding_of(model.generation_config)
    if tokenizer.eos_token_id is None or (decoding.eos_token_id and chat.template is None):
        return decoding
    return decoding.overridden(eos_token_id=list(dict.fromkeys([*decoding.eos_token_id, tokenizer.eos_token_id])))


class Built:
    """A converted decoder. It holds nothing of the model, so that the model's memory can go to the runtime."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        plan: DecoderPlan,
        takes_embeddings: bool = False,
        room: AdapterRoom | None = None,
    ) -> None:
        """Takes over `model`."""
        self.plan, tokens = plan, sample_tokens(tokenizer, model)[: plan.cache_length]
        verifier = Verifier(model, tokens, plan.cache_length)
        quantization: tuple[Recipe | None, Observed | None] = None, None
        if plan.quantize:
            progress.announce("Calibrating")
            precision.centre_head(model, tokens)
            seen, rotates = _texts(model, tokenizer, chat, plan), plan.target.rotates_inputs
            quantization = precision.calibrate(model, plan.quantize, *seen, not takes_embeddings, rotates)
            release_memory()
        decoder = Decoder(model, takes_embeddings, trims=not plan.static)
        if not plan.static:
            decoder.keep_only_windows(max(plan.prefill_lengths), plan.cache_length)
        verifier.check_decoder(decoder)
        self.names = names_of(decoder.slots)
        self._chunks = {f"{PREFILL_PREFIX}{n}": n for n in ([1] if decoder.is_recurrent else plan.prefill_lengths)}
        if decoder.is_recurrent and verifier.reads_chunks(decoder):
            self._chunks[f"{WHOLE_PREFIX}{plan.prefill_lengths[0]}"] = plan.prefill_lengths[0]
        self.turned: list[str] = []
        """The caches of 8 bits, whose last two axes are swapped."""
        if plan.eight_bits:
            texts = _texts(model, tokenizer, chat, dataclasses.replace(plan, quantize=None))[0]
            decoder.keep_in_eight_bits(eight_bits.steps_for(decoder, texts))
            kept = zip(self.names, decoder.empty_cache(plan.cache_length), strict=True)
            self.turned = [name for name, tensor in kept if not tensor.is_floating_point()]
        self._adapter_names = [] if room is None else room.input_names
        if room is not None:
            decoder.take_adapters({path: x.widths for path, x in room.layers.items()}, room.width)
        sizes = {
            *plan.prefill_lengths,
            *decoder.rings,
            *(size for weight in model.parameters() for size in weight.shape),
        }
        longest = min(
            architecture.longest_context(model.config) or lengths.LONGEST_PLACEHOLDER, lengths.LONGEST_PLACEHOLDER
        )
        self._placeholder = lengths.placeholder_above(max(longest, plan.cache_length), sizes)
        self._resizable: lengths.Resizable | None = None
        if plan.target.name == "cpu" and not decoder.own_attention:  # which may do anything with the length
            # A short stand-in keeps the samples small.
            traced = min(
                lengths.placeholder_above(max(*plan.prefill_lengths, *decoder.rings, 512), sizes), self._placeholder
            )
            self._edge = self._convert(decoder, traced, *quantization)
            self._resizable = lengths.Resizable(self._edge, traced)
        if self._resizable is None or not self._resizable.is_sound:
            if lengths.is_placeholder(plan.cache_length):
                raise UsageError(
                    f"LiteRT-LM takes the prime {plan.cache_length} for a placeholder, which this model cannot have. "
                    f"Use a cache length of {plan.cache_length - 1}."
                )
            self._edge, self._resizable = self._convert(decoder, plan.cache_length, *quantization), None

    def _convert(self, decoder: Decoder, length: int, recipe: Recipe | None, observed: Observed | None) -> EdgeModel:
        cached, names, converter = decoder.empty_cache(length), self.names, Converter()
        inputs = [EMBEDDINGS if decoder.takes_embeddings else TOKENS, POSITIONS, MASK, *names, *self._adapter_names]
        steps = [(name, decoder.prefill, count, names) for name, count in self._chunks.items()]
        for name, step, count, outputs in (*steps, (DECODE, decoder, 1, [LOGITS, *names])):
            samples = (*decoder.inputs([], 0, count, length), *cached, *decoder.adapter_samples)
            converter.signature(name, step, samples, input_names=inputs, output_names=outputs)
        try:  # not verified here, since the folder is checked as a whole
            edge = converter.convert(verify=False, quantize=recipe, calibration=observed, target=self.plan.target.name)
        except CaptureError as error:
            raise architecture.refusal(decoder.model.config, "it cannot be traced", details=str(error)) from error
        return eight_bits.with_quantized_cache(edge) if self.plan.eight_bits else edge

    def write(self, path: Path, for_bundle: bool = False) -> None:
        """The bundle's copy has a placeholder, so that the app chooses its context."""
        with open(path, "wb") as file:
            if self._resizable is None:
                self._edge.executable.storage.copy_to(file)
            else:
                write_model(self._resizable.resized(self._placeholder if for_bundle else self.plan.cache_length), file)
        self._edge.executable.storage.release()


def sample_tokens(tokenizer: Tokenizer, model: PreTrainedModel) -> list[int]:
    tokens, known = tokenizer.encode(SENTENCES[0]).ids, len(model.get_input_embeddings().weight)
    if len(tokens) < 2 or max(tokens) >= known:
        raise UsageError(
            f"The tokenizer, with {tokenizer.get_vocab_size()} tokens, does not fit the model, with {known}. "
            "Give the one that the model was trained with."
        )
    return tokens[:_VERIFIED_TOKENS]


def _texts(
    model: PreTrainedModel, tokenizer: Tokenizer, chat: ChatFormat, plan: DecoderPlan
) -> tuple[list[list[int]], bool]:
    """The tokens to calibrate on, and whether they are only openings. Eight bits need few."""
    known = len(model.get_input_embeddings().weight)

    def encode(text: str, is_plain: bool = True) -> list[int]:
        return [token for token in tokenizer.encode(text, add_special_tokens=is_plain).ids if token < known]

    if plan.calibration is None and plan.quantize == "int4":
        texts = [encode(sentence)[:4] for sentence in SENTENCES]
        with contextlib.suppress(InputError):
            chats = (template.render(chat, [{"role": "user", "content": text}]) for text in _QUESTIONS)
            texts += [encode(text, is_plain=False) for text in chats]
        return [text for text in texts if text], True
    tokens = encode("\n\n".join(plan.calibration or SENTENCES))[:_MOST_CALIBRATION_TOKENS]
    window = min(_CALIBRATION_WINDOW, architecture.longest_context(model.config) or _CALIBRATION_WINDOW)
    if len(tokens) < 2:
        raise UsageError("The calibration text has fewer than two tokens. Give a page or more, or none.")
    return [tokens[first : first + window] for first in range(0, len(tokens) - 1, window)], False
