"""A language model beside llama.cpp, on one thread: python -m benchmarks.llama_cpp PYTHON CONVERTER

PYTHON is that of a venv with a native build of llama-cpp-python, and with torch, transformers and sentencepiece.
CONVERTER is vendor/llama.cpp/convert_hf_to_gguf.py in that package's source.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import litert_lm
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from scipy import special

from benchmarks.llm import SMOLLM2, eager_model, prose
from penlight import llm
from penlight.support.quiet import captured_native_stderr

PAIRS = {"dynamic_int8": "Q8_0", "int4": "Q4_0"}
PROMPT_TOKENS, DECODE_TOKENS, SCORED_TOKENS, CONTEXT, LONG_CONTEXT = 20, 64, 364, 1024, 4096

_PEER = f"""
import ctypes, json, sys, time
import llama_cpp, numpy as np
source, target, kind, tokens = *sys.argv[1:4], json.loads(sys.argv[4])
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + kind)
llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings))
options = dict(n_ctx={CONTEXT}, n_threads=1, n_threads_batch=1, verbose=False)
model = llama_cpp.Llama(target, logits_all=True, **options)
model.eval(tokens)
np.save(target + ".npy", model.scores[: len(tokens)])
model = llama_cpp.Llama(target, **options)
print(flush=True)
for _ in sys.stdin:
    model.reset()
    start = time.perf_counter()
    model.eval(tokens[:{PROMPT_TOKENS}])
    middle = time.perf_counter()
    for token in tokens[{PROMPT_TOKENS} : {PROMPT_TOKENS + DECODE_TOKENS}]:
        model.eval([token])
    print(json.dumps([middle - start, (time.perf_counter() - middle) / {DECODE_TOKENS}]), flush=True)
"""


def divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean Kullback-Leibler divergence, in nats."""
    wanted, got = (special.log_softmax(scores.astype(np.float64), axis=-1) for scores in (expected, actual))
    return float((np.exp(wanted) * (wanted - got)).sum(axis=-1).mean())


def in_peer(python: str, source: Path, kind: str, tokens: list[int]):
    target = source.with_name(f"{kind}.gguf")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([python, "-c", _PEER, source, target, kind, json.dumps(tokens)], text=True, **pipes)
    process.stdout.readline()

    def run():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return run, np.load(f"{target}.npy")


def in_generate(folder: Path, tokens: list[int]):
    stepper = (model := llm.load(folder, num_threads=1))._stepper

    def run():
        stepper.forget()
        start = time.perf_counter()
        model.generate(tokens[:PROMPT_TOKENS], max_new_tokens=1, stop_tokens=[]).text()
        middle = time.perf_counter()
        model.generate(tokens[:PROMPT_TOKENS], max_new_tokens=DECODE_TOKENS, stop_tokens=[]).text()
        return middle - start, (time.perf_counter() - middle) / DECODE_TOKENS

    return run, np.stack([stepper.next_logits(tokens[: end + 1]) for end in range(len(tokens))])


def in_litert_lm(folder: Path, context: int):
    def run():
        with captured_native_stderr():
            result = litert_lm.Benchmark(
                str(folder / "model.litertlm"),
                litert_lm.Backend.CPU(thread_count=1),
                prefill_tokens=PROMPT_TOKENS,
                decode_tokens=DECODE_TOKENS,
                max_num_tokens=context,
                cache_dir=":memory",
            ).run()
        return result.time_to_first_token_in_second, 1 / result.last_decode_tokens_per_second

    return run, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("converter")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--folder", type=Path, default=Path("build/llm"), help="exports that are there are used")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(prose(), verbose=False)[:SCORED_TOKENS]
    with torch.no_grad():
        expected = eager_model(arguments.model)(torch.tensor([tokens])).logits[0].numpy()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if not (source := arguments.folder / "f32.gguf").exists():
        checkpoint = snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        subprocess.run(
            [arguments.python, arguments.converter, checkpoint, "--outfile", source, "--outtype", "f32"], check=True
        )

    print("| Runtime | First token, ms | Against llama.cpp | Tokens a second | Against llama.cpp | KL divergence |")
    print("|---|--:|--:|--:|--:|--:|")
    for scheme, kind in PAIRS.items():
        if not (folder := arguments.folder / scheme).exists():
            llm.export(arguments.model, folder, quantize=scheme)
        runs = {
            f"llama.cpp, {kind.lower()}": in_peer(arguments.python, source, kind, tokens),
            f"`generate`, {scheme}": in_generate(folder, tokens),
            f"LiteRT-LM, {scheme}": in_litert_lm(folder, CONTEXT),
            f"The same, with {LONG_CONTEXT} places": in_litert_lm(folder, LONG_CONTEXT),
        }
        # The best round of each. They take turns, so that a busy spell hits all of them.
        best = np.min([[run() for run, _ in runs.values()] for _ in range(arguments.rounds)], axis=0)
        for (name, (_, scores)), (first, step) in zip(runs.items(), best, strict=True):
            loss = "" if scores is None else f"{divergence(expected, scores):.4f}"
            speeds = f"{1000 * first:.0f} | {first / best[0, 0]:.2f}x | {1 / step:.1f} | {best[0, 1] / step:.2f}x"
            print(f"| {name} | {speeds} | {loss} |", flush=True)


if __name__ == "__main__":
    main()
