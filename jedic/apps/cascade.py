"""Run a second model on the crops of a detector's objects."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterable

import numpy as np

from jedic.apps.images import full_size
from jedic.apps.inference import ImageJob
from jedic.apps.pixels import Image
from jedic.apps.predictor import Predictor
from jedic.apps.results import Detections
from jedic.apps.results.followed import Followed
from jedic.apps.tasks.application import Application
from jedic.errors import InputError, listed, suggest
from jedic.runtime.frames import Region
from jedic.runtime.futures import Later


class Cascade:
    """No thread waits for a frame's crops, so those of several frames share batches."""

    def __init__(self, second: Predictor, classes: set[int] | None) -> None:
        self._second, self._classes = second, classes

    def follow(
        self, image: Image, file: Path, found: Detections, finish: Callable[[Followed], Any]
    ) -> Later:
        """Submit the crops of an image, which `file` has at full size."""
        kinds = enumerate(found.classes.tolist())
        places = [place for place, kind in kinds if self._classes is None or kind in self._classes]
        image = full_size(image, file) if places else image
        submit = self._second.inference.intake.submit
        regions = regions_of(found, image.width, image.height)

        def gather(results: list[Any]) -> Any:
            then = [*map(dict(zip(places, results)).get, range(len(found)))]
            return finish(Followed(*found.as_kept(), then, self._second.names))

        return Later([submit(ImageJob(image.crop(regions[place]))) for place in places], gather)


def classes_to_follow(app: Application, given: str | Iterable[str | int] | None) -> set[int] | None:
    """Return the numbers of the classes that are named or numbered, or None for all."""
    if app.kind != "detection":
        raise InputError("--then needs boxes, and the first model is no detector.", "Leave it out.")
    if given is None:
        return None
    if isinstance(given, str):
        given = [given] if given in app.names else given.split(",")
    return {number for word in given for number in _numbers(app, str(word).strip())}


def _numbers(app: Application, word: str) -> list[int]:
    if named := [index for index, name in enumerate(app.names) if name.lower() == word.lower()]:
        return named
    if word.isascii() and word.isdigit() and int(word) < (app.classes or np.inf):
        return [int(word)]
    raise InputError(
        f"the detector has no class {word!r}.",
        suggest(word, app.names),
        f"Give numbers from 0{f', or names: {listed(app.names)}' if app.names else ''}.",
    )


def regions_of(found: Detections, width: int, height: int) -> list[Region]:
    """Cut at the nearest pixel edges, and keep at least one pixel. A rotated box is set upright."""
    boxes = np.reshape(found.coco_boxes(), (-1, 4))  # as saved, so they can be cut again
    first, sizes = boxes[:, :2], boxes[:, 2:]
    if found.angles is None:
        start = first.round().clip(0, (width - 1, height - 1))
        end = (first + sizes).round().clip(start + 1, (width, height))
        return [Region(*row) for row in np.hstack([end - start, start]).astype(int).tolist()]
    centres, sizes = first + sizes / 2, sizes.round().clip(1, 2 * max(width, height)).astype(int)
    each = zip(centres.tolist(), sizes.tolist(), found.angles.tolist())
    return [Region.turned(centre, w, h, angle) for centre, (w, h), angle in each]
