"""Score against YOLO's labels: a text file for each image, and a line for each object."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Iterable, Sequence

import cv2
import numpy as np

from jedic.apps.evaluation.categories import BACKGROUND, UNUSED, Pairing, class_count, name_key
from jedic.apps.evaluation.class_lists import is_class_list
from jedic.apps.evaluation.folders import absolute, mirrors, role_of, split_of
from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.labelled_objects import LabelledObject, ObjectScorer
from jedic.apps.evaluation.matching import ImageLabels, is_copy
from jedic.apps.evaluation.scorecard import Marks
from jedic.apps.images import read_image
from jedic.apps.io.listing import suffix
from jedic.apps.results import Detections, Mask
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.class_names import YAML, read_lines
from jedic.arrays import Array
from jedic.errors import InputError

_FORM = "Export as YOLO: CLASS X Y WIDTH HEIGHT, or CLASS and a polygon, in fractions of the image."
_FARTHEST = 2  # a label may stick out of its image, but one in pixels goes far beyond this
_FULL_EXPORTS = ("notes.json", "obj.data")  # Label Studio and CVAT write a file for every image

_log = logging.getLogger(__name__)


def yolo_files(files: Sequence[Path]) -> list[Path]:
    """Return the text files of those folders in which any is a label, or which are named so."""
    by_folder = defaultdict(list)
    for file in files:
        if suffix(file) == ".txt" and not (is_class_list(file) or file.name.startswith("README")):
            by_folder[file.parent].append(file)
    return [
        file
        for folder, texts in by_folder.items()
        if role_of(folder.parts[-2:]) == "labels"
        or folder.match("obj_*_data")
        or any(map(_starts_as_label, texts))
        for file in texts
    ]


class YoloScorer(ObjectScorer):
    """An image without a file shows nothing, if it lies among images that have one."""

    def __init__(self, export: Export, app: Application, files: Sequence[Path]) -> None:
        super().__init__(export, app)
        # CVAT calls a task's images "train", whatever they are used for.
        lists = [file.name for file in export.root.glob("*.txt") if split_of(file.stem)]
        self._is_split = lists != ["train.txt"]
        self._is_full = any((export.root / name).is_file() for name in _FULL_EXPORTS)
        self._pairings: dict[Path, Pairing] = {}
        self._pairing = lru_cache(None)(self._pairing_for)
        self._unlabelled: set[Path] = set()
        self._sizes: tuple[int, ...] = ()  # of a keypoint: 2 or 3 numbers, if the set has any
        self._add(files)

    def check(self, files: Iterable[Path]) -> None:
        files = list(files)
        if suffix(self.path) in YAML:  # which may lie far from the labels
            folders = {
                file.parent for file in files if file.parent.resolve() not in self._index.homes
            }
            places = {absolute(x) for folder in folders for x in mirrors(folder, ["labels"])}
            self._add(yolo_files([file for place in places for file in place.glob("*.txt")]))
        super().check(files)
        self._unlabelled = self._without_objects(files)
        if count := len(self._unlabelled):
            _log.warning("%d images have no label file, so they count as empty.", count)

    def _add(self, files: Sequence[Path]) -> None:
        for file in files:
            self._index.add_file(file, file.stem, file, is_split=self._is_split)

    def _without_objects(self, files: Sequence[Path]) -> set[Path]:
        """Return the images without a file that are of the labelled set all the same."""
        index, homes = self._index, self._index.homes
        found = {file: index.find(file) for file in files}
        # Labels that came without images stand for the whole folder of those that they match.
        apart = (x for x, own in found.items() if own and not index.originals(own.stem, own.homes))
        folders = set() if self._is_full else {file.parent for file in apart}
        trees = {home for home in homes if role_of(home.parts[-2:]) == "images"}
        for folder in {file.parent for file in files}:
            if (real := folder.resolve()) in homes or trees.intersection(real.parents):
                folders.add(folder)

        def is_of_set(file: Path) -> bool:
            namesakes = (x for home in homes for x in index.originals(file.stem, [home], file.name))
            return file.parent in folders or any(is_copy(file, x) for x in namesakes)

        return {file for file, entry in found.items() if not entry and is_of_set(file)}

    def _check(self, matched: dict[Path, ImageLabels]) -> None:
        self._refuse_mixed_folders(matched)
        rows = {entry.source: self._read(entry.source) for entry in matched.values()}
        long = [row[1:] for each in rows.values() for row in each if len(row) > 5]
        lists = filter(None, map(self._export.classes_for, {file.parent for file in rows}))
        shape = next(filter(None, (each.settings.get("kpt_shape") for each in lists)), None)
        if stated := re.fullmatch(r"\W*([0-9]{1,6})\W+([23])\W*", str(shape)):
            self._points, self._sizes = int(stated[1]), (int(stated[2]),)
        elif len({len(row) for row in long}) == 1 and all(map(_has_visibilities, long)):
            self._points, self._sizes = (len(long[0]) - 4) // 3, (3,)
        self._has_masks, self._has_angles = bool(long) and not self._points, False
        self._require_masks()
        for file in rows:
            self._pairing(file.parent)

    def _refuse_mixed_folders(self, matched: dict[Path, ImageLabels]) -> None:
        """An image with no objects has no file, so a namesake's could pass for its own."""
        first: dict[Path, ImageLabels] = {}
        for image, entry in () if self._is_full else matched.items():
            if not self._index.originals(entry.stem, entry.homes):
                other = first.setdefault(image.parent, entry)
                if other.source.parent != entry.source.parent:
                    raise InputError(
                        f"the labels for {image.parent} could be those in {other.source.parent} "
                        f"or in {entry.source.parent}.",
                        "Give the right folder, or keep the images in folders named like those.",
                    )

    def _pairing_for(self, folder: Path) -> Pairing | None:
        if (given := self._export.classes_for(folder)) is None:
            first = name_key(self._app.name_of(0))  # YOLO's numbers leave no room for a background
            if self._app.kind == "segmentation" or first in (BACKGROUND, UNUSED):
                raise InputError(
                    f"nothing names the classes in {folder}, which has no class for a background.",
                    "Give the data.yaml that names them.",
                )
            self._refuse_other_order(folder)
            return None
        if given.path not in self._pairings:
            self._pairings[given.path] = self._pair(given.path, given.names)
        return self._pairings[given.path]

    def _refuse_other_order(self, folder: Path) -> None:
        """Labels with no list use the model's numbers, unless a list nearby says otherwise."""
        own = [name_key(name) for name in self._app.names]
        for other in self._export.lists_above():
            keys = {number: name_key(name) for number, name in other.names.items()}
            if any(key in own and own.index(key) != number for number, key in keys.items()):
                raise InputError(
                    f"{other.path} numbers the classes otherwise than the model, and may be the "
                    f"list for {folder}.",
                    "If it is, give it to --annotations. If not, put a classes.txt in that folder.",
                )

    def _mark(self, file: Path, result: Detections | Mask) -> Marks | None:
        entry = self._index.find(file)
        if entry is None and file not in self._unlabelled:
            return None
        image = read_image(file, lambda width, height: (1, 1))
        size = image.width, image.height
        if entry is None:
            pairing = next(iter(self._pairings.values()), None)
            return self._mark_objects([], pairing, size, result)
        points = self._points
        if not points and isinstance(result, Detections) and result.keypoints is not None:
            points = result.keypoints.shape[1]
        objects = [
            self._labelled_object(entry.source, row, points, size)
            for row in self._read(entry.source)
        ]
        if isinstance(result, Mask):  # small things lie on top of large ones
            objects.sort(key=_covered, reverse=True)
        return self._mark_objects(objects, self._pairing(entry.source.parent), size, result)

    def _read(self, path: Path) -> list[Array]:
        given, rows = self._export.classes_for(path.parent), []
        known = given.names if given else range(class_count(self._app))
        for number, line in read_lines(path, "YOLO labels"):
            try:
                row = np.array(line.split(), float)
            except ValueError:
                row = np.empty(0)
            is_sound = len(row) >= 5 and np.isfinite(row).all() and row[0] >= 0 and not row[0] % 1
            if not is_sound or np.abs(row[1:5]).max() > _FARTHEST:
                raise InputError(f"line {number} of {path} is not a label: {line[:60]!r}.", _FORM)
            if known and int(row[0]) not in known:
                raise InputError(
                    f"line {number} of {path} has class {row[0]:g}, but there are only "
                    f"{len(known)} classes.",
                    "Give the data.yaml that names these labels' classes.",
                )
            is_tracked = len(row) == 6 and line.split()[-1].isdecimal()  # as CVAT numbers tracks
            rows.append(row[:5] if is_tracked else row)
        return rows

    def _labelled_object(
        self, path: Path, row: Array, points: int, size: tuple[int, int]
    ) -> LabelledObject:
        category, numbers, keypoints, mask = int(row[0]), row[1:], [], None
        if len(numbers) - 4 in (0, *(points * each for each in self._sizes or (2, 3))):
            centre, sides = numbers[:4].reshape(2, 2) * size
            outline = centre + sides * [[-0.5], [0.5]]
            if len(numbers) > 4:
                given = numbers[4:].reshape(points, -1)
                seen = given[:, 2] if given.shape[1] == 3 else (given > 0).any(axis=1)
                keypoints = np.column_stack([given[:, :2] * size, seen]).ravel().tolist()
        elif len(numbers) % 2 or points:
            raise InputError(f"{path} does not hold labels for this model's task.", _FORM)
        else:
            outline = numbers.reshape(-1, 2) * size
            mask = [outline.ravel().tolist()]
            outline = outline.clip(0, size)
        return LabelledObject(
            category, (*outline.min(axis=0), *outline.max(axis=0)), 0, mask, keypoints
        )


def _starts_as_label(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(1000).replace(b"\0", b"")  # which UTF-16 is half made of
    return bool(re.search(rb"(?m)^\W*[0-9][-+.,e0-9]*([ \t]+[-+.,e0-9]+){4}", start))


def _has_visibilities(numbers: Array) -> bool:
    """After its box, each keypoint has x, y, and 0, 1 or 2."""
    return len(numbers) % 3 == 1 and bool(np.isin(numbers[6::3], (0, 1, 2)).all())


def _covered(label: LabelledObject) -> float:
    if not isinstance(label.mask, list):
        return float(np.ptp(np.reshape(label.box, (2, 2)), axis=0).prod())
    return cv2.contourArea(np.array(label.mask, np.float32).reshape(-1, 2))
