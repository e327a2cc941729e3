"""Rates of contenders that each take a list of files and count what they detect."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Callable, Mapping, NamedTuple, Optional, Sequence

import jedic
from benchmarks.measuring import interleave
from benchmarks.reporting import figure, line
from jedic.apps import run_bundle
from jedic.arrays import Array

Contender = Callable[[Sequence[Path]], Optional[int]]  # None: it runs the network alone

EMBEDDED = "jedic --embed"

_WARM_UP = 4  # images


class _Turn(NamedTuple):
    rate: float
    cpu_ms: float
    detections: int | None


def compare(
    contenders: Mapping[str, Contender], files: Sequence[Path], rounds: int
) -> dict[str, list[float]]:
    """Print and return each contender's images a second, one figure a round."""
    for run in contenders.values():
        run(files[:_WARM_UP])
    turns = interleave({k: partial(_turn, run, files) for k, run in contenders.items()}, rounds)
    rates = {name: [turn.rate for turn in taken] for name, taken in turns.items()}
    for name, taken in turns.items():
        found = "" if taken[0].detections is None else f", {taken[0].detections:,} detections"
        cpu = median(turn.cpu_ms for turn in taken)
        line(name, f"{figure(rates[name], 'images/s')}, {cpu:.2f} ms of CPU each{found}")
    return rates


def jedic_run(pipeline: jedic.Pipeline) -> Contender:
    """What `jedic run` does, with default settings."""
    return lambda files: run_bundle(pipeline, files).detections


def jedic_on_tensors(pipeline: jedic.Pipeline, tensor: Array) -> Contender:
    """One ready input in place of each file, and the outputs copied back."""

    def run(files: Sequence[Path]) -> None:
        for _ in pipeline.map(tensor for _ in files):
            pass

    return run


def _turn(run: Contender, files: Sequence[Path]) -> _Turn:
    start, cpu_start = perf_counter(), process_time()
    detections = run(files)
    seconds, cpu_seconds = perf_counter() - start, process_time() - cpu_start
    return _Turn(len(files) / seconds, 1e3 * cpu_seconds / len(files), detections)
