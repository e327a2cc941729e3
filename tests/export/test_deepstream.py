import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.apps.tasks.preprocessing import IMAGENET
from jedic.export.deepstream import export_deepstream
from tests.apps.forms import FORMS
from tests.doubles import deepstream
from tests.doubles.machines import JETPACKS
from tests.export.test_triton import read, serve  # noqa: F401
from tests.graphs import kernel, parse

REFUSED = {
    "obb": "rotated",
    "obb, with NMS": "rotated",
    "D-FINE": "orig_target_sizes",
    "DeepStream-Yolo": "--names",
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("pictures"), 3, seed=1).parent


@pytest.fixture(scope="module")
def images(pictures):
    return [cv2.imread(str(file)) for file in sorted(pictures.glob("*.jpg"))]


@pytest.fixture
def exported(tmp_path, request):
    """Export a bundle, move the folder as a user may, and return the element that reads it."""

    def export(bundle):
        name = export_deepstream(bundle, tmp_path / "written").name
        config = (tmp_path / "written").rename(tmp_path / "ds") / name
        if name == "config_infer.txt":
            return deepstream.Nvinfer(config)
        return deepstream.Nvinferserver(config, serve, request.getfixturevalue("read"))

    return export


def assert_same_detections(element, bundle, images, pixels=0.01, score=1e-4):
    """The last batch is short, unless the batch divides the pictures."""
    size = element.settings.batch
    batches = (images[at : at + size] for at in range(0, len(images), size))
    each = [rows for batch in batches for rows in element.detect(batch)]
    with jedic.Predictor(bundle) as detect:
        for image, rows, found in zip(images, each, detect.map(images)):
            assert len(found) > 0
            assert rows[:, 5].tolist() == found.classes.tolist()
            np.testing.assert_allclose(rows[:, 4], found.scores, atol=score)
            size = np.array(image.shape[1::-1] * 2)
            edge = size - (size / np.array(element.shape[:1:-1] * 2)).max()  # the parser's clip
            np.testing.assert_allclose(
                rows[:, :4].clip(max=edge), found.boxes.clip(max=edge), atol=pixels
            )


def shapes(tmp_path, **options):
    own = {"pad": 0, "interpolation": "linear", **options.pop("app_options", {})}
    options = {"target": "cpu", "verify": False, "app_options": own, **options}
    return jedic.compile("zoo:shapes", output=tmp_path / "shapes.jedic", **options)


def small_classifier():
    graph, random = jedic.Graph(), np.random.default_rng(0)
    x = graph.add_input("input", [1, 3, 14, 14])
    with graph.append(layer="conv") as new:
        x = new.op("Conv", x, random.normal(size=(2, 3, 3, 3)).astype(np.float32))
    with graph.append(layer="dense") as new:
        weights = random.normal(0, 0.01, (288, 7)).astype(np.float32)
        graph.add_output(new.op("MatMul", new.op("Flatten", x), weights))
    return graph


ON_A_BOARD = {"target": "orin", "split": "gpu", "precision": "fp32"}


@pytest.mark.parametrize(
    "options",
    [
        {**ON_A_BOARD, "batch": 2, "app_options": {"mean": "0.1,0,0", "std": "1,0.9,1"}},
        {**ON_A_BOARD, "frame_size": "320x240", "app_options": {"resize": "letterbox"}},
        {"split": "cpu:cpu", "embed": True, "app_options": {"resize": "letterbox-corner"}},
        {**ON_A_BOARD, "app_options": {"nms": 1, "max_detections": 2}},
        pytest.param({"split": "cpu:cpu"}, marks=pytest.mark.slow),
        pytest.param({**ON_A_BOARD, "embed": True}, marks=pytest.mark.slow),
    ],
)
def test_deepstream_would_find_what_jedic_finds(machines, exported, images, tmp_path, options):
    bundle = shapes(tmp_path, **options)
    machines.jetson()
    element = exported(bundle)
    machines.laptop()

    assert_same_detections(element, bundle, images)

    names = bundle.manifest.metadata["application"]["names"]
    assert (tmp_path / "ds/labels.txt").read_text().splitlines() == names


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_exported_or_refused_with_the_reason(build, exported, name):
    bundle = build(FORMS[name].model(), target="cpu", verify=False)
    if name in REFUSED:
        with pytest.raises(jedic.InputError, match=REFUSED[name]):
            exported(bundle)
    else:
        assert_same_detections(exported(bundle), bundle, [np.full((128, 128, 3), 90, np.uint8)])


