"""Find each image's labels among those of an export."""

from __future__ import annotations

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Collection, Iterable, NamedTuple
from urllib.parse import unquote

from jedic.apps.evaluation.folders import (
    IMAGE_FOLDERS,
    absolute,
    mirrors,
    role_of,
    split_of,
    subsets,
)
from jedic.apps.io.listing import IMAGES, suffix
from jedic.errors import InputError

_UPLOADED = re.compile(r"(?:[0-9a-f]{8}(?:-|__))+(.+)")  # Label Studio puts a hash before a name


@dataclass(frozen=True, eq=False)
class ImageLabels:
    """The labels of one image."""

    source: Path  # the file that holds them
    value: Any
    name: str  # the image's, with its suffix if the labels give that
    stem: str
    subsets: tuple[str, ...]
    homes: tuple[Path, ...]  # the folders where the export would keep the image


class _Fit(NamedTuple):
    """How surely an entry is an image's, the weightiest evidence first."""

    is_original: bool = False
    is_copy: bool = False
    shared_folders: int = 0
    has_name: bool = False
    has_stem: bool = False


class Index:
    """Labels belong to the image that the export holds for them, and to its copies.

    Where the export lacks that image, they go by its name, and then by the folders in its path.
    """

    def __init__(self, root: Path) -> None:
        self.entries: list[ImageLabels] = []
        self.homes: set[Path] = set()
        self._root = root
        self._by_key: dict[tuple[Path | None, str], list[ImageLabels]] = defaultdict(list)
        self._subsets: set[tuple[str, ...]] = set()
        self._matched: dict[Path, ImageLabels | None] = {}
        self._homes, self._images_in = lru_cache(None)(_homes), lru_cache(None)(_images_in)

    def add_file(self, source: Path, stem: str, value: Any, *, is_split: bool = True) -> None:
        """Add a file that labels one image. Its folder may be named for a split and be none."""
        own = tuple(x for x in subsets(self._folders(source)) if is_split or not split_of(x))
        self._add(ImageLabels(source, value, stem, stem, own, self._homes(source.parent)))

    def add_apart(self, source: Path, stem: str, value: Any) -> None:
        """Add a file that labels one image, which is none of those around it."""
        self._add(ImageLabels(source, value, stem, stem, subsets(self._folders(source)), ()))

    def add_listed(self, source: Path, written: str, value: Any) -> None:
        """Add an image that a file lists, by a path or an address."""
        path = PurePosixPath(unquote(written.strip()).split("?d=")[-1].replace("\\", "/"))
        # CVAT writes the subset into the file's name.
        cvat = re.fullmatch(r"(?:instances|person_keypoints)_(.+)", source.stem)
        subset = cvat[1] if cvat else next(filter(split_of, re.split(r"\W|_", source.stem)), "")
        own = subsets([*self._folders(source), subset, *path.parent.parts])
        stem = path.stem if path.suffix.lower() in IMAGES else path.name
        homes = self._homes(source, subset, path.parent)
        self._add(ImageLabels(source, value, path.name, stem, own, homes))

    def find(self, image: Path) -> ImageLabels | None:
        return self._matched[image] if image in self._matched else self._best(image)[0]

    def match(self, images: Collection[Path]) -> dict[Path, ImageLabels]:
        """Settle the labels of a run's images, so that no two different ones share an entry."""
        claims: dict[ImageLabels, dict[Path, _Fit]] = defaultdict(dict)
        for image in images:
            entry, fit = self._best(image)
            if entry:
                claims[entry][image] = fit
        matched = {}
        for entry, fits in claims.items():
            best = max(fits.values())
            first, *others = (image for image, fit in fits.items() if fit.is_copy or fit == best)
            if not best.is_copy and (rivals := [x for x in others if not is_copy(x, first)]):
                raise InputError(
                    f"the labels of {entry.name} in {entry.source} could be those of {first} or "
                    f"of {rivals[0]}.",
                    "Run only the images that were labelled.",
                )
            matched.update(dict.fromkeys([first, *others], entry))
        self._matched = {image: matched.get(image) for image in images}
        return matched

    def originals(self, stem: str, homes: Iterable[Path], name: str = "") -> list[Path]:
        """Return the images of a stem in the first folder that has any, or only that of `name`."""
        found = next(filter(None, (self._images_in(home).get(unquote(stem)) for home in homes)), [])
        return [image for image in found if unquote(image.name) == name] or found

    def _folders(self, source: Path) -> tuple[str, ...]:
        parts, root = absolute(source).parts[:-1], self._root.parts
        return parts[len(root) :] if parts[: len(root)] == root else ()

    def _add(self, entry: ImageLabels) -> None:
        self.entries.append(entry)
        self.homes.update(entry.homes)
        self._subsets.update(entry.subsets[: n + 1] for n in range(len(entry.subsets)))
        keys = [_key(entry.stem)]
        if uploaded := _UPLOADED.fullmatch(keys[0]):
            keys.append(_upload_key(uploaded[1]))
        for home in (None, *entry.homes):
            for key in keys:
                self._by_key[home, key].append(entry)

    def _best(self, image: Path) -> tuple[ImageLabels | None, _Fit]:
        folder = image.parent.resolve()
        home = folder if folder in self.homes else None  # which never borrows another's labels
        keys = _key(image.stem), _upload_key(image.stem)
        named = (entry for key in keys for entry in self._by_key.get((home, key), []))
        fits = {entry: fit for entry in named if (fit := self._fit(entry, image, folder))}
        if not fits:
            return None, _Fit()
        best = max(fits.values())
        first, *others = (entry for entry, fit in fits.items() if fit == best)
        if rival := next((entry for entry in others if entry.value != first.value), None):
            if rival.source == first.source:
                raise InputError(
                    f"{first.source} has several entries that could be {image}.",
                    "Keep the images in the folders that it names, and one entry for each.",
                )
            raise InputError(
                f"the labels of {image} could be those in {first.source} or in {rival.source}.",
                "Give --annotations the file or folder that holds only the right ones.",
            )
        return first, best

    def _fit(self, entry: ImageLabels, image: Path, folder: Path) -> _Fit | None:
        own = subsets(absolute(image).parts[1:-1])
        pairs = list(zip(own, entry.subsets))
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
        originals = self.originals(entry.stem, entry.homes, entry.name)
        if isinstance(entry.value, Path) and suffix(entry.value) in IMAGES:  # a label map
            originals = [x for x in originals if not x.samefile(entry.value)]
        if originals:
            is_original = folder / image.name in originals
            is_same = is_original or any(is_copy(image, original) for original in originals)
            return _Fit(is_original, True, shared) if is_same else None
        if folder not in entry.homes and shared < len(pairs):
            are_splits = all(map(split_of, pairs[shared]))
            if are_splits or own[: shared + 1] in self._subsets:
                return None
        is_named = image.name == entry.name, image.stem == unquote(entry.stem)
        return _Fit(False, False, shared, *is_named)


