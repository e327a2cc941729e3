"""Score boxes, masks, keypoints and segmentation against COCO's annotations."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, List, Optional, Sequence, Tuple, Union

import msgspec

from jedic.apps.evaluation.categories import Pairing
from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.labelled_objects import LabelledObject, ObjectScorer
from jedic.apps.evaluation.matching import ImageLabels
from jedic.apps.evaluation.scorecard import Marks
from jedic.apps.images import upright_size
from jedic.apps.io.frame import Frame
from jedic.apps.io.listing import suffix
from jedic.apps.results import Detections, Mask, rle
from jedic.apps.tasks.application import Application
from jedic.errors import InputError, listed
from jedic.text import read_text

ImageId = Union[int, str]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "stuff_")
_SAME_SIZE = "Run the images that were labelled, at that size and the same way up."


class _Runs(msgspec.Struct):
    size: Tuple[int, int]
    counts: Union[str, List[int]]


class _Annotation(msgspec.Struct):
    image_id: ImageId
    category_id: int
    bbox: Tuple[float, float, float, float]
    area: Optional[float] = None
    iscrowd: Union[int, bool] = 0
    segmentation: msgspec.Raw = msgspec.Raw()  # decoded when it is needed, as it is most of a file
    keypoints: Optional[List[float]] = None
    angle: Optional[float] = None
    attributes: Any = None  # CVAT's

    @property
    def has_mask(self) -> bool:
        return bool(re.search(rb"[0-9]", bytes(self.segmentation)))

    @property
    def is_crowd(self) -> bool:
        """CVAT, which says of every object whether it is occluded, calls each RLE mask a crowd."""
        is_cvat = isinstance(self.attributes, dict) and "occluded" in self.attributes
        return bool(self.iscrowd) and not (is_cvat and b"counts" in bytes(self.segmentation))

    @property
    def turn(self) -> float | None:
        """The box's angle in radians. That of a mask, such as an ellipse's, is in it already."""
        if (
            not (isinstance(self.attributes, dict) and "rotation" in self.attributes)
            or self.has_mask
        ):
            return self.angle
        try:
            return math.radians(msgspec.convert(self.attributes["rotation"], float, strict=False))
        except msgspec.ValidationError:
            raise InputError(
                f"a box of image {self.image_id} has the rotation {self.attributes['rotation']!r}.",
                "Give it in degrees, clockwise.",
            ) from None


class _Image(msgspec.Struct):
    id: ImageId
    file_name: Optional[str] = None
    width: Optional[float] = None
    height: Optional[float] = None


class _Category(msgspec.Struct):
    id: int
    name: Optional[str] = None


class _Dataset(msgspec.Struct):
    images: List[_Image]
    annotations: List[_Annotation]
    categories: List[_Category]


def coco_files(files: Sequence[Path]) -> list[Path]:
    """Return those of an export's files that hold COCO's annotations of objects."""
    named = (x for x in files if suffix(x) == ".json" and not x.name.startswith(_OTHER_TASKS))
    texts = ((file, read_text(file, "JSON")) for file in named)
    return [file for file, text in texts if re.search(r'"images"\s*:\s*\[', text)]


class CocoScorer(ObjectScorer):
    """It scores the images that were both annotated and run. Each split may have its own file."""

    def __init__(self, export: Export, app: Application, files: Sequence[Path]) -> None:
        super().__init__(export, app)
        self._datasets = {file: _read(file) for file in files}
        self._annotations: dict[tuple[Path, ImageId], list[_Annotation]] = defaultdict(list)
        for file, dataset in self._datasets.items():
            for image in dataset.images:
                self._index.add_listed(file, image.file_name or str(image.id), (file, image))
            for each in dataset.annotations:
                self._annotations[file, each.image_id].append(each)
        self._pairing = lru_cache(None)(self._pairing_for)
        self._scan(files)
        self._matched: set[ImageLabels] = set()
        ids = (image.id for dataset in self._datasets.values() for image in dataset.images)
        self._spare_ids = max((id_ for id_ in ids if isinstance(id_, int)), default=-1) + 1

    @property
    def categories(self) -> dict[int, int]:
        """Each class's id in a file of results, which can follow only one numbering."""
        first, *others = (self._pairing(file).ids for file in self._used)
        images = {entry.value[1].id for entry in self._matched}
        if len(images) < len(self._matched) or any(ids != first for ids in others):
            raise InputError(
                f"one file of results cannot follow the ids of {listed(self._used, 3)}.",
                "Run one split at a time, or leave -r out.",
            )
        return first

    def image_id(self, frame: Frame) -> ImageId:
        """Return the annotations' id for a frame, or else one that they do not use."""
        entry = self._index.find(frame.content) if isinstance(frame.content, Path) else None
        return entry.value[1].id if entry else self._spare_ids + frame.id

    def _scan(self, files: Sequence[Path]) -> None:
        self._used = files
        given = [each for file in files for each in self._datasets[file].annotations]
        self._has_masks = any(each.has_mask for each in given)
        self._has_angles = bool({each.turn for each in given} - {None})  # each is checked
        self._points = max((len(each.keypoints or ()) for each in given), default=0) // 3

    def _pairing_for(self, file: Path) -> Pairing:
        dataset = self._datasets[file]
        given = {each.id: each.name or "" for each in dataset.categories}
        used = {each.category_id for each in dataset.annotations}
        if unlisted := used - given.keys():
            raise InputError(
                f"{file} has objects of category {min(unlisted)}, which it does not list.",
                "Add that to its categories, or export the labels again.",
            )
        return self._pair(file, given, given.keys() - used)

    def _check(self, matched: dict[Path, ImageLabels]) -> None:
        self._matched = set(matched.values())
        self._scan(sorted({entry.source for entry in self._matched}))
        self._require_masks()
        for file in self._used:
            self._pairing(file)
        for file, entry in matched.items():
            stated = entry.value[1].width, entry.value[1].height
            if all(stated) and (size := upright_size(file)) and size != stated:
                raise InputError(
                    f"{file} is {size[0]}x{size[1]}, but {entry.source} labels an image of "
                    f"{stated[0]:g}x{stated[1]:g}.",
                    _SAME_SIZE,
                )

    def _mark(self, file: Path, result: Detections | Mask) -> Marks | None:
        if (entry := self._index.find(file)) is None:
            return None
        source, image = entry.value
        given, pairing = self._annotations.get((source, image.id), []), self._pairing(source)
        if isinstance(result, Mask):
            shape, needs_masks = result.classes.shape, True
        else:
            shape = () if (masks := result.boxed_masks) is None else masks.shape
            needs_masks = bool(shape) or result.angles is not None
            if result.keypoints is not None:
                _refuse_loose_keypoints(source, given)
        objects = [
            _labelled_object(source, x, shape, with_mask=needs_masks and x.has_mask) for x in given
        ]
        size = image.width or math.inf, image.height or math.inf
        return self._mark_objects(objects, pairing, size, result)


