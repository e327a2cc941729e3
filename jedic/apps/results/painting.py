"""Colours and lettering, so that all results are drawn alike."""

from __future__ import annotations

import colorsys
from functools import lru_cache
from typing import Any, Sequence

import cv2

from jedic.apps.results.result import name_of
from jedic.arrays import Array

WHITE, YELLOW = (255, 255, 255), (0, 220, 255)
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def caption(index: int, score: float, names: Sequence[str]) -> str:
    name = name_of(index, names)
    return f"{name[:40] if name.isascii() else index} {score:.2f}"  # OpenCV 4's fonts are ASCII


def label(
    canvas: Array, text: str, corner: Any, colour: tuple[int, ...], *, below: bool = False
) -> int:
    """Write on a tag above or below `corner`, moved into the image. Return the tag's height."""
    scale = text_scale(canvas)
    weight = max(round(1.5 * scale), 1)
    (width, ascent), descent = cv2.getTextSize(text, _FONT, scale, weight)
    height = ascent + descent + 2
    left = max(min(corner[0], canvas.shape[1] - width - 4), 0)
    top = max(corner[1] - (0 if below else height), 0)
    cv2.rectangle(canvas, (left, top), (left + width + 4, top + height), colour, cv2.FILLED)
    cv2.putText(
        canvas, text, (left + 2, top + ascent + 2), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA
    )
    return height


def text_scale(canvas: Array) -> float:
    return max(float(min(canvas.shape[:2])) / 1000, 0.45)


@lru_cache(maxsize=None)
def colour_of(index: int) -> tuple[int, ...]:
    """Step round the hues by the golden ratio, which keeps any few classes far apart."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.3 + index * 0.618) % 1, 0.65, 1))
