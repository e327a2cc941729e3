"""Objects in an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import cv2
import numpy as np

from jedic.apps.results.boxed_masks import BoxedMasks, Patch
from jedic.apps.results.painting import WHITE, caption, colour_of, label, text_scale
from jedic.apps.results.result import Result, by_class, rounded, scored_names
from jedic.arrays import Array

CONFIDENT = 0.25  # the score of a detection that a user sees by default
SEEN = 0.5  # the score from which a keypoint counts as visible

_FAINTEST = 0.1  # AP wants hundreds of boxes below this score, which would hide the image
_LIMBS = (  # between COCO's 17 keypoints
    (0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12),
    (11, 12), (11, 13), (13, 15), (12, 14), (14, 16),
)  # fmt: skip


class _DenseOnDemand:
    """A field that may be given `BoxedMasks`, and makes an array of them when it is first read."""

    def __get__(self, found: Detections | None, owner: object = None) -> Array | None:
        masks = None if found is None else vars(found)["masks"]
        if isinstance(masks, BoxedMasks):
            masks = vars(found)["masks"] = masks.dense()
        return masks

    def __set__(self, found: Detections, masks: Array | BoxedMasks | None) -> None:
        vars(found)["masks"] = masks


@dataclass(frozen=True, eq=False)
class Detections(Result):
    """Objects in an image, best first. Each array has an entry for each object."""

    boxes: Array  # rows of left, top, right, bottom, in the image's pixels
    scores: Array
    classes: Array
    masks: _DenseOnDemand = _DenseOnDemand()  # objects x height x width, true on the object
    keypoints: Array | None = None  # objects x points x (x, y, score)
    angles: Array | None = None  # how far each box is turned about its centre: radians, clockwise

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array | slice) -> Detections:
        arrays: list[Any] = [x if x is None else x[chosen] for x in self.as_kept()]
        return Detections(*arrays)

    def as_kept(self) -> tuple[Array, Array, Array, Any, Array | None, Array | None]:
        """Return the fields in order, with the masks as they are kept."""
        masks = vars(self)["masks"]
        return self.boxes, self.scores, self.classes, masks, self.keypoints, self.angles

    @property
    def boxed_masks(self) -> BoxedMasks | None:
        masks = vars(self)["masks"]
        return masks if masks is None or isinstance(masks, BoxedMasks) else BoxedMasks.of(masks)

    def with_masks(self, masks: BoxedMasks | None) -> Detections:
        return Detections(self.boxes, self.scores, self.classes, masks, self.keypoints, self.angles)

    def coco_boxes(self) -> list[list[float]]:
        """Return rows of left, top, width, height, to a hundredth of a pixel."""
        boxes = self.boxes.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        rows: list[list[float]] = boxes.round(2).tolist()
        return rows

    def to_coco(self, categories: Mapping[int, int]) -> list[dict[str, Any]]:
        """Return COCO's record of each, but for its image. `categories` has the classes' ids."""
        columns = self._columns()
        return [
            {"category_id": categories.get(index, index), **dict(zip(columns, values))}
            for index, *values in zip(self.classes.tolist(), *columns.values())
        ]

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        return {"detections": by_class(self.classes, names, **self._columns())}

    def describe(self, names: Sequence[str] = ()) -> str:
        return scored_names(self.classes, self.scores, names)

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        canvas = image.copy()
        thickness = max(round(3 * text_scale(canvas)), 1)
        shown = np.flatnonzero(self.scores >= _FAINTEST)[::-1]  # the best ends on top
        if (masks := self.boxed_masks) is not None:
            for index in shown:
                _tint(canvas, masks.patches[index], colour_of(int(self.classes[index])))
        for index, outline in zip(shown, outlines(self)[shown].round().astype(np.int32)):
            kind = int(self.classes[index])
            cv2.polylines(canvas, [outline], True, colour_of(kind), thickness)
            if self.keypoints is not None:
                _draw_keypoints(canvas, self.keypoints[index], colour_of(kind), thickness)
            highest = outline[outline[:, 1].argmin()].tolist()
            label(canvas, self._caption(index, names), highest, colour_of(kind))
        return canvas

    def _caption(self, index: int, names: Sequence[str]) -> str:
        return caption(int(self.classes[index]), self.scores[index], names)

    def _columns(self) -> dict[str, Sequence[Any]]:
        columns: dict[str, Sequence[Any]] = {
            "bbox": self.coco_boxes(),
            "score": rounded(self.scores),
        }
        if (masks := self.boxed_masks) is not None:
            columns["segmentation"] = masks.encoded()
        if self.keypoints is not None:
            columns["keypoints"] = [
                x.ravel().tolist() for x in self.keypoints.astype(float).round(3)
            ]
        if self.angles is not None:
            columns["angle"] = rounded(self.angles)
        return columns


def outlines(found: Detections) -> Array:
    """Return the four corners of each box, as x and y."""
    points: Array = found.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if found.angles is None:
        return points
    centres, cos, sin = points.mean(1, keepdims=True), np.cos(found.angles), np.sin(found.angles)
    turned: Array = (points - centres) @ np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
    return np.asarray(centres + turned)


def _tint(canvas: Array, mask: Patch, colour: tuple[int, ...]) -> None:
    tinted = canvas[mask.window] // 2 + np.array(colour, np.uint8) // 2
    np.copyto(canvas[mask.window], tinted, where=mask.pixels[..., None])


def _draw_keypoints(canvas: Array, points: Array, colour: tuple[int, ...], thickness: int) -> None:
    seen = {n: (round(x), round(y)) for n, (x, y, s) in enumerate(points.tolist()) if s >= SEEN}
    for start, end in _LIMBS if len(points) == 17 else ():
        if start in seen and end in seen:
            cv2.line(canvas, seen[start], seen[end], colour, thickness, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(canvas, point, thickness + 1, WHITE, cv2.FILLED, cv2.LINE_AA)
