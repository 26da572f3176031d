"""From a transformers model to a folder that `load` and LiteRT-LM can run."""

from __future__ import annotations

import dataclasses
import gc
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import sympy
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from penlight.api import Converter
from penlight.converter.capture import TORCH_LOCK
from penlight.errors import CaptureError, UsageError
from penlight.llm import architecture, precision, source, verification
from penlight.llm.bundle import write_bundle
from penlight.llm.bundle_template import bundle_template
from penlight.llm.decoder import Decoder, step_tensors, working_copy
from penlight.llm.folder import FORMAT, MODEL
from penlight.llm.runner import Runner
from penlight.llm.sampling import check_count
from penlight.llm.signatures import DECODE, LOGITS, PREFILL_PREFIX, STEP_INPUTS, cache_names
from penlight.pretrained.folder import TOKENIZER
from penlight.pretrained.loading import quiet_transformers
from penlight.runtime.edge_model import EdgeModel
from penlight.support import progress
from penlight.support.files import atomic_folder

DEFAULT_CACHE_LENGTH = 1024
DEFAULT_PREFILL_LENGTH = 128
_SCHEMES = ("dynamic_int8", "int4", None)


def export(
    model: source.Name | PreTrainedModel,
    folder: str | os.PathLike[str],
    *,
    tokenizer: source.Name | PreTrainedTokenizerBase | None = None,
    quantize: str | None = "dynamic_int8",
    prefill_lengths: int | Iterable[int] | None = None,
    cache_length: int | None = None,
) -> Path:
    """Exports a decoder, given by Hugging Face id, by folder or as a transformers model. Returns the folder.

    `tokenizer` is given in the same ways, and is by default the one stored with the model. `quantize` is
    "dynamic_int8", "int4" or None for float. The folder appears whole, once the file has been checked, or not at all.
    """
    if quantize not in _SCHEMES:
        raise UsageError(f"quantize must be one of {_SCHEMES}, but is {quantize!r}.")
    with atomic_folder(folder, FORMAT.manifest) as partial:
        with TORCH_LOCK, quiet_transformers(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            progress.announce("Loading the model")
            config = source.config_of(model)
            architecture.stored_layers(config)
            cache_length = _cache_length(cache_length, architecture.longest_context(config))
            lengths = _prefill_lengths(prefill_lengths, cache_length)
            tokenizer = source.tokenizer_of(tokenizer, model)
            backend = source.backend_of(tokenizer)
            model = working_copy(source.model_of(model, config))
            manifest = source.manifest_of(model, tokenizer)
            template = bundle_template(manifest)
            with torch.no_grad():
                tokens = _sample_tokens(backend, model)[:cache_length]
                check = verification.Verifier(model, tokens, cache_length)
                if quantize:
                    precision.centre_head(model, tokens)
                decoder = Decoder(model)
                cached = check.check_decoder(decoder)
            progress.announce("Converting")
            _convert(decoder, cached, lengths, cache_length, quantize).export(partial / MODEL)
        del model, decoder, cached  # so that the float weights and the runtime's need not fit in memory together
        gc.collect()
        progress.announce("Checking the file")
        check.check_file(Runner(partial / MODEL, torch.get_num_threads()), quantize)
        progress.announce("Writing the bundle")
        (partial / TOKENIZER).write_bytes(backend.to_str().encode())
        FORMAT.write_manifest(partial, dataclasses.asdict(manifest))
        write_bundle(partial, manifest, template, backend, cache_length)
    return Path(folder).expanduser()


def _check_length(name: str, length: int) -> None:
    check_count(name, length, 2)
    if length > 10 and sympy.isprime(length):
        raise UsageError(f"{name} is {length}, but LiteRT-LM takes a prime for a placeholder. Use {length - 1}.")


def _cache_length(given: int | None, longest: int | None) -> int:
    length = min(DEFAULT_CACHE_LENGTH, longest or DEFAULT_CACHE_LENGTH) if given is None else given
    _check_length("The cache length", length)
    if longest is not None and length > longest:
        raise UsageError(f"The cache length is {length}, but the model handles {longest} positions. Use at most that.")
    return int(length)


def _prefill_lengths(given: int | Iterable[int] | None, cache_length: int) -> list[int]:
    if given is None:
        # LiteRT-LM refuses a prompt unless a whole chunk still fits, so a small cache gets a small chunk.
        return [min(DEFAULT_PREFILL_LENGTH, max(2 ** (cache_length.bit_length() - 1) // 4, 2))]
    lengths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not lengths:
        raise UsageError(f"Give at least one prefill length, such as {DEFAULT_PREFILL_LENGTH}.")
    for length in lengths:
        _check_length("A prefill length", length)
    if max(lengths) > cache_length:
        raise UsageError(f"A prefill length is {max(lengths)}, but the cache holds {cache_length}. Use at most that.")
    return sorted(set(map(int, lengths)))


def _sample_tokens(tokenizer: Tokenizer, model: PreTrainedModel) -> list[int]:
    tokens, known = tokenizer.encode(verification.TEXT).ids, len(model.get_input_embeddings().weight)
    if len(tokens) < 2 or max(tokens) >= known:
        raise UsageError(
            f"The tokenizer, with {tokenizer.get_vocab_size()} tokens, does not fit the model, with {known}. "
            "Give the one that the model was trained with."
        )
    return tokens[:32]


def _convert(
    decoder: Decoder, cached: Sequence[torch.Tensor], lengths: Sequence[int], cache_length: int, quantize: str | None
) -> EdgeModel:
    names = cache_names(len(cached))
    steps = [(f"{PREFILL_PREFIX}{length}", decoder.prefill, length, names) for length in lengths]
    converter = Converter()
    for name, step, length, outputs in (*steps, (DECODE, decoder, 1, [LOGITS, *names])):
        samples = (*step_tensors([], 0, length, cache_length), *cached)
        converter.signature(name, step, samples, input_names=[*STEP_INPUTS, *names], output_names=outputs)
    try:  # not verified here, since the Verifier checks the signatures together, against the model as it came
        return converter.convert(verify=False, quantize=precision.recipe_for(decoder, quantize))
    except CaptureError as error:
        raise architecture.refusal(decoder.model.config, "it cannot be traced", details=str(error)) from error
