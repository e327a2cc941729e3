"""Turn labelled boxes, polygons and keypoints into the truth that a model's task calls for."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import cv2
import numpy as np

from jedic.apps.evaluation.categories import BACKGROUND, Pairing, name_key
from jedic.apps.evaluation.objects import TrueObjects
from jedic.apps.evaluation.scorecard import Marks, MeanIou
from jedic.apps.evaluation.scorer import Scorer
from jedic.apps.results import Detections, Mask, rle
from jedic.arrays import Array
from jedic.errors import InputError

_UNCOVERED = -1  # the category of whatever no object covers
_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


class LabelledObject(NamedTuple):
    """One labelled object, in pixels."""

    category: int
    box: Sequence[float]  # left, top, right, bottom, before it is turned
    angle: float = 0.0  # radians, clockwise about its centre
    mask: list[list[float]] | dict[str, Any] | None = None  # polygons, or run-length encoded
    keypoints: Sequence[float] = ()  # x, y, and above 0 if labelled, for each
    is_crowd: bool = False
    area: float | None = None


class ObjectScorer(Scorer):
    """It scores detectors and segmentation. `check` learns what kinds of label the set has."""

    _has_masks = _has_angles = True
    _points = 0

    def _pair(self, path: Path, given: Mapping[int, str], empty: Collection[int] = ()) -> Pairing:
        if self._app.kind == "segmentation" and BACKGROUND not in map(name_key, given.values()):
            given = {_UNCOVERED: BACKGROUND, **given}
        return Pairing(path, self._app, given, empty)

    def _require_masks(self) -> None:
        if self._app.kind == "segmentation" and not self._has_masks:
            raise InputError(
                f"{self.path} has boxes, but no segmentation.", "Give annotations with masks."
            )

    def _mark_objects(
        self,
        objects: Sequence[LabelledObject],
        pairing: Pairing | None,
        size: tuple[float, float],
        result: Detections | Mask,
    ) -> Marks:
        """Without a pairing, the categories are the model's own classes."""
        categories = [each.category for each in objects]
        classes = pairing.classes_of(categories) if pairing else np.array(categories, np.intp)
        objects = [each for each, index in zip(objects, classes) if index >= 0]
        if isinstance(result, Detections):
            return self._objects(objects, classes[classes >= 0], size, result).mark(result, "AP")
        assert pairing is not None
        truth = np.full(result.classes.shape, pairing.background)
        for each, index in zip(objects, classes[classes >= 0]):
            truth[rle.decode(_mask(each, truth.shape))] = index
        return {"mIoU": MeanIou.of(truth[truth >= 0], result.classes[truth >= 0])}

    def _objects(
        self,
        objects: Sequence[LabelledObject],
        classes: Array,
        size: tuple[float, float],
        found: Detections,
    ) -> TrueObjects:
        is_oriented = found.angles is not None
        if is_oriented and not (self._has_angles or self._has_masks):
            raise InputError(
                f"the model's boxes are oriented, but those in {self.path} have no angle.",
                "Export the labels as YOLO's oriented boxes (OBB), or as CVAT's COCO.",
            )
        rows = [_oriented(each) if is_oriented else _upright(each, size) for each in objects]
        boxes = np.array(rows, float).reshape(-1, 5)
        masks = keypoints = None
        if self._has_masks and (own := found.boxed_masks) is not None:
            masks = [_mask(each, own.shape) for each in objects]
        if found.keypoints is not None:
            count = found.keypoints.shape[1]
            if self._points not in (0, count):
                raise InputError(
                    f"the objects in {self.path} have {self._points} keypoints, and the model's "
                    f"{count}.",
                    "Give the annotations that the model was trained for.",
                )
            keypoints = np.zeros((len(objects), count, 3))
            for row, each in zip(keypoints, objects):
                row.flat[: len(each.keypoints)] = each.keypoints
        areas = [each.area for each in objects]
        return TrueObjects(
            boxes[:, :4],
            classes,
            np.array([each.is_crowd for each in objects], bool),
            masks,
            keypoints,
            boxes[:, 4],
            None if None in areas else np.array(areas),
            np.array([each.mask is None for each in objects], bool),
        )


def _corners(label: LabelledObject) -> Array:
    start, end = np.reshape(label.box, (2, 2))
    cos, sin = np.cos(label.angle), np.sin(label.angle)
    return np.asarray((start + end) / 2 + _CORNERS * (end - start) @ [[cos, sin], [-sin, cos]])


def _upright(label: LabelledObject, size: tuple[float, float]) -> Sequence[float]:
    """A turned box becomes the one around it, clipped to the image as detections are."""
    if not label.angle:
        return (*label.box, 0)
    corners = _corners(label).clip(0, size)
    return (*corners.min(axis=0), *corners.max(axis=0), 0)


def _oriented(label: LabelledObject) -> Sequence[float]:
    """A mask becomes the smallest box around it."""
    if label.angle or not label.mask:
        return (*label.box, label.angle)
    if isinstance(label.mask, dict):
        pixels = np.argwhere(rle.decode(label.mask))[:, None, ::-1]
        points = (pixels + 0.5 + _CORNERS).reshape(-1, 2)
    else:
        points = np.concatenate([np.reshape(x[: len(x) // 2 * 2], (-1, 2)) for x in label.mask])
    (x, y), (width, height), degrees = cv2.minAreaRect(points.astype(np.float32))
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, np.radians(degrees)


def _mask(label: LabelledObject, shape: tuple[int, ...]) -> dict[str, Any]:
    """An object without a mask fills its box."""
    if isinstance(label.mask, dict):
        return label.mask
    return rle.from_polygons(label.mask or [_corners(label).ravel().tolist()], shape)
