import json

import numpy as np
import pytest

import jedic
from jedic.apps import Image, run_bundle
from jedic.runtime.batches import Row
from tests.apps.making import application, assert_found, floats, opened, result, task_for

CELLS = 8 * 8 + 4 * 4 + 2 * 2  # of a 64x64 input
# A 128x64 image is letterboxed to rows 16 to 48, so the box 8, 20, 24, 28 is this:
FOUND = [16, 8, 48, 24, 0.6, 1]


def test_yolov5():
    table = np.zeros((1, 3 * CELLS, 7), np.float32)
    table[0, 5], table[0, 9] = [16, 24, 16, 8, 0.8, 0.1, 0.75], [17, 24, 16, 8, 0.7, 0.1, 0.75]

    assert_found(result(application({"y": table}), {"y": table}), FOUND)


def test_yolov8():
    table = np.zeros((1, 6, CELLS), np.float32)
    table[0, :, 5], table[0, :, 9] = [16, 24, 16, 8, 0.1, 0.6], [17, 24, 16, 8, 0.1, 0.5]

    assert_found(result(application({"y": table}), {"y": table}), FOUND)


@pytest.mark.parametrize(
    ("box", "decoded"), [([0, 0.5, 0, np.log(0.5)], False), ([16, 8, 16, 8], True)]
)
def test_yolox(box, decoded):
    table = np.zeros((1, CELLS, 7), np.float32)
    table[0, 64 + 1] = [*box, 0.8, 0.1, 0.75]  # column 1 of the grid at stride 16

    assert_found(
        result(
            application({"output": table}, units="pixels" if decoded else "cells"),
            {"output": table},
        ),
        FOUND,
    )


BOXES, SCORES = floats([[8, 20, 24, 28], [0, 0, 9, 9]]), floats([0.6, 0.1])
CLASSES = np.array([1, 0], np.int32)


@pytest.mark.parametrize(
    "outputs",
    [
        {"n": np.int32([[1]]), "b": BOXES[None], "s": floats([[0.6, 0.9]]), "c": CLASSES[None]},
        {"b": BOXES, "c": CLASSES, "s": SCORES},
        {"y": floats([np.column_stack([BOXES, SCORES, CLASSES])])},
        {"dets": floats([np.column_stack([BOXES, SCORES])]), "l": CLASSES[None]},
    ],
    ids=["counted", "separate", "rows", "mmdeploy"],
)
def test_models_with_nms_inside(outputs):
    assert_found(result(application(outputs, "end2end"), outputs), FOUND)


def test_indexed_rows_go_to_their_own_image_of_the_batch():
    outputs = Row(y=floats(np.column_stack([[1, 0], BOXES, CLASSES, [0.6, 0.9]])))
    outputs.index = 1

    assert_found(
        result(application({"y": (None, 7)}, columns="image,box,class,score"), outputs), FOUND
    )


def test_detr_ignores_the_empty_class_and_fills_its_mask():
    logits = np.full((1, 2, 92), -30, np.float32)
    logits[0, 0, [18, 91]], logits[0, 1, 91] = np.log([0.3, 0.7]), 0
    outputs = {"pred_boxes": floats([[[0.25, 0.25, 0.25, 0.25]] * 2]), "logits": logits}
    inputs = {"pixels": np.zeros((1, 3, 64, 64), np.float32), "mask": np.zeros((1, 64, 64), int)}
    app = opened(task_for(outputs, inputs))

    placement = app.preprocess(Image.of(np.zeros((64, 128), np.uint8)), inputs)

    assert_found(app.postprocess(placement, outputs), [16, 8, 48, 24, 0.3, 18])
    assert app.name_of(18) == "dog"
    assert inputs["mask"].all()


def test_detr_with_sigmoids():
    outputs = {"logits": floats([[[-9, 0, -9]]]), "boxes": floats([[[0.25, 0.25, 0.25, 0.25]]])}

    found = result(application(outputs, "detr", activation="sigmoid"), outputs)

    assert_found(found, [16, 8, 48, 24, 0.5, 1])


@pytest.mark.parametrize("pooled", [True, False])
def test_centernet_keeps_the_best_peaks(pooled):
    heat = np.full((1, 2, 16, 16), 1e-4, np.float32)
    heat[0, 1, 5, 3:5], heat[0, 0, 9, 9], heat[0, 0, 1, 1] = [0.6, 0.55], 0.4, 0.3
    outputs = {"wh": np.ones_like(heat) * floats([[[4]], [[2]]]), "reg": np.ones_like(heat)}
    if pooled:
        padded = np.pad(heat, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
        outputs.update(hm=heat, hm_max=windows.max(axis=(4, 5)))
    else:
        outputs.update(hm=np.log(heat / (1 - heat)))

    found = result(application(outputs, "centernet", max_detections=2), outputs)

    assert_found(found, FOUND, [64, 40, 96, 56, 0.4, 0])


def test_yolox_nano_finds_the_dog_the_bicycle_and_the_vehicle(data, tmp_path):
    model = data / "onnx/yolox_nano.onnx"
    bundle = jedic.compile(model, target="cpu", verify=False, output=tmp_path / "m")

    run_bundle(bundle, data / "photos/dog.jpg", results=tmp_path / "r.jsonl")

    boxes = {}
    for found in json.loads((tmp_path / "r.jsonl").read_text())["detections"]:
        boxes.setdefault(found["name"].replace("truck", "car"), found["bbox"])
    assert boxes["dog"] == pytest.approx([130, 215, 190, 325], abs=25)
    assert boxes["car"] == pytest.approx([465, 78, 225, 95], abs=25)
    assert boxes["bicycle"] == pytest.approx([90, 130, 480, 300], abs=50)
