"""Run a source through a pipeline and its application, into writers."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Generator, Iterable, Iterator, Mapping, NamedTuple, Sequence

import cv2

from jedic.apps.cascade import Cascade, classes_to_follow
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.images import UnreadableImage
from jedic.apps.inference import ImageJob, Inference
from jedic.apps.io.camera import SourceLost
from jedic.apps.io.drawing import Drawing
from jedic.apps.io.frame import Frame
from jedic.apps.io.saving import open_results
from jedic.apps.io.sources import Source
from jedic.apps.io.writer import Preview, Writer
from jedic.apps.metrics import Metrics
from jedic.apps.pixels import Image
from jedic.apps.predictor import Predictor
from jedic.apps.results import Detections
from jedic.apps.statistics import Statistics
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.apps.tasks.settling import Preprocess
from jedic.apps.tiles import tile_size
from jedic.bundle.reader import Bundle, files_of
from jedic.errors import InputError
from jedic.files import StrPath, walk_files
from jedic.overwriting import refuse_overwriting
from jedic.progress import Progress
from jedic.runtime.futures import Later
from jedic.runtime.intake import check_max_wait
from jedic.runtime.pipeline import Pipeline

_LIVE_MAX_WAIT = 0.04  # seconds; every camera at 25 frames/s or more gets a frame in
_TIMEOUT = 2.0  # seconds to wait for a camera that may have stalled

_log = logging.getLogger(__name__)


class _Finished(NamedTuple):
    source: int
    latency: float
    result: Any
    prepared: list[Any]  # by each writer
    has_lost_candidates: bool


def run_bundle(
    bundle: StrPath | Pipeline,
    inputs: Source | StrPath | Iterable[StrPath],
    *,
    results: StrPath | None = None,
    draw: StrPath | None = None,
    annotations: StrPath | None = None,
    app: str | None = None,
    preprocess: Preprocess = None,
    options: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
    plugins: Sequence[StrPath] = (),
    backend: str | None = None,
    buffers: int | None = None,
    writers: Sequence[Writer] = (),
    pre_workers: int | None = None,
    post_workers: int | None = None,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    append: bool = False,
    max_wait: float | None = None,
    then: StrPath | Predictor | None = None,
    then_classes: str | Iterable[str | int] | None = None,
    metrics: str | int | None = None,
    tile: bool | str | Sequence[int] = False,
) -> Statistics:
    """Do what `jedic run` does. `options` are the application's, such as `threshold`.

    `max_wait` is in seconds, and `then` may be an open `Predictor`, with options of its own.
    """
    check_max_wait(max_wait)
    if append and results is None:
        raise InputError("--append needs a file to append to.", "Add: -r results.jsonl")
    if then_classes is not None and then is None:
        raise InputError("--then-classes needs a second model.", "Add: --then BUNDLE")
    opened_bundle = bundle.bundle if isinstance(bundle, Pipeline) else Bundle(bundle)
    manifest = opened_bundle.manifest
    source = inputs if isinstance(inputs, Source) else Source(inputs)
    request = TaskRequest(
        "tensors" if source.holds_tensors and not app else app, preprocess, options, names
    )
    application = open_application(manifest, request, scoring=annotations is not None)
    _check_source(application, source)
    size, bundles, followed = tile_size(application, tile), [opened_bundle], None
    if then is not None:
        followed = classes_to_follow(application, then_classes)
        bundles.append(then.bundle if isinstance(then, Predictor) else Bundle(then))
    seeded = any(each.manifest.seeded for each in bundles)
    writers, scorer = list(writers), None
    if annotations is not None:
        writers.append(scorer := open_scorer(annotations, application))
        source.leave_out(scorer.is_label)
        scorer.check(source.images)
    named = [annotations, *(scorer.files if scorer else ()), names, *plugins]
    named += [x.rpartition(":")[0] for x in (app, backend) if x]
    live = {camera.index for camera in source.cameras}
    read = [given for index, given in enumerate(source.given) if index not in live]
    read += [*(x for each in bundles for x in files_of(each)), *source.files, *_files_among(named)]
    if results is not None:
        refuse_overwriting(results, read)
        writers.append(
            open_results(Path(results), application, seeded=seeded, scorer=scorer, append=append)
        )
    if draw is not None:
        writers.append(
            Drawing(Path(draw), application, source, seeded=seeded, append=append, read=read)
        )
        if results is not None and Path(results).resolve() == Path(draw).resolve():
            raise InputError(f"-r and --draw both name {draw}.", "Give each its own.")
    preview: list[str] = []
    if results is None and annotations is None:
        writers.append(Preview(application, preview))

    with ExitStack() as opened:
        served = None
        if metrics is not None:
            served = opened.enter_context(closing(Metrics(metrics, source)))

        def loading(model: str) -> dict[str, Any]:
            timeline = served.timeline(model) if served else None
            return {"plugins": plugins, "backend": backend, "timeline": timeline}

        if not isinstance(bundle, Pipeline):
            with opened_bundle.held():  # or the stages might not be the application's
                bundle = Pipeline(opened_bundle, buffers=buffers, **loading("first"))
                opened.enter_context(bundle)
        if then is not None and not isinstance(then, Predictor):
            then = opened.enter_context(Predictor(then, **loading("then")))
        statistics = run(
            bundle,
            application,
            source,
            writers,
            pre_workers=pre_workers,
            post_workers=post_workers,
            progress=progress,
            stop=stop,
            max_wait=max_wait,
            cascade=None if then is None else Cascade(then, followed),
            metrics=served,
            tile=size,
        )
    statistics.preview, statistics.seeded = preview, seeded
    if scorer and not statistics.interrupted:
        statistics.scores = scorer.scores()
    return statistics


def run(
    pipeline: Pipeline,
    app: Application,
    source: Source,
    writers: Sequence[Writer] = (),
    *,
    pre_workers: int | None = None,
    post_workers: int | None = None,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    max_wait: float | None = None,
    cascade: Cascade | None = None,
    metrics: Metrics | None = None,
    tile: tuple[int, int] | None = None,
) -> Statistics:
    """Run until the source ends, `stop` is set or Ctrl-C is pressed. Then close the writers."""
    manifest = pipeline.bundle.manifest
    statistics = Statistics(seeded=manifest.seeded, is_reference=pipeline.is_reference)
    if max_wait is None and source.cameras:
        max_wait = _LIVE_MAX_WAIT

    def finish(frame: Frame, job: ImageJob, result: Any) -> _Finished | Later:
        if cascade is None:
            return prepare(frame, job, result)
        assert job.image is not None
        return cascade.follow(job.image, frame.content, result, partial(prepare, frame, job))

    def prepare(frame: Frame, job: ImageJob, result: Any) -> _Finished:
        latency = perf_counter() - (frame.captured or job.started)
        prepared = [writer.prepare(frame, job.image, result) for writer in writers]
        return _Finished(frame.source, latency, result, prepared, job.has_lost_candidates)

    def job_of(frame: Frame) -> ImageJob:
        content = frame.content.anew() if isinstance(frame.content, Image) else frame.content
        return ImageJob(content, partial(finish, frame))

    with ExitStack() as opened:
        if (threads := cv2.getNumThreads()) > 1:
            cv2.setNumThreads(1)  # each worker has a frame of its own; sharing one adds waiting
            opened.callback(cv2.setNumThreads, threads)
        for writer in writers:
            opened.callback(writer.close)
        frames = _ClosableFrames(source.frames(manifest.inputs, manifest.batch), stop)
        opened.callback(frames.close)
        source.is_unwanted = frames.has_ended
        workers = {"pre_workers": pre_workers, "post_workers": post_workers}
        intake = Inference(pipeline, app, max_wait=max_wait, tile=tile, **workers).intake
        futures = opened.enter_context(closing(intake.stream(map(job_of, frames))))
        begin = perf_counter()
        try:
            for future in futures:
                _record(future, writers, statistics, metrics)
                if progress:
                    progress("Running", statistics.frames + statistics.skipped, source.total)
        except KeyboardInterrupt:
            statistics.interrupted = True
        except SourceLost as error:
            statistics.lost = str(error)
            _log.error("%s", error)
        statistics.seconds = perf_counter() - begin
        for writer in () if statistics.frames or statistics.lost else writers:
            writer.write_empty()
    statistics.interrupted |= stop is not None and stop.is_set()
    statistics.dropped = source.dropped
    statistics.reconnections = sum(camera.reconnections for camera in source.cameras)
    statistics.skipped += source.skipped
    statistics.concealed = source.concealed
    return statistics


def _record(
    future: Future[_Finished],
    writers: Sequence[Writer],
    statistics: Statistics,
    metrics: Metrics | None,
) -> None:
    try:
        outcome = future.result()
    except UnreadableImage as error:
        _log.warning("%s It is skipped.", error.message)
        statistics.skipped += 1
        return
    for writer, prepared in zip(writers, outcome.prepared):
        writer.write(prepared)
    statistics.add_frame(outcome.latency)
    if metrics:
        metrics.add_frame(outcome.source, outcome.latency)
    statistics.overflowed += outcome.has_lost_candidates
    if isinstance(outcome.result, Detections):
        statistics.detections = (statistics.detections or 0) + len(outcome.result)


class _ClosableFrames:
    """Frames that one thread reads and another may close, so that no camera is left open."""

    def __init__(self, frames: Generator[Frame, None, None], stop: threading.Event | None) -> None:
        self._frames, self._stop = frames, stop or threading.Event()
        self._reading = threading.Lock()
        self._closed = False

    def __iter__(self) -> _ClosableFrames:
        return self

    def __next__(self) -> Frame:
        with self._reading:
            if self.has_ended():
                raise StopIteration
            return next(self._frames)

    def has_ended(self) -> bool:
        return self._closed or self._stop.is_set()

    def close(self) -> None:
        self._closed = True
        if self._reading.acquire(timeout=_TIMEOUT):
            self._frames.close()
            self._reading.release()


def _files_among(named: Iterable[object]) -> Iterator[Path]:
    """Yield the files that options name, and those in the folders that they name."""
    for path in (Path(x) for x in named if x and isinstance(x, (str, os.PathLike))):
        yield from walk_files(path) if path.is_dir() else [path]


def _check_source(app: Application, source: Source) -> None:
    if app.takes_images and source.holds_tensors:
        raise InputError(
            "this application takes images, and the input is NumPy files.", "Leave --app out."
        )
    if not app.takes_images and not source.holds_tensors:
        raise InputError(
            "this bundle has no application, so it takes .npy or .npz files, not images.",
            app.model.describe(),
            "To run it on images, name an application with --app, or give --preprocess to have its "
            "outputs as they are; see: jedic run --help",
        )
    app.task.require_settled()