@pytest.mark.parametrize("options", [ON_A_BOARD, {"embed": True}, {"split": "cpu:cpu"}])
def test_a_classifier_gives_probabilities_of_the_cropped_centre_of_a_large_frame(
    machines, exported, tmp_path, options, caplog
):
    options = {"app": "classify", "names": ["a;b", *"cdefgh"], "target": "cpu", **options}
    path = tmp_path / "c.jedic"
    bundle = jedic.compile(small_classifier(), app_options=IMAGENET, output=path, **options)
    image = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    machines.jetson()

    ((outputs, *_),) = exported(bundle).infer([image])

    machines.laptop()
    with jedic.Predictor(bundle) as classify:
        expected, scores = classify(image), outputs["class_probabilities"]
    assert np.argsort(-scores)[:5].tolist() == expected.classes.tolist()
    np.testing.assert_allclose(scores[expected.classes], expected.scores, atol=1e-4)
    assert (tmp_path / "ds/labels.txt").read_text() == "a,b;c;d;e;f;g;h\n"
    assert ("'a;b'" in caplog.text, "stretches" in caplog.text) == (True, True)


@pytest.fixture(scope="module")
def int8(pictures, tmp_path_factory):
    given = {"precision": "int8", "calibration": pictures, "max_loss": 1, "split": "gpu"}
    return shapes(tmp_path_factory.mktemp("int8"), target="orin", input_shape="1x3x96x96", **given)


@pytest.mark.parametrize("version", JETPACKS)
def test_an_int8_engine_is_in_int8_and_decodes_in_fp32(
    machines, int8, exported, images, tmp_path, version
):
    machines.jetson(version, "orin")
    element = exported(int8)
    built = jedic.build(shutil.copytree(int8, tmp_path / "built.jedic"))

    assert_same_detections(element, built, [cv2.resize(images[0], (96, 96))])
    if not version.startswith("11"):  # whose graph states its own types
        flags, pins = element.engine["flags"], element.engine["pins"]
        assert {"INT8", "FP16", "PREFER_PRECISION_CONSTRAINTS"} <= set(flags)
        assert {pins[name] for name in pins if "Div" in name} == {"FLOAT"}
        assert not any("Conv" in name for name in pins)


def test_a_dla_engine_keeps_its_fp16_layers_in_one_loadable(
    machines, exported, pictures, tmp_path, caplog
):
    body = "a = Conv(x, u) b = Conv <pads = [3, 3, 3, 3]> (a, v) y = Conv(b, w)"
    weights = {"u": kernel(8, 3, 1, 1), "v": kernel(8, 8, 7, 7), "w": kernel(5, 8, 8, 8)}
    model = parse("float[1, 3, 8, 8] x", body, **weights)
    options = {"target": "xavier", "split": "dla1", "precision": "int8", "calibration": pictures}
    options.update(app="classify", app_options=IMAGENET, max_loss=1, output=tmp_path / "c.jedic")
    bundle = jedic.compile(model, **options)
    machines.jetson("8.5.2.2")

    element = exported(bundle)

    engine, names = element.engine, [x.name for x in jedic.load(model).layers]
    assert ({"INT8", "FP16"} <= set(engine["flags"]), engine["core"]) == (True, 1)
    assert [engine["pins"].get(name) for name in names[:2]] == [None, "HALF"]
    assert [layer["LayerType"] for layer in engine["layers"]].count("DLA") == 1
    assert (element.keys["use-dla-core"], "moved" in caplog.text) == ("1", False)


