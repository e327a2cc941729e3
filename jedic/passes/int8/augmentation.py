"""Make more of a few calibration images, by showing each in other ways."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.apps import Image

AUGMENTATIONS = 8  # of one image; more would add little that is new


def augment(image: Image, number: int, seed: bytes) -> Image:
    """Number 0 is the image. The others are crops near full contrast, half of them flipped."""
    if not number:
        return image
    rng = np.random.default_rng([number, *seed])
    sizes = np.array(image.pixels.shape[:2])
    kept = np.maximum(sizes * rng.uniform(0.45, 0.9), 1).astype(int)
    (top, left), (height, width) = rng.integers(sizes - kept + 1), kept
    crop = image.pixels[top : top + height, left : left + width][:, :: -1 if number % 2 else 1]
    contrast = rng.uniform(0.7, 1.3) * 255 / max(int(image.pixels.max()), 1)
    pixels = cv2.convertScaleAbs(np.ascontiguousarray(crop), alpha=contrast)
    return Image.of(cv2.resize(pixels, image.pixels.shape[1::-1]))
