"""Score segmentation against images whose pixels are class numbers, or the classes' colours."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Sequence

import numpy as np

from jedic.apps.evaluation.categories import BACKGROUND, Pairing, class_count, name_key
from jedic.apps.evaluation.class_lists import ClassList
from jedic.apps.evaluation.folders import IMAGE_FOLDERS, LABEL_FOLDERS, absolute, mirrors, role_of
from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.matching import ImageLabels
from jedic.apps.evaluation.scorecard import Marks, MeanIou
from jedic.apps.evaluation.scorer import Scorer
from jedic.apps.io.listing import suffix
from jedic.apps.results import Mask
from jedic.apps.tasks.application import Application
from jedic.arrays import Array
from jedic.errors import InputError, first_line

_UNLABELLED = 255
_UNLABELLED_COLOUR = (224, 224, 192)  # in Pascal VOC
_ENDING = re.compile(r"[._]mask$")  # of Roboflow's, and of those that `--draw` writes
_BRUSH = re.compile(r"task-[0-9]+-annotation-")  # Label Studio's, which do not name their image
_FORM = "Give a grey or paletted PNG of each image's size and name, with 255 for no label."


def label_map_files(files: Sequence[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Return the images whose name or folder marks them as label maps, and those that may be."""
    images = [x for x in files if suffix(x) == ".png" and not _BRUSH.match(x.name)]
    photos = {x.parent / _ENDING.sub("", x.stem) for x in images if _ENDING.search(x.stem)}
    stems = {x.parent / x.stem for x in files}
    sure, unsure = [], []
    for file in (x for x in images if x.parent / x.stem not in photos):
        role = role_of(file.parts[len(root.parts) : -1])
        is_paired = (
            file.stem.endswith("_mask") and file.parent / _ENDING.sub("", file.stem) in stems
        )
        if is_paired or role in map(str.lower, LABEL_FOLDERS):
            sure.append(file)
        elif not role:
            unsure.append(file)
    return sure, unsure


class LabelMapScorer(Scorer):
    def __init__(self, export: Export, app: Application, files: Sequence[Path]) -> None:
        super().__init__(export, app)
        self._maps = {file.resolve() for file in files}
        self._pairings: dict[Path, Pairing] = {}
        for file in files:
            # What `--draw` puts beside a map is no photo, but a tinted copy.
            add = self._index.add_apart if file.stem.endswith(".mask") else self._index.add_file
            for stem in {file.stem, _ENDING.sub("", file.stem)}:
                add(file, stem, file)

    def is_label(self, file: Path) -> bool:
        """Maps of other splits, and CVAT's maps of instances, are no input either."""
        if suffix(file) != ".png":
            return False
        homes = mirrors(absolute(file).parent, IMAGE_FOLDERS)
        if role_of(homes[0].parts) in map(str.lower, IMAGE_FOLDERS):
            homes = homes[:1]
        photos = self._index.originals(_ENDING.sub("", file.stem), homes[::-1])
        return file.resolve() in self._maps or any(not file.samefile(x) for x in photos)

    def _check(self, matched: dict[Path, ImageLabels]) -> None:
        # The first of each folder shows most faults, and reading all would double the work.
        for path in {entry.source.parent: entry.source for entry in matched.values()}.values():
            self._truth(path)

    def _mark(self, file: Path, result: Mask) -> Marks | None:
        if (entry := self._index.find(file)) is None:
            return None
        if (truth := self._truth(entry.source)).shape != result.classes.shape:
            raise InputError(f"the label map {entry.source} is not the size of {file.name}.", _FORM)
        return {"mIoU": MeanIou.of(truth[truth >= 0], result.classes[truth >= 0])}

    def _truth(self, path: Path) -> Array:
        """Return each pixel's class in the model, or -1 where it is not scored."""
        given = self._export.classes_for(path.parent)
        pixels = _read(path, given)
        values = np.flatnonzero(np.bincount(pixels.ravel())).tolist()
        categories = {value: self._category(value, given) for value in values}
        labelled = {value: x for value, x in categories.items() if x is not None}
        names = self._names(given) if given else None
        known = names or range(class_count(self._app))
        if known and (unknown := [x for x in labelled.values() if x not in known]):
            owner = given.path if given else "the model"
            raise InputError(
                f"{path} has class {unknown[-1]}, but {owner} has {len(known)} classes.", _FORM
            )
        classes = np.full(values[-1] + 1, -1)
        classes[list(labelled)] = list(labelled.values())
        if given and names:
            if given.path not in self._pairings:
                self._pairings[given.path] = Pairing(given.path, self._app, names)
            classes = self._pairings[given.path].classes_of(classes.tolist())
        return np.asarray(classes[pixels])

    def _names(self, given: ClassList) -> dict[int, str]:
        """Ultralytics names only the foreground of a set that has one class."""
        if list(given.names) == [0]:
            return {0: BACKGROUND, 1: given.names[0]}
        own, listed = ([*map(name_key, x)] for x in (self._app.names, given.names.values()))
        if BACKGROUND in own and set(listed) == set(own) - {BACKGROUND} and 0 in given.names:
            raise InputError(
                f"{given.path} has no background, so 0 could be that or {given.names[0]}.",
                "List a class for every pixel value, in order.",
            )
        return {**given.names}

    def _category(self, value: int, given: ClassList | None) -> int | None:
        mapping = given.settings.get("label_mapping") if given else None  # Ultralytics'
        if isinstance(mapping, dict) and str(value) in mapping:
            mapped = str(mapping[str(value)])
            return int(mapped) if mapped.isdecimal() and int(mapped) != _UNLABELLED else None
        if value != _UNLABELLED or (given and value in given.names):
            return value
        count = len(self._names(given)) if given else class_count(self._app)
        is_binary = count == 2 and not mapping and not (given and given.colours)
        return 1 if is_binary and self._is_black_and_white else None

    @cached_property
    def _is_black_and_white(self) -> bool:
        """White is the second of two classes, unless any map of the set numbers that one."""
        return not any((_read(path, None) == 1).any() for path in self._maps)


def _read(path: Path, given: ClassList | None) -> Array:
    import PIL.Image

    try:
        with PIL.Image.open(path, formats=["PNG"]) as image:
            is_coloured = given and given.colours and image.mode in ("P", "RGB", "RGBA")
            pixels = np.array(image.convert("RGB") if is_coloured else image).astype(np.intp)
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}.", _FORM) from None
    if given and is_coloured:
        return _by_colour(path, pixels, given)
    if pixels.ndim == 3 and (pixels[..., :3] != pixels[..., :1]).any():
        raise InputError(
            f"the label map {path} is in colour, and no labelmap.txt names the colours.",
            "From CVAT, export it as Segmentation mask.",
            _FORM,
        )
    return pixels[..., 0] if pixels.ndim == 3 else pixels


def _by_colour(path: Path, pixels: Array, given: ClassList) -> Array:
    codes, places = np.unique(pixels @ [1 << 16, 1 << 8, 1], return_inverse=True)
    values = []
    for colour in (tuple(code.to_bytes(3, "big")) for code in codes.tolist()):
        owners = [value for value, own in enumerate(given.colours) if own == colour]
        if len(owners) != 1 and (owners or colour != _UNLABELLED_COLOUR):
            raise InputError(
                f"{path} has the colour {colour} of {len(owners)} classes in {given.path}.",
                "Give each class a colour of its own, and export the labels again.",
            )
        values.append(owners[0] if owners else _UNLABELLED)
    return np.array(values)[places].reshape(pixels.shape[:2])
