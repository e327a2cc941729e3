"""With --embed, the results are those of the NumPy code, and the host has little left to do."""

import json
from importlib import import_module

import cv2
import numpy as np
import pytest

import jedic
from jedic import InputError, JedicError, passes
from jedic.apps import Application, Image, run_bundle
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.ir.nodes import LAYER, PRECISION
from jedic.ir.seeded_inputs import sample_inputs
from jedic.passes.embed import head
from jedic.passes.embed.columns import Columns
from jedic.runtime.selftest import verify
from tests.apps.forms import FORMS
from tests.doubles.machines import JETPACKS
from tests.graphs import devices, kernel, load, ops, parse, stage_graphs
from tests.passes.embed.models import TASKS, ultralytics


def picture(width, height, seed=0):
    shape = jedic.Graph().add_input("x", [1, height, width, 3], np.uint8)
    return sample_inputs([shape], seed)["x"][0]


ON_THE_CPU = {"target": "cpu", "backend": "onnxruntime"}
# Squares, since the cells of a flat margin would tie.
PICTURES = [picture(side, side, side) for side in (96, 40, 64, 80)]


@pytest.fixture
def bundled(tmp_path):
    def compile_graph(graph, name="out", **options):
        options = options if "target" in options else {**ON_THE_CPU, **options}
        return jedic.compile(graph, output=tmp_path / f"{name}.jedic", **options)

    return compile_graph


def results(bundle, pictures=PICTURES, **options):
    manifest = bundle.manifest
    app = open_application(manifest, TaskRequest(**options))
    with jedic.Pipeline(bundle) as pipeline:
        return list(pipeline.process(map(Image.of, pictures), app.preprocess, app.postprocess))


def arrays_of(result):
    fields = getattr(result, "arrays", None) or {x: getattr(result, x) for x in vars(result)}
    return {name: array for name, array in fields.items() if array is not None}


def assert_alike(found, expected):
    """A pixel at the edge of a mask, or a picture's level, may round the other way."""
    assert len(found) == len(expected)
    for one, other in zip(map(arrays_of, found), map(arrays_of, expected)):
        assert {n: x.shape for n, x in one.items()} == {n: x.shape for n, x in other.items()}
        for name, array in other.items():
            close = np.isclose(one[name], array, atol=1 if name == "pixels" else 2e-3, rtol=2e-3)
            assert np.count_nonzero(~close) <= array.size // 1000, name


@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.slow), 4])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_gives_the_same_results(bundled, task, batch):
    make, options = TASKS[task]
    expected = results(bundled(make(1), "plain", verify=False, **options))
    assert all(len(found) for found in expected if hasattr(found, "boxes"))
    bundle = bundled(make(batch), embed=True, **options)
    (entry,) = bundle.manifest.inputs
    assert (entry.dtype, entry.shape) == ("uint8", (batch, 64, 64, 3))
    assert_alike(results(bundle), expected)


def in_int8(bundled, task, batch, split):
    make, options = TASKS[task]
    options = {
        "target": "orin",
        "split": split,
        "precision": "int8",
        "calibration": PICTURES,
        **options,
    }
    expected = results(bundled(make(batch), "plain", **options))
    bundle = bundled(make(batch), embed=True, **options)
    assert_alike(results(bundle), expected)
    return bundle


def test_in_int8_the_gpu_hands_int8_to_the_dla(bundled):
    bundle = in_int8(bundled, "detect", 1, "dla")
    assert devices(bundle) == ["gpu", "dla0", "gpu"]
    assert set(bundle.manifest.boundaries.values()) == {"int8"}
    assert bundle.manifest.stages[0].outputs[0].name in bundle.manifest.boundaries


def test_in_int8_gains_that_differ_stay_outside_the_weights(bundled):
    (stage,) = stage_graphs(in_int8(bundled, "classify", 4, "gpu"))
    assert ops(stage)[:5] == ["Cast", "Transpose", "Mul", "Add", "Conv"]


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "split"), [(1, "gpu"), (4, "dla")])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_gives_the_same_results_in_int8(bundled, task, batch, split):
    in_int8(bundled, task, batch, split)


@pytest.mark.parametrize(
    "name", ["detect, end to end", "D-FINE", "DeepStream-Yolo", "darknet's ONNX"]
)
def test_exports_that_have_chosen_already_or_part_their_outputs(bundled, name):
    graph = load(FORMS[name].model())
    expected = results(bundled(graph, "plain"))
    assert_alike(results(bundled(graph, top_k=40)), expected)


