"""`penlight bench`. Each thread count is timed in a fresh process, so that loading starts cold."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

from penlight.cli import arrays, calls
from penlight.cli.output import Outcome, table, working
from penlight.runtime.calls import Arrays
from penlight.runtime.edge_model import load
from penlight.support import progress

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2.0, 5, 10_000
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def _time(path: str, signature: str, inputs: Arrays, threads: int, warmup: int, runs: int | None) -> dict[str, Any]:
    start = time.perf_counter()
    edge = load(path, num_threads=threads)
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


def run(arguments: argparse.Namespace) -> Outcome:
    results = []
    with working(f"Reading {arguments.model}"):
        given = arrays.given_inputs(arguments.shape, arguments.input)
        signature = calls.open_signature(arguments.model, arguments.signature)
        inputs, _ = calls.inputs_for(signature, given)
        for threads in arguments.threads:
            progress.announce(f"Timing with --threads {threads}")
            settings = signature.interface.name, inputs, threads, arguments.warmup, arguments.runs
            results.append(calls.apart(_time, signature.path, *settings))
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    header = ("threads", "load", "first call", *_PERCENTILES, "runs")
    title = f"Milliseconds on the CPU, for {', '.join(f'{name}{shape}' for name, shape in shapes.items()) or 'a call'}:"
    data = {"signature": signature.interface.name, "shapes": shapes, "results": results}
    return Outcome(data, [title, table(map(_row, results), header, range(len(header)))])
