"""Classes are paired by name, or in order where only numbers are known, and never by a guess."""

from pathlib import Path

import pytest

from jedic import InputError
from jedic.apps.evaluation.categories import Pairing
from jedic.apps.tasks.class_names import COCO_NAMES
from tests.apps.evaluation.exports import LINE, PHOTO, detector, one, run, write


def pair(names, classes, categories, empty=()):
    given = dict(enumerate(categories))
    return Pairing(Path("set"), detector(names, classes), given, empty).classes_of(given).tolist()


@pytest.mark.parametrize(
    ("names", "classes", "categories", "expected"),
    [
        (["nut", "bolt"], 0, ["Bolt", "nut", "washer"], [1, 0, -1]),
        (["nut", "unused", "bolt"], 3, ["bolt", "nut", "washer"], [2, 0, -1]),
        (["a", "A"], 2, ["A", "a"], [1, 0]),
        (["nut", "nut", "bolt"], 3, ["nut", "nut", "bolt"], [0, 1, 2]),
        (["0", "1", "2"], 3, ["2", "0"], [2, 0]),
        (COCO_NAMES, 80, ["forklift", "car"], [-1, 2]),
        ([], 2, ["bolt", "nut"], [0, 1]),
        (["class0", "class1"], 2, ["bolt", "nut"], [0, 1]),
        (["tench", "goldfish"], 2, ["n01440764", "n01443537"], [0, 1]),
    ],
)
def test_what_the_names_or_the_count_settle(names, classes, categories, expected):
    assert pair(names, classes, categories) == expected


@pytest.mark.parametrize(
    ("names", "classes", "categories", "message"),
    [
        (["cat", "dog"], 2, ["bolt", "nut"], "match none"),
        (["cat", "dog"], 2, ["cat", "puppy"], "puppy, which may be other names"),
        (COCO_NAMES, 80, ["person", "cars"], "cars, which may be other names"),
        (["nut", "nut", "bolt"], 3, ["bolt", "nut"], "two classes named nut"),
        ([], 0, ["keyboard", "mouse"], "neither names nor counts"),
        ([], 5, ["bolt", "nut"], "5 classes, which cannot be paired"),
        ([], 3, ["1", "10", "2"], "either the names or the order"),
    ],
)
def test_a_pairing_in_doubt_asks_for_names(names, classes, categories, message):
    with pytest.raises(InputError, match=f"(?s){message}.*--names"):
        pair(names, classes, categories)


def test_roboflow_s_parent_category_is_no_class_even_with_a_class_s_name():
    given = {0: "nut", 1: "bolt", 2: "nut"}

    assert Pairing(Path("set"), detector(["nut", "bolt"]), given, {0}).ids == {0: 2, 1: 1}
    assert Pairing(Path("set"), detector([], 2), given, {0}).ids == {0: 1, 1: 2}


def test_a_class_beyond_the_names_shows_that_they_are_not_the_model_s():
    write({"labels/a.txt": f"1 {LINE}", "labels/classes.txt": "keyboard\nmouse", "a.jpg": PHOTO})

    with pytest.raises(InputError, match="gives class 64, but has only 2 names"):
        run(detector(["keyboard", "mouse"], 0), "a.jpg", "labels", one(64))


def test_yolo_s_bare_numbers_are_not_those_of_a_model_that_counts_from_1():
    write({"labels/a.txt": f"0 {LINE}", "images/a.jpg": PHOTO})

    with pytest.raises(InputError, match="nothing names the classes"):
        run(detector([], 91), "images", "labels", one())


def test_an_empty_data_yaml_is_not_passed_over():
    write({"labels/a.txt": f"1 {LINE}", "images/a.jpg": PHOTO, "data.yaml": ""})

    with pytest.raises(InputError, match="no list of names"):
        run(detector(), "images", "labels", one())


def test_lists_of_classes_that_disagree_are_refused_until_one_is_named():
    write({"labels/a.txt": f"1 {LINE}", "images/a.jpg": PHOTO})
    write({"classes.txt": "bolt\nnut", "data.yaml": "names: [nut, bolt]", "ci.yaml": "on: push"})

    with pytest.raises(InputError, match="list different classes"):
        run(detector(), "images", "labels", one())
    assert run(detector(), "images", "data.yaml", one())["AP"] == 1
    assert run(detector(), "images", "classes.txt", one())["AP"] == 0
