import json
from pathlib import Path

import cv2
import numpy as np
import onnx.parser
import pytest

import jedic
from jedic.apps import Mask

HEADER = '<ir_version: 8, opset_import: ["": 17]> m (float[1,3,16,16] x) => '
SAME = "(float[1,3,16,16] y) { y = Identity(x) }"
MEAN = "(float[1,3,1,1] y) { y = GlobalAveragePool(x) }"

PHOTO = np.zeros((128, 256, 3), np.uint8)
PHOTO[:, :64, 2] = PHOTO[:, 64:, 0] = 200  # a quarter red, and the rest blue


@pytest.fixture
def run(cli):
    """Return the record, the drawing and the printed line of a model's run on PHOTO."""

    def run(model, app):
        onnx.save(onnx.parser.parse_model(HEADER + model), "m.onnx")
        options = {"resize": "stretch", "mean": 0, "std": 1}
        names = None if app == "enhance" else ["red", "green", "синий"]
        jedic.compile("m.onnx", target="cpu", app=app, app_options=options, names=names)
        cv2.imwrite("blue.jpg", PHOTO)  # large enough to be decoded at reduced size
        cli("run", "m.jedic", "blue.jpg", "-r", "r.json")
        line = cli("run", "m.jedic", "blue.jpg", "--draw", "drawn").out.splitlines()[0]
        (record,) = json.loads(Path("r.json").read_text("utf-8"))
        drawing = cv2.imread("drawn/blue.jpg")
        assert drawing.shape == PHOTO.shape
        return record, np.abs(drawing.astype(int) - PHOTO).max(axis=2) > 40, line

    return run


def test_a_ranking_is_written_in_the_corner(run, cli):
    record, changed, line = run(MEAN, "classify")

    assert [entry["name"] for entry in record["top"]] == ["синий", "red", "green"]
    assert line.startswith("blue.jpg: синий 0.")
    assert changed[:40, :40].mean() > 0.9
    assert changed[:, 128:].mean() == 0
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    out = cli("run", "m.jedic", "blue.jpg", "--annotations", "labels.txt").out
    assert "top-1 1.0000  top-5 1.0000" in out


def test_a_mask_is_tinted_and_saved(run):
    record, changed, line = run(SAME, "segment")

    assert [(area["class"], area["pixels"]) for area in record["areas"]] == [(0, 8192), (2, 24576)]
    assert line == "blue.jpg: red, синий"
    assert (changed[:, :56].any(), changed[:, 72:].all()) == (False, True)
    mask = cv2.imread("drawn/blue.mask.png", cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(mask, PHOTO[..., 0] // 100)


def test_a_picture_takes_the_place_of_the_image(run):
    record, changed, line = run(SAME, "enhance")

    assert record["picture"] == {"width": 256, "height": 128}
    assert line == "blue.jpg: an image of 256x128"
    assert changed[:, 60:68].any()  # the edge is blurred by its passage through 16x16
    assert not changed[:, 96:].any()


@pytest.mark.parametrize("ending", [".tif", ".bmp"])
def test_a_result_may_attach_a_picture_of_any_usual_format(run, monkeypatch, ending):
    monkeypatch.setattr(Mask, "attachments", lambda mask: {ending: mask.classes})

    run(SAME, "segment")

    saved = cv2.imread(f"drawn/blue{ending}", cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(saved, PHOTO[..., 0] // 100)
