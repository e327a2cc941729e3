"""What the scheduler costs, with three stages that only wait, as the host does for a device."""

from __future__ import annotations

from functools import partial
from itertools import repeat
from pathlib import Path
from time import perf_counter, process_time, sleep
from typing import Any, ClassVar, Mapping, Sequence

import numpy as np

import jedic
from benchmarks.measuring import interleave
from benchmarks.reporting import figure, heading, judge, line
from benchmarks.settings import Settings
from benchmarks.synthetic import write_empty_stages
from jedic.backends import Backend, Built, HostProgram, Job

BACKEND = f"{__name__}:Waiting"

_FRAME = np.zeros((1, 1, 2, 2), np.float32)
_TIMED_FRAMES, _EMPTY_FRAMES = 1_000, 10_000


class _Wait(HostProgram):
    def __init__(self) -> None:
        self.seconds = self.busy = 0.0

    def run(self, arrays: Mapping[str, Any]) -> None:
        if self.seconds:
            start = perf_counter()
            sleep(self.seconds)
            self.busy += perf_counter() - start


class Waiting(Backend):
    on_host = True
    stages: ClassVar = [_Wait(), _Wait(), _Wait()]

    def check(self, manifest: Any) -> None:
        """Any machine can wait."""

    def identity(self) -> dict[str, str]:
        return {}

    def build(self, job: Job) -> Built:
        return Built(b"")

    def load(self, plan: Path, stage: Any, device: str, plugins: Sequence[Path]) -> HostProgram:
        return self.stages[stage.layers[0]]


def measure(settings: Settings) -> None:
    heading("The scheduler: three stages of 0.5, 1 and 0.5 ms, a stream each")
    write_empty_stages(model := settings.scratch / "stages.onnx", 3)
    options = {"split": "gpu:gpu:gpu@layer0,layer1", "target": "gpu", "streams": 1}
    bundle = jedic.compile(model, output=model.with_suffix(".jedic"), backend=BACKEND, **options)
    with jedic.Pipeline(bundle, backend=BACKEND) as pipeline:
        contenders = {"timed": partial(_timed, pipeline), "empty": partial(_empty, pipeline)}
        results = interleave(contenders, settings.rounds(5))
    rates, shares = zip(*results["timed"])
    line("timed stages", figure(rates, "frames/s"))
    judge("share of the bound", shares, "%", at_least=97)
    judge("host CPU for a frame, with empty stages", results["empty"], "us", at_most=100)


def _timed(pipeline: jedic.Pipeline) -> tuple[float, float]:
    """The bound is the time that the slowest stage really took: a sleep overshoots."""
    seconds, _ = _run(pipeline, [5e-4, 1e-3, 5e-4], _TIMED_FRAMES)
    return _TIMED_FRAMES / seconds, 100 * Waiting.stages[1].busy / seconds


def _empty(pipeline: jedic.Pipeline) -> float:
    return 1e6 * _run(pipeline, [0, 0, 0], _EMPTY_FRAMES)[1] / _EMPTY_FRAMES


def _run(pipeline: jedic.Pipeline, waits: Sequence[float], frames: int) -> tuple[float, float]:
    """Return the seconds that passed, and the CPU's."""
    for stage, seconds in zip(Waiting.stages, waits):
        stage.seconds, stage.busy = seconds, 0.0
    start, cpu_start = perf_counter(), process_time()
    for _ in pipeline.map(repeat(_FRAME, frames)):
        pass
    return perf_counter() - start, process_time() - cpu_start
