"""Detectors on TensorRT: jedic beside a plain loop and the engine alone, on the same plans."""

from __future__ import annotations

import platform
import re
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any, Mapping, NamedTuple, Sequence

import jedic
from benchmarks import gpu_peers as peers
from benchmarks.reporting import heading, judge, line, ratios
from benchmarks.settings import Settings
from benchmarks.throughput import EMBEDDED, Contender, compare, jedic_on_tensors, jedic_run
from benchmarks.workload import Network, jpeg_files, networks
from jedic.arrays import Array
from jedic.board.cpu import available_cores
from jedic.doctor import examine
from jedic.errors import Unavailable
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.tensorrt.library import TENSORRT, open_library

# YOLOv8n takes long to calibrate and build in INT8, so that runs only if --only names it.
USUAL = ("yolov8n:fp16", "yolo-fastest:fp16", "yolo-fastest:int8", "yolov4-tiny:fp16")
CASES = (*USUAL, "yolov8n:int8")

PLAIN, ALONE, ALONE_EMBEDDED = (
    "TensorRT, plain loop",
    "the engine alone",
    "the --embed engine alone",
)
IMAGES = 1000  # in one turn

_CALIBRATION_IMAGES = 4  # enough, as the ranges make no difference to the speed
_MACHINE = ("jedic", "board", "JetPack", "power mode", "CUDA", "TensorRT", "OpenCV")


class _Form(NamedTuple):
    """One bundle, as jedic has loaded it and as the peers have."""

    pipeline: jedic.Pipeline
    engine: peers.Engine
    tensor: Array  # a ready input
    alone: Contender


def measure(settings: Settings) -> None:
    """`--only` takes a network, perhaps with `:fp16` or `:int8`."""
    usual = [case for case in USUAL if settings.only in ("", case.partition(":")[0])]
    if not usual and settings.only not in CASES:
        raise SystemExit(f"There is no case {settings.only!r}. Choose from: {', '.join(CASES)}")
    _describe_machine()
    files = jpeg_files(settings, IMAGES)
    for name, precision in (case.split(":") for case in usual or [settings.only]):
        for network in networks(settings._replace(only=""), name):
            measure_case(network, precision, files, settings)


def measure_case(
    network: Network, precision: str, files: Sequence[Path], settings: Settings
) -> None:
    title, yolo = f"{network.name} in {precision.upper()}", network.processing
    options: dict[str, Any] = {"precision": precision}
    if precision == "int8":
        options.update(calibration=files[:_CALIBRATION_IMAGES], exact=True)
    heading(f"{title}: building")
    with ExitStack() as opened:
        blob, pixels = yolo.read(files[0])[0], yolo.read_bytes(files[0])[0]
        plain = _load(network, blob, settings, opened, **options)
        embedded = _load(network, pixels, settings, opened, embed=True, **options)
        limits = {ALONE: plain.alone, ALONE_EMBEDDED: embedded.alone}
        inputs = {
            "JPEG files to detections": {
                "jedic": jedic_run(plain.pipeline),
                EMBEDDED: jedic_run(embedded.pipeline),
                PLAIN: peers.plain_loop(plain.engine, yolo),
            },
            "ready tensors": {
                "jedic": jedic_on_tensors(plain.pipeline, plain.tensor),
                EMBEDDED: jedic_on_tensors(embedded.pipeline, embedded.tensor),
                PLAIN: peers.plain_loop_on_tensors(plain.engine, plain.tensor),
            },
        }
        for kind, contenders in inputs.items():
            heading(f"{title}: {kind}, {len(files)} a turn")
            _judge(compare({**contenders, **limits}, files, settings.rounds(5)))


def _describe_machine() -> None:
    try:
        open_cuda()
        open_library(TENSORRT)
    except Unavailable as absence:
        raise SystemExit(f"There is nothing to measure, as {absence}") from None
    heading("The machine")
    for finding in examine():
        if finding.subject in _MACHINE:
            line(finding.subject, finding.state)
    line("CPU", f"{available_cores()} cores of {_processor()}")


def _processor() -> str:
    names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def _load(
    network: Network, tensor: Array, settings: Settings, opened: ExitStack, **options: Any
) -> _Form:
    """With `strict`, no layer leaves for the CPU, so that one plan holds the whole network."""
    output = settings.scratch / f"{'embedded' if options.get('embed') else 'plain'}.jedic"
    start = perf_counter()
    bundle = jedic.compile(
        network.source, split="gpu", backend="tensorrt", strict=True, output=output, **options
    )
    line(output.stem, f"compiled and built in {perf_counter() - start:.0f} s")
    (stage,) = bundle.manifest.stages
    engine = peers.Engine(bundle.path / stage.plans["gpu"].file, opened)
    alone = peers.engine_alone(engine, tensor, len(stage.stream_devices()))
    return _Form(opened.enter_context(jedic.Pipeline(bundle)), engine, tensor, alone)


def _judge(rates: Mapping[str, Sequence[float]]) -> None:
    for ours, limit in (("jedic", ALONE), (EMBEDDED, ALONE_EMBEDDED)):
        judge(f"{ours} against the plain loop", ratios(rates[ours], rates[PLAIN]), at_least=1)
        judge(f"{ours}, share of its engine alone", ratios(rates[ours], rates[limit]))
    judge("--embed against jedic without", ratios(rates[EMBEDDED], rates["jedic"]), at_least=1)
