"""`jedic compare`, on the CPU."""

import json

import numpy as np
import pytest

import jedic
from benchmarks.comparing import with_fault
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.comparison.layer_noise import SAME, Noise
from jedic.passes.int8.dequantizing import dequantize, is_quantized
from jedic.passes.int8.scheme import is_weighted
from tests.apps.clips import write_clip
from tests.differential.blocks import random_network
from tests.doubles.machines import WITH_DLA
from tests.graphs import chain, feed, kernel, load, noise, parse, random_model, save
from tests.passes.int8.test_budget import CLASSIFY, classifier, pictures

SIZE = "1x3x96x96"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    write_dataset(folder := tmp_path_factory.mktemp("photos"), 5, seed=3)
    return folder


@pytest.fixture(scope="module")
def shapes():
    return jedic.load("zoo:shapes", input_shape=SIZE)


@pytest.fixture(scope="module")
def int8(shapes, photos, tmp_path_factory):
    return jedic.compile(
        shapes,
        split="dla:gpu@layer7",
        precision="int8",
        calibration=photos,
        max_loss=1,
        output=tmp_path_factory.mktemp("int8") / "int8.jedic",
    )


def snr(found, exact):
    return 10 * np.log10(np.sum(np.square(exact)) / np.sum(np.square(found - exact)))


def test_a_model_agrees_with_itself(shapes, photos):
    found = jedic.compare(shapes, shapes, photos)
    assert (found.agreement, found.first_layer, found.samples, found.images) == (1, None, 5, [])
    assert {layer.snr_db for layer in (*found.layers, *found.outputs)} == {SAME}


def test_each_snr_is_that_of_the_layers_own_values():
    exact, x = load(chain("Conv", "Relu", "Conv", "Conv")), noise(3, 8, 16, 16)
    faulty = with_fault(exact, 1, 0.05)
    found = jedic.compare(exact, faulty, x)

    def values(graph, layer):
        return np.array([graph.run(frame, layer)[layer] for frame in x])

    expected = [snr(values(faulty, n), values(exact, n)) for n in ("layer1", "layer2")]
    assert [layer.snr_db for layer in found.layers] == pytest.approx([SAME, *expected], abs=0.01)
    (output,) = found.outputs
    largest = np.abs(values(faulty, "y") - values(exact, "y")).max()
    assert (output.snr_db, output.largest_error) == pytest.approx((expected[-1], largest), abs=0.01)
    assert (found.measure, found.first_layer, found.worst_layers) == ("cosine", 1, [1])


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("kind", ["weights", "node", "operator"])
def test_a_planted_fault_is_named_whichever_side_has_it(shapes, photos, kind, swapped):
    faulty = with_fault(shapes, 4, 0.002) if kind == "weights" else shapes.copy()
    if kind == "node":
        with faulty.insert_after("layer4") as new:
            new.op("Mul", "layer4", 1.01)
    elif kind == "operator":
        faulty.layer(4).nodes[-1].op = "Min"
    found = jedic.compare(*[shapes, faulty][:: -1 if swapped else 1], photos, limit=1)
    assert (found.first_layer, found.worst_layers, found.flags) == (4, [4], None)


def test_every_faulty_layer_is_named_and_none_that_only_follows_one(shapes, photos):
    faulty = with_fault(with_fault(shapes, 2, 0.5), 6, 0.01)
    assert jedic.compare(shapes, faulty, photos, limit=1).worst_layers == [2, 6]


@pytest.mark.parametrize("layer", [2, 14])
def test_a_fault_is_told_from_the_noise_of_int8(shapes, int8, photos, layer):
    found = jedic.compare(with_fault(shapes, layer, 0.2), int8, photos, limit=1)
    assert (found.first_layer, found.worst_layers) == (layer, [layer])


def test_a_layer_that_is_spoilt_inside_an_int8_bundle_is_named(build):
    def spoil(compilation):
        conv = compilation.graph.layer(1).nodes[0]
        compilation.graph.set_input(conv, 1, conv.inputs[1].values[..., ::-1].copy())

    model, x = chain("Conv", "Conv", "Conv"), noise(2, 8, 16, 16)
    at = [each.__name__ for each in jedic.PASSES].index("split")
    passes = [*jedic.PASSES[:at], spoil, *jedic.PASSES[at:]]
    bundle = build(model, precision="int8", calibration=x, verify=False, passes=passes)
    assert jedic.compare(model, bundle, x).worst_layers == [1]


