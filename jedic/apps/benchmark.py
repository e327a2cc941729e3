"""Measure a bundle in its steady state, from the runtime's own timeline."""

from __future__ import annotations

import math
import tempfile
import threading
import zipfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any, ContextManager, Generator, Iterable, Iterator, NamedTuple, Sequence

import cv2
import numpy as np

from jedic.apps.evaluation.demo_dataset import paint
from jedic.apps.io.frame import Frame
from jedic.apps.io.sources import Source
from jedic.apps.io.writer import Writer
from jedic.apps.pixels import Image
from jedic.apps.runner import run_bundle
from jedic.apps.tasks.storing import task_of
from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, TensorSpec
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.runtime.intake import worker_counts
from jedic.runtime.pipeline import Pipeline
from jedic.runtime.timeline import Span

HOST_STEPS = {"pre": "pre-processing", "post": "post-processing"}

_MOST_SECONDS = 600  # the spans are kept
_FEWEST_BATCHES = 6
_ARRAYS = 4
_IMAGES, _IMAGE_SIZE = 8, (640, 480)


class Activity(NamedTuple):
    name: str  # "pre", "stage 0", "stage 1", ... or "post"
    devices: str
    ms: float  # the median for one batch
    busy: float  # the share of the time in which its devices, or its threads, were at work on it


@dataclass
class Benchmark:
    fps: float
    latency_ms: dict[str, float]  # from the start of pre-processing to the end of post-processing
    frames: int
    seconds: float
    steps: list[Activity]
    bottleneck: str
    is_reference: bool
    spans: list[Span] = field(repr=False)

    @property
    def host_bound(self) -> bool:
        return self.bottleneck in HOST_STEPS.values()


def bench(
    bundle: StrPath,
    inputs: Sequence[StrPath],
    *,
    seconds: float,
    warm_up: float,
    buffers: int | None = None,
    pre_workers: int | None = None,
    post_workers: int | None = None,
    app: str | None = None,
    plugins: Sequence[StrPath] = (),
    backend: str | None = None,
    meter: ContextManager[object] | None = None,
) -> Benchmark:
    """Run the inputs over and over. `meter` is a context manager to hold while frames flow."""
    for option, value in (("--seconds", seconds), ("--warm-up", warm_up)):
        if not 0 <= value <= _MOST_SECONDS:
            raise InputError(f"{option} cannot be {value}.", f"Give 0 to {_MOST_SECONDS}.")
    source = _Repeating(inputs, repeat=True)
    spans: list[Span] = []
    with ExitStack() as opened:
        pipeline = opened.enter_context(
            Pipeline(
                bundle, buffers=buffers, plugins=plugins, backend=backend, timeline=spans.append
            )
        )
        manifest = pipeline.bundle.manifest
        pre, post = worker_counts(manifest, pre_workers, post_workers)
        clock = _Clock(manifest, seconds, warm_up)
        if meter is not None:
            opened.enter_context(meter)
        statistics = run_bundle(
            pipeline,
            source,
            app=app,
            writers=[clock],
            pre_workers=pre,
            post_workers=post,
            progress=clock.check_none_skipped,
            stop=clock.over,
        )
    if clock.last is None:
        raise KeyboardInterrupt  # nothing else ends an endless source early
    window = [span for span in spans if clock.first <= span.batch <= clock.last]
    lanes = {"pre": pre, "post": post}
    return summarise(window, manifest, lanes, is_reference=statistics.is_reference)


class _Repeating(Source):
    """Reads arrays only once: that happens outside of any step, and would go unexplained."""

    def frames(self, inputs: Sequence[TensorSpec], batch: int) -> Generator[Frame, None, None]:
        frames = super().frames(inputs, batch)
        yield from cycle(islice(frames, _ARRAYS)) if self.holds_tensors else frames


class _Clock(Writer):
    """Marks the batches that count: those after the warm-up, and before the pipeline drains."""

    def __init__(self, manifest: Manifest, seconds: float, warm_up: float) -> None:
        self.over = threading.Event()
        self.first = 0
        self.last: int | None = None
        self._batch, self._seconds, self._warm_up = manifest.batch, seconds, warm_up
        self._streams = max(len(stage.stream_devices()) for stage in manifest.stages)
        self._frames, self._since = 0, perf_counter()

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> None:
        """Results are dropped."""

    def write(self, prepared: None) -> None:
        self._frames += 1
        batches, part = divmod(self._frames, self._batch)
        if part or self.last is not None:
            return
        now = perf_counter()
        if not self.first:
            # A stream's first batch is slow.
            if batches >= self._streams and now - self._since >= self._warm_up:
                self.first, self._since = batches, now
            return
        intervals = batches - self.first - 1
        whole_turns = intervals >= _FEWEST_BATCHES and intervals % self._streams == 0
        if whole_turns and now - self._since >= self._seconds:
            self.last = batches - 1
            self.over.set()

    def check_none_skipped(self, task: str, done: int, total: int | None) -> None:
        if done > self._frames:
            raise InputError(
                "an image that cannot be read would spoil the measurement.", "Leave it out."
            )


