"""Images through a pipeline and its application: the batches of `Predictor` and `jedic run`."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Mapping, Sequence

from jedic.apps.images import read_image
from jedic.apps.pixels import Image
from jedic.apps.results import Detections
from jedic.apps.tasks.application import Application, BatchOutputs
from jedic.apps.tasks.detector import as_detector
from jedic.apps.tasks.kernel_check import trusted_kernel
from jedic.apps.tiles import merge, tiles_of
from jedic.runtime.batches import pad_batch, rows
from jedic.runtime.driver import Slot
from jedic.runtime.frames import Region
from jedic.runtime.futures import Failed, Later, attempt
from jedic.runtime.intake import Intake, check_workers, worker_counts
from jedic.runtime.pipeline import Pipeline


class ImageJob:
    """An image, a path, or arrays by name. `finish(job, result)` makes its future's value."""

    image: Image | None = None  # once it has been read
    started = 0.0
    has_lost_candidates = False

    def __init__(
        self,
        content: Any,
        finish: Callable[[ImageJob, Any], Any] = lambda job, result: result,
        *,
        is_tile: bool = False,
    ) -> None:
        self.content, self.finish, self.is_tile = content, finish, is_tile
        self.tiles: Mapping[Region, Future[tuple[ImageJob, Detections]]] = {}


class Inference:
    """`intake` takes jobs. Nothing here refers to the pipeline, so a dropped one can close."""

    def __init__(
        self,
        pipeline: Pipeline,
        app: Application,
        *,
        max_wait: float | None,
        tile: tuple[int, int] | None = None,
        pre_workers: int | None = None,
        post_workers: int | None = None,
    ) -> None:
        self.manifest, self.app, self.tile = pipeline.bundle.manifest, app, tile
        self.kernel = trusted_kernel(pipeline.front_end.driver, app)
        self.after_resizing = self.manifest.first_reader(self.manifest.image_input)
        workers = check_workers(*worker_counts(self.manifest, pre_workers, post_workers))
        new_batch, size = partial(_Images, self), self.manifest.batch
        self.intake = Intake(pipeline.front_end, new_batch, size, max_wait, workers)

    def snapshot(self, image: Image) -> Image:
        """Return an image that its owner can no longer change, unless it is in GPU memory."""
        if self.kernel is None:
            return image.anew(copy=True)
        self.kernel.uploads.stage((image := image.anew()).raw)  # the one copy that it needs
        return image


class _Images:
    def __init__(self, inference: Inference, slot: Slot, jobs: Sequence[ImageJob]) -> None:
        self._inference, self._slot = inference, slot
        self._manifest, self._app = inference.manifest, inference.app
        self._regions = slot.regions if inference.kernel else None
        # The stages that --frame-size adds serve frames of that size, where no kernel does better.
        self._skips_resizing = bool(self._manifest.resized and self._app.takes_images) and (
            self._regions is not None or not all(self._app.is_frame(job.content) for job in jobs)
        )
        self._inputs = slot.inputs(resized=self._skips_resizing)
        self._jobs: list[ImageJob] = []
        self._contexts: list[Any] = []
        self._outputs: BatchOutputs | None = None
        self._results: Sequence[Any] | Failed | None = None

    def add(self, item: ImageJob) -> None:
        item.started, content = perf_counter(), item.content
        tile = None if item.is_tile else self._inference.tile
        if isinstance(content, Path):
            content = read_image(content) if tile else self._app.read(content)
        if isinstance(content, Image):
            item.image = content
        row = rows(self._manifest, self._inputs, len(self._jobs), len(self._jobs) + 1)
        row.regions = self._regions
        context = self._app.preprocess(content, row)
        if tile and (regions := tiles_of(content.width, content.height, tile)):
            tiles = (ImageJob(content.crop(x), lambda *both: both, is_tile=True) for x in regions)
            item.tiles = dict(zip(regions, self._inference.intake.submit_first(tiles)))
        self._jobs.append(item)
        self._contexts.append(context)

    def seal(self) -> int:
        inputs = self._inputs
        if self._regions is not None:
            self._regions.pad(len(self._jobs))
            inputs = {x.name: inputs[x.name] for x in self._manifest.inputs[1:]}
        pad_batch(self._manifest, inputs, len(self._jobs))
        return self._inference.after_resizing if self._skips_resizing else 0

    def result(self, row: int) -> Any:
        if self._outputs is None:
            arrays = self._slot.outputs()
            self._outputs = BatchOutputs(arrays, partial(rows, self._manifest), self._slot.peek)
            self._results = attempt(self._app.postprocess_batch, self._contexts, self._outputs)
        job = self._jobs[row]
        if isinstance(self._results, list):
            result = self._results[row]
        else:  # each by itself, so that one that fails spoils no other
            own = rows(self._manifest, self._outputs.arrays, row, row + 1)
            own.peek = self._slot.peek
            result = self._app.postprocess(self._contexts[row], own)
        job.has_lost_candidates = row in self._outputs.truncated
        if job.tiles:
            return Later([*job.tiles.values()], partial(_merged, self._app, job, result))
        return job.finish(job, result)


def _merged(app: Application, job: ImageJob, whole: Detections, tiles: list[Any]) -> Any:
    detector = as_detector(app)
    assert detector is not None and job.image is not None
    jobs, found = zip(*tiles)
    job.has_lost_candidates |= any(tile.has_lost_candidates for tile in jobs)
    views = [Region(job.image.width, job.image.height), *job.tiles]
    return job.finish(job, merge(detector, views, [whole, *found]))