def test_only_the_chosen_boxes_are_decoded_and_in_fp32(bundled):
    graph = ultralytics(1, "pose")
    bundle = bundled(graph, target="orin", split="gpu", top_k=10)
    (stage,) = stage_graphs(bundle)
    (softmax,) = stage.find("Softmax")
    assert (softmax.outputs[0].shape, softmax.attrs[PRECISION]) == ([1, 4, 4, 10], "fp32")
    assert {node.attrs[PRECISION] for node in stage.find("Mul", "Add", "Sub")} == {"fp32"}
    assert ops(stage)[:3] == ["Cast", "Transpose", "Conv"]  # the scale and RGB are in its weights
    assert len(stage.layers) == len(graph.layers)
    assert {tensor.name: tensor.shape for tensor in bundle.manifest.outputs} == {
        "candidates": (1, 10, 6),
        "top_scores": (1, 11),
        "candidate_keypoints": (1, 10, 2, 3),
    }


@pytest.mark.parametrize(
    ("task", "side"),
    [("classes", 64), ("foreground", 64), ("own classes", 8), ("coarse classes", 8)],
)
def test_a_class_map_is_one_byte_a_pixel(task, side):
    make, options = TASKS[task]
    passes.embed(graph := make(1), **options)
    assert [(t.dtype, t.shape) for t in graph.outputs] == [(np.uint8, [1, side, side])]


def first_plane(layout="float[1, 3, 24, 32]", cast="Identity"):
    return load(parse(f"{layout} x", f"c = {cast}(x) y = Neg(c)"))


@pytest.mark.parametrize(
    ("resize", "interpolation"),
    [
        ("stretch", "darknet"),
        ("letterbox", "linear"),
        ("letterbox-corner", "nearest"),
        ("crop", "cubic"),
        ("stretch-crop", "linear"),
    ],
)
def test_a_frame_is_resized_in_the_graph_as_on_the_host(bundled, resize, interpolation):
    options = {"resize": resize, "interpolation": interpolation, "mean": 0, "std": 1, "scale": 1}
    frames, keywords = [picture(90, 40)], {"app": "features", "app_options": options}
    bundle = bundled(first_plane(), frame_size="90x40", **keywords)
    assert bundle.manifest.inputs[0].shape == (1, 40, 90, 3)
    (found,), (expected,) = (
        results(bundle, frames),
        results(bundled(first_plane(), "b", **keywords), frames),
    )
    assert np.abs(found.arrays["y"] - expected.arrays["y"]).mean() < 0.6


@pytest.mark.parametrize(
    ("layout", "cast"),
    [
        ("float[1, 24, 32, 3]", "Identity"),
        ("float[1, 1, 24, 32]", "Identity"),
        ("uint8[1, 24, 32, 3]", "Cast <to = 1>"),
        ("int8[1, 24, 32, 3]", "Cast <to = 1>"),
        ("float16[1, 3, 24, 32]", "Cast <to = 1>"),
    ],
)
@pytest.mark.parametrize("frame_size", [None, (32, 24)])
def test_any_kind_of_image_input_becomes_bytes(bundled, layout, cast, frame_size):
    graph, frames = first_plane(layout, cast), [picture(32, 24)]
    bundle = bundled(graph, preprocess="inception", embed=True, frame_size=frame_size)
    assert bundle.manifest.inputs[0].shape == (1, 24, 32, 1 if "1, 1" in layout else 3)
    assert_alike(
        results(bundle, frames), results(bundled(graph, "b", preprocess="inception"), frames)
    )


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("shapes"), 8, seed=3)