def test_equalized_tensors_are_compared_in_the_models_own_scale(shapes, int8, photos):
    found = jedic.compare(int8, shapes, photos, limit=2)
    assert all(12 < layer.snr_db < 60 for layer in found.layers)
    assert len(found.layers) == sum(bool(layer.nodes) for layer in shapes.layers)
    assert found.flags.startswith("--fp16-fallback ")
    as_a_graph = jedic.compare(shapes, jedic.load(int8), photos, limit=2)
    assert min(layer.snr_db for layer in as_a_graph.layers) > 12


def test_the_flag_that_is_named_recovers_more_than_other_layers_do(build, cli):
    lines = [f"t{n + 1} = Conv(t{n}, w{n}, b{n}) " for n in range(5)]
    constants = {f"w{n}": kernel(8, 8, 1, 1, seed=n) for n in range(5)}
    constants.update({f"b{n}": np.zeros(8, "f") for n in range(5)})
    # An offset that the next layer takes off again leaves INT8 few levels in between.
    constants.update(b2=np.full(8, 60, "f"), b3=-60 * constants["w3"].sum((1, 2, 3)))
    model, x = parse("float[1, 8, 8, 8] t0", "".join(lines), "t5", **constants), noise(8, 8, 8, 8)
    given = {"precision": "int8", "calibration": x, "max_loss": 9, "exact": True}

    def compared(fallback):
        return jedic.compare(model, build(model, fp16_fallback=fallback, **given), x)

    found = compared("0")
    assert (found.first_layer, found.flags) == (3, "--fp16-fallback 0,3")
    assert max(found.layers, key=lambda layer: layer.sensitivity).index == 3
    mended, other = (compared(layers).outputs[0].snr_db for layers in ("0,3", "0,2"))
    assert mended > other + 10


def test_pictures_beyond_the_calibrated_range_call_for_calibration(build):
    given = {"precision": "int8", "max_loss": 1, "exact": True}
    model, x = chain("Conv", "Relu", "Conv", "Conv"), noise(4, 8, 16, 16)
    bundle = build(model, calibration=x, **given)
    assert "--calibration" not in jedic.compare(model, bundle, x).flags
    assert "--calibration" in jedic.compare(model, bundle, 5 * x).flags


def test_a_quantized_model_parts_from_its_float_self_by_its_rounding_and_from_a_copy_by_a_fault():
    exact, x = load(chain("Conv", "Relu", "Conv", "Relu", "Conv")), noise(2, 8, 16, 16)
    jedic.passes.quantize(quantized := exact.copy(), x)
    found = jedic.compare(exact, quantized, x)
    assert (found.first_layer, found.flags) == (0, None)
    assert "as the quantized model does" in found.cause
    assert all(20 < layer.snr_db < 60 for layer in found.layers)
    with (faulty := quantized.copy()).insert_after(faulty.layer(1).nodes[0].outputs[0]) as new:
        new.op("Mul", faulty.layer(1).nodes[0].outputs[0], 1.05)
    assert jedic.compare(quantized, faulty, x).worst_layers == [1]


def test_an_approximation_is_named_with_its_flag(build):
    model, x = chain("Conv", "Conv", "Mish", "Conv"), noise(2, 8, 16, 16)
    found = jedic.compare(model, build(model, "dla"), x)
    assert (found.first_layer, found.flags) == (1, "--exact")
    assert jedic.compare(model, build(model, "dla", exact=True), x).first_layer is None


def test_a_layer_that_reads_from_inside_an_approximated_one_is_not_blamed(build):
    bundle = build(model := random_network(199), "dla:gpu", target="xavier")
    found = jedic.compare(model, bundle, feed(bundle.manifest))
    assert (found.first_layer, found.flags) == (2, "--exact")


def test_bundles_of_other_batches_and_with_embedding_agree(shapes, photos, tmp_path):
    given = {"target": "orin", "input_shape": SIZE, "verify": False}
    three = jedic.compile("zoo:shapes", batch=3, output=tmp_path / "3.jedic", **given)
    two = jedic.compile(
        "zoo:shapes", batch=2, frame_size="320x200", output=tmp_path / "2.jedic", **given
    )
    plain = jedic.compare("zoo:shapes", three, photos)  # at the bundle's size, and not its own
    assert (plain.agreement, plain.first_layer, plain.samples) == (1, None, 5)
    embedded = jedic.compare(three, two, photos)
    assert embedded.agreement > 0.95
    assert len(embedded.layers) == len(plain.layers)
    assert min(layer.snr_db for layer in embedded.layers) > 30
    assert embedded.flags in (None, "--no-embed")


