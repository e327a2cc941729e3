"""Draw results on their images, and save those as files or as a video."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable

import cv2

from jedic.apps.images import full_size
from jedic.apps.io.frame import USUAL_FPS, Frame
from jedic.apps.io.listing import IMAGES, VIDEOS, suffix
from jedic.apps.io.sources import Source
from jedic.apps.io.writer import Writer
from jedic.apps.pixels import Image
from jedic.apps.results import Result
from jedic.apps.results.painting import YELLOW, label
from jedic.apps.tasks.application import Application
from jedic.arrays import Array
from jedic.errors import InputError
from jedic.files import StrPath, replacing
from jedic.overwriting import bears, claim_name, refuse_foreign, refuse_overwriting

if TYPE_CHECKING:
    from jedic.apps.io.recording import Recording

_SLIDESHOW_FPS = 5.0
_NAME_BYTES = 240  # of the 255 that a file's name may have, leaving room for a number
# In a file's metadata. A drawing can be made again, and so may be replaced; a recording cannot.
_DRAWN, _RECORDED = "Drawn by jedic", "Recorded by jedic"
_SOFTWARE_TAG = 0x0131
_QUALITY: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "PNG": {"compress_level": 1}}

_log = logging.getLogger(__name__)


@dataclass
class _Video:
    """A video being written. The inputs that it shows follow one another."""

    recording: Recording
    playing: Frame | None = None  # the latest, without its pixels
    offset: float = 0.0  # from the input's time to the video's
    end: float = 0.0

    def write(self, frame: Frame, canvas: Array) -> None:
        if not self.goes_on_with(frame):
            self.offset = self.end - (frame.timestamp or 0)
        start = self.offset + (frame.timestamp or 0)
        seconds = 1 / (_rate(frame) or USUAL_FPS)
        self.recording.write(canvas, start, seconds)
        self.playing, self.end = frame._replace(content=None), start + seconds

    def goes_on_with(self, frame: Frame) -> bool:
        before = self.playing
        return (
            before is not None
            and before.name == frame.name
            and (frame.number or 0) > (before.number or 0)
        )


class Drawing(Writer):
    """`path` is one video for all frames, or a folder with a file for each image and video.

    Sources that run at once never share a video: each name then ends in the source's number.
    With `append`, no earlier video is replaced.
    """

    def __init__(
        self,
        path: Path,
        app: Application,
        source: Source,
        *,
        seeded: bool = False,
        append: bool = False,
        read: Iterable[StrPath] = (),
    ) -> None:
        self._path, self._app, self._seeded, self._appends = path, app, seeded, append
        self._is_video = suffix(path) in VIDEOS
        if not app.takes_images:
            raise InputError("there is nothing to draw for bare tensors.", "Leave --draw out.")
        is_image = suffix(path) in IMAGES and not path.exists()
        if is_image or (path.exists() and path.is_dir() == self._is_video):
            raise InputError(
                f"cannot draw into {path}: it is a {'folder' if self._is_video else 'file'}.",
                "Give a folder, or a video's name such as drawn.mp4.",
            )
        taken = source.files if self._is_video else {file.parent for file in source.files}
        if path.resolve() in {place.resolve() for place in taken}:
            raise InputError(f"drawing into {path} would overwrite the input.", "Choose another.")
        self._read = {p.stat().st_ino: p for p in map(Path, read) if p.is_file()}
        self._stems = Counter(file.stem.lower() for file in set(source.files))
        self._runs_at_once = len(source.cameras) + bool(source.files) > 1
        self._videos: dict[int | None, _Video] = {}  # by camera, or None for the files
        if self._is_video:
            from jedic.apps.io.recording import require_format

            require_format(path)
            if source.files and not self._keeps(path):
                self._refuse_losing(path)
        for image in source.images if path.is_dir() else ():  # now, and not hours into the run
            self._refuse_losing(self._file(Frame(0, str(image), image), _image_suffix(image)))

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> tuple[Frame, Array] | None:
        assert image is not None
        pixels = full_size(image, frame.content).pixels
        is_known = isinstance(result, Result)
        canvas = result.draw(pixels, self._app.names) if is_known else pixels.copy()
        if self._seeded:
            label(canvas, "seeded weights: not real results", (0, len(canvas)), YELLOW)
        if self._is_video or frame.timestamp is not None:
            return frame, canvas
        self._save(frame, _image_suffix(frame.content), canvas)
        for ending, attached in result.attachments().items() if is_known else ():
            self._save(frame, ending, attached)
        return None

    def write(self, prepared: tuple[Frame, Array] | None) -> None:
        if prepared is None:
            return
        frame, canvas = prepared
        camera = None if frame.time is None else frame.source
        video = self._videos.get(camera)
        if video and not self._is_video and not video.goes_on_with(frame):
            self._videos.pop(camera).recording.close()
        if camera not in self._videos:
            self._videos[camera] = _Video(self._start_video(frame, canvas))
        self._videos[camera].write(frame, canvas)

    def close(self) -> None:
        with ExitStack() as closing:
            while self._videos:
                closing.callback(self._videos.popitem()[1].recording.close)

    def _start_video(self, frame: Frame, first: Array) -> Recording:
        from jedic.apps.io.recording import Recording  # slow to import, and seldom needed

        is_live = frame.time is not None
        number = f"-{frame.source}" if self._runs_at_once and is_live else ""
        path = self._file(frame, f"{number}.mp4")
        if self._is_video:
            path = self._path.with_name(f"{self._path.stem}{number}{self._path.suffix}")
        if is_live or self._keeps(path):
            wanted, path = path, claim_name(path)
            if path != wanted:
                _log.info("%s is kept, and this run's video is %s.", wanted, path)
        self._refuse_losing(path)
        return Recording(
            path, first, _rate(frame), _RECORDED if is_live else _DRAWN, is_live=is_live
        )

    def _keeps(self, video: Path) -> bool:
        return self._appends or bears(video, _RECORDED.encode())

    def _save(self, frame: Frame, ending: str, pixels: Array) -> None:
        import PIL.Image

        self._refuse_losing(path := self._file(frame, ending))
        if pixels.ndim == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        exif = PIL.Image.Exif()
        exif[_SOFTWARE_TAG] = _DRAWN
        kind = PIL.Image.registered_extensions()[suffix(path)]
        with replacing(path) as file:
            PIL.Image.fromarray(pixels).save(file, kind, exif=exif, **_QUALITY.get(kind, {}))

    def _file(self, frame: Frame, ending: str) -> Path:
        stem = Path(frame.name).stem
        if not self._stems[stem.lower()]:  # a URL or a pipeline, which no file is named after
            stem = re.sub(r"[^\w-]+", "_", stem)[:100]
        if self._stems[stem.lower()] > 1 or len(os.fsencode(stem + ending)) > _NAME_BYTES:
            ending = f"-{frame.id}{ending}"
            stem = os.fsdecode(os.fsencode(stem)[: _NAME_BYTES - len(ending)])
        return self._path / f"{stem}{ending}"

    def _refuse_losing(self, path: Path) -> None:
        if path.exists():  # it may be a link to an input
            refuse_overwriting(path, [self._read.get(path.stat().st_ino)])
            refuse_foreign(path, _DRAWN.encode(), "a drawing")


def _image_suffix(image: Path) -> str:
    return image.suffix if suffix(image) in (".jpg", ".jpeg", ".png") else ".png"


def _rate(frame: Frame) -> float | None:
    return _SLIDESHOW_FPS if frame.timestamp is None else frame.fps
