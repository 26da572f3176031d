"""Export cost, speed and perplexity of a language model, beside Hugging Face eager: python -m benchmarks.llm"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import litert_lm
import torch
import transformers

from benchmarks.convert_once import resident_bytes
from penlight import llm
from penlight.support.quiet import captured_native_stderr

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = ("dynamic_int8", "int4", "float")
PARTS = ("export", "speed", "perplexity")
PREFILL_TOKENS, DECODE_TOKENS, CACHE_LENGTH = 256, 32, 1024

RIVAL = "litert-torch"
RIVAL_EXPORT = f"""
import sys
from litert_torch.generative.export_hf.export import export
export(sys.argv[1], sys.argv[2], prefill_lengths=[128], cache_length={CACHE_LENGTH})
"""


def prose() -> str:
    """The paragraphs of some chapters of the Python language reference, which ships with Python."""
    chapters = "\n\n".join(topics[name] for name in ("execmodel", "objects", "types"))
    paragraphs = (" ".join(part.split()) for part in re.split(r"\n\s*\n", chapters))
    return "\n\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 100)


def eager_model(name: str):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def eager_perplexity(model, tokens: list[int], window: int = CACHE_LENGTH) -> float:
    """In the windows of LanguageModel.perplexity."""
    ids, total = torch.tensor(tokens), 0.0
    for inputs, targets in zip(ids[:-1].split(window), ids[1:].split(window), strict=True):
        total += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum")
    return float((total / (len(tokens) - 1)).exp())


def process_cost(command: list) -> str:
    """From the start of a fresh process to its end. Memory is the sum over it and its children."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return f"{time.perf_counter() - start:.0f} s | {peak / 1e9:.2f} GB"


def export_cost(model: str, scheme: str, folder: Path, rival_python: str | None) -> str:
    if scheme == RIVAL:
        command = [rival_python, "-c", RIVAL_EXPORT, model, folder]
    else:
        command = [sys.executable, "-m", "penlight", "llm", "export", model, "-o", folder, "--quantize", scheme]
    return f"{process_cost(command)} | {(folder / 'model.litertlm').stat().st_size / 1e6:.0f} MB"


def rates(prefill, decode) -> tuple[float, float]:
    start = time.perf_counter()
    prefill()
    middle = time.perf_counter()
    decode()
    return PREFILL_TOKENS / (middle - start), DECODE_TOKENS / (time.perf_counter() - middle)


def in_eager(model, prompt: list[int]):
    """A bare loop over the model, without the overhead of transformers' generate()."""

    @torch.inference_mode()
    def measure():
        cache, ids = transformers.DynamicCache(config=model.config), torch.tensor([prompt])

        def decode():
            token = ids[:, -1:]
            for _ in range(DECODE_TOKENS):
                token = model(token, cache=cache).logits.argmax(-1)

        return rates(lambda: model(ids[:, :-1], cache=cache, logits_to_keep=1), decode)

    return measure


def in_generate(folder: Path, prompt: list[int], threads: int):
    model = llm.load(folder, num_threads=threads)

    def measure():
        model.generate([prompt[0] + 1], max_new_tokens=1).text()  # so that the cache holds none of the prompt
        return rates(
            model.generate(prompt, max_new_tokens=1, stop_tokens=[]).text,
            model.generate(prompt, max_new_tokens=DECODE_TOKENS, stop_tokens=[]).text,
        )

    return measure


def in_litert_lm(folder: Path, threads: int):
    def measure():
        with captured_native_stderr():
            result = litert_lm.Benchmark(
                str(folder / "model.litertlm"),
                litert_lm.Backend.CPU(thread_count=threads),
                prefill_tokens=PREFILL_TOKENS,
                decode_tokens=DECODE_TOKENS,
                max_num_tokens=CACHE_LENGTH,
                cache_dir=":memory",
            ).run()
        return result.last_prefill_tokens_per_second, result.last_decode_tokens_per_second

    return measure


def print_speeds(model, folders: dict[str, Path], prompt: list[int], threads: int, rounds: int) -> None:
    """The best round of each. They take turns, so that a busy spell hits all of them."""
    torch.set_num_threads(threads)
    runs = {"Hugging Face eager, float": in_eager(model, prompt)}
    for scheme, folder in folders.items():
        if scheme != RIVAL:
            runs[f"generate(), {scheme}"] = in_generate(folder, prompt, threads)
        runs[f"litert-lm-api, {scheme}"] = in_litert_lm(folder, threads)
    measured = [[run() for run in runs.values()] for _ in range(rounds)]
    best = [tuple(map(max, zip(*turns, strict=True))) for turns in zip(*measured, strict=True)]
    print(f"\n| Tokens a second, {threads} thread(s) | Prefill | Decode | Decode against eager |\n|---|---|---|---|")
    for name, (prefill, decode) in zip(runs, best, strict=True):
        print(f"| {name} | {prefill:.0f} | {decode:.1f} | {decode / best[0][1]:.1f}x |", flush=True)


def print_perplexities(model, folders: dict[str, Path], tokens: list[int], threads: int) -> None:
    expected = eager_perplexity(model, tokens)
    print(f"\n| Perplexity on {len(tokens)} tokens | | Against eager |\n|---|---|---|")
    print(f"| Hugging Face eager, float | {expected:.3f} | |")
    for scheme, folder in folders.items():
        if scheme != RIVAL:
            found = llm.load(folder, num_threads=threads).perplexity(tokens)
            print(f"| {scheme} | {found:.3f} | {found / expected - 1:+.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the others use an earlier export")
    parser.add_argument("--folder", type=Path, default=Path("build/llm"), help="where the exports go")
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=2 * CACHE_LENGTH, help="how many to score for perplexity")
    parser.add_argument("--litert-torch", metavar="PYTHON", help="the Python of a venv whose export_hf runs")
    arguments = parser.parse_args()
    schemes = [*arguments.schemes, *[RIVAL] * bool(arguments.litert_torch)]
    folders = {scheme: arguments.folder / scheme for scheme in schemes}

    model = eager_model(arguments.model)  # first, so that no export pays for the download
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(prose(), verbose=False)
    if "export" in arguments.parts:
        print("| Export | Time | Peak memory | Bundle |\n|---|---|---|---|")
        for scheme, folder in folders.items():
            print(f"| {scheme} | {export_cost(arguments.model, scheme, folder, arguments.litert_torch)} |", flush=True)
    if "speed" in arguments.parts:
        print_speeds(model, folders, tokens[: PREFILL_TOKENS + 1], arguments.threads, arguments.rounds)
    if "perplexity" in arguments.parts:
        print_perplexities(model, folders, tokens[: arguments.tokens], arguments.threads)


if __name__ == "__main__":
    main()
