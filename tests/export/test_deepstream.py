from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import jedic
from jedic.apps.evaluation.shapes import write_dataset
from jedic.apps.tasks.preprocessing import IMAGENET
from jedic.export.deepstream import export_deepstream
from jedic.models.calibration_cache import read_cache
from jedic.runtime.host.sessions import Session
from tests.apps.forms import FORMS
from tests.doubles import deepstream
from tests.export.test_triton import read, serve  # noqa: F401

REFUSED = {
    "obb": "rotated",
    "obb, with NMS": "rotated",
    "D-FINE": "orig_target_sizes",
    "DeepStream-Yolo": "--names",
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("pictures"), 3, seed=1).parent


@pytest.fixture
def exported(tmp_path, request):
    """Export a bundle, and return its settings, a function that runs it, and its input's shape."""

    def export(bundle):
        config = export_deepstream(bundle, tmp_path / "ds")
        if config.name == "config_infer.txt":
            keys, settings = deepstream.read_infer_config(config)
            model = config.parent / keys["onnx-file"]
            onnx.checker.check_model(str(model), full_check=True)
            (entry,) = onnx.load(model).graph.input
            shape = [size.dim_value for size in entry.type.tensor_type.shape.dim]
            assert keys.getint("batch-size") == shape[0]
            return settings, lambda x: Session(model, simulate=True).run({entry.name: x}), shape
        keys, settings = deepstream.read_server_config(config)
        parse, root, name = request.getfixturevalue("read"), Path(keys["root"]), keys["model_name"]
        (entry,) = parse(root / name).input
        return settings, lambda x: serve(parse, root, name, {entry.name: x}), list(entry.dims)

    return export


def assert_same_detections(export, bundle, images, pixels=0.01, score=1e-4):
    with jedic.Predictor(bundle) as detect:
        for image, found in zip(images, detect.map(images)):
            rows = deepstream.detect(*export, image)
            assert len(found) > 0
            assert rows[:, 5].tolist() == found.classes.tolist()
            np.testing.assert_allclose(rows[:, 4], found.scores, atol=score)
            size = np.array(image.shape[1::-1] * 2)
            edge = size - (size / np.array(export[2][:1:-1] * 2)).max()  # where the parser clips
            np.testing.assert_allclose(
                rows[:, :4].clip(max=edge), found.boxes.clip(max=edge), atol=pixels
            )


def shapes(tmp_path, **options):
    own = {"pad": 0, "interpolation": "linear", **options.pop("app_options", {})}
    options = {"target": "cpu", "verify": False, "app_options": own, **options}
    return jedic.compile("zoo:shapes", output=tmp_path / "shapes.jedic", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "app_options": {"resize": "letterbox", "mean": "0.1,0,0", "std": "1,0.9,1"}},
        {"frame_size": "320x240", "app_options": {"resize": "letterbox"}},
        {"split": "cpu:cpu", "embed": True, "app_options": {"resize": "letterbox-corner"}},
        pytest.param({"split": "cpu:cpu"}, marks=pytest.mark.slow),
        pytest.param({"embed": True}, marks=pytest.mark.slow),
    ],
)
def test_deepstream_would_find_what_jedic_finds(exported, pictures, tmp_path, options):
    bundle = shapes(tmp_path, **options)
    images = [cv2.imread(str(file)) for file in pictures.glob("*.jpg")]

    assert_same_detections(exported(bundle), bundle, images)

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


@pytest.mark.parametrize("options", [{}, {"embed": True}, {"split": "cpu:cpu"}])
def test_a_classifier_gives_probabilities_of_the_cropped_centre(
    exported, tmp_path, options, caplog
):
    graph, random = jedic.Graph(), np.random.default_rng(0)
    x = graph.add_input("input", [1, 3, 14, 14])
    with graph.append(layer="conv") as new:
        x = new.op("Conv", x, random.normal(size=(2, 3, 3, 3)).astype(np.float32))
    with graph.append(layer="dense") as new:
        weights = random.normal(0, 0.01, (288, 7)).astype(np.float32)
        graph.add_output(new.op("MatMul", new.op("Flatten", x), weights))
    options = {"app": "classify", "names": ["a;b", *"cdefgh"], "target": "cpu", **options}
    bundle = jedic.compile(graph, app_options=IMAGENET, output=tmp_path / "c.jedic", **options)
    image = random.integers(0, 256, (40, 40, 3), np.uint8)

    settings, run, shape = exported(bundle)

    ((scores,),) = run(deepstream.preprocess(settings, image, shape)[0]).values()
    with jedic.Predictor(bundle) as classify:
        expected = classify(image)
    assert np.argsort(-scores)[:5].tolist() == expected.classes.tolist()
    np.testing.assert_allclose(scores[expected.classes], expected.scores, atol=1e-4)
    assert (tmp_path / "ds/labels.txt").read_text() == "a,b;c;d;e;f;g;h\n"
    assert ("'a;b'" in caplog.text, "stretches" in caplog.text) == (True, True)


