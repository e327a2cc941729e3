"""Objects' masks, each kept only inside its box."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import cv2
import numpy as np

from jedic.apps.results.rle import encode
from jedic.arrays import Array


class Patch(NamedTuple):
    """The part of an image outside which a mask is false."""

    left: int
    top: int
    pixels: Array

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


@dataclass(frozen=True, eq=False)
class BoxedMasks:
    patches: Sequence[Patch]
    shape: tuple[int, ...]  # the image's height and width

    @classmethod
    def of(cls, masks: Array) -> BoxedMasks:
        patches = []
        for mask in np.asarray(masks, bool):
            left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
            patches.append(Patch(left, top, mask[top : top + height, left : left + width]))
        return cls(patches, masks.shape[1:])

    def __getitem__(self, chosen: Array | slice) -> BoxedMasks:
        places = np.arange(len(self.patches))[chosen].tolist()
        return BoxedMasks([self.patches[place] for place in places], self.shape)

    def dense(self) -> Array:
        masks = np.zeros((len(self.patches), *self.shape), bool)
        for mask, patch in zip(masks, self.patches):
            mask[patch.window] = patch.pixels
        return masks

    def encoded(self) -> list[dict[str, Any]]:
        return [encode(x.pixels, (x.left, x.top), self.shape) for x in self.patches]


def union(patches: Sequence[Patch]) -> Patch:
    left, top = min(x.left for x in patches), min(x.top for x in patches)
    moved = [Patch(x.left - left, x.top - top, x.pixels) for x in patches]
    pixels = np.zeros([max(x.window[axis].stop for x in moved) for axis in (0, 1)], bool)
    for patch in moved:
        pixels[patch.window] |= patch.pixels
    return Patch(left, top, pixels)
