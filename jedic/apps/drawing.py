"""Draw results on their images, and save those as files or as a video."""

from __future__ import annotations

import colorsys
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jedic.apps.application import Application
from jedic.apps.images import Image, read_image
from jedic.apps.listing import IMAGES, VIDEOS, suffix
from jedic.apps.results import Detections, Mask, Picture, Ranking
from jedic.apps.sources import Frame, Source
from jedic.apps.writer import Writer
from jedic.errors import InputError
from jedic.files import utf8_path, write_bytes
from jedic.runtime.sessions import Array

_FAINTEST = 0.1  # AP wants hundreds of boxes below this score, which would hide the picture
_SLIDESHOW_FPS = 5.0
_CODECS = {".avi": "MJPG", ".mjpeg": "MJPG", ".webm": "VP80"}
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_WHITE, _YELLOW = (255, 255, 255), (0, 220, 255)


class Drawing(Writer):
    """`path` is one video for all frames, or a folder with a file for each image and video."""

    def __init__(
        self, path: Path, app: Application, source: Source, *, seeded: bool = False
    ) -> None:
        self._path, self._app, self._seeded = path, app, seeded
        self._is_video = suffix(path) in VIDEOS
        if not app.takes_images:
            raise InputError("there is nothing to draw for bare tensors.", "Leave --draw out.")
        is_picture = suffix(path) in IMAGES and not path.exists()
        if is_picture or (path.exists() and path.is_dir() == self._is_video):
            raise InputError(
                f"cannot draw into {path}: it is a {'folder' if self._is_video else 'file'}.",
                "Give a folder, or a video's name such as drawn.mp4.",
            )
        taken = source.files if self._is_video else {file.parent for file in source.files}
        if path.resolve() in {place.resolve() for place in taken}:
            raise InputError(f"drawing into {path} would overwrite the input.", "Choose another.")
        self._stems = Counter(file.stem.lower() for file in set(source.files))
        self._video: cv2.VideoWriter | None = None
        self._playing, self._size = "", (0, 0)  # the open video's source, and its frame size

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> tuple[Frame, Array] | None:
        assert image is not None
        is_reduced = image.pixels.shape[1] != image.width
        canvas = draw(
            (read_image(frame.content) if is_reduced else image).pixels, result, self._app
        )
        if self._seeded:
            _label(canvas, "seeded weights: not real results", (0, len(canvas)), _YELLOW)
        if self._is_video or frame.fps:
            return frame, canvas
        stem = self._stem(frame)
        kept = (
            frame.content.suffix if suffix(frame.content) in (".jpg", ".jpeg", ".png") else ".png"
        )
        _save(self._path / f"{stem}{kept}", canvas)
        if isinstance(result, Mask):
            _save(self._path / f"{stem}.mask.png", result.classes)
        return None

    def write(self, prepared: tuple[Frame, Array] | None) -> None:
        if prepared is None:
            return
        frame, canvas = prepared
        if self._video is None or not (self._is_video or frame.name == self._playing):
            self.close()
            path = self._path if self._is_video else self._path / f"{self._stem(frame)}.mp4"
            height, width = (max(side // 2, 1) * 2 for side in canvas.shape[:2])  # codecs want even
            self._playing, self._size = frame.name, (width, height)
            self._video = _open_video(path, frame.fps or _SLIDESHOW_FPS, self._size)
        fits = canvas.shape[1::-1] == self._size
        self._video.write(canvas if fits else cv2.resize(canvas, self._size))

    def close(self) -> None:
        if self._video is not None:
            self._video.release()

    def _stem(self, frame: Frame) -> str:
        stem = Path(frame.name).stem
        if not self._stems[stem.lower()]:  # a URL or a pipeline, which no file is named after
            stem = re.sub(r"[^\w-]+", "_", stem)[:100]
        return f"{stem}-{frame.id}" if self._stems[stem.lower()] > 1 else stem


def draw(pixels: Array, result: Any, app: Application) -> Array:
    """Return a copy of a BGR image with a result on it."""
    canvas: Array = (result.pixels if isinstance(result, Picture) else pixels).copy()
    if isinstance(result, Detections):
        shown = result[result.scores >= _FAINTEST][::-1]  # the best ends on top
        for box, score, index in zip(
            shown.boxes.round().astype(int).tolist(), shown.scores, shown.classes.tolist()
        ):
            thickness = max(round(3 * _text_scale(canvas)), 1)
            cv2.rectangle(canvas, box[:2], box[2:], _colour(index), thickness)
            _label(canvas, _caption(app, index, score), box[:2], _colour(index))
    elif isinstance(result, Ranking):
        bottom = 0
        for index, score in zip(result.classes.tolist(), result.scores):
            bottom += _label(canvas, _caption(app, index, score), (0, bottom), _WHITE, below=True)
    elif isinstance(result, Mask):
        palette = np.array([_colour(n) for n in range(int(result.classes.max()) + 1)], np.uint8)
        tinted = cv2.addWeighted(canvas, 0.5, palette[result.classes], 0.5, 0)
        np.copyto(canvas, tinted, where=result.classes[..., None] > 0)  # 0 is the background
    return canvas


def _caption(app: Application, index: int, score: float) -> str:
    name = app.name_of(index)
    return f"{name[:40] if name.isascii() else index} {score:.2f}"  # OpenCV 4's fonts are ASCII


def _label(
    canvas: Array, text: str, corner: Any, colour: tuple[int, ...], *, below: bool = False
) -> int:
    """Write on a tag above or below `corner`, moved into the picture. Return the tag's height."""
    scale = _text_scale(canvas)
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


def _text_scale(canvas: Array) -> float:
    return max(float(min(canvas.shape[:2])) / 1000, 0.45)


@lru_cache(maxsize=None)
def _colour(index: int) -> tuple[int, ...]:
    """Step round the hues by the golden ratio, which keeps any few classes far apart."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb((0.3 + index * 0.618) % 1, 0.65, 1))


def _save(path: Path, pixels: Array) -> None:
    write_bytes(path, cv2.imencode(suffix(path), pixels)[1].tobytes())


def _open_video(path: Path, fps: float, size: tuple[int, int]) -> cv2.VideoWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = int.from_bytes(_CODECS.get(suffix(path), "mp4v").encode(), "little")
    with utf8_path(path) as name:
        video = cv2.VideoWriter(name, codec, fps, size)
    if not video.isOpened():
        raise InputError(
            f"cannot write the video {path}.",
            "Choose a folder that you can write to, and .mp4 or .avi.",
        )
    return video
