"""Generate the labelled images that `zoo:shapes` was trained on, for the demo and for tests."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from jedic.files import write_bytes
from jedic.overwriting import foreign

NAMES = ("circle", "square", "triangle")

_CORNERS = (48, 4, 3)  # a circle is drawn as a polygon too
_SUBPIXEL_BITS = 4
_LEAST_CONTRAST = 70  # between a shape and what it covers, in the channel that differs most


def paint(
    random: np.random.Generator, width: int = 384, height: int = 384
) -> tuple[NDArray[np.uint8], list[tuple[int, list[float]]]]:
    """Return a BGR image, and each shape's class and box (left, top, width, height)."""
    canvas = _background(random, width, height)
    size = np.array([width, height])
    placed: list[tuple[NDArray[Any], float]] = []
    labels = []
    for _ in range(random.integers(2, 9)):
        radius = min(width, height) * np.exp(random.uniform(np.log(0.06), np.log(0.24)))
        centre = random.uniform(radius, size - radius)
        if any(np.hypot(*(centre - other)) < 0.85 * (radius + r) for other, r in placed):
            continue
        kind = int(random.integers(len(NAMES)))
        angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, _CORNERS[kind], False)
        outline = centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        colour = _contrasting(random, canvas[int(centre[1]), int(centre[0])])
        # OpenCV puts a pixel's centre at its whole coordinates; labels put its corner there.
        points = np.rint((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.fillConvexPoly(canvas, points, colour, cv2.LINE_AA, _SUBPIXEL_BITS)
        placed.append((centre, radius))
        labels.append((kind, [*outline.min(0).tolist(), *np.ptp(outline, axis=0).tolist()]))
    grain = random.integers(-6, 7, (height, width, 1), np.int16)
    return np.clip(canvas + grain, 0, 255).astype(np.uint8), labels


def write_dataset(folder: Path, count: int, seed: int) -> Path:
    """Write numbered JPEG files and their COCO annotations. Return the annotations' path."""
    random = np.random.default_rng(seed)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, count + 1):
        image, labels = paint(random)
        name, (height, width) = f"{number:04}.jpg", image.shape[:2]
        _write_again(folder / name, cv2.imencode(".jpg", image)[1].tobytes())
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for kind, box in labels:
            place = {"image_id": number, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "category_id": kind, **place})
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    _write_again(folder / "annotations.json", json.dumps(dataset).encode())
    return folder / "annotations.json"


def _write_again(path: Path, content: bytes) -> None:
    """A seed always gives the same files, so any other is someone else's."""
    if path.exists() and not (path.is_file() and path.read_bytes() == content):
        raise foreign(path, "a generated file")
    write_bytes(path, content)


def _background(random: np.random.Generator, width: int, height: int) -> NDArray[Any]:
    """Return smooth clouds of colour, crossed by a few lines that are no shapes."""
    clouds = random.integers(40, 216, 3) + random.integers(-40, 40, (4, 4, 3))
    canvas = cv2.resize(clouds.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    for _ in range(random.integers(0, 5)):
        start, end = random.integers(0, [width, height], (2, 2)).tolist()
        colour = random.integers(0, 256, 3).tolist()
        cv2.line(canvas, start, end, colour, int(random.integers(1, 4)), cv2.LINE_AA)
    return canvas


def _contrasting(random: np.random.Generator, behind: NDArray[Any]) -> list[int]:
    while True:
        colour = random.integers(0, 256, 3)
        if np.abs(colour - behind).max() >= _LEAST_CONTRAST:
            return [int(value) for value in colour]
