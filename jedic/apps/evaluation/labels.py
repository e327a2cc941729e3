"""Top-1 and top-5 accuracy of a classifier."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Sequence

from jedic.apps.evaluation.categories import Pairing, name_key
from jedic.apps.evaluation.class_lists import read_rows
from jedic.apps.evaluation.folders import absolute, is_standard, role_of, split_of
from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.matching import ImageLabels, is_copy
from jedic.apps.evaluation.scorecard import Marks, Mean
from jedic.apps.evaluation.scorer import Scorer
from jedic.apps.io.listing import IMAGES, suffix
from jedic.apps.results import Ranking
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.class_names import read_lines, read_names
from jedic.errors import InputError, listed

_FILE_AND_CLASS = re.compile(r"""["']?(.+\.\w+)["']?[\s,;]+([0-9]{1,9})""")
_CVAT_LINE = re.compile(r'(?:"(.+)"|(\S+))((?:\s+[0-9]{1,9})*)')
_UNTAGGED = "no_label"  # CVAT's folder for images without a class
# What Label Studio's table holds besides the image and its class.
_BOOKKEEPING = {
    "id", "annotation_id", "annotator", "agreement", "created_at", "updated_at", "lead_time",
}  # fmt: skip
_ONE_CLASS = "Top-1 accuracy needs one class for each image."


class RankingScorer(Scorer):
    """Each entry's value is its image's class in the model, or -1 if that has none."""

    def _check(self, matched: dict[Path, ImageLabels]) -> None:
        if all(entry.value < 0 for entry in matched.values()):
            raise InputError(
                f"the model has none of the classes that {self.path} gives these images.",
                "Give the labels that it was trained for.",
            )

    def _class_of(self, file: Path) -> int:
        return entry.value if (entry := self._index.find(file)) else -1

    def _mark(self, file: Path, result: Ranking) -> Marks | None:
        if (truth := self._class_of(file)) < 0:
            return None
        kept = self._app.options["top"]
        counts = (1, 5) if kept >= min(5, self._app.classes) else (1,)
        return {f"top-{n}": Mean(truth in result.classes[:n].tolist()) for n in counts}

    def _classes(self, path: Path, names: Sequence[str]) -> dict[str, int]:
        pairing = Pairing(path, self._app, dict(enumerate(names)))
        return dict(zip(names, pairing.classes_of(range(len(names))).tolist()))


class ListScorer(RankingScorer):
    """Each file is a table, or has a line `IMAGE CLASS` for each image."""

    def __init__(self, export: Export, app: Application, files: Sequence[Path]) -> None:
        super().__init__(export, app)
        tables = {x: _read_table(x) for x in files if suffix(x) == ".csv" and not is_numbered(x)}
        names = list(dict.fromkeys(name for own, _ in tables.values() for name in own))
        if any(not own for own, _ in tables.values()):  # the classes that occur, as sorted folders
            names = sorted({name for _, rows in tables.values() for _, name in rows})
        classes = self._classes(self.path, names) if names else {}
        for file in files:
            if file in tables:
                rows = [(image, classes[name]) for image, name in tables[file][1]]
            else:
                rows = self._read_lines(file)
            for image, index in rows:
                self._index.add_listed(file, image, index)

    def _read_lines(self, path: Path) -> list[tuple[str, int]]:
        """The numbers are the model's own, unless CVAT's synsets.txt names them."""
        synsets, classes, rows = path.with_name("synsets.txt"), list(range(self._app.classes)), []
        if is_cvat := synsets.is_file():
            self._export.class_lists.add(synsets)
            given = dict(enumerate(read_names(synsets)))
            classes = Pairing(synsets, self._app, given).classes_of(given).tolist()
        for number, line in read_lines(path, "a list of labels"):
            image = ""
            tags: list[str] = []
            if is_cvat and (cvat := _CVAT_LINE.fullmatch(line)):
                image, tags = cvat[1] or cvat[2], cvat[3].split()
            elif pair := _FILE_AND_CLASS.fullmatch(line):
                image, tags = pair[1], [pair[2]]
            if not image or len(tags) > 1 or any(int(tag) >= len(classes) for tag in tags):
                raise InputError(
                    f"line {number} of {path} is not an image's name and its one class.",
                    f"Write it like: photo.jpg 7, with a class from 0 to {len(classes) - 1}.",
                )
            rows += [(image, classes[int(tag)]) for tag in tags]
        return rows


class FolderScorer(RankingScorer):
    """Each class has a folder of images, perhaps in each of several splits."""

    def __init__(self, export: Export, app: Application, folders: dict[Path, str]) -> None:
        super().__init__(export, app)
        names = set(folders.values())
        # A split may lack a class, and the others must keep their places.
        for split in {x.parent.parent for x in folders if split_of(x.parent.parent.name)}:
            siblings = (x for x in split.parent.glob("*/[!.]*") if split_of(x.parent.name))
            names.update(x.name for x in siblings if x.is_dir() and x.name != _UNTAGGED)
        classes = self._classes(self.path, sorted(names))
        namesakes: dict[tuple[str, int], Path] = {}
        for image, name in folders.items():
            self._index.add_file(image, image.stem, classes[name])
            other = namesakes.setdefault((image.name, image.lstat().st_size), image)
            if folders[other] != name and is_copy(image, other):
                raise InputError(f"{image} is in {other.parent} too.", _ONE_CLASS)

    @property
    def files(self) -> list[Path]:
        return []


class PathScorer(RankingScorer):
    """The file has a label for each class, which names an image's folder or is in its name."""

    def __init__(self, export: Export, app: Application) -> None:
        super().__init__(export, app)
        lines = [line for _, line in read_lines(self.path, "a list of labels")]
        keys, own = [name_key(x) for x in lines], [name_key(name) for name in app.names]
        first = app.classes - len(lines)  # 1 where the model puts "background" first
        classes = list(range(first, app.classes))
        is_ordered = all(key not in own or own[n] == key for n, key in zip(classes, keys) if n >= 0)
        if own and set(own) & set(keys) and (first not in (0, 1) or not is_ordered):
            classes = [*map(self._classes(self.path, lines).__getitem__, lines)]
        elif first not in (0, 1):
            raise InputError(
                f"{self.path} has {len(lines)} labels, but the model has {app.classes} classes.",
                "Give one label for each class, or a line of IMAGE CLASS for each image.",
            )
        self._by_label: dict[str, set[int]] = {}
        for key, index in zip(keys, classes):
            self._by_label.setdefault(key, set()).add(index)

    def check(self, files: Iterable[Path]) -> None:
        if max(map(self._class_of, files), default=-1) < 0:
            raise InputError(
                f"{self.path} gives the class of none of the images.",
                "Keep each image in a folder named for its label, or write lines of IMAGE CLASS.",
            )

    def _class_of(self, file: Path) -> int:
        """The image's own folder decides; else its name and the folders below the labels' own."""
        path = absolute(file)
        folders = [name for name in path.parts[:-1] if not role_of([name])]
        found = self._by_label.get(name_key(folders[-1]), set())
        if not found or split_of(folders[-1]):  # which may be a vehicle, or the training set
            shared = len(Path(os.path.commonpath([path, self._export.folder])).parts)
            above = [name for name in path.parts[shared:-2] if not split_of(name)]
            labels = [*self._labels_in(path.stem), *map(name_key, above)]
            found = {n for label in labels for n in self._by_label.get(label, ())} or found
        if len(found) > 1:
            raise InputError(
                f"the path {file} names several classes: {listed(map(self._app.name_of, found))}.",
                "Keep each image in a folder named for its label, or write lines of IMAGE CLASS.",
            )
        return next(iter(found), -1)

    def _labels_in(self, stem: str) -> Iterable[str]:
        """Yield whole words only, the longest run first: hot_dog_3 and dogma are no dog."""
        words = re.findall(r"n[0-9]{8}|[^\W\d_]+|\d+", stem.lower())
        while words:
            ends = range(len(words), 0, -1)
            end = next((n for n in ends if name_key("".join(words[:n])) in self._by_label), 1)
            label, words = name_key("".join(words[:end])), words[end:]
            if not label.isdecimal():  # a number in a name is more likely a count
                yield label


def is_numbered(path: Path) -> bool:
    """Say whether a file has lines of `IMAGE CLASS`."""
    lines = [line for _, line in read_lines(path, "a list of labels")]
    if suffix(path) == ".csv":  # where a header makes it a table
        lines = lines[:1]
    return any(map(_FILE_AND_CLASS.fullmatch, lines))


def list_files_of(files: Sequence[Path]) -> list[Path]:
    """Return Roboflow's tables, or else the lists that lie beside CVAT's synsets.txt."""
    cvat = {file.parent for file in files if file.name == "synsets.txt"}
    lists = [x for x in files if x.parent in cvat and x.suffix == ".txt" and x.stem != "synsets"]
    return [file for file in files if file.name == "_classes.csv"] or lists


def class_folders(files: Sequence[Path], named: Path, known: Sequence[str]) -> dict[Path, str]:
    """Return each image's class: the first folder inside its split, or else inside `named`.

    That may itself be the folder of a class, if it lies in a split or has a `known` name.
    """
    images = [file for file in files if suffix(file) in IMAGES]
    is_class = split_of(named.parent.name) or name_key(named.name) in map(name_key, known)
    if is_class and images and all(image.parent == named for image in images):
        beside = (x for x in named.parent.glob("[!.]*/[!.]*") if suffix(x) in IMAGES)
        images, named = sorted(beside), named.parent
    found = {}
    for image in images:
        folders = image.parts[len(named.parts) : -1]
        start = max((n + 1 for n, name in enumerate(folders[:-1]) if is_standard(name)), default=0)
        if folders and folders[start] != _UNTAGGED:
            found[image] = folders[start]
    return {} if all(map(is_standard, found.values())) else found


def _read_table(path: Path) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the classes that a table lists, and each image's.

    Roboflow's has a column of 0 and 1 for each class, and Label Studio's one of names.
    """
    header, *rows = read_rows(path) or [[]]
    columns = {name: [x[n] if n < len(x) else "" for x in rows] for n, name in enumerate(header)}
    columns.pop("", None)  # a spreadsheet's row numbers, or its last separator
    places = (x for x, cells in columns.items() if any(suffix(Path(c)) in IMAGES for c in cells))
    images = columns.pop(next(places, ""), [])
    if len(columns) > 1 and all({*cells} <= {"0", "1"} for cells in columns.values()):
        names = list(columns)
        tags = [[name for name in names if columns[name][n] == "1"] for n in range(len(rows))]
    else:
        left = [cells for name, cells in columns.items() if name.lower() not in _BOOKKEEPING]
        names, tags = [], [[cell] if cell else [] for cell in left[0]] if len(left) == 1 else []
    if not images or not any(tags):
        raise InputError(
            f"{path} does not give the class of each image.",
            "Keep a column of file names and one of classes, under a header.",
        )
    for image, own in zip(images, tags):
        if len(own) > 1 or any(tag.startswith(("{", "[")) for tag in own):
            raise InputError(f"{path} has several labels for {image}.", _ONE_CLASS)
    return names, [(image, own[0]) for image, own in zip(images, tags) if own]