def predicted(bundle, pictures=PICTURES, **options):
    with jedic.Predictor(bundle, **options) as predict:
        return list(predict.map(pictures))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_a_picture_of_another_size_gets_what_it_would_without_a_frame_size(
    bundled, resize, converted
):
    keywords = {"preprocess": "inception", "app_options": {"resize": resize}}
    pictures = [picture(40, 90), picture(90, 40), picture(33, 33)]
    expected = predicted(bundled(first_plane(), "plain", **keywords), pictures)
    graph, keywords = first_plane(), {**keywords, "frame_size": "90x40"}
    if converted:
        passes.embed(graph, **keywords)

    found = predicted(bundled(graph, **({} if converted else keywords)), pictures)

    assert_alike(found[::2], expected[::2])
    np.testing.assert_allclose(found[1].arrays["y"], expected[1].arrays["y"], atol=0.02)


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "yolov5", "darknet", "centernet"])
@pytest.mark.parametrize("way", ["compiled", "converted", "from the DLA"])
def test_a_frame_with_more_candidates_than_the_default_loses_none(bundled, monkeypatch, task, way):
    monkeypatch.setattr(import_module("jedic.apps.tasks.embedded"), "USUAL_CANDIDATES", 3)
    make, options = TASKS[task]
    device = {"target": "orin", "split": "dla", "exact": True} if way == "from the DLA" else {}
    expected = predicted(bundled(make(2), "plain", verify=False, **device, **options))
    graph, keywords = make(2), {"embed": True, **options}
    if way == "converted":
        passes.embed(graph, **options)
        keywords = {}

    bundle = bundled(graph, **device, **keywords)

    assert bundle.manifest.outputs[0].shape == (2, 3, 6)
    assert len(bundle.manifest.outputs) == 2 + {"segment": 2, "pose": 1}.get(task, 0)
    assert max(map(len, expected)) > 3
    assert_alike(predicted(bundle), expected)


def test_a_crowd_is_whole_in_a_post_step_of_ones_own(bundled, monkeypatch):
    monkeypatch.setattr(import_module("jedic.apps.tasks.embedded"), "USUAL_CANDIDATES", 3)
    make, options = TASKS["segment"]
    bundle = bundled(make(2), embed=True, **options)
    with jedic.Predictor(bundle) as predict, jedic.Pipeline(bundle) as pipeline:
        app, expected = predict.inference.app, list(predict.map(PICTURES))
        found = list(pipeline.process(map(Image.of, PICTURES), app.preprocess, app.postprocess))
        monkeypatch.setattr(app, "postprocess_batch", lambda *_: None)
        assert_alike(list(predict.map(PICTURES)), expected)
    assert_alike(found, expected)
    assert max(map(len, expected)) > 3


def test_a_table_of_rows_is_not_transposed_whole():
    make, options = TASKS["yolov5"]
    graph = make(1)
    with graph.insert_after(graph.outputs[0]) as new:  # or the tail would undo the model's own
        new.op("Relu", graph.outputs[0])
    (_, boxes, _), own = graph.outputs[0].shape, {node.name for node in graph.nodes}
    passes.embed(graph, top_k=5, **options)
    turned = [node for node in graph.nodes if node.name not in own and node.attrs[LAYER]]
    sizes = [np.prod(node.outputs[0].shape) for node in turned if node.op == "Transpose"]
    assert max(sizes) <= boxes  # one column


def test_candidates_beyond_k_are_counted_and_the_threshold_stays_a_choice(cli, shapes):
    cli("compile", "zoo:shapes", "--target", "cpu", "--top-k", "1")
    assert "more candidates passed the threshold" in cli("run", "shapes.jedic", shapes.parent).text
    assert run_bundle("shapes.jedic", shapes.parent).overflowed == 8
    assert run_bundle("shapes.jedic", shapes.parent, options={"threshold": 1}).overflowed == 0


def test_a_converted_model_keeps_its_application(cli, shapes, tmp_path):
    cli("convert", "zoo:shapes", "-o", "own.onnx", "--embed")
    assert "--embed already" in cli("compile", "own.onnx", "--embed", status=2).err
    cli("compile", "own.onnx", "--target", "cpu", "--app-option", "threshold=0.5")
    cli("compile", "zoo:shapes", "--target", "cpu", "--app-option", "threshold=0.5")
    image = [cv2.imread(str(shapes.parent / "0001.jpg"))]
    found, expected = (results(jedic.Bundle(f"{name}.jedic"), image) for name in ("own", "shapes"))
    assert len(expected[0])
    assert_alike(found, expected)


def test_inspect_shows_the_stages_that_compile_writes(cli):
    flags = "zoo:shapes", "--target", "xavier", "--split", "dla", "--embed"
    stages = json.loads(cli("inspect", *flags, "--json").out)["stages"]
    cli("compile", *flags)
    assert [stage["devices"] for stage in stages] == [["gpu"], ["dla0"], ["gpu"]]
    assert devices(jedic.Bundle("shapes.jedic")) == ["gpu", "dla0", "gpu"]


class Brightest(Application):
    def postprocess(self, placement, outputs):
        return float(outputs["y"].max())


