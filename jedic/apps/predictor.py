"""Images in memory to results."""

from __future__ import annotations

import os
import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from jedic.apps.inference import ImageJob, Inference
from jedic.apps.pixels import Image
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.apps.tasks.settling import Preprocess
from jedic.apps.tiles import tile_size
from jedic.bundle.reader import Bundle
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.runtime.futures import failed
from jedic.runtime.intake import check_max_wait
from jedic.runtime.pipeline import Pipeline

ImageLike = Any  # a path, an Image, or an array on the host or the GPU


class Predictor:
    """A bundle with its application. Several threads may use one at once, and share its batches.

    An image is bytes as OpenCV gives them, on the host or the GPU, an `Image`, or a file's path.
    A batch leaves when it is full, or `max_wait` seconds after its first image came. `app`,
    `preprocess`, `options`, `names` and `tile` are those of `run_bundle`; any other keyword is the
    `Pipeline`'s.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        app: str | None = None,
        preprocess: Preprocess = None,
        options: Mapping[str, Any] | None = None,
        names: StrPath | Sequence[str] | None = None,
        max_wait: float = 0.005,
        tile: bool | str | Sequence[int] = False,
        **pipeline_options: Any,
    ) -> None:
        check_max_wait(max_wait)
        if max_wait is None or max_wait > threading.TIMEOUT_MAX:
            raise InputError(
                "max_wait is unlimited, so a partial batch would never be sent.",
                "Give max_wait in seconds.",
            )
        self.bundle = Bundle(bundle)
        manifest = self.bundle.manifest
        application = open_application(manifest, TaskRequest(app, preprocess, options, names))
        if not application.takes_images:
            raise InputError(
                f"{self.bundle.path} has no application, so it takes arrays and not images.",
                "Compile it with --app or --preprocess, or run it with jedic.Pipeline.",
            )
        application.task.require_settled()
        self.names = application.names
        size = tile_size(application, tile)
        with self.bundle.held():
            self._pipeline = Pipeline(self.bundle, **pipeline_options)
        self.inference = Inference(self._pipeline, application, max_wait=max_wait, tile=size)

    def __enter__(self) -> Predictor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, picture: ImageLike) -> Any:
        """Return the result: `Detections` for a detector, a `Ranking` for a classifier."""
        return self.inference.intake.call(self._job(picture, Image.anew))

    def submit(self, picture: ImageLike) -> Future[Any]:
        """Queue a copy of the image, waiting only if the queue is full."""
        self._pipeline.front_end.check_running()
        return self.inference.intake.submit(self._job(picture, self.inference.snapshot))

    def map(self, pictures: Iterable[ImageLike]) -> Iterator[Any]:
        """Yield each image's result in order, reading at most a batch for each buffer ahead."""
        intake = self.inference.intake
        pending: deque[Future[Any]] = deque()
        try:
            for future in self._submit_each(pictures):
                pending.append(future)
                if len(pending) >= intake.ahead:
                    intake.wait(pending[0].done)
                    pending[0].exception()
                while pending and pending[0].done():
                    yield pending.popleft().result()
            intake.flush()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        """Finish the images that were submitted, and return once everything is freed."""
        self._pipeline.close()

    def _submit_each(self, images: Iterable[ImageLike]) -> Iterator[Future[Any]]:
        """An error takes its place in the order, so that the results before it still come."""
        try:
            yield from map(self.submit, images)
        except Exception as error:
            yield failed(error)

    @staticmethod
    def _job(image: ImageLike, keep: Callable[[Image], Image]) -> ImageJob:
        if isinstance(image, (str, os.PathLike)):
            return ImageJob(Path(image))
        return ImageJob(keep(image if isinstance(image, Image) else Image.of(image)))
