"""Which images each instance runs, and the files that their results go to."""

from __future__ import annotations

import marshal
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Generator, Sequence

from jedic.apps import Image, Source, Writer
from jedic.apps.io.frame import Frame
from jedic.apps.io.saving import open_results
from jedic.apps.tasks.registry import open_application
from jedic.bundle.manifest import TensorSpec
from jedic.bundle.reader import Bundle
from jedic.jedi.config import Settings


class ImageRange(Source):
    """An instance's part of its image list, which wraps around. Ids are those of the whole list."""

    def __init__(self, settings: Settings) -> None:
        listing = settings.existing("image_path")
        with settings.group.locating("image_path"):
            super().__init__(listing, repeat=settings.images is not None)
        length = len(self.images)
        self._first = settings.first_image % length if length else settings.first_image
        self._count = settings.images or None
        if settings.images is None and length:
            self._count = length - self._first

    @property
    def total(self) -> int | None:
        return self._count

    @property
    def covered(self) -> set[Path]:
        turned = self.files[self._first :] + self.files[: self._first]
        return set(turned[: self._count])

    def frames(self, inputs: Sequence[TensorSpec], batch: int) -> Generator[Frame, None, None]:
        with closing(super().frames(inputs, batch)) as frames:
            yield from islice(frames, self._first, self._count and self._first + self._count)


class _Part(Writer):
    """One instance's results. A repeat of an image is left out: it would spoil a score."""

    def __init__(self, file: Writer) -> None:
        self._file = file
        self._seen: set[tuple[str, int | None]] = set()

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> Any:
        key = frame.name, frame.number
        return key, None if key in self._seen else self._file.prepare(frame, image, result)

    def write(self, prepared: Any) -> None:
        key, records = prepared
        if key not in self._seen:
            self._seen.add(key)
            self._keep(records)

    def write_empty(self) -> None:
        self._keep(b"")

    def _keep(self, records: bytes) -> None:
        self._file.write(records)


class _LaterPart(_Part):
    """Waits on disk until the parts before it are written, so that the file has one order."""

    def __init__(self, file: Writer) -> None:
        super().__init__(file)
        self._spool = TemporaryFile()  # noqa: SIM115

    def _keep(self, records: bytes) -> None:
        marshal.dump(records, self._spool)

    def hand_over(self) -> None:
        with self._spool as spool:
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                self._file.write(marshal.load(spool))


def open_parts(
    path: Path,
    instances: Sequence[Settings],
    bundles: Sequence[Bundle],
    sources: Sequence[ImageRange],
    opened: ExitStack,
) -> tuple[list[Writer], list[Path]]:
    """Return each instance's writer, and the files. Closing `opened` finishes them.

    Instances that divide one network's images among them share a file. Any other gets its own.
    """
    teams: list[list[int]] = []
    for index, (settings, source) in enumerate(zip(instances, sources)):
        for team in teams:
            if _network(instances[team[0]]) == _network(settings) and not any(
                source.covered & sources[other].covered for other in team
            ):
                team.append(index)
                break
        else:
            teams.append([index])

    parts: dict[int, Writer] = {}
    paths = [path, *(path.with_name(f"{path.stem}.{team[0]}{path.suffix}") for team in teams[1:])]
    for (first, *later), place in zip(teams, paths):
        manifest = bundles[first].manifest
        app = open_application(manifest)
        file = open_results(place, app, seeded=manifest.seeded)
        opened.callback(file.close)
        parts[first] = _Part(file)
        for index in reversed(later):  # the stack unwinds in reverse
            parts[index] = part = _LaterPart(file)
            opened.callback(part.hand_over)
    return [parts[index] for index in range(len(instances))], paths


def _network(settings: Settings) -> tuple[object, ...]:
    keys = ["image_path", *(["onnx_file_path"] if settings.is_onnx else ["cfg_path", "bin_path"])]
    return settings.app, *(settings.paths.get(key) for key in keys)