class Inverted(Brightest):
    def preprocess(self, image, inputs):
        return super().preprocess(Image.of(255 - image.pixels), inputs)


def test_an_application_of_ones_own_keeps_its_outputs(bundled):
    app, graph = (
        f"{__name__}:Brightest",
        load(parse("float[1, 3, 8, 8] x", "y = Conv(x, w)", w=kernel(2, 3, 1, 1))),
    )
    found = results(bundled(graph, app=app, embed=True), app=app)
    assert found == pytest.approx(results(bundled(graph, "b", app=app), app=app))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed": True}, "has no application"),
        ({"embed": True, "app": f"{__name__}:Inverted"}, "preprocess method of its own"),
        ({"embed": True, "app": "features"}, "--preprocess: imagenet, inception"),
        ({"frame_size": "1080p"}, "like 1920x1080"),
        ({"frame_size": (0, 4)}, "like 1920x1080"),
        ({"top_k": 3840}, "3,?839"),
        ({"top_k": 5, "preprocess": "unit"}, "means nothing"),
        (
            {"frame_size": "9x9", "preprocess": "unit", "app_options": {"interpolation": "area"}},
            "interpolation=linear",
        ),
    ],
)
def test_what_cannot_be_embedded_is_refused(bundled, options, message):
    with pytest.raises(InputError, match=message):
        bundled(first_plane(), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": {"mean": 0.1}}, "the option mean cannot be changed"),
        ({"app": "features"}, "the application classify cannot be changed"),
        ({"options": {"top": 4}}, "--top-k 4"),
    ],
)
def test_a_run_cannot_change_what_was_compiled_in(bundled, change, message):
    bundle = bundled(TASKS["classify"][0](1), app="classify", preprocess="unit", top_k=3)
    assert len(results(bundle, options={"resize": "stretch"})[0].classes) == 3
    with pytest.raises(InputError, match=message):
        results(bundle, **change)


@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [(head, "_fold", lambda *_: None), (Columns, "corners", Columns.join)],
)
def test_verification_catches_a_wrong_end(bundled, monkeypatch, owner, name, wrong):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises(JedicError, match="with --embed differ"):
        bundled(ultralytics(1, "detect"), embed=True)


def run_on(machines, bundled, version, task):
    (make, options), frames = TASKS[task], PICTURES[:1]
    (expected,) = results(bundled(make(1), "plain", verify=False, **options), frames)
    machines.jetson(version)
    split = "dla" if JETPACKS[version][2] else "gpu"
    bundle = bundled(make(1), target=None, split=split, frame_size="96x96", **options)
    verify(bundle.path).require_pass()
    (found,) = results(bundle, frames)
    assert all(stage.plans for stage in bundle.manifest.stages)
    if hasattr(expected, "scores"):
        assert found.scores[:3] == pytest.approx(expected.scores[:3], abs=0.02)


@pytest.mark.parametrize(
    ("version", "task"), [*zip(JETPACKS, ["classes", "classify", "pose", "centernet", "darknet"])]
)
def test_each_tensorrt_runs_a_task(machines, bundled, version, task):
    run_on(machines, bundled, version, task)


@pytest.mark.slow
@pytest.mark.parametrize("version", JETPACKS)
@pytest.mark.parametrize("task", TASKS)
def test_every_tensorrt_runs_every_task(machines, bundled, version, task):
    run_on(machines, bundled, version, task)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "precision"), [(1, "int8"), (4, "fp16")])
@pytest.mark.parametrize("task", TASKS)
def test_the_real_tensorrt_rtx_builds_every_task(bundled, task, batch, precision):
    pytest.importorskip("tensorrt_rtx")
    make, options = TASKS[task]
    data = {"calibration": PICTURES} if precision == "int8" else {}
    bundle = bundled(
        make(batch), target="rtx", precision=precision, frame_size="96x50", **data, **options
    )
    built = [(stage.devices, list(stage.plans)) for stage in bundle.manifest.stages]
    assert built == [(["gpu"], ["gpu"])] * (1 + len(bundle.manifest.resized))


def test_an_approximation_is_not_measured_on_rows_that_change_places(bundled):
    passes.embed(graph := jedic.load("zoo:shapes"))
    report = bundled(graph, target="xavier", split="dla").manifest.report
    assert not any("'candidates'" in x and "approximated" in x for x in report.warnings)
    assert report.error < 0.05
