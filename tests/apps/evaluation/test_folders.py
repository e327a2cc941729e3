"""Labels that are kept in a file for each image: YOLO's text, and label maps."""

import cv2
import numpy as np
import PIL.Image
import pytest

from jedic import InputError
from jedic.apps import Detections, Mask
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.tasks.class_names import read_names
from tests.apps.making import application, floats, scores

BOX = {"boxes": floats([[20, 10, 60, 30]]), "scores": floats([1]), "classes": np.array([1])}


@pytest.fixture
def image(tmp_path):
    for folder in ("images/val", "labels/val"):
        (tmp_path / folder).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "images/val/a.jpg"), np.zeros((40, 80, 3), np.uint8))
    return tmp_path / "images/val/a.jpg"


@pytest.fixture
def score(tmp_path, image):
    def score(line, where="labels", **extras):
        (tmp_path / "labels/val/a.txt").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
        app = application({"y": (1, 6, 999)}, "yolov8", names=["nut", "bolt"])
        return scores(open_scorer(tmp_path / where, app), [image], [Detections(**BOX, **extras)])

    return score


def test_boxes_in_a_folder_or_behind_a_data_yaml(score, tmp_path):
    assert score("1 0.5 0.5 0.5 0.5")["AP"] == 1
    assert score("0 0.5 0.5 0.5 0.5")["AP"] == 0

    (tmp_path / "data.yaml").write_text("val: images/val\nnames:\n  0: bolt\n  1: nut\n")

    assert score("0 0.5 0.5 0.5 0.5")["AP"] == 1
    assert score("0 0.5 0.5 0.5 0.5", "data.yaml")["AP"] == 1


def test_polygons_keypoints_and_rotated_boxes(score):
    mask = np.zeros((1, 40, 80), bool)
    mask[0, 10:30, 20:60] = True
    corners = "1 .25 .25 .75 .25 .75 .75 .25 .75"
    pose = floats([[[40, 20, 1], [0, 0, 1]]])

    assert score(corners, masks=mask)["mask AP"] == 1
    assert score(corners, masks=~mask)["mask AP"] == 0
    assert score("1 .5 .5 .5 .5 .5 .5 2 .9 .9 0", keypoints=pose)["keypoint AP"] == 1
    assert score("1 .5 .5 .5 .5 .5 .5 2 .9 .9 2", keypoints=pose)["keypoint AP"] < 0.2
    assert score(corners, angles=floats([0]))["AP"] == 1
    assert score(corners, angles=floats([np.pi / 2]))["AP"] == 0.2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 40 20 40 20", "fractions"),
        ("bolt .5 .5 .5 .5", "line 1 of"),
        ("1 0,5 0,5 0,5 0,5", "line 1 of"),
        ("2 .5 .5 .5 .5", "only 2 classes"),
        ("1 .5 .5 .5 .5 .9", "this model's task"),
    ],
)
def test_a_bad_label_is_named(score, line, message):
    with pytest.raises(InputError, match=message):
        score(line)


@pytest.mark.parametrize(
    "text",
    [
        "nc: 3\nnames: [no, '007', traffic  light]  # three\n",
        "path: C:\\data\r\nNames:\r\n\t2: traffic light\r\n\t0: no\r\n\t1: 007\r\n",
        '{"id2label": {"0": "no", "1": "007", "2": "traffic light"}}',
        "- no\n- 007\n- traffic light",
    ],
)
def test_names_in_yaml_stay_text(tmp_path, text):
    (tmp_path / "data.yaml").write_text(text, "utf-16")

    assert read_names(tmp_path / "data.yaml") == ["no", "007", "traffic light"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: x", "no list of names"),
        ("names: {1: a, 2: b}", "no list of names"),
        ("nc: 3\nnames: [a, b]", "says nc: 3"),
        ("names: [a, b", "line 1"),
    ],
)
def test_a_data_yaml_without_proper_names_is_refused(tmp_path, text, message):
    (tmp_path / "data.yaml").write_text(text)

    with pytest.raises(InputError, match=message):
        read_names(tmp_path / "data.yaml")


def test_label_maps(tmp_path, image):
    truth = PIL.Image.fromarray(np.uint8([[0, 2], [2, 255]]))
    truth.putpalette([*range(255, -1, -1)] * 3)
    truth.save(tmp_path / "labels/val/a.png")
    scorer = open_scorer(tmp_path / "labels", application({"y": (1, 3, 8, 8)}, "segment"))

    assert scores(scorer, [image], [Mask(np.uint8([[0, 2], [0, 1]]))]) == {"mIoU": 0.5}
    with pytest.raises(InputError, match="not the size"):
        scorer.mark(image, Mask(np.zeros((3, 3), np.uint8)))


def test_labels_are_found_through_links_and_not_in_hidden_folders(score, tmp_path):
    (tmp_path / "set/.ipynb_checkpoints").mkdir(parents=True)
    (tmp_path / "set/.ipynb_checkpoints/a.txt").write_text("0 0.1 0.1 0.1 0.1\n")
    (tmp_path / "set/val").symlink_to("../labels/val")
    assert score("1 0.5 0.5 0.5 0.5", "set")["AP"] == 1


def score_below(root, folder, name="a.jpg", label="0"):
    """Score a bolt, which the model numbers 1, by naming only its own folder of labels."""
    image, labels = root / folder / "images" / name, root / folder / "labels"
    for each in image.parent, labels:
        each.mkdir(parents=True)
    cv2.imwrite(str(image), np.zeros((40, 80, 3), np.uint8))
    (labels / f"{image.stem}.txt").write_text(f"{label} 0.5 0.5 0.5 0.5")
    app = application({"y": (1, 6, 999)}, "yolov8", names=["nut", "bolt"])
    return scores(open_scorer(labels, app), [image], [Detections(**BOX)])["AP"]


@pytest.mark.parametrize(
    ("folder", "places"),
    [("export", ""), ("day/val", "val: [day/val/images]"), ("data", "path: data")],
)
def test_a_list_of_classes_further_up_is_found(tmp_path, folder, places):
    (tmp_path / "data.yaml").write_text(f"{places}\nnames: [bolt, nut]\n")
    assert score_below(tmp_path, folder) == 1


def test_a_list_further_up_that_may_be_another_sets_matters_only_if_it_disagrees(tmp_path):
    (tmp_path / "parts.names").write_text("nut\nbolt\n")
    assert score_below(tmp_path, "monday", label="1") == 1

    (tmp_path / "parts.names").write_text("bolt\nnut\n")
    with pytest.raises(InputError, match="may be the list"):
        score_below(tmp_path, "tuesday")


def test_an_image_with_two_suffixes_finds_its_labels(tmp_path):
    assert score_below(tmp_path, "set", "a.png.jpg", label="1") == 1
