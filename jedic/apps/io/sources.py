"""The frames of a run, from files of any kind, cameras and streams."""

from __future__ import annotations

import itertools
import logging
import os
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Callable, Generator, Iterable, Iterator, Sequence

from jedic.apps.io.addresses import is_live, public_names, refuse_mistyped_url
from jedic.apps.io.camera import Camera
from jedic.apps.io.damage import Damage
from jedic.apps.io.frame import USUAL_FPS, Frame
from jedic.apps.io.listing import TENSORS, list_files, suffix
from jedic.apps.io.merging import Lane, Merger
from jedic.apps.io.tensors import read_tensors
from jedic.apps.io.video import VideoFile, is_video
from jedic.bundle.manifest import TensorSpec
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.limits import whole_number

_MOST = 10**18 - 1

_log = logging.getLogger(__name__)


class Source:
    """Files, folders, globs, list files and videos, one after another; cameras and streams at once.

    It ends after `limit` frames, and with `repeat` its files start over until then. With
    `drop_oldest`, a camera or stream that is faster than the pipeline loses frames instead of
    falling behind. One that drops or stalls is reopened, at most `retries` times in a row.
    """

    def __init__(
        self,
        inputs: StrPath | Iterable[StrPath],
        *,
        limit: int | None = None,
        repeat: bool = False,
        drop_oldest: bool = False,
        retries: int | None = None,
    ) -> None:
        self.given = [inputs] if isinstance(inputs, (str, os.PathLike)) else list(inputs)
        live = {i: x for i, x in enumerate(self.given) if isinstance(x, str) and is_live(x)}
        self._places = [
            (index, file)
            for index, given in enumerate(self.given)
            if index not in live
            for file in _files_of(given)
        ]
        self.files = [file for _, file in self._places]
        self._videos = set(filter(is_video, self.files))
        self.images = [x for x in self.files if x not in self._videos and suffix(x) not in TENSORS]
        tensors = sum(suffix(file) in TENSORS for file in self.files)
        if not (self.files or live):
            raise InputError("there is no input.", "Give images, a folder, a video or a camera.")
        if 0 < tensors < len(self.files) + len(live):
            raise InputError("the input mixes NumPy files with images.", "Run each kind by itself.")
        if not live and (drop_oldest or retries is not None):
            flag = "--drop-oldest" if drop_oldest else "--retries"
            raise InputError(f"{flag} is for cameras and streams; files can wait.", "Leave it out.")
        self.holds_tensors = bool(tensors)
        self._limit = None if limit is None else whole_number("limit", limit, 1, _MOST)
        self._retries = None if retries is None else whole_number("retries", retries, 0, _MOST)
        self._repeat, self._drop_oldest = repeat, drop_oldest
        self._ids = _image_ids(self.images)
        self.cameras = [
            Camera(index, live[index], _printable(name), self._retries)
            for index, name in public_names(live).items()
        ]
        self._unreadable: set[Path] = set()  # videos that were skipped
        self._damage = Damage()
        self.is_unwanted: Callable[[], bool] = lambda: False  # ends the wait for a silent camera

    def leave_out(self, is_unwanted: Callable[[Path], bool]) -> None:
        """Drop images that are no input, such as the label maps among a folder's photos."""
        unwanted = set(filter(is_unwanted, self.images))
        self._places = [place for place in self._places if place[1] not in unwanted]
        self.files = [file for _, file in self._places]
        self.images = [image for image in self.images if image not in unwanted]

    @property
    def total(self) -> int | None:
        """How many frames there will be, where that is known."""
        if self._repeat or self.cameras or len(self.images) < len(self.files):
            return self._limit
        return min(len(self.images), self._limit or len(self.images))

    @property
    def dropped(self) -> int:
        return sum(camera.dropped for camera in self.cameras)

    @property
    def skipped(self) -> int:
        """The videos, and frames of videos, that could not be decoded."""
        of_cameras = sum(camera.damage.skipped for camera in self.cameras)
        return len(self._unreadable) + self._damage.skipped + of_cameras

    @property
    def concealed(self) -> int:
        return self._damage.concealed + sum(camera.damage.concealed for camera in self.cameras)

    def frames(self, inputs: Sequence[TensorSpec], batch: int) -> Generator[Frame, None, None]:
        ids = itertools.count(max(self._ids.values(), default=-1) + 1)
        frames = self._file_frames(inputs, batch, ids)
        with closing(self._with_cameras(frames, ids) if self.cameras else frames) as frames:
            yield from itertools.islice(frames, self._limit)

    def _with_cameras(
        self, files: Iterator[Frame], ids: Iterator[int]
    ) -> Generator[Frame, None, None]:
        def read_files(lane: Lane[Frame]) -> None:
            all(map(lane.put, files))

        # Until one camera has been seen to work, a failure is more likely a wrong address.
        doubted = set(self.cameras) if self._retries is None else None
        merger: Merger[Frame] = Merger()
        for camera in self.cameras:
            merger.add(partial(camera.watch, doubted=doubted), drop_oldest=self._drop_oldest)
        merger.add(read_files)
        with closing(merger.items(self.is_unwanted)) as frames:
            for frame in frames:
                yield frame if frame.time is None else frame._replace(id=next(ids))

    def _file_frames(
        self, inputs: Sequence[TensorSpec], batch: int, ids: Iterator[int]
    ) -> Generator[Frame, None, None]:
        for index, file in itertools.cycle(self._places) if self._repeat else self._places:
            name = _printable(str(file))
            if file in self._videos:
                yield from self._unless_unreadable(file, index, ids)
            elif self.holds_tensors:
                for number, arrays in enumerate(read_tensors(file, inputs, batch)):
                    yield Frame(next(ids), name, arrays, number, source=index)
            else:
                yield Frame(self._ids[file], name, file, source=index)

    def _unless_unreadable(self, video: Path, index: int, ids: Iterator[int]) -> Iterator[Frame]:
        """Skip a bad video as a bad image is skipped, unless that leaves nothing to run."""
        try:
            yield from () if video in self._unreadable else self._video_frames(video, index, ids)
        except InputError as error:
            self._unreadable.add(video)
            if self._unreadable.issuperset(self.files) and (self._repeat or not self.cameras):
                raise
            _log.warning("%s It is skipped.", error.message)

    def _video_frames(self, file: Path, index: int, ids: Iterator[int]) -> Iterator[Frame]:
        name, timestamp, has_run = _printable(str(file)), 0.0, False
        with closing(VideoFile(file)) as video, closing(video.frames()) as frames:
            for number, decoded in enumerate(frames):
                timestamp += (decoded.interval or 1 / (video.fps or USUAL_FPS)) if number else 0
                if self._damage.admits(decoded, name, number):
                    has_run, origin = True, (number, video.fps, index)
                    yield Frame(next(ids), name, decoded.image, *origin, timestamp=timestamp)
        if not has_run:
            raise InputError(f"{file} gave no frames.", "Check that another program can play it.")
        self._damage.add_ending(video, name)


def _files_of(given: StrPath) -> list[Path]:
    try:
        return list_files([given])
    except InputError:
        refuse_mistyped_url(str(given))
        raise


def _image_ids(files: Sequence[Path]) -> dict[Path, int]:
    """Give a file the number that ends its name, as COCO does. The rest count on from the last."""
    owners: dict[int, Path] = {}
    for file in files:
        if number := re.search(r"(?<![0-9])0*([0-9]{1,15})$", file.stem):
            owners.setdefault(int(number[1]), file)
    ids = {file: number for number, file in owners.items()}
    rest = dict.fromkeys(file for file in files if file not in ids)
    return {**ids, **dict(zip(rest, itertools.count(max(owners, default=-1) + 1)))}


def _printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which JSON cannot hold."""
    return name.encode(errors="backslashreplace").decode()
