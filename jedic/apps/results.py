"""What applications return. Writers also take anything else that JSON can hold."""

from __future__ import annotations

from dataclasses import dataclass

from jedic.runtime.sessions import Array


@dataclass(frozen=True, eq=False)
class Detections:
    """Objects in an image, best first."""

    boxes: Array  # rows of left, top, right, bottom, in the image's pixels
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array | slice) -> Detections:
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])

    def coco_boxes(self) -> list[list[float]]:
        """Return rows of left, top, width, height, to a hundredth of a pixel."""
        boxes = self.boxes.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        rows: list[list[float]] = boxes.round(2).tolist()
        return rows


@dataclass(frozen=True, eq=False)
class Ranking:
    """The likeliest classes of an image, best first."""

    classes: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class Mask:
    """The class of each pixel of an image."""

    classes: Array


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that a model made, as BGR bytes."""

    pixels: Array
