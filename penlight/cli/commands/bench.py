"""`penlight bench`. Each thread count is timed in a fresh process, so that loading starts cold."""

from __future__ import annotations

import argparse
import os
import re
import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from penlight.cli import arrays, calls, flags
from penlight.cli.output import Outcome, Summary, table, working
from penlight.inspection import wording
from penlight.inspection.profile import OpTime, time_ops
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import load
from penlight.support import progress
from penlight.targets.runtimes import TITLES, on_runtime

_MODULES_SHOWN = 25
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 10_000
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def _time(
    path: str, signature: str, inputs: Arrays, threads: int, warmup: int, runs: int | None, runtime: str
) -> dict[str, Any]:
    start = time.perf_counter()
    edge = load(path, num_threads=threads)
    edge = edge if runtime == "cpu" else on_runtime(edge, runtime)
    loading, interface = time.perf_counter() - start, edge.executable.interface(signature)

    def call() -> float:
        begun = time.perf_counter()
        edge.executable.run(interface, inputs)
        return 1000 * (time.perf_counter() - begun)

    first = call()
    for _ in range(warmup):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(times) < (runs or (_MOST_RUNS if time.perf_counter() < deadline else _FEWEST_RUNS)):
        times.append(call())
    latency = {name: float(np.percentile(times, share)) for name, share in _PERCENTILES.items()}
    found = {"threads": threads, "load_ms": 1000 * loading, "first_call_ms": first, "runs": len(times)}
    return found | {"latency_ms": latency | {"mean": float(np.mean(times))}}


def _row(result: dict[str, Any]) -> list[str]:
    times = [result["load_ms"], result["first_call_ms"], *(result["latency_ms"][name] for name in _PERCENTILES)]
    return [str(result["threads"]), *(f"{ms:.3f}" if ms < 1 else f"{ms:.1f}" for ms in times), str(result["runs"])]


def _time_ops(path: str, signature: str, inputs: Arrays, threads: int) -> list[OpTime]:
    executable = load(path).executable
    state = [info for info in executable.interface(signature).inputs if info.name not in inputs]
    return time_ops(
        os.path.expanduser(path), signature, inputs | {x.name: executable.explicit_state(x) for x in state}, threads
    )


def _profile(ops: list[OpTime]) -> tuple[dict[str, object], Summary]:
    """A module's time includes that of its children."""
    by_op, by_module = defaultdict[str, float](float), defaultdict[str, float](float)
    for op in ops:
        by_op[op.op] += op.ms or 0
        for end in re.finditer(r"[./]|$", op.module):
            by_module[op.module[: end.start()]] += op.ms or 0
    total, counts = sum(by_op.values()) or 1, Counter(op.op for op in ops)
    outside = Counter(op.op for op in ops if not op.delegated)
    kinds = sorted(by_op.items(), key=lambda item: -item[1])
    largest = sorted(by_module, key=lambda name: -by_module[name])[:_MODULES_SHOWN]
    op_rows = ([name, counts[name], f"{ms:.3f}", f"{ms / total:.1%}", outside[name] or ""] for name, ms in kinds)
    module_rows = ([name, f"{ms:.3f}", f"{ms / total:.1%}"] for name, ms in by_module.items() if name in largest)
    summary: Summary = [
        f"\nEach op timed alone, which sums to {total:.3g} ms:",
        table(op_rows, ("op", "count", "ms", "share", "outside XNNPACK"), (1, 2, 3, 4)),
        "",
        table(module_rows, ("module", "ms", "share"), (1, 2)),
    ]
    if untimed := Counter(op.op for op in ops if op.ms is None):
        summary.append(f"These cannot run alone, and were not timed: {wording.counts(untimed)}.")
    found: dict[str, object] = {
        "ops": [op._asdict() for op in ops],
        "by_op": dict(kinds),
        "by_module": by_module,
        "outside_delegate": outside,
    }
    return found, summary


def run(arguments: argparse.Namespace) -> Outcome:
    results = []
    if not flags.has_photo(arguments):
        flags.refuse(arguments, ("mean", "std"), "it needs a photo as --input")
    if arguments.on != "cpu":
        flags.refuse(arguments, ["profile"], "ops are timed on the CPU with XNNPACK. Leave out --on")
    if arguments.on not in ("cpu", "builtin") and arguments.threads != [1]:
        flags.refuse(arguments, ["threads"], f"{TITLES[arguments.on]} takes no number of threads")
    with working(f"Reading {arguments.model}"):
        given = arrays.given_inputs(arguments.shape, arguments.input)
        signature = calls.open_signature(arguments.model, arguments.signature)
        inputs, _ = calls.inputs_for(signature, given, arguments.mean, arguments.std)
        for threads in arguments.threads:
            progress.announce(f"Timing with --threads {threads}")
            settings = signature.interface.name, inputs, threads, arguments.warmup, arguments.runs, arguments.on
            results.append(calls.apart(_time, signature.path, *settings))
        if arguments.profile:
            progress.announce("Timing each op")
            ops = calls.apart(_time_ops, signature.path, signature.interface.name, inputs, arguments.threads[0])
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    header = ("threads", "load", "first call", *_PERCENTILES, "runs")
    given_shapes = ", ".join(f"{name}{shape}" for name, shape in shapes.items())
    title = f"Milliseconds on {TITLES[arguments.on]}, for {given_shapes or 'a call'}:"
    data = {"signature": signature.interface.name, "on": arguments.on, "shapes": shapes, "results": results}
    summary: Summary = [title, table(map(_row, results), header, range(len(header)))]
    if not arguments.profile:
        return Outcome(data, summary)
    profile, tables = _profile(ops)
    return Outcome({**data, "profile": profile}, summary + tables)
