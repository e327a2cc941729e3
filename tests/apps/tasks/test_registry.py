import json
import sys
from pathlib import Path

import pytest

from jedic import InputError
from jedic.apps.tasks.families import FAMILIES
from tests.apps.making import application, opened, task_for

EXAMPLE = Path(__file__).parents[3] / "examples/custom_application.py"


@pytest.mark.parametrize(
    ("outputs", "properties", "expected"),
    [
        ({"output0": (1, 25200, 85)}, {}, "yolov5"),
        ({"output0": (1, 84, 8400)}, {"task": "detect"}, "yolov8"),
        ({"output0": (1, 56, 8400)}, {"task": "pose", "kpt_shape": "[17, 3]"}, "yolov8"),
        ({"output": (1, 8400, 85)}, {}, "yolox"),
        ({"outputs": (1, 8400, 85)}, {}, None),
        ({"output0": (1, 300, 6)}, {"task": "detect"}, "end2end"),
        ({"n": (1, 1), "b": (1, 100, 4), "s": (1, 100), "classes": (1, 100)}, {}, "end2end"),
        ({"n": (1, 1), "b": (1, 100, 4), "s": (1, 100), "c": (1, 100)}, {}, None),
        ({"y": (None, 7)}, {}, None),
        ({"dets": (1, 100, 5), "labels": (1, 100)}, {}, "mmdeploy"),
        ({"logits": (1, 100, 92), "pred_boxes": (1, 100, 4)}, {}, "detr"),
        ({"scores": (1, 4420, 2), "boxes": (1, 4420, 4)}, {}, None),
        ({"logits": (1, 1000)}, {}, "classify"),
        ({"embedding": (1, 512)}, {}, None),
        ({"y": (1, 3, 640, 640)}, {}, None),
        ({"y": ()}, {}, None),
    ],
)
def test_an_application_is_inferred_only_where_that_is_unambiguous(outputs, properties, expected):
    assert task_for(outputs, (1, 3, 640, 640), properties=properties).name == (
        expected or "tensors"
    )


@pytest.mark.parametrize("app", sorted(set(FAMILIES) - {"tensors", "features"}))
@pytest.mark.parametrize("outputs", [{"y": ()}, {"y": (None, None)}, {"a": (1,), "b": (2, 2)}])
def test_a_model_that_does_not_fit_is_refused_with_its_shapes(app, outputs):
    with pytest.raises(InputError, match=r"needs .*\n.*takes input \[1, 3, 64, 64\]"):
        application(outputs, app)


def test_a_second_input_is_never_left_unfilled():
    model = {"y": (1, 1000)}, {"input": (1, 3, 64, 64), "size": (1, 2)}

    assert task_for(*model).name == "tensors"
    with pytest.raises(InputError, match="only input is the image"):
        task_for(*model, app="classify")


def test_a_detector_that_is_chosen_at_run_time_gets_coco_s_names():
    app = opened(task_for({"y": (1, 252, 85)}, app="tensors"), app="yolov5")

    assert app.name_of(16) == "dog"


def test_misspelt_names_get_a_suggestion():
    with pytest.raises(InputError, match="Did you mean centernet"):
        application({"y": (1, 4)}, "centrenet")


def test_stored_options_last_until_they_are_overridden():
    outputs = {"y": (1, 7, 84)}
    task = task_for(outputs, app="YOLO11", options={"threshold": "0.4", "pad": 3})

    def options(**keywords):
        return opened(task, **keywords).options

    assert (options()["threshold"], options()["pad"]) == (0.4, 3)
    assert options(scoring=True)["threshold"] == 0.005
    assert options(scoring=True, options={"threshold": 0.7})["threshold"] == 0.7
    with pytest.raises(InputError, match="threshold cannot be 25"):
        options(options={"threshold": 25})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_untidy_names(tmp_path, encoding):
    text = "# my classes\r\n stop  sign\t\r\n\r\nC# #a language\r\nключ #2\r\n\r\n"
    (tmp_path / "x.names").write_bytes(text.encode(encoding))

    app = application({"y": (1, 3)}, "classify", names=tmp_path / "x.names")

    assert app.names == ["stop sign", "C#", "ключ #2"]


def test_names_must_be_as_many_as_the_classes():
    with pytest.raises(InputError, match="2 names, but the model has 3 classes"):
        application({"y": (1, 3)}, "classify", names=["a", "b"])


@pytest.mark.parametrize(
    ("text", "names"),
    [("{1: 'b', 0: 'a'}", ["a", "b"]), ("__import__('os').getcwd()", []), ("{0: 'a'}", [])],
)
def test_an_exporter_s_names_are_read_as_data(text, names):
    assert [*task_for({"y": (1, 6, 84)}, properties={"names": text}).names] == names


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from jedic.apps import Application\n"
        "class Mine(Application):\n"
        "    defaults = {'level': 3, 'resize': 'crop'}\n"
    )
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("module")
def test_a_class_that_a_bundle_names_is_imported_only_when_asked_for():
    task = task_for({"y": (1,)}, app="mine:Mine", options={"level": "5"})
    del sys.modules["mine"]

    with pytest.raises(InputError, match="add: --app mine:Mine"):
        opened(task)
    assert "mine" not in sys.modules

    options = opened(task, app="mine:Mine").options
    assert (options["level"], options["resize"]) == (5, "crop")


@pytest.mark.usefixtures("module")
def test_an_entry_point_gives_a_short_name(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[jedic.applications]\nshort = mine:Mine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert type(application({"y": (1,)}, "short")).__name__ == "Mine"


@pytest.mark.usefixtures("module")
@pytest.mark.parametrize(
    ("app", "message"),
    [("mine:Mien", "Did you mean Mine"), ("theirs:Mine", "cannot load"), ("x.py:A", "not exist")],
)
def test_a_class_that_is_not_there(app, message):
    with pytest.raises(InputError, match=message):
        application({"y": (1,)}, app)


def test_the_example_counts_shapes(cli, pictures):
    app = f"{EXAMPLE}:Census"
    cli("compile", "zoo:shapes", "--app", app, "--no-verify", "-o", "census.jedic")

    assert "needs your permission" in cli("run", "census.jedic", pictures, status=2).err
    cli("run", "census.jedic", pictures / "0001.jpg", "--app", app, "-r", "counts.jsonl")

    boxes = json.loads((pictures / "annotations.json").read_text())["annotations"]
    counts = json.loads(Path("counts.jsonl").read_text())["result"]
    assert sum(counts.values()) == sum(box["image_id"] == 1 for box in boxes)
    assert set(counts) <= {"circle", "square", "triangle"}