def is_copy(image: Path, other: Path) -> bool:
    return image.is_file() and other.is_file() and filecmp.cmp(image, other, shallow=False)


def _homes(source: Path, subset: str = "", below: PurePosixPath | None = None) -> tuple[Path, ...]:
    """Return where images are kept for a folder of labels, or for a list that says `below`."""
    if below is None:
        places = mirrors(source, IMAGE_FOLDERS)[::-1]
    else:
        folder = source.resolve().parent
        bases = [*mirrors(absolute(source).parent, IMAGE_FOLDERS), folder / "images"]
        bases += [folder.parent] if role_of([folder.name]) else []
        places = [base / name / below for name in (subset, "") for base in bases]
    return tuple(dict.fromkeys(map(Path.resolve, filter(os.path.isdir, places))))


def _images_in(folder: Path) -> dict[str, list[Path]]:
    by_stem = defaultdict(list)
    for file in folder.glob("*"):
        if suffix(file) in IMAGES:
            by_stem[unquote(file.stem)].append(file)
    return by_stem


def _key(stem: str) -> str:
    """Drop what does not tell names apart: case, escapes, spaces and a number's leading zeros."""
    plain = "".join(unicodedata.normalize("NFC", unquote(stem)).lower().split())
    return plain.lstrip("0") if plain.isdigit() else plain


def _upload_key(stem: str) -> str:
    """An upload's name loses its punctuation, and gets underscores for its spaces."""
    return "uploaded " + re.sub(r"[^-\w.]|_", "", _key(stem))