def test_a_stale_engine_is_an_error_and_never_built_anew_by_deepstream(machines, tmp_path):
    machines.jetson()
    config = export_deepstream(shapes(tmp_path, **ON_A_BOARD), tmp_path / "ds")
    (tmp_path / "ds/model.engine").unlink()

    with pytest.raises(deepstream.Failed):
        deepstream.Nvinfer(config)


def test_on_a_board_every_stage_of_the_ensemble_gets_a_plan(machines, tmp_path):
    bundle = shapes(tmp_path, target="orin", split="dla:gpu", embed=True)
    machines.jetson()

    export_deepstream(bundle, tmp_path / "ds")

    assert len(list(tmp_path.glob("ds/triton/*/1/model.plan"))) == len(bundle.manifest.stages) + 2


def test_a_stage_that_tensorrt_cannot_take_whole_goes_to_nvinferserver(machines, tmp_path):
    options = {"app": "classify", "app_options": IMAGENET, "output": tmp_path / "c.jedic"}
    bundle = jedic.compile(small_classifier(), **ON_A_BOARD, **options)
    machines.jetson().trt.unparsed.add("MatMul")

    assert export_deepstream(bundle, tmp_path / "ds").name == "config_inferserver.txt"


def test_an_export_for_nvinfer_leaves_nothing_of_one_for_nvinferserver(machines, tmp_path):
    export_deepstream(shapes(tmp_path), tmp_path / "ds")
    assert (tmp_path / "ds" / "triton").is_dir()
    machines.jetson()

    export_deepstream(shapes(tmp_path, **ON_A_BOARD), tmp_path / "ds")

    assert not (tmp_path / "ds" / "triton").exists()


def test_an_ensemble_that_could_not_take_a_short_batch_is_refused(tmp_path):
    with pytest.raises(jedic.InputError, match="--batch 1"):
        export_deepstream(shapes(tmp_path, split="cpu:cpu", batch=2), tmp_path / "ds")


def test_a_limit_that_nvinfer_applies_to_each_class_is_told(machines, tmp_path, caplog):
    bundle = shapes(tmp_path, **ON_A_BOARD, app_options={"max_detections": 2})
    machines.jetson()
    export_deepstream(bundle, tmp_path / "ds")
    assert "2 boxes of each class" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("embed", [False, True])
def test_the_real_tensorrt_rtx_builds_the_exported_graph(tmp_path, embed):
    pytest.importorskip("tensorrt_rtx")
    export_deepstream(shapes(tmp_path, embed=embed), tmp_path / "ds")

    options = {"target": "rtx", "app": "tensors", "verify": False, "output": tmp_path / "x.jedic"}
    (model,) = tmp_path.glob("ds/triton/*/1/model.onnx")
    (stage,) = jedic.compile(model, **options).manifest.stages

    assert list(stage.plans) == ["gpu"]


def test_the_command_needs_the_board_and_replaces_only_its_own_files(machines, cli, model):
    cli("compile", "zoo:shapes", "--target", "orin", "--no-verify", "-o", "s.jedic")
    command = "export", "deepstream", "s.jedic", "-o", "ds"
    assert "export it there" in cli(*command, status=1).err
    assert not Path("ds").exists()

    board = machines.jetson()
    for _ in range(2):
        assert "nvinfer config-file-path=" in cli(*command).out

    assert not any(stage.plans for stage in jedic.Bundle("s.jedic").manifest.stages)
    Path("ds/config_infer.txt").write_text("[property]\n")
    board.trt.builds.clear()
    assert ("not written by jedic" in cli(*command, status=2).err, board.trt.builds) == (True, [])
    cli("compile", model, "--target", "cpu", "-o", "t.jedic")
    assert "export triton" in cli("export", "deepstream", "t.jedic", "-o", "x", status=2).err