def summarise(
    spans: Sequence[Span], manifest: Manifest, lanes: dict[str, int], *, is_reference: bool
) -> Benchmark:
    """Sum up the spans of consecutive batches. `lanes` has the workers of "pre" and "post"."""
    by_step: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans):
        by_step[span.step].append(span)
    starts = np.array([span.start for span in by_step["pre"]])
    ends = np.array([span.end for span in by_step["post"]])
    interval = float(np.ptp(ends)) / (len(ends) - 1)  # batches may end out of order
    seconds = interval * len(ends)

    stages = {f"stage {index}": stage for index, stage in enumerate(manifest.stages)}
    stages = {name: stage for name, stage in stages.items() if name in by_step}  # or it was skipped
    lanes = {
        **lanes,
        **{name: stage.stream_devices().count("cpu") for name, stage in stages.items()},
    }
    steps = []
    contenders: dict[str, float] = {}
    for name in ("pre", *stages, "post"):
        own = by_step[name]
        busy = _device_shares(own, seconds)
        if lanes[name]:
            spent = sum(span.end - span.start for span in own if span.device == "cpu")
            busy["cpu"] = contenders[HOST_STEPS.get(name, f"cpu ({name})")] = (
                spent / lanes[name] / seconds
            )
        devices = "+".join(stages[name].devices) if name in stages else "cpu"
        ms = 1e3 * float(np.median([span.end - span.start for span in own]))
        steps.append(Activity(name, devices, ms, min(max(busy.values()), 1.0)))
    for device, share in _device_shares(spans, seconds).items():  # stages on one device add up
        numbers = [name.split()[1] for name, stage in stages.items() if device in stage.devices]
        contenders[f"{device} (stage{'s' * (len(numbers) > 1)} {', '.join(numbers)})"] = share

    latencies = 1e3 * (ends - starts)
    p50, p99 = np.percentile(latencies, [50, 99])
    return Benchmark(
        fps=manifest.batch / interval,
        latency_ms={"mean": float(latencies.mean()), "p50": float(p50), "p99": float(p99)},
        frames=manifest.batch * len(ends),
        seconds=seconds,
        steps=steps,
        bottleneck=max(contenders, key=contenders.__getitem__),
        is_reference=is_reference,
        spans=list(spans),
    )


def _device_shares(spans: Iterable[Span], seconds: float) -> dict[str, float]:
    """Return how busy each GPU and DLA core was. Time that streams share counts once."""
    spent: dict[str, float] = defaultdict(float)
    until: dict[str, float] = defaultdict(lambda: -math.inf)
    for span in sorted(spans, key=lambda span: span.start):
        if span.device != "cpu":
            spent[span.device] += max(span.end - max(span.start, until[span.device]), 0)
            until[span.device] = max(span.end, until[span.device])
    return {device: time / seconds for device, time in spent.items()}


@contextmanager
def inputs_or_synthetic(
    inputs: Sequence[StrPath], manifest: Manifest, app: str | None
) -> Iterator[Sequence[StrPath]]:
    """Yield the inputs. Without any, yield JPEG files, or arrays if the bundle takes none."""
    if inputs:
        yield inputs
        return
    random = np.random.default_rng(0)
    task = task_of(manifest)
    name = app or (task.name if task.is_settled else "tensors")
    with tempfile.TemporaryDirectory(prefix="jedic-") as folder:
        if name != "tensors":
            for number in range(_IMAGES):
                image = cv2.imencode(".jpg", paint(random, *_IMAGE_SIZE)[0])[1]
                Path(folder, f"{number}.jpg").write_bytes(image.tobytes())
            yield [folder]
            return
        path = Path(folder, "frames.npz")
        with zipfile.ZipFile(path, "w") as archive:  # savez has keywords that an input may be named
            for tensor in manifest.inputs:
                with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as file:
                    np.save(file, _frames_for(tensor, random))
        yield [path]


def _frames_for(tensor: TensorSpec, random: np.random.Generator) -> Array:
    """Integers are ones, which are safe as indices."""
    shape = tensor.static_shape or ()
    values = random.random(shape) if np.dtype(tensor.dtype).kind == "f" else np.ones(shape)
    return np.asarray(values, tensor.dtype)
