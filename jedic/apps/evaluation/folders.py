"""What the names of an export's folders say: which hold images or labels, and of which split."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Sequence

from jedic.apps.io.listing import suffix
from jedic.apps.tasks.class_names import YAML
from jedic.text import read_text

IMAGE_FOLDERS = ("images", "JPEGImages")
LABEL_FOLDERS = ("labels", "masks", "annotations", "SegmentationClass")

_ROLES = {x.lower() for x in (*IMAGE_FOLDERS, *LABEL_FOLDERS, "SegmentationObject", "ImageSets")}
_SUBSET = re.compile(r"obj(?:_(.+)_data)?")  # darknet's folder, and CVAT's for each subset
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?[0-9]*")


def absolute(path: Path) -> Path:
    """Keep links as they are, since their names say what they hold."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def split_of(name: str) -> str | None:
    """Return train, val or test, however a folder spells it."""
    split = _SPLIT.fullmatch(name.lower())
    return split[1] if split else None


def role_of(folders: Iterable[str]) -> str:
    """Return the innermost of the folders that is named for what it holds, in lower case."""
    return ["", *(name for name in map(str.lower, folders) if name in _ROLES)][-1]


def is_standard(name: str) -> bool:
    """Say whether exports give a folder this name, whatever their images show."""
    return bool(role_of([name]) or split_of(name) or _SUBSET.fullmatch(name))


def subsets(folders: Sequence[str]) -> tuple[str, ...]:
    """Return what sets a path apart, innermost first: the same for images/val and valid/labels."""
    names = (cvat[1] if (cvat := _SUBSET.fullmatch(name)) else name for name in folders[::-1])
    return tuple(split_of(x) or x.lower() for x in names if x and not role_of([x]))


def mirrors(folder: Path, roles: Iterable[str]) -> list[Path]:
    """Return a folder and its counterparts, as images/val is that of labels/val."""
    found = [folder]
    for parts in (absolute(folder).parts, folder.resolve().parts):
        for at in [n for n, name in enumerate(parts) if role_of([name])][-1:]:
            found += [Path(*parts[:at], role, *parts[at + 1 :]) for role in roles]
    return list(dict.fromkeys(found))


def enclosing(folder: Path) -> list[Path]:
    """Return an absolute folder and those above it, as far as they are of the same export."""
    if folder.parent == folder or not _is_inner(folder):
        return [folder]
    return [folder, *enclosing(folder.parent)]


def _is_inner(folder: Path) -> bool:
    if is_standard(folder.name):
        return True
    if any(is_standard(child.name) for child in folder.glob("*")):  # a root, or a split of any name
        files = (file for file in folder.parent.glob("*") if suffix(file) in YAML)
        return any(f"{folder.name}/images" in read_text(file, "YAML") for file in files)
    return any(role_of([name]) or _SUBSET.fullmatch(name) for name in folder.parts[-3:-1])
