"""Results that have a value for each pixel: depth, classes, or a new image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import cv2
import numpy as np

from jedic.apps.results.painting import colour_of
from jedic.apps.results.result import Result, by_class, name_of
from jedic.arrays import Array
from jedic.errors import listed


@dataclass(frozen=True, eq=False)
class DepthMap(Result):
    """A number for each pixel of an image, in the model's own units: metres, or inverse depth."""

    values: Array

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        summary = {"min": self.values.min(), "mean": self.values.mean(), "max": self.values.max()}
        return {"depth": {key: float(value) for key, value in summary.items()}}

    def describe(self, names: Sequence[str] = ()) -> str:
        return f"depth from {self.values.min():.3g} to {self.values.max():.3g}"

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        levels = (self.values - self.values.min()) * (255 / (np.ptp(self.values) or 1))
        return np.asarray(cv2.applyColorMap(levels.round().astype(np.uint8), cv2.COLORMAP_INFERNO))

    def attachments(self) -> dict[str, Array]:
        return {".depth.tiff": self.values}


@dataclass(frozen=True, eq=False)
class Mask(Result):
    """The class of each pixel of an image."""

    classes: Array

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        counts = np.bincount(self.classes.ravel())
        present = np.flatnonzero(counts)
        return {"areas": by_class(present, names, pixels=counts[present].tolist())}

    def describe(self, names: Sequence[str] = ()) -> str:
        return listed(name_of(index, names) for index in np.unique(self.classes).tolist())

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        palette = np.array([colour_of(n) for n in range(int(self.classes.max()) + 1)], np.uint8)
        tinted = cv2.addWeighted(image, 0.5, palette[self.classes], 0.5, 0)
        return np.where(self.classes[..., None] > 0, tinted, image)  # 0 is the background

    def attachments(self) -> dict[str, Array]:
        return {".mask.png": self.classes}


@dataclass(frozen=True, eq=False)
class Picture(Result):
    """An image that a model made, as BGR bytes."""

    pixels: Array

    def to_json(self, names: Sequence[str] = ()) -> dict[str, Any]:
        return {"picture": {"width": self.pixels.shape[1], "height": self.pixels.shape[0]}}

    def describe(self, names: Sequence[str] = ()) -> str:
        return f"an image of {self.pixels.shape[1]}x{self.pixels.shape[0]}"

    def draw(self, image: Array, names: Sequence[str] = ()) -> Array:
        return self.pixels.copy()
