"""Every form of export, from its file to a run's results, with no flag."""

import json

import cv2
import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.apps import Detections, run_bundle
from jedic.apps.results import rle
from jedic.apps.tasks.storing import task_of
from tests.apps.forms import CELLS, CENTRE, CORNERS, FORMS, Form, fractions, table
from tests.apps.making import floats


@pytest.fixture
def run(tmp_path):
    """Return the record for a picture twice as large as the input, and its drawing."""

    def run(bundle, **keywords):
        cv2.imwrite(str(tmp_path / "1.png"), np.full((128, 128, 3), 90, np.uint8))
        outputs = {"results": tmp_path / "r.jsonl", "draw": tmp_path / "drawn"}
        run_bundle(bundle, tmp_path / "1.png", **outputs, **keywords)
        drawn = cv2.imread(str(tmp_path / "drawn/1.png"))
        return json.loads((tmp_path / "r.jsonl").read_text()), drawn

    return run


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_recognised_and_read(build, run, name):
    bundle = build(FORMS[name].model(), target="cpu")

    record, drawn = run(bundle)

    (found,) = record["detections"]
    assert bundle.manifest.application_name == FORMS[name].app
    assert not any("misread" in warning for warning in bundle.manifest.report.warnings)
    assert [*found["bbox"], found["score"], found["class"]] == pytest.approx(
        [16, 40, 32, 16, 0.6, 1]
    )
    assert (drawn != 90).any()
    extras = found.keys() - {"bbox", "score", "class", "name"}
    if name.startswith("segment"):
        assert cv2.boundingRect(rle.decode(found["segmentation"]).astype("u1")) == (16, 40, 16, 16)
        assert (drawn[48, 24] != 90).any()
    elif name.startswith("pose"):
        assert found["keypoints"] == pytest.approx([20, 44, 0.9, 40, 52, 0.1])
    elif name.startswith("obb"):
        assert found["angle"] == pytest.approx(0.3)
    elif "landmarks" in name:
        assert found["keypoints"] == pytest.approx([20, 44, 1, 40, 52, 1])
    else:
        assert not extras


def test_an_unlisted_export_needs_only_flags(build, run):
    odd = Form("", {"a": table(9, [1, 7, 0.6]), "b": table(9, fractions([20, 8, 28, 24]))})
    options = {"columns": "class,skip:1,score/box", "box_form": "corners-yx", "units": "fractions"}

    record, _ = run(
        build(odd.model(), target="cpu", app="table", preprocess="unit", app_options=options)
    )

    assert [(x["bbox"], x["class"]) for x in record["detections"]] == [([16, 40, 32, 16], 1)]


@pytest.mark.parametrize(
    ("row", "options", "cure"),
    [
        ([*CENTRE, -9, 2], {}, "activation=sigmoid"),
        ([*CENTRE, 0.6, 300], {}, "keypoints"),
        ([*fractions(CENTRE), 0.6, 0], {}, "units=fractions"),
        ([*CENTRE, 0.6, 0], {"box_form": "corners"}, "box_form=centre"),
        ([*CORNERS, 0.6, 0.4], {"columns": "box,score,class"}, "not whole numbers"),
    ],
)
def test_values_that_cannot_be_meant_name_the_cure(build, run, caplog, row, options, cure):
    model = Form("", {"y": table(CELLS, row)}).model()

    bundle = build(model, target="cpu", app="table", preprocess="unit", app_options=options)
    caplog.clear()
    run(bundle)

    assert any(cure in warning for warning in bundle.manifest.report.warnings)
    assert cure in caplog.text


def test_a_choice_that_contradicts_the_metadata_is_refused(build):
    with pytest.raises(InputError, match="contradicts the model"):
        build(FORMS["pose"].model(), app="yolov5")


def test_extras_survive_indexing():
    extras = np.eye(2, dtype=bool)[:, None], floats([[[1, 2, 3]], [[4, 5, 6]]]), floats([7, 8])
    second = Detections(np.zeros((2, 4)), floats([1, 1]), np.arange(2), *extras)[np.array([1])]

    assert second.masks.tolist() == [[[False, True]]]
    assert (second.keypoints.tolist(), second.angles.tolist()) == ([[[4, 5, 6]]], [8])


def test_depth_comes_at_the_image_s_size_and_in_colour(build, run, tmp_path):
    ramp = np.tile(np.arange(16.0), (1, 16, 1))

    record, drawn = run(
        build(Form("", {"predicted_depth": ramp}).model(), target="cpu", preprocess="unit")
    )

    depth = cv2.imread(str(tmp_path / "drawn/1.depth.tiff"), cv2.IMREAD_UNCHANGED)
    assert record["depth"] == pytest.approx({"min": 0, "mean": 7.5, "max": 15}, abs=1e-3)
    assert (depth.shape, depth[0, 63]) == ((128, 128), pytest.approx(7.4375, abs=0.03))
    assert len(set(drawn[0, 64])) == 3


def test_features_are_the_outputs(build, run):
    record, _ = run(build(Form("", {"y": [[1, 2, 3]]}).model(), target="cpu", preprocess="unit"))

    assert record["features"] == {"y": [1, 2, 3]}


def test_the_pre_processing_is_printed_with_where_it_came_from(cli, build):
    known = cli("inspect", build(FORMS["pose"].model()).path).out
    assert "Pre-processing: letterbox, RGB, x / 255 (by the model's metadata)." in known


def test_a_cut_tail_keeps_the_pre_processing(tmp_path):
    graph = jedic.load("zoo:shapes")

    trunk = graph.extract(outputs=[graph.layer(3).output])
    bundle = jedic.compile(trunk, target="cpu", output=tmp_path / "b")

    task = task_of(bundle.manifest)
    assert (task.name, task.preprocessing.interpolation) == ("features", "darknet")
    assert (task.preprocessing.mean, task.preprocessing.resize) == ((0, 0, 0), "stretch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "labels", "measure", "peer"),
    [
        ("yolov8n_dynamic_int8", "instances", "AP", 0.3657),
        ("yolov8n-seg_dynamic_int8", "masks", "mask AP", 0.2063),
        ("yolo11n-pose_qdq", "keypoints", "keypoint AP", 0.4667),
    ],
)
def test_trained_models_score_as_in_ultralytics(data, tmp_path, model, labels, measure, peer):
    bundle = jedic.compile(data / f"modern/{model}.onnx", target="orin", output=tmp_path / "b")

    run = run_bundle(
        bundle, data / "coco/val2017", annotations=data / f"coco/{labels}_val2017.json"
    )

    assert run.scores[measure] > peer - 0.01