def test_a_model_takes_its_bundles_pre_processing_and_two_bundles_keep_their_own(build, tmp_path):
    model, images = classifier(0), [*pictures(6)]
    first = build(model, app="classify", preprocess="imagenet", output=tmp_path / "a.jedic")
    second = build(model, app="classify", preprocess="unit", output=tmp_path / "b.jedic")
    found = jedic.compare(model, first, images)
    assert (found.measure, found.agreement, found.first_layer) == ("top-1 agreement", 1, None)
    found = jedic.compare(first, second, images)
    assert found.first_layer == 0
    assert "--app-option mean=0.485,0.456,0.406" in found.flags
    with pytest.raises(jedic.InputError, match="--preprocess"):
        jedic.compare(model, model, images)


def test_a_bundle_with_other_pre_processing_than_its_model_knows_does_not_pass(cli, photos):
    size = "--input-shape", SIZE, "--no-verify"
    cli("compile", "zoo:shapes", *size, "--preprocess", "imagenet")
    found = jedic.compare("zoo:shapes", "shapes.jedic", photos, limit=2)
    assert (found.first_layer, found.agreement < 0.9) == (0, True)
    cli("compile", "zoo:shapes", *size, "--preprocess", "imagenet", *found.flags.split())
    assert jedic.compare("zoo:shapes", "shapes.jedic", photos, limit=2).first_layer is None


def test_other_anchors_are_told_from_other_layers(shapes, photos):
    other = shapes.copy()
    for head in other.metadata["darknet"]["heads"]:
        head["anchors"] = (2 * np.array(head["anchors"])).tolist()
    found = jedic.compare(shapes, other, photos, limit=2)
    assert (found.agreement < 0.5, found.first_layer) == (True, None)
    assert "decode their outputs in different ways" in found.cause


def test_objects_that_only_the_second_side_finds_count(shapes, photos):
    blind = shapes.copy()
    with blind.insert_after("layer16") as new, blind.insert_after("layer23") as other:
        new.op("Sub", "layer16", 50.0)
        other.op("Sub", "layer23", 50.0)
    found = jedic.compare(blind, shapes, photos, limit=2)
    assert (found.agreement, found.images[0].a, found.images[0].agreement) == (0, "nothing", 0)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_layer_that_only_one_side_has_is_named(swapped):
    w = kernel(8, 8, 1, 1)
    short = parse("float[1, 8, 4, 4] x", "a = Conv(x, w) y = Conv(a, w)", w=w)
    long = parse("float[1, 8, 4, 4] x", "a = Conv(x, w) s = Softmax(a) y = Conv(s, w)", w=w)
    found = jedic.compare(*[short, long][:: -1 if swapped else 1], noise(1, 8, 4, 4))
    assert found.worst_layers == [1]
    assert found.cause == f"Only g ({'A' if swapped else 'B'}) has a Softmax there, as its layer 1."


def test_an_output_without_a_counterpart_is_never_passed_over():
    first = parse("float[1, 2, 4, 4] x", "y = Relu(x) z = GlobalMaxPool(y)", "y,z")
    second = parse("float[1, 2, 4, 4] x", "y = Relu(x) z = Flatten(y)", "y,z")
    found = jedic.compare(first, second, noise(1, 2, 4, 4))
    assert found.unpaired_outputs == ["z"]
    assert "only one side has an output like z" in found.cause


def test_another_activation_is_not_put_down_to_int8(build):
    x = noise(2, 8, 16, 16)
    bundle = build(chain("Conv", "Conv", "Relu", "Conv"), precision="int8", calibration=x)
    found = jedic.compare(chain("Conv", "Conv", "LeakyRelu", "Conv"), bundle, x)
    assert (found.worst_layers, found.flags) == ([1], None)


def test_an_activation_that_only_one_side_reads_past_is_no_fault(build):
    x = feed(load(model := random_model(498)))
    bundle = build(model, "dla", precision="int8", calibration=[x, x], max_loss=9)
    assert "something else" not in jedic.compare(model, bundle, x).cause


def test_two_int8_bundles_part_where_their_precisions_do(build, tmp_path):
    model, x = chain("Conv", "Conv", "Conv", "Conv"), noise(2, 8, 16, 16)
    given = {"precision": "int8", "calibration": x, "exact": True}
    lifted = build(model, fp16_fallback="1", output=tmp_path / "lifted.jedic", **given)
    found = jedic.compare(build(model, **given), lifted, x)
    assert (found.worst_layers, found.flags) == ([1], None)