def _refuse_loose_keypoints(path: Path, given: Sequence[_Annotation]) -> None:
    """Label Studio pours all of an image's keypoints into one further object, with no area."""
    kinds = {(bool(each.keypoints), each.area is not None) for each in given}
    if kinds == {(True, False), (False, True)}:
        raise InputError(
            f"{path} does not say which box its keypoints belong to.", "Export the labels as YOLO."
        )


def _labelled_object(
    path: Path, given: _Annotation, shape: tuple[int, ...], *, with_mask: bool
) -> LabelledObject:
    which = f"a mask of image {given.image_id} in {path}"
    kind: Any = Union[List[List[float]], _Runs]
    try:
        mask = (
            msgspec.json.decode(given.segmentation, type=kind, strict=False) if with_mask else None
        )
    except msgspec.DecodeError as error:
        raise InputError(f"{which} is damaged: {error}.", "Give polygons or RLE.") from None
    if isinstance(mask, _Runs):
        if shape and mask.size != shape:
            raise InputError(
                f"{which} is {mask.size[1]}x{mask.size[0]}, but the image {shape[1]}x{shape[0]}.",
                _SAME_SIZE,
            )
        mask = rle.from_counts(mask.counts, mask.size)
    x, y, w, h = given.bbox
    box, area = (x, y, x + w, y + h), w * h if given.area is None else given.area
    points = given.keypoints or ()
    return LabelledObject(
        given.category_id, box, given.turn or 0, mask, points, given.is_crowd, area
    )


def _read(path: Path) -> _Dataset:
    text = read_text(path, "COCO annotations", warn_of_guess=True)
    try:
        dataset = _decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        line = _tidied(text).encode()[: int(place[1])].count(b"\n") + 1 if place else 0
        is_list = text.lstrip().startswith("[")
        raise InputError(
            f"{path} does not hold COCO annotations: {error}{f', on line {line}' if line else ''}.",
            "It is a list, like a file of results or Label Studio's own JSON." if is_list else "",
            "Export the labels as COCO: a JSON file of images, annotations and categories.",
        ) from None
    for box in dataset.annotations:
        box.image_id = _number_if_it_is(box.image_id)
    for image in dataset.images:
        image.id = _number_if_it_is(image.id)
    counts = Counter(image.id for image in dataset.images)
    if repeated := [image_id for image_id, count in counts.items() if count > 1]:
        raise InputError(f"{path} has two images with the id {repeated[0]}.", "Give each its own.")
    return dataset


def _decode(text: str) -> _Dataset:
    try:
        return msgspec.json.decode(text, type=_Dataset, strict=False)
    except msgspec.DecodeError:
        return msgspec.json.decode(_tidied(text), type=_Dataset, strict=False)


def _tidied(text: str) -> str:
    """Undo what editing by hand leaves in JSON: comments, last commas, and capitals in keys."""
    text = re.sub(rf"({_STRING})|(?:#|//).*", r"\1", text)
    text = re.sub(rf"({_STRING})|,(?=\s*[]}}])", r"\1", text)
    return re.sub(rf"{_STRING}(\s*:)?", lambda word: word[0].lower() if word[1] else word[0], text)


def _number_if_it_is(image_id: ImageId) -> ImageId:
    is_number = isinstance(image_id, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", image_id)
    return int(image_id) if is_number else image_id
