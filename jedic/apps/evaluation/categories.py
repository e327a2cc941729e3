"""Pair a model's classes with the categories of a set of annotations."""

from __future__ import annotations

import logging
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Collection, Iterable, Mapping, Sequence

import numpy as np

from jedic.apps.tasks.application import Application
from jedic.apps.tasks.class_names import COCO_IDS, COCO_NAMES
from jedic.arrays import Array
from jedic.errors import InputError, listed

BACKGROUND = "background"
UNUSED = "unused"

_SPELLINGS = {
    # Pascal VOC and darknet spell these of COCO's names their own way.
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "bg": BACKGROUND,
    "na": UNUSED,
}
_ALIKE = 0.85  # as "cars" is to "car", and "cat" is not
_GIVE_NAMES = "Give --names FILE, with the labels' name for each class, in the model's order."

_log = logging.getLogger(__name__)


def category_ids(app: Application) -> dict[int, int]:
    """Return each class's category where it is not the class's own number."""
    is_coco = app.options.get("coco_ids") and class_count(app) == len(COCO_IDS)
    return dict(enumerate(COCO_IDS)) if is_coco else {}


def class_count(app: Application) -> int:
    """Return 0 where it is unknown, as for a model with its NMS inside and no names."""
    return app.classes or len(app.names)


def name_key(name: str) -> str:
    """Return what the spellings of a name share. ImageNet's synsets go by their number."""
    synset = re.match(r"n[0-9]{8}\b", name.lower())
    plain = synset[0] if synset else re.sub(r"[\s_/-]", "", name.lower())
    return _SPELLINGS.get(plain, plain)


class Pairing:
    """`given` has each category's name by its id, and the `empty` ones label nothing.

    Categories without a class are not scored.
    """

    def __init__(
        self, path: Path, app: Application, given: Mapping[int, str], empty: Collection[int] = ()
    ) -> None:
        self._path, self._app, self._empty = path, app, empty
        self._given = dict(sorted(given.items()))
        self._classes = self._by_name() or self._in_order()
        spare = max(given, default=0) + 1
        # By class; one without a category gets an unused id.
        self.ids = {index: spare + index for index in range(class_count(app))}
        for id_ in sorted(self._classes, key=lambda id_: (id_ in empty, id_), reverse=True):
            self.ids[self._classes[id_]] = id_
        behind = (id_ for id_, name in given.items() if name_key(name) == BACKGROUND)
        self.background = self._classes.get(next(behind, spare), -1)  # its class, or -1
        if others := self._without_class(self._classes):
            _log.warning("the model has no class for %s, which are not scored.", listed(others, 4))

    def classes_of(self, categories: Iterable[int]) -> Array:
        """Return each category's class, or -1."""
        return np.array([self._classes.get(id_, -1) for id_ in categories], np.intp)

    def _by_name(self) -> dict[int, int]:
        """Sets that were merged have one name under several ids, and those share a class."""
        names = self._app.names
        are_distinct = len(set(map(name_key, names))) == len(set(names))  # unlike "A" and "a"
        key = name_key if are_distinct else str.strip
        keys, wanted = [key(name) for name in names], [key(x) for x in self._given.values()]
        if keys == wanted:
            return {id_: index for index, id_ in enumerate(self._given)}
        classes = {id_: keys.index(x) for id_, x in zip(self._given, wanted) if x in keys}
        for id_, index in classes.items():
            if keys.count(keys[index]) > 1 and id_ not in self._empty:
                raise InputError(f"the model has two classes named {names[index]}.", _GIVE_NAMES)
        blank = {UNUSED} if self._app.kind == "segmentation" else {UNUSED, BACKGROUND}
        left = [x for n, x in enumerate(names) if n not in classes.values()]
        left, others = [x for x in left if name_key(x) not in blank], self._without_class(classes)
        if not (classes and left and others):
            return classes
        # What COCO lacks is expected to be another thing. Elsewhere it may be another word.
        is_coco = any(set(map(name_key, COCO_NAMES)) <= set(side) for side in (keys, wanted))
        alike = [x for x in others if get_close_matches(key(x), map(key, left), 1, _ALIKE)]
        if alike or not is_coco:
            raise InputError(
                f"{self._path} has {listed(alike or others)}, which may be other names for the "
                f"model's {listed(left)}.",
                _GIVE_NAMES,
                f"Write {UNUSED} for a class that they do not have.",
            )
        return classes

    def _in_order(self) -> dict[int, int]:
        """Where one side has only numbers, a model of as many classes takes them in order."""
        count, ids, names = class_count(self._app), list(self._given), list(self._given.values())
        coco = {n: n for n in COCO_IDS} if count == 91 else category_ids(self._app)
        if coco and not any(names) and set(ids) <= set(COCO_IDS):
            return {id_: index for index, id_ in coco.items()}
        if len(ids) == count + 1 and 0 in self._empty:  # Roboflow's parent of the others
            ids.remove(0)
        if self._app.names and _are_words(self._app.names) and _are_words(names):
            fault = f"the model's classes ({listed(self._app.names, 3)}) match none of those"
        elif not count:
            fault = "the model neither names nor counts its classes, so they may not be those"
        elif count != len(ids):
            fault = f"the model has {count} classes, which cannot be paired with the {len(ids)}"
        elif all(map(str.isdecimal, names)) and _are_words(names):  # as in 0, 1, 10, 2
            fault = "the model's classes could follow either the names or the order of those"
        else:
            _log.info("the model's classes are taken in the order of those in %s.", self._path)
            return {id_: index for index, id_ in enumerate(ids)}
        raise InputError(
            f"{fault} in {self._path}.",
            f"They are {listed(name or id_ for id_, name in self._given.items())}.",
            _GIVE_NAMES,
        )

    def _without_class(self, classes: Collection[int]) -> list[str]:
        unpaired = self._given.keys() - {*classes, *self._empty}
        return [self._given[id_] or str(id_) for id_ in sorted(unpaired)]


def _are_words(names: Sequence[str]) -> bool:
    """Say whether names are more than a count, such as class0 and class1, or ImageNet's synsets."""
    counted = [re.fullmatch(r"(?:class|label|n|)([0-9]{1,9})", name_key(name)) for name in names]
    numbers = [int(number[1]) for number in counted if number]
    return any(names) and (len(numbers) < len(names) or numbers != sorted(numbers))
