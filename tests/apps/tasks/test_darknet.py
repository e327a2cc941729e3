import json

import numpy as np
import pytest

import jedic
from jedic.apps import run_bundle
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.models.darknet import load_darknet
from tests.apps.making import application, assert_found, floats, result

OFF = -20  # a logit that is as good as 0


def yolo(raw, *, letter_box=False, options=(), **head):
    """A 64x64 network with one head, of one 16x8 anchor and two classes."""
    head = {"type": "yolo", "output": "y", "classes": 2, "anchors": [[16, 8]], **head}
    metadata = {"darknet": {"letter_box": letter_box, "heads": [head]}}
    return application({"y": raw}, metadata=metadata, **dict(options))


def grid(*values, fill=OFF):
    """A 4x4 head, empty but for the cell in column 2 of row 1."""
    raw = np.full((1, len(values), 4, 4), fill, np.float32)
    raw[0, :, 1, 2] = values
    return raw


def logit(p):
    return np.log(p / (1 - p))


CELL = grid(logit(0.75), 0, np.log(2), 0, logit(0.8), OFF, logit(0.5))


@pytest.mark.parametrize(
    ("raw", "head", "expected"),
    [
        (CELL, {}, [56, 20, 120, 28, 0.4, 1]),
        (CELL, {"scale_x_y": 2.0}, [64, 20, 128, 28, 0.4, 1]),
        (CELL, {"letter_box": True}, [56, 8, 120, 24, 0.4, 1]),
        (
            grid(0.75, 0.5, 0.25, 1, 0.8, 0, 0.5, fill=0),
            {"new_coords": True, "scale_x_y": 2.0},
            [92, 8, 100, 40, 0.4, 1],
        ),
        (
            grid(0, 0, 0, OFF, 0, 0, 0, OFF, logit(0.8), 20, OFF),
            {"type": "Gaussian_yolo"},
            [64, 20, 96, 28, 0.6, 0],
        ),
        (
            grid(0, 0, 0, 0, logit(0.8), 5, 5 + np.log(4)),
            {"type": "region", "anchors": [[1, 2]], "softmax": True},
            [64, 8, 96, 40, 0.64, 1],
        ),
    ],
    ids=["plain", "scale_x_y", "letter_box", "new_coords", "Gaussian", "region"],
)
def test_boxes_land_in_the_pixels_of_a_wide_image(raw, head, expected):
    assert_found(result(yolo(raw, **head), {"y": raw}), expected)


def test_a_letterbox_is_undone_as_darknet_does_where_the_padding_is_odd():
    found = result(yolo(CELL, letter_box=True), {"y": CELL}, width=128, height=62)

    assert_found(found, [56, (20 - 16.5) * 2, 120, (28 - 16.5) * 2, 0.4, 1])


def test_the_first_yolo_s_grid():
    classes, objectness, boxes = np.zeros((4, 2)), np.zeros((4, 2)), np.zeros((4, 2, 4))
    classes[1, 1], objectness[1, 1], boxes[1, 1] = 0.9, 0.5, [0.5, 0.5, 0.5, 0.5]
    raw = floats([[*classes.flat, *objectness.flat, *boxes.flat]])

    app = yolo(raw, type="detection", side=2, num=2, sqrt=True, anchors=[])

    assert_found(result(app, {"y": raw}), [80, 8, 112, 24, 0.45, 1])


def test_one_box_may_be_of_several_classes_and_is_clipped():
    raw = grid(0, 0, 3, 3, 20, logit(0.3), logit(0.6))

    assert_found(result(yolo(raw), {"y": raw}), [0, 0, 128, 64, 0.6, 1], [0, 0, 128, 64, 0.3, 0])


@pytest.mark.parametrize(
    ("head", "options", "count"),
    [
        ({}, {}, 1),
        ({"nms_kind": "greedynms", "beta_nms": 5.0}, {}, 2),
        ({"nms_kind": "diounms", "beta_nms": 0.6}, {}, 2),
        ({"nms_kind": "diounms", "beta_nms": 5.0}, {}, 1),
        ({"nms_kind": "greedynms"}, {"nms_kind": "iou"}, 1),
        ({}, {"nms_kind": "diou"}, 2),
        ({}, {"nms": 0.55}, 2),
    ],
)
def test_nms_kinds(head, options, count):
    raw = grid(0, 0, np.log(3), 0, 20, 3, OFF)
    raw[0, :, 1, 1] = raw[0, :, 1, 2]  # their IoU is 0.5, and 0.31 less the penalty

    assert len(result(yolo(raw, options=options, **head), {"y": raw}, 64, 64)) == count


