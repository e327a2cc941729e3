"""A set of labels as a tool saved it, found from any of its files or folders."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Iterator

from jedic.apps.evaluation.class_lists import (
    ClassList,
    class_list_in,
    is_class_list,
    read_class_list,
)
from jedic.apps.evaluation.folders import LABEL_FOLDERS, absolute, enclosing, is_standard, split_of
from jedic.apps.io.listing import suffix
from jedic.apps.tasks.class_names import YAML
from jedic.errors import InputError
from jedic.files import walk_files

_PARENTS_SEARCHED = 4


class Export:
    def __init__(self, path: Path) -> None:
        self.path = path  # as the user named it
        self.folder = absolute(path if path.is_dir() else path.parent)
        self.root = enclosing(self.folder)[-1]
        self.class_lists: set[Path] = set()  # that were read
        self.classes_for = lru_cache(None)(self._classes_for)

    def searches(self) -> Iterator[list[Path]]:
        """Yield the files where the labels may be: below what was named, and then further out."""
        inner, *outer = enclosing(self.folder)
        if suffix(self.path) in YAML:  # which may lie anywhere, and says where its set is
            settings = read_class_list(self.path).settings
            root, masks = (str(settings.get(key, "")) for key in ("path", "masks_dir"))
            yield _beside_images(inner, masks)
            yield _beside_images(absolute(inner / root), masks)
        else:
            yield sorted(walk_files(inner))
        for folder in dict.fromkeys([*outer, *enclosing(inner.resolve())[1:]]):
            yield _beside_images(folder)

    def lists_above(self) -> Iterator[ClassList]:
        """Yield the lists of classes in the next folders up, which may be those of other sets."""
        for folder in list(self.root.parents)[:_PARENTS_SEARCHED]:
            with suppress(InputError, OSError):
                yield from filter(None, [class_list_in(folder)])

    def _classes_for(self, folder: Path) -> ClassList | None:
        """Return the list of classes that was named, or else the nearest to a folder of labels."""
        found: ClassList | None
        if is_class_list(self.path) and not self.path.is_dir():
            found = read_class_list(self.path)
        else:
            folder = absolute(folder)
            named = [x for x in folder.parents if self.root in (x, *x.parents)]
            places = dict.fromkeys([folder, *named, *enclosing(folder.resolve())])
            found = next(filter(None, map(class_list_in, places)), None)
            found = found or next((x for x in self.lists_above() if _leads_to(x, folder)), None)
        self.class_lists.update([found.path] if found else [])
        return found


def _leads_to(found: ClassList, folder: Path) -> bool:
    """Say whether the way down from a list to a folder is a usual one, or one that it names."""
    if found.path.parent not in folder.parents:
        return False
    step = folder.relative_to(found.path.parent).parts[0]
    places = str([found.settings.get(key) for key in ("path", "train", "val", "test")])
    # Roboflow keeps a set without splits in export/.
    return is_standard(step) or step in ("export", *re.split(r"['/\\]", places))


def _beside_images(root: Path, masks: str = "") -> list[Path]:
    """Return the files in the usual places only, since the folder may hold anything else."""
    children = list(root.glob("[!.]*"))
    usual = [x for x in children if x.name in (*LABEL_FOLDERS, masks) or split_of(x.name)]
    folders = (x for x in (*usual, *root.glob("[!.]*/labels")) if x.is_dir())
    return sorted({*filter(Path.is_file, children), *(x for f in folders for x in walk_files(f))})