def test_the_pictures_that_differ_most_come_first_and_the_noisiest_is_among_them():
    exact, images = load(classifier(0)), pictures(30)
    faulty = with_fault(exact, 2, 1.5)
    found = jedic.compare(exact, faulty, [*images], **CLASSIFY)

    ready = images[..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1
    a, b = (np.concatenate([graph.run(x)["y"] for x in ready]) for graph in (exact, faulty))
    changed, noisiest = np.flatnonzero(a.argmax(1) != b.argmax(1)), np.argmin([*map(snr, b, a)])
    assert 0 < found.agreement == pytest.approx(1 - len(changed) / 30)
    *first, last = found.images
    assert {each.name for each in first} <= {f"input {n}" for n in changed}
    assert [x.snr_db for x in first] == sorted(x.snr_db for x in first)
    assert last.name == f"input {noisiest}"  # though its answer is the same


@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_with_two_inputs_does_not_part_from_its_bundle(build, seed):
    bundle = build(model := random_model(seed), "dla:gpu", exact=True)
    found = jedic.compare(model, bundle, feed(bundle.manifest))
    assert (found.first_layer, found.agreement) == (None, pytest.approx(1))
    assert "do not diverge" in found.cause


def test_outputs_whose_size_depends_on_the_data_are_compared(build):
    model, x = parse("float[1, 8] x", "r = Relu(x) y = NonZero(r)", "int64[2, N] y"), noise(3, 8)
    other = parse("float[1, 8] x", "r = Abs(x) y = NonZero(r)", "int64[2, N] y")
    assert jedic.compare(model, build(model, target="cpu"), x).outputs[0].snr_db == SAME
    found = jedic.compare(model, other, x)
    assert (found.first_layer, found.outputs[0].snr_db) == (0, 0)


def test_other_networks_are_compared_by_their_results_alone():
    first = parse("float[1, 4] x", "y = Softmax(x)")
    second = parse(
        "float[1, 4] z", "e = Exp(z) s = ReduceSum(e, last) p = Div(e, s)", "p", last=[1]
    )
    found = jedic.compare(first, second, noise(3, 4))
    assert (found.agreement, found.layers) == (pytest.approx(1), [])
    with pytest.raises(jedic.InputError, match="do not take the same arrays"):
        jedic.compare(first, chain("Conv"), noise(3, 4))


def test_infinities_agree_only_with_themselves():
    masked = np.array([1, -np.inf, np.nan, 3e38], "f")
    assert Noise().add(masked, masked).snr_db == SAME
    assert Noise().add(masked, np.ones(4, "f")).snr_db == -SAME


def test_a_layer_that_gives_nan_is_named_in_valid_json(cli, tmp_path):
    save(chain("Conv", "Conv", "Abs", "Conv"), tmp_path / "a.onnx")
    save(chain("Conv", "Conv", "Log", "Conv"), tmp_path / "b.onnx")
    np.save(tmp_path / "x.npy", noise(2, 8, 16, 16))
    printed = cli("compare", "a.onnx", "b.onnx", "x.npy", "--json").out
    found = json.loads(printed, parse_constant=pytest.fail)
    assert (found["first_layer"], found["agreement"]) == (1, 0)
    assert found["outputs"][0]["largest_error"] is None
    assert [(x["index"], x["snr_db"]) for x in found["layers"]] == [
        (0, SAME),
        (1, -SAME),
        (2, -SAME),
    ]


def test_the_command_leads_with_the_verdict_and_fits_a_screen(cli, int8, photos, tmp_path):
    lines = cli("compare", "zoo:shapes", int8.path, photos, "--html", "page.html").out.splitlines()
    assert "on 5 samples: agreement " in lines[0]
    assert lines[1].startswith("They diverge at layer ")
    assert len(lines) <= 24
    assert 'src="data:image/jpeg' in (tmp_path / "page.html").read_text()


def test_a_video_is_compared_and_a_damaged_picture_skipped(cli, photos, tmp_path):
    write_clip(tmp_path / "clip.avi", 5)
    (tmp_path / "bad.jpg").write_bytes(b"no picture")
    given = "zoo:shapes", "zoo:shapes", "bad.jpg", "clip.avi", "--input-shape", SIZE, "--limit", 4
    done = cli("compare", *given, "--json", status=2)
    assert (json.loads(done.out)["samples"], done.err.count("bad.jpg")) == (3, 1)
    assert "none of the inputs" in cli("compare", *given[:3], status=2).err


def test_a_page_never_replaces_a_file_of_the_users(cli, photos, tmp_path):
    (tmp_path / "mine.html").write_text("<p>mine")
    cli("compare", "zoo:shapes", "zoo:shapes", photos, "--html", "mine.html", status=2)
    assert (tmp_path / "mine.html").read_text() == "<p>mine"


@pytest.mark.parametrize("version", WITH_DLA)
def test_on_a_board_the_plans_run_and_each_edge_is_measured(machines, compiled, model, version):
    board, x = machines.jetson(version), noise(4, 3, 8, 8)
    bundle = compiled()
    found = jedic.compare(model, bundle, x)
    assert (found.on_devices, found.first_layer) == ([str(bundle.path)], None)
    assert board.trt.runs["dla0"] == board.trt.runs["dla1"] == 2
    assert [edge.stage for edge in found.stages] == [0, 0, 1, 2]
    assert all(40 < x.snr_db < 100 < x.simulated_snr_db for x in found.stages)  # FP16 is real
    assert found.outputs[0].snr_db == pytest.approx(found.stages[-1].snr_db)
    assert "the plans only round" in found.cause


def test_on_a_board_an_embedded_int8_detector_is_measured_in_batches(
    machines, shapes, photos, tmp_path
):
    machines.jetson("11.4.1.5")
    given = {"precision": "int8", "calibration": photos, "exact": True, "max_loss": 1, "batch": 2}
    bundle = jedic.compile(
        shapes, split="dla:gpu@layer7", frame_size="320x200", output=tmp_path / "x.jedic", **given
    )
    found = jedic.compare(shapes, bundle, photos, limit=3)
    assert (found.agreement > 0.7, found.flags[:15]) == (True, "--fp16-fallback")
    assert found.stages
    assert all(x.snr_db == pytest.approx(x.simulated_snr_db, abs=3) for x in found.stages)


def test_on_a_board_a_wrong_plan_is_named_with_the_flag(machines, build, monkeypatch):
    machines.jetson("8.5.2.2")
    monkeypatch.setattr("jedic.compiler.build.jobs.int8_refusal", lambda node, dla: None)
    body = "a = Conv(x, v) b = Conv <pads = [3, 3, 3, 3]> (a, w) y = Conv(b, v)"
    model = parse("float[1, 8, 16, 16] x", body, v=kernel(8, 8, 1, 1), w=kernel(8, 8, 7, 7))
    x = feed(load(model))["x"]
    given = {"target": "xavier", "precision": "int8", "calibration": x, "max_loss": 1}
    found = jedic.compare(model, build(model, "gpu:dla:gpu@layer0,layer1", **given), x)
    assert (found.first_layer, found.flags) == (1, "--pin 1-1=gpu")
    assert found.agreement < 0.9
    assert min(layer.snr_db for layer in found.layers) > 20  # the simulation knows nothing of it


TRAINED = {
    "darknet/trained/yolo-fastest-1.1.cfg": {},
    "darknet/trained/MobileNetV2-YOLO-Fastest-voc-v2.cfg": {},
    "darknet/trained/yoloface-500k-v2.cfg": {},
    "onnx/FastestDet.onnx": {"preprocess": "unit"},
    "onnx/FastestDet_qdq.onnx": {"preprocess": "unit"},
    "onnx/blazeface_front_nhwc.onnx": {"preprocess": "inception"},
    "onnx/ultraface_RFB-320.onnx": {"preprocess": "inception"},
    "onnx/yolox_nano.onnx": {},
    "onnx/yunet_n_dynamic.onnx": {"preprocess": "bytes", "input_shape": "1x3x320x320"},
    "modern/deeplabv3_mobilenetv2.onnx": {"app": "segment", "preprocess": "inception"},
    "modern/yolo11n-pose_qdq.onnx": {},
    "modern/yolov8n-seg_dynamic_int8.onnx": {},
    "modern/yolov8n_dynamic_int8.onnx": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_in_each_trained_model_a_planted_fault_is_named_and_no_other(data, name, tmp_path):
    options, photo = dict(TRAINED[name]), data / "photos/dog.jpg"
    graph = jedic.load(data / name, input_shape=options.pop("input_shape", None))
    if is_quantized(graph):
        dequantize(graph)
    weighted = [layer.index for layer in graph.layers if any(map(is_weighted, layer.nodes))]
    for layer in (weighted[0], weighted[len(weighted) // 2], weighted[-2]):
        found = jedic.compare(graph, with_fault(graph, layer, 0.02), photo, **options)
        assert found.worst_layers == [layer]
    for split in ("dla", "cpu"):
        bundle = jedic.compile(
            graph, split=split, exact=True, output=tmp_path / "x.jedic", **options
        )
        assert jedic.compare(graph, bundle, photo).first_layer is None
