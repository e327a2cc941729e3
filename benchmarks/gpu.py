"""Detectors on TensorRT: jedic beside a plain loop and the engine alone, on the same plans."""

from __future__ import annotations

import platform
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import av
import cv2
import numpy as np

import jedic
from benchmarks import gpu_peers as peers
from benchmarks.host_turn import Decoded
from benchmarks.reporting import heading, judge, line, ratios
from benchmarks.settings import Settings
from benchmarks.throughput import EMBEDDED, Contender, compare
from benchmarks.workload import Network, jpeg_files, networks
from jedic.apps import Source, run_bundle
from jedic.arrays import Array
from jedic.backends import Unavailable
from jedic.board.cpu import available_cores
from jedic.doctor import examine
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.tensorrt.library import TENSORRT, open_library

# Network, precision and batch. INT8 takes long to build, so it runs only if --only names it.
USUAL = tuple(f"{name}:fp16:{batch}" for name in ("yolov8n", "yolov8n-seg") for batch in (1, 8))
CASES = (
    *USUAL,
    "yolov8n:int8:1",
    "yolo-fastest:fp16:1",
    "yolo-fastest:int8:1",
    "yolov4-tiny:fp16:1",
)

PLAIN, ALONE, ALONE_EMBEDDED = (
    "TensorRT, plain loop",
    "the engine alone",
    "the --embed engine alone",
)
DECODED = "decoded 1080p frames"
IMAGES = 1000  # in one turn

_FRAME = 1920, 1080
_CALIBRATION_IMAGES = 4  # enough, as the ranges make no difference to the speed
_MACHINE = ("jedic", "board", "JetPack", "power mode", "CUDA", "NVRTC", "TensorRT", "OpenCV")


class _Form(NamedTuple):
    """One bundle, as jedic has loaded it and as the peers have."""

    pipeline: jedic.Pipeline
    engine: peers.Engine
    alone: Contender


def measure(settings: Settings) -> None:
    """`--only` takes a case, or the start of some: `yolov8n:fp16:8`, or just `yolov8n`."""
    start = f"{settings.only}:" * bool(settings.only)
    usual, others = ([x for x in cases if f"{x}:".startswith(start)] for cases in (USUAL, CASES))
    if not others:
        raise SystemExit(f"There is no case {settings.only!r}. Choose from: {', '.join(CASES)}")
    _describe_machine()
    files = jpeg_files(settings, IMAGES)
    for name, precision, batch in (case.split(":") for case in usual or others):
        for network in networks(settings._replace(only=""), name):
            measure_case(network, precision, files, settings, int(batch))


def measure_case(
    network: Network, precision: str, files: Sequence[Path], settings: Settings, batch: int = 1
) -> None:
    title, yolo = f"{network.name} in {precision.upper()} at batch {batch}", network.processing
    options: dict[str, Any] = {"precision": precision, "batch": batch}
    if precision == "int8":
        options.update(calibration=files[:_CALIBRATION_IMAGES], exact=True)
    frame, video = cv2.resize(cv2.imread(str(files[0])), _FRAME), _video(files, settings)
    inputs: dict[str, tuple[Callable[[int], Any], Callable[[int], Any]]] = {  # ours, and the peer's
        DECODED: (lambda n: Decoded(frame, n, files[0]), lambda n: [frame] * n),
        "JPEG files": (lambda n: files[:n], lambda n: files[:n]),
        "1080p video": (lambda n: Source(video, limit=n), partial(peers.video_frames, video)),
    }
    heading(f"{title}: building")
    with ExitStack() as opened:
        blob, pixels = yolo.read(files[0])[0], yolo.read_bytes(files[0])[0]
        plain = _load(network, blob, settings, opened, **options)
        embedded = _load(network, pixels, settings, opened, embed=True, **options)
        loop = peers.plain_loop(plain.engine, yolo, batch)
        for kind, (ours, theirs) in inputs.items():
            heading(f"{title}: {kind}, {len(files)} a turn")
            runs = {"jedic": _Run(plain.pipeline, ours), EMBEDDED: _Run(embedded.pipeline, ours)}
            contenders: dict[str, Contender] = {**runs, PLAIN: lambda x, y=theirs: loop(y(len(x)))}
            contenders.update({ALONE: plain.alone, ALONE_EMBEDDED: embedded.alone})
            rates = compare(contenders, files, settings.rounds(5))
            for name, run in runs.items():
                line(f"latency, {name}", "{p50:.2f} ms; p99 {p99:.2f} ms".format(**run.latency_ms))
            line(f"latency, {PLAIN}", f"{1e3 * batch / median(rates[PLAIN]):.2f} ms")
            _judge(rates, has_aims=kind == DECODED)


class _Run:
    """What `jedic run` does, on as many frames as there are files."""

    def __init__(self, pipeline: jedic.Pipeline, source: Callable[[int], Any]) -> None:
        self._pipeline, self._source = pipeline, source

    def __call__(self, files: Sequence[Path]) -> int | None:
        statistics = run_bundle(self._pipeline, self._source(len(files)))
        self.latency_ms = statistics.latency_ms
        return statistics.detections


def _video(files: Sequence[Path], settings: Settings) -> Path:
    """Each photo is held for a second, and drifts."""
    if not (path := settings.scratch / f"{len(files)}.mp4").exists():
        with av.open(str(path), "w") as file:
            stream = file.add_stream("libx264", 25, options={"preset": "ultrafast"})
            stream.width, stream.height = _FRAME
            for number in range(len(files)):
                photo = cv2.resize(cv2.imread(str(files[number // 25])), _FRAME)
                pixels = np.roll(photo, 2 * (number % 25), axis=1)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
            file.mux(stream.encode())
    return path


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
    alone = peers.engine_alone(engine, tensor, options["batch"], len(stage.stream_devices()))
    return _Form(opened.enter_context(jedic.Pipeline(bundle)), engine, alone)


def _judge(rates: Mapping[str, Sequence[float]], *, has_aims: bool) -> None:
    lead, share = (3, 0.9) if has_aims else (None, None)
    for ours, limit in (("jedic", ALONE), (EMBEDDED, ALONE_EMBEDDED)):
        judge(f"{ours} against the plain loop", ratios(rates[ours], rates[PLAIN]), at_least=lead)
        judge(
            f"{ours}, share of its engine alone", ratios(rates[ours], rates[limit]), at_least=share
        )
