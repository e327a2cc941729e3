"""What the host spends on each frame when the device costs nothing, beside the last release."""

from __future__ import annotations

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import cv2
import numpy as np

import jedic
from benchmarks import host_turn
from benchmarks.measuring import interleave
from benchmarks.release import CHECKOUT, RELEASE, unpack_release
from benchmarks.reporting import figure, heading, judge, line, ratios
from benchmarks.settings import Settings
from benchmarks.synthetic import write_tiny_classifier
from benchmarks.workload import Network, jpeg_files, networks

_FRAMES = 4_000
_TINY, _HD = (32, 18), (1280, 720)


class _Case(NamedTuple):
    frame_size: tuple[int, int]
    batch: int
    most_cpu: float | None = None  # of the release's
    least_rate: float | None = None


_CASES = {
    "no pixels to copy, batch 1": _Case(_TINY, 1, most_cpu=0.25),
    "no pixels to copy, batch 8": _Case(_TINY, 8, most_cpu=0.25),
    "1280x720, batch 8": _Case(_HD, 8, least_rate=4000),
}


def measure(settings: Settings) -> None:
    sources = {"jedic": CHECKOUT}
    if (release := unpack_release(settings.scratch)) is not None:
        sources[RELEASE] = release
    for network in networks(settings, "yolov8n"):
        measure_streams(network, jpeg_files(settings, 1)[0], sources, settings)
    _measure_predictor(sources, settings)


def measure_streams(
    network: Network,
    photo: Path,
    sources: Mapping[str, Path],
    settings: Settings,
    frames: int = _FRAMES,
) -> None:
    outputs = _record_outputs(network, photo, settings)
    for title, case in _CASES.items():
        heading(f"run_bundle around {network.name}, on a device that costs nothing: {title}")
        options = {"stands_in": True, "frame_size": case.frame_size, "batch": case.batch}
        given = {"outputs": str(outputs), "photo": str(photo), "frames": frames}
        turns = _compare(sources, network.source, options, "stream", given, settings)
        _judge(turns, case.most_cpu)
        judge("sustained", [x[0] for x in turns["jedic"]], "frames/s", at_least=case.least_rate)


def _measure_predictor(sources: Mapping[str, Path], settings: Settings) -> None:
    write_tiny_classifier(model := settings.scratch / "tiny.onnx")
    options = {"stands_in": False, "app": "classify", "app_options": {"scale": 1}}
    for title, one_by_one in (("one call after another", True), ("map", False)):
        heading(f"A Predictor around a tiny model on the CPU: {title}")
        given = {"frames": _FRAMES, "one_by_one": one_by_one}
        _judge(_compare(sources, str(model), options, "predict", given, settings), 0.5)


def _record_outputs(network: Network, photo: Path, settings: Settings) -> Path:
    """Save what the real network gives for the photo as a 720p frame."""
    options = {"target": "cpu", "frame_size": _HD, "output": settings.scratch / "real.jedic"}
    with jedic.Pipeline(jedic.compile(network.source, **options)) as pipeline:
        outputs = pipeline.run(cv2.resize(cv2.imread(str(photo)), _HD)[None])
    line("candidates in the photo", str(np.count_nonzero(outputs["top_scores"] > 0.25)))
    np.savez(path := settings.scratch / "outputs.npz", **outputs)
    return path


def _compare(
    sources: Mapping[str, Path],
    model: str,
    options: Mapping[str, Any],
    function: str,
    keywords: Mapping[str, Any],
    settings: Settings,
) -> dict[str, list[list[float]]]:
    contenders = {}
    for name, source in sources.items():
        bundle = str(settings.scratch / f"{name}.jedic")
        _call(source, "prepare", model=model, bundle=bundle, **options)
        contenders[name] = partial(_call, source, function, bundle=bundle, **keywords)
    return interleave(contenders, settings.rounds(5))


def _call(source: Path, function: str, **keywords: Any) -> Any:
    command = sys.executable, host_turn.__file__, source, function, json.dumps(keywords)
    return json.loads(subprocess.check_output(command))


def _judge(turns: Mapping[str, list[list[float]]], most_cpu: float | None) -> None:
    cpu = {}
    for name, taken in turns.items():
        rates, cpu[name], counts = zip(*taken)
        cost = f"{figure(cpu[name], 'us of CPU')}, {counts[0]:g} results each"
        line(name, f"{figure(rates, 'frames/s')}, {cost}")
    if RELEASE in cpu:
        judge(f"CPU time against {RELEASE}", ratios(cpu["jedic"], cpu[RELEASE]), at_most=most_cpu)