@pytest.mark.slow
def test_int8_on_the_gpu_is_in_the_graph(exported, pictures, tmp_path):
    bundle = shapes(tmp_path, target="orin", split="gpu", precision="int8", calibration=pictures)
    images = [cv2.imread(str(file)) for file in pictures.glob("*.jpg")]

    assert_same_detections(exported(bundle), bundle, images)

    keys, _ = deepstream.read_infer_config(tmp_path / "ds/config_infer.txt")
    nodes = {node.name: node.op_type for node in onnx.load(tmp_path / "ds/model.onnx").graph.node}
    pinned = [nodes[each.split(":")[0]] for each in keys["layer-device-precision"].split(";")]
    assert (keys["network-mode"], "Div" in pinned, "Conv" in pinned) == ("1", True, False)
    assert "QuantizeLinear" in nodes.values()


def test_int8_on_a_dla_comes_with_its_ranges(pictures, tmp_path):
    graph, weights = jedic.Graph(), np.random.default_rng(0).normal(size=(8, 3, 4, 4))
    x = graph.add_input("input", [1, 3, 4, 4])
    with graph.append(layer="conv") as new:
        graph.add_output(new.op("Conv", x, weights.astype(np.float32)))
    options = {"target": "orin", "split": "dla1", "precision": "int8", "calibration": pictures}
    bundle = jedic.compile(
        graph, app="classify", app_options=IMAGENET, output=tmp_path / "c.jedic", **options
    )

    keys, _ = deepstream.read_infer_config(export_deepstream(bundle, tmp_path / "ds"))

    ranges = read_cache(tmp_path / "ds" / keys["int8-calib-file"])
    convolutions = [
        x for x in onnx.load(tmp_path / "ds/model.onnx").graph.node if x.op_type == "Conv"
    ]
    assert (keys["enable-dla"], keys["use-dla-core"]) == ("1", "1")
    assert {node.input[0] for node in convolutions} <= ranges.keys()


def test_on_a_board_every_stage_of_the_ensemble_gets_a_plan(machines, tmp_path):
    machines.jetson()
    bundle = shapes(tmp_path, target="orin", split="dla:gpu", embed=True)

    export_deepstream(bundle, tmp_path / "ds")

    assert len(list(tmp_path.glob("ds/triton/*/1/model.plan"))) == len(bundle.manifest.stages) + 2


@pytest.mark.slow
@pytest.mark.parametrize("embed", [False, True])
def test_the_real_tensorrt_rtx_builds_the_exported_graph(tmp_path, embed):
    pytest.importorskip("tensorrt_rtx")
    export_deepstream(shapes(tmp_path, target="orin", split="gpu", embed=embed), tmp_path / "ds")

    options = {"target": "rtx", "app": "tensors", "verify": False, "output": tmp_path / "x.jedic"}
    (stage,) = jedic.compile(tmp_path / "ds/model.onnx", **options).manifest.stages

    assert list(stage.plans) == ["gpu"]


def test_the_command_replaces_only_its_own_files(cli, model):
    cli("compile", "zoo:shapes", "--target", "cpu", "--no-verify", "-o", "s.jedic")
    assert "nvinfer config-file-path=" in cli("export", "deepstream", "s.jedic", "-o", "ds").out
    (engine := Path("ds/model.onnx_b1_gpu0_fp32.engine")).touch()

    cli("export", "deepstream", "s.jedic", "-o", "ds")

    assert not engine.exists()
    Path("ds/config_infer.txt").write_text("[property]\n")
    assert (
        "not written by jedic" in cli("export", "deepstream", "s.jedic", "-o", "ds", status=2).err
    )
    cli("compile", model, "--target", "cpu", "-o", "t.jedic")
    assert "export triton" in cli("export", "deepstream", "t.jedic", "-o", "x", status=2).err
