"""Read the files in which exports name their classes."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Any, List, Mapping, NamedTuple

import msgspec

from jedic.apps.io.listing import suffix
from jedic.apps.tasks.class_names import YAML, read_lines, read_names, read_yaml
from jedic.errors import InputError
from jedic.text import read_text

_NAMES = ("classes.txt", "synsets.txt", "labelmap.txt", "_classes.csv", "notes.json")
_SUFFIXES = (*YAML, ".names", ".labels")
_COLOUR = re.compile(r"([^:]+):\s*([0-9]{1,3})\s*,\s*([0-9]{1,3})\s*,\s*([0-9]{1,3})\s*(:.*)?")


class ClassList(NamedTuple):
    path: Path
    names: Mapping[int, str]  # by the number that the labels use
    colours: tuple[tuple[int, ...], ...] = ()  # RGB, by that number
    settings: Mapping[str, Any] = {}  # all of a data.yaml


class _Category(msgspec.Struct):
    id: int
    name: str


class _Notes(msgspec.Struct):
    categories: List[_Category]


def is_class_list(file: Path) -> bool:
    return file.name.lower() in _NAMES or suffix(file) in _SUFFIXES


def class_list_in(folder: Path) -> ClassList | None:
    """Return a folder's list of classes. Several must agree."""
    files = sorted(x for x in folder.glob("[!.]*") if is_class_list(x) and _names_classes(x))
    lists = {file.name: read_class_list(file) for file in files}
    notes, plain = lists.get("notes.json"), lists.get("classes.txt")
    # Label Studio lets a class choose its number, and only its notes record that.
    if notes and plain and sorted(notes.names.values()) == sorted(plain.names.values()):
        del lists["classes.txt"]
    first = max(lists.values(), key=lambda x: (len(x.colours), len(x.settings)), default=None)
    for other in lists.values():
        if first and other.names != first.names:
            raise InputError(
                f"{first.path} and {other.path} list different classes.",
                "Give --annotations the one that these labels are numbered by.",
            )
    return first


def read_class_list(path: Path) -> ClassList:
    if suffix(path) == ".json":
        try:
            notes = msgspec.json.decode(read_text(path, "JSON"), type=_Notes, strict=False)
        except msgspec.DecodeError as error:
            raise InputError(f"cannot read {path}: {error}.", "Export the labels again.") from None
        return ClassList(path, {each.id: each.name for each in notes.categories})
    if suffix(path) == ".csv":
        rows = [row for row in read_rows(path) if row[0].lower() != "pixel value"]
        if not rows or not all(row[0].isdecimal() and any(row[1:2]) for row in rows):
            raise InputError(
                f"{path} does not give a class for each pixel value.",
                "Write lines like: 1, road. A list of images is for a classifier.",
            )
        return ClassList(path, {int(row[0]): row[1] for row in rows})
    if path.name.lower() == "labelmap.txt":
        lines = [_COLOUR.fullmatch(line) for _, line in read_lines(path, "a list of colours")]
        if coloured := [line for line in lines if line]:
            if len(coloured) < len(lines):
                raise InputError(f"a class in {path} has no colour.", "Write it like: road:0,9,0::")
            colours = tuple(tuple(map(int, line.group(2, 3, 4))) for line in coloured)
            return ClassList(path, dict(enumerate(line[1].strip() for line in coloured)), colours)
    names = dict(enumerate(read_names(path)))
    return ClassList(path, names, settings=read_yaml(path) if suffix(path) in YAML else {})


def read_rows(path: Path) -> list[list[str]]:
    """Return the rows of a CSV file that are not empty, with no spaces around their cells."""
    lines = read_text(path, "a table", warn_of_guess=True).strip().splitlines(keepends=True)
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"cannot read {path}: {error}.", "Export the labels again.") from None
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def _names_classes(file: Path) -> bool:
    """YAML files and notes are kept for other ends too. An empty one may be a failed download."""
    if not file.is_file() or suffix(file) not in (*YAML, ".json"):
        return file.is_file()
    text = read_text(file, "a list of classes")
    is_lost = file.stem in ("data", "notes") and not text.strip()
    return is_lost or bool(re.search(r'(?mi)^\s*names\s*:|"categories"', text))