@pytest.mark.parametrize("value", [np.nan, np.inf, 200])
def test_boxes_that_are_not_numbers_are_dropped(value):
    raw = grid(0, 0, value, 0, 20, 20, 20)

    assert_found(result(yolo(raw), {"y": raw}))


def test_raw_heads_get_their_anchors_finest_first():
    outputs = {"coarse": np.full((1, 7, 2, 2), OFF, np.float32), "fine": CELL}

    app = application(outputs, "yolo-heads", anchors="16,8, 50,50")

    assert_found(result(app, outputs), [56, 20, 120, 28, 0.4, 1])


def test_raw_heads_of_five_axes_are_yolov5_s():
    raw = grid(logit(0.75), 0, logit(0.25), 20, logit(0.8), OFF, 0)
    outputs = {"y": raw.transpose(0, 2, 3, 1)[None]}

    app = application(outputs, "yolo-heads", anchors=[16, 8])

    assert_found(result(app, outputs), [92, 8, 100, 40, 0.4, 1])


@pytest.mark.parametrize(
    "name",
    [
        "yolov2-tiny",
        "yolov3-tiny",
        "yolov4-tiny",
        "yolov4-csp",
        "yolov7-tiny",
        "Gaussian_yolov3_BDD",
    ],
)
def test_darknet_s_raw_heads_give_darknet_s_detections(data, name):
    stored = np.load(data / f"darknet/reference/{name}.npz")
    shape = 1, 3, 96, 128
    cfg = data / f"darknet/cfg/{name}.cfg"
    metadata = load_darknet(cfg, None, input_shape=shape, batch=None, shapes_only=True).metadata
    heads = metadata["darknet"]["heads"]
    outputs = {head["output"]: stored[f"raw_{head['layer']}"][None] for head in heads}
    threshold = float(stored["detections_thresh"])
    app = application(outputs, image=shape, metadata=metadata, threshold=threshold)

    found = app.postprocess(Letterbox(1, 1, 0, 0, 128, 96), outputs)  # in fractions, as they are

    centres, sizes, rest = np.split(stored["detections"], [2, 4], axis=1)
    expected = np.hstack([np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1), rest])
    rows = np.column_stack([found.boxes, found.scores, found.classes])
    assert len(rows) == len(expected)
    assert np.abs(rows[:, None] - expected).max(axis=2).min(axis=0).max() < 1e-4


@pytest.mark.parametrize(
    "name", ["yolo-fastest-1.1", "MobileNetV2-YOLO-Fastest-voc-v2", "yoloface-500k-v2"]
)
def test_photos_give_what_darknet_finds(data, tmp_path, name):
    folder = data / "darknet/trained"
    photos = json.loads((folder / f"{name}.detections.json").read_text())["images"]
    bundle = jedic.compile(
        folder / f"{name}.cfg", target="cpu", verify=False, output=tmp_path / "m"
    )

    run_bundle(bundle, [data / photo["file"] for photo in photos], results=tmp_path / "r.jsonl")

    def corners(box, photo):
        size = [photo["width"], photo["height"]] * 2
        return (np.array([*box[:2], box[0] + box[2], box[1] + box[3]]) / size).clip(0, 1)

    matches = [
        any(
            ours["class"] == theirs["class_id"]
            and abs(ours["score"] - theirs["score"]) < 0.04
            and np.abs(corners(ours["bbox"], photo) - corners(theirs["bbox"], photo)).max() < 0.01
            for ours in json.loads(line)["detections"]
        )
        for photo, line in zip(photos, (tmp_path / "r.jsonl").read_text().splitlines())
        for theirs in photo["detections"]
        if theirs["score"] > 0.29  # another JPEG decoder moves scores across the threshold
    ]
    assert len(matches) > 40
    assert np.mean(matches) >= 0.95


def test_yolo_fastest_scores_as_in_darknet(data, tmp_path):
    cfg = data / "darknet/trained/yolo-fastest-1.1.cfg"
    bundle = jedic.compile(cfg, split="dla0+dla1:gpu@layer60", verify=False, output=tmp_path / "m")

    statistics = run_bundle(
        bundle,
        data / "coco/val2017",
        annotations=data / "coco/instances_val2017.json",
        options={"nms": 0.6},
    )

    assert statistics.scores["AP"] == pytest.approx(0.1304, abs=0.002)
    assert statistics.detections == pytest.approx(27716, rel=0.01)
