import numpy as np
import onnx
import pytest

import jedic
from jedic.apps import run_bundle as run_application
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.apps.tasks.registry import open_application
from jedic.arrays import relative_error
from jedic.ir.nodes import PRECISION, producer
from jedic.ir.observing import Observer
from jedic.models.calibration_cache import read_cache
from jedic.passes.int8.scheme import RANGES
from tests.graphs import (
    assert_same,
    chain,
    devices,
    kernel,
    noise,
    ops,
    parse,
    run_bundle,
    run_onnx,
    stage_graphs,
)

PLAIN = chain("Conv", "Relu", "Conv", "Relu", "Conv", "Relu", "Conv")
SAMPLES = noise(10, 8, 16, 16, seed=7)
FRAME = {"x": SAMPLES[:1]}


@pytest.fixture
def quantize(build):
    def compile_int8(model, split="gpu", **options):
        return build(model, split, **{"precision": "int8", "calibration": SAMPLES, **options})

    return compile_int8


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return folder, write_dataset(folder, 20, 1)


def simulated(bundle, index=0):
    return jedic.load(bundle.path / bundle.manifest.stages[index].reference)


def rounded(net):
    """The tensors that a simulated graph quantizes."""
    return {
        n.inputs[0].name for n in net.find("QuantizeLinear") if not hasattr(n.inputs[0], "values")
    }


def table(bundle):
    return read_cache(bundle.path / bundle.manifest.calibration_cache)


@pytest.mark.parametrize("split", ["gpu", "dla", "cpu", "dla:gpu@layer1", "gpu:dla0+dla1"])
def test_int8_is_close_to_float_and_not_equal(quantize, split):
    bundle = quantize(PLAIN, split)
    error = relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(PLAIN, FRAME)["y"])
    assert 1e-3 < error < 0.06
    accuracy = bundle.manifest.report.accuracy
    assert (accuracy.samples, accuracy.held_out) == (len(SAMPLES), True)
    assert accuracy.interval[0] < accuracy.loss < accuracy.interval[1]
    assert accuracy.loss == pytest.approx(error, rel=0.5)
    for stage in bundle.manifest.stages:
        onnx.checker.check_model(str(bundle.path / stage.reference), full_check=True)


def test_the_gpu_quantizes_only_what_enters_a_convolution_and_spares_the_head(quantize):
    net = simulated(quantize(PLAIN))
    assert rounded(net) == {"x", "t1", "t3"}
    assert [producer(relu.inputs[0]).op for relu in net.find("Relu")] == ["Conv"] * 3
    assert not any(node.inputs[2].values.any() for node in net.find("QuantizeLinear"))
    assert [producer(conv.inputs[1]) is not None for conv in net.find("Conv")] == [1, 1, 1, 0]


BLOCK = """a = Conv(x, w) b = LeakyRelu(a) c = Conv(b, big) d = Add(c, b) e = Relu(d)
    p = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (b) j = Concat <axis = 1> (e, p)
    f = Conv(j, v) y = Conv(f, w)"""
BRANCHED = parse(
    "float[1, 8, 16, 16] x",
    BLOCK,
    w=kernel(8, 8, 1, 1),
    big=3 * kernel(8, 8, 1, 1),
    v=kernel(8, 16, 1, 1),
)


def test_the_gpu_quantizes_the_skip_input_of_a_residual_add(quantize):
    (add,) = simulated(quantize(BRANCHED)).find("Add")
    assert [producer(tensor).op for tensor in add.inputs] == ["Conv", "DequantizeLinear"]


def test_the_dla_quantizes_everything_and_shares_scales(quantize):
    bundle = quantize(BRANCHED, "dla", target="xavier")
    (stage,) = stage_graphs(bundle)
    ranges = stage.metadata[RANGES]

    assert "QuantizeLinear" not in ops(stage)
    assert set(ranges) == {*"xabcdepjf"}
    assert rounded(simulated(bundle)) == set(ranges) - {"d"}  # Add and Relu are one step
    assert len({ranges[name] for name in "bcepj"}) == 1


def test_tensors_that_share_a_scale_take_the_widest_of_given_ranges(quantize):
    given = {name: 1.0 + index for index, name in enumerate("xabcdepjf")}
    (stage,) = stage_graphs(quantize(BRANCHED, "dla", target="xavier", calibration=given))
    assert {stage.metadata[RANGES][name] for name in "bcepj"} == {given["j"]}


def test_tensors_that_a_rewrite_adds_have_ranges_even_from_a_cache(quantize, tmp_path):
    model = chain("Conv", "Mish", "Conv", "Mish", "Conv")
    given = dict.fromkeys(["x", "t0", "t1", "t2", "t3"], 4.0)
    for calibration in (SAMPLES, given):
        (stage,) = stage_graphs(quantize(model, "dla", target="xavier", calibration=calibration))
        inner = {tensor.name for node in stage.nodes[:-1] for tensor in node.outputs}
        assert len(inner) == 16
        assert inner <= stage.metadata[RANGES].keys()
        assert "y" not in stage.metadata[RANGES]


@pytest.mark.parametrize("split", ["dla:gpu", "gpu:dla", "gpu:gpu", "dla:dla"])
def test_a_boundary_has_one_scale_on_both_sides(quantize, split):
    bundle = quantize(BRANCHED, f"{split}@tensor:j", target="xavier")
    first, second = (stage.metadata[RANGES]["j"] for stage in stage_graphs(bundle))
    assert first == second
    assert bundle.manifest.boundaries == {"j": "int8"}


def test_precision_is_per_stage_and_per_layer(quantize):
    bundle = quantize(PLAIN, "gpu:gpu@layer1", precision="int8:fp16", layer_precision=["0=fp32"])
    first, second = bundle.manifest.stages
    assert (rounded(simulated(bundle)), second.reference) == ({"t1"}, None)
    assert (first.int8_macs, second.int8_macs) == (first.macs // 2, 0)
    assert bundle.manifest.boundaries == {"t3": "float16"}


@pytest.mark.parametrize("split", ["gpu", "dla"])
def test_boxes_and_scores_do_not_share_a_scale(quantize, split):
    body = """a = Conv(x, w) scores = Sigmoid(a) boxes = Mul(a, k)
        j = Concat <axis = 1> (boxes, scores) b = Conv(j, v) y = Conv(b, w)"""
    model = parse(
        "float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1), v=kernel(8, 16, 1, 1), k=640.0
    )
    bundle = quantize(model, split)
    assert "j" not in rounded(simulated(bundle))
    assert "mixes very different ranges" in [lift.reason for lift in bundle.manifest.report.lifts]


def lopsided(depthwise):
    """Layer 2 reads a tensor in which one channel is 300 times the rest, and undoes that."""
    scale = np.array([300] + [1] * 7, np.float32).reshape(8, 1, 1, 1)
    undo = (
        kernel(8, 1, 1, 1) / scale if depthwise else kernel(8, 8, 3, 3) / scale.reshape(1, 8, 1, 1)
    )
    group = "group = 8" if depthwise else "pads = [1, 1, 1, 1]"
    body = "a = Conv(x, w) b = Conv(a, up) " + f"c = Conv <{group}> (b, undo) "
    body += "d = Conv(c, w) y = Conv(d, last)"
    weights = {
        "w": kernel(8, 8, 3, 3),
        "up": kernel(8, 8, 1, 1) * scale,
        "last": kernel(1, 8, 1, 1),
    }
    return parse("float[1, 8, 16, 16] x", body, undo=undo, **weights)


@pytest.mark.parametrize("split", ["gpu", "dla"])
@pytest.mark.parametrize("depthwise", [True, False])
def test_channels_that_differ_widely_get_scales_of_their_own(quantize, split, depthwise):
    model = lopsided(depthwise)
    bundle = quantize(model, split, exact=True)
    report = bundle.manifest.report
    assert [lift.reason for lift in report.lifts] == ["output head"]
    assert (report.accuracy.loss < 0.05, report.warnings) == (True, [])
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(model, FRAME)["y"]) < 0.05


def unbalanced(before=0, after=0, kernel_size=1, side=16):
    """One tensor has a channel 300 times the rest, and an Abs keeps gains from mending that."""
    scale = np.array([300] + [1] * 7, np.float32).reshape(8, 1, 1, 1)
    lines = [f"p{i + 1} = Conv <pads = [1, 1, 1, 1]> (p{i}, w)" for i in range(before)]
    lines.append(f"a = Conv(p{before}, up) b = Abs(a) q0 = Conv(b, undo)")
    lines += [f"q{i + 1} = Conv <pads = [1, 1, 1, 1]> (q{i}, w)" for i in range(after)]
    size = kernel_size, kernel_size
    weights = {
        "w": kernel(8, 8, 3, 3),
        "up": kernel(8, 8, 1, 1) * scale,
        "undo": kernel(8, 8, *size) / scale.reshape(1, 8, 1, 1),
        "last": kernel(1, 8, 1, 1),
    }
    body = " ".join(lines).replace("p0", "x") + f" y = Conv(q{after}, last)"
    return parse(f"float[1, 8, {side}, {side}] x", body, **weights)


@pytest.mark.parametrize("pieces", [12, 1], ids=["each layer alone", "by halving"])
def test_the_most_sensitive_layer_is_named(quantize, monkeypatch, tmp_path, pieces):
    monkeypatch.setattr("jedic.passes.int8.sensitivity._PIECES", pieces)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    report = quantize(unbalanced(1, 1, kernel_size=3), max_loss=2).manifest.report
    assert (report.accuracy.worst_layers[0], report.accuracy.loss > 0.3) == (2, True)
    assert max(report.layers, key=lambda layer: layer.sensitivity).index == 2


def test_a_sensitive_layer_that_costs_little_leaves_int8_unasked(quantize):
    report = quantize(unbalanced(3, 3)).manifest.report
    assert [lift.layers for lift in report.lifts if "much of the error" in lift.reason] == [[3, 4]]
    assert (report.accuracy.loss < 0.1, report.warnings) == (True, [])


def test_max_loss_takes_the_sensitive_layer_out_of_int8_or_fails(quantize):
    model = unbalanced(1, 1, kernel_size=3)
    report = quantize(model, max_loss=0.05).manifest.report
    assert [lift.layers for lift in report.lifts if "--max-loss" in lift.reason] == [[2]]
    assert report.accuracy.loss <= 0.05
    with pytest.raises(jedic.JedicError, match=r"(?s)cannot meet --max-loss.*layers are 2,"):
        quantize(model, max_loss=1e-6)


def test_on_orin_sensitive_first_layers_and_the_head_go_to_the_gpu(quantize):
    model = unbalanced(after=6, side=128)  # a tiny layer is cheaper on the DLA even in FP16
    bundle = quantize(model, "dla", max_loss=0.1, calibration=noise(4, 8, 128, 128))
    assert devices(bundle) == ["gpu", "dla0", "gpu"]
    on_dla = bundle.manifest.stages[1]
    assert (on_dla.layers, on_dla.int8_macs) == ((2, 7), on_dla.macs)


def test_fp16_layers_that_slow_a_dla_stage_down_are_named_with_the_cure(quantize):
    model = chain(*["Conv"] * 5, channels=64)
    options = {"layer_precision": ["1-2=fp16"], "calibration": noise(4, 64, 16, 16)}
    (warning,) = quantize(model, "dla", **options).manifest.report.warnings
    assert "of stage 0's time" in warning
    assert "--pin 1-2=gpu" in warning
    assert not quantize(model, "dla", target="xavier", **options).manifest.report.warnings


def test_arrays_files_and_iterables_calibrate_alike(quantize, tmp_path):
    np.save(tmp_path / "samples.npy", SAMPLES)
    expected = table(quantize(PLAIN))
    sources = [
        tmp_path / "samples.npy",
        {"x": SAMPLES},
        iter(SAMPLES),
        ({"x": x[None]} for x in SAMPLES),
    ]
    for source in sources:
        assert table(quantize(PLAIN, calibration=source)) == expected
    batched = table(quantize(PLAIN, batch=2))
    assert batched == pytest.approx(expected, rel=0.13)  # a step of the grid that they lie on


def test_calibration_sees_the_tensors_that_a_run_does(shapes, tmp_path, monkeypatch):
    image, seen = sorted(shapes[0].glob("*.*g"))[0], []
    run = Observer.run
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Observer, "run", lambda self, x: seen.append(x["input"]) or run(self, x))

    def compile_with(**app_options):
        options = {"precision": "int8", "calibration": [image], "app_options": app_options}
        return jedic.compile("zoo:shapes", output=tmp_path / "out.jedic", verify=False, **options)

    compile_with()
    bundle = compile_with(channels="bgr")
    manifest = bundle.manifest
    app = open_application(manifest)
    tensor = np.zeros(manifest.inputs[0].shape, np.float32)
    app.preprocess(app.read(image), {"input": tensor})

    assert any(np.array_equal(each, tensor) for each in seen)


def test_a_detector_is_judged_by_its_own_measure(shapes, tmp_path):
    folder, annotations = shapes
    options = {"split": "dla:gpu", "target": "orin", "precision": "int8", "calibration": folder}
    bundle = jedic.compile(
        "zoo:shapes",
        output=tmp_path / "out.jedic",
        validation=folder,
        annotations=annotations,
        **options,
    )
    accuracy = bundle.manifest.report.accuracy
    assert accuracy.float_score > 0.8
    assert accuracy.loss < 0.05
    measured = run_application(bundle, folder, annotations=annotations).scores["AP"]
    assert measured == pytest.approx(accuracy.int8_score, abs=0.005)


def test_a_bundles_cache_gives_the_same_stages_again(quantize, tmp_path):
    model = lopsided(depthwise=True)
    first = quantize(model, "dla:gpu@layer0", exact=True)
    cache = first.path / first.manifest.calibration_cache
    again = quantize(model, "dla:gpu@layer0", calibration=cache, output=tmp_path / "again.jedic")
    assert_same(run_bundle(again, FRAME), run_bundle(first, FRAME))
    assert "not checked" in again.manifest.report.warnings[0]
    with pytest.raises(jedic.InputError, match="made for other weights"):
        quantize(PLAIN, calibration=cache, output=tmp_path / "other.jedic")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.cache", None, "does not exist"),
        ("a.cache", "nonsense\n", "does not begin with"),
        ("a.txt", "TRT-8600-EntropyCalibration2\nx: 3c01\n", "line 2"),
        ("a.cache", "TRT-8600-EntropyCalibration2\nx: 7fc00000\n", "scale of nan"),
        ("a.table", "TRT-8600-EntropyCalibration2\n", "holds no scales"),
        ("a.cache", "TRT-8600-EntropyCalibration2\nx: 3c010204\nother: 3c010204", "another model"),
    ],
)
def test_a_bad_cache_fails_before_any_build(quantize, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(jedic.InputError, match=message):
        quantize(PLAIN, calibration=tmp_path / name)
    assert not (tmp_path / "out.jedic").exists()


def test_empty_folders_and_unreadable_images_are_named(shapes, tmp_path, caplog):
    def compile_on(calibration):
        options = {"precision": "int8", "calibration": calibration, "verify": False}
        return jedic.compile("zoo:shapes", output=tmp_path / "out.jedic", **options)

    (tmp_path / "images").mkdir()
    with pytest.raises(jedic.InputError, match="images"):
        compile_on(tmp_path / "images")
    (tmp_path / "images" / "broken.jpg").write_bytes(b"\xff\xd8 not a picture")
    with pytest.raises(jedic.InputError, match=r"only unreadable images.*broken\.jpg"):
        compile_on(tmp_path / "images")
    bundle = compile_on([tmp_path / "images", *sorted(shapes[0].glob("*.*g"))[:2]])
    assert bundle.manifest.report.calibration.startswith("2 samples")
    assert "broken.jpg" in caplog.text


@pytest.mark.parametrize(
    ("model", "samples", "message"),
    [
        (PLAIN, SAMPLES * np.nan, "sample 0 of --calibration has NaN"),
        (chain("Conv", "Sqrt", "Conv", "Conv"), SAMPLES, r"'t1', from Sqrt.*NaN"),
        (PLAIN, SAMPLES * 0, "only zeros"),
        (PLAIN, SAMPLES[:, :, :8], r"\(10, 8, 8, 16\)"),
        (PLAIN, [], "no samples"),
    ],
    ids=["NaN input", "NaN activation", "zeros", "wrong shape", "empty"],
)
def test_useless_samples_are_explained(quantize, model, samples, message):
    with pytest.raises(jedic.InputError, match=message):
        quantize(model, calibration=samples)


def test_a_dead_tensor_gets_no_made_up_scale(quantize, caplog):
    bundle = quantize(chain("Conv", "Abs", "Neg", "Relu", "Conv", "Cos", "Conv", "Conv"))
    assert "all-zero activations in t3" in caplog.text
    assert rounded(simulated(bundle)) == {"x", "t5"}


def test_a_model_exported_in_fp16_is_quantized_and_keeps_its_edges(quantize):
    weights = kernel(8, 8, 1, 1).astype(np.float16)
    body = "a = Conv(x, w) b = Relu(a) c = Conv(b, w) y = Conv(c, w)"
    model = parse("float16[1, 8, 16, 16] x", body, "float16[1, 8, 16, 16] y", w=weights)
    bundle, frame = quantize(model, "dla:gpu@layer0"), {"x": FRAME["x"].astype(np.float16)}
    found = run_bundle(bundle, frame)["y"]
    assert (found.dtype, sum(stage.int8_macs for stage in bundle.manifest.stages)) == (
        np.float16,
        32768,
    )
    assert relative_error(found, run_onnx(model, frame)["y"]) < 0.06


def qdq_model(zero):
    whole = np.clip(noise(8, 8, 1, 1) * 30, -100, 100).astype(np.int8)
    body = """w = DequantizeLinear <axis = 0> (whole, steps)
        qx = QuantizeLinear(x, s0, none) dx = DequantizeLinear(qx, s0, none) a = Conv(dx, w)
        qa = QuantizeLinear(a, s1, zero) da = DequantizeLinear(qa, s1, zero) y = Conv(da, w)"""
    steps = np.linspace(0.005, 0.02, 8).astype(np.float32)
    constants = {"s0": 0.03, "s1": 0.04, "none": np.int8(0), "zero": np.int8(zero)}
    return parse("float[1, 8, 16, 16] x", body, whole=whole, steps=steps, **constants)


def test_a_symmetric_model_keeps_its_scales(build):
    model = qdq_model(0)
    bundle = build(model, "gpu")
    assert bundle.manifest.stages[0].precision == "int8"
    assert stage_graphs(bundle)[0].metadata[RANGES] == pytest.approx({"x": 3.81, "a": 5.08})
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(model, FRAME)["y"]) < 1e-3

    (on_dla,) = stage_graphs(build(model, "dla"))
    assert (ops(on_dla), on_dla.metadata[RANGES]["a"]) == (["Conv", "Conv"], pytest.approx(5.08))


def test_a_layer_that_the_author_left_in_float_stays_so_and_the_wider_scale_wins(build):
    body = """w = DequantizeLinear(whole, step)
        q = QuantizeLinear(x, wide, none) d = DequantizeLinear(q, wide, none) a = Conv(d, w)
        r = QuantizeLinear(x, step, none) e = DequantizeLinear(r, step, none) b = Conv(e, w)
        c = Conv(x, floats) y = Sum(a, b, c)"""
    constants = {"wide": 0.03, "step": 0.01, "none": np.int8(0), "floats": kernel(8, 8, 1, 1)}
    whole = (noise(8, 8, 1, 1) * 30).astype(np.int8)
    bundle = build(parse("float[1, 8, 16, 16] x", body, whole=whole, **constants), "gpu")

    (net,) = stage_graphs(bundle)
    assert [conv.attrs.get(PRECISION) for conv in net.find("Conv")] == [None, None, "fp16"]
    assert net.metadata[RANGES]["x"] == pytest.approx(3.81)


@pytest.mark.parametrize(
    ("move", "zero"),
    [("Pad(q, pads, fill)", 0), ("Pad(q, pads)", -20), ("Concat <axis = 2> (q, row)", 0)],
)
def test_integers_that_are_added_between_q_and_dq_become_floats(build, move, zero):
    body = f"q = QuantizeLinear(x, s, z) m = {move} d = DequantizeLinear(m, s, z) y = Neg(d)"
    fillers = {"fill": np.int8(90), "row": np.full((1, 8, 1, 16), 90, np.int8)}
    model = parse(
        "float[1, 8, 16, 16] x", body, s=0.05, z=np.int8(zero), pads=[0, 0, 1, 1] * 2, **fillers
    )
    found = run_bundle(build(model, "gpu"), FRAME)["y"]
    np.testing.assert_allclose(found, run_onnx(model, FRAME)["y"], atol=0.026)


def test_a_stage_that_would_only_dequantize_is_refused(build):
    body = "q = QuantizeLinear(x, s) t = Transpose(q) d = DequantizeLinear(t, s) y = Softmax(d)"
    with pytest.raises(jedic.InputError, match="stage 1 would have nothing to do"):
        build(parse("float[1, 8] x", body, s=0.05), "cpu:cpu:cpu@tensor:t,tensor:d")


@pytest.mark.parametrize("value", [-1.0, np.float32("nan"), np.inf])
def test_a_given_range_must_be_a_magnitude(quantize, value):
    with pytest.raises(jedic.InputError, match="the range of 'x' cannot be"):
        quantize(PLAIN, calibration={"x": value})


def test_a_grouped_transposed_convolution_stays_in_fp16_on_the_gpu(quantize):
    body = "a = ConvTranspose <group = 8> (x, up) b = Conv(a, w) y = Conv(b, w)"
    model = parse("float[1, 8, 16, 16] x", body, up=kernel(8, 1, 2, 2), w=kernel(8, 8, 1, 1))
    assert rounded(simulated(quantize(model))) == {"a"}


def test_an_asymmetric_model_is_dequantized_with_its_hidden_relu(build, caplog):
    model = qdq_model(-128)
    bundle = build(model, "gpu")
    assert "asymmetric" in caplog.text
    assert ops(stage_graphs(bundle)[0]) == ["Conv", "Relu", "Conv"]
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(model, FRAME)["y"]) < 0.05
    assert build(model, "gpu", calibration=SAMPLES).manifest.stages[0].int8_macs > 0


@pytest.mark.parametrize(
    ("scale", "zero", "restored"),
    [(0.011, 0, ["Relu"]), (1 / 255, 0, ["Clip"]), (2 / 255, 128, ["Clip"]), (0.05, 128, [])],
)
def test_an_activation_hidden_in_a_range_is_put_back_after_any_operator(
    build, scale, zero, restored
):
    body = "a = Neg(x) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) y = Conv(d, w)"
    model = parse("float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1), s=scale, z=np.uint8(zero))
    bundle = build(model, "gpu")
    assert ops(stage_graphs(bundle)[0]) == ["Neg", *restored, "Conv"]
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(model, FRAME)["y"]) < 0.05


def test_indices_held_as_floats_stay_in_fp32(build):
    body = """a = Conv(x, w) f = Flatten(a) v, i = TopK(f, k) c = Cast <to = 1> (i) y = Div(c, n)
        g = GatherElements <axis = 1> (f, i) z = Neg(g)"""
    model = parse("float[1, 8, 32, 32] x", body, "y,z", w=kernel(8, 8, 1, 1), k=[5], n=32.0)
    bundle = build(model, "gpu:gpu@tensor:c")
    nodes = [node for stage in stage_graphs(bundle) for node in stage.nodes]
    assert [node.op for node in nodes if node.attrs.get(PRECISION) == "fp32"] == ["Cast", "Div"]
    assert "c" not in bundle.manifest.boundaries


def test_a_model_that_cannot_run_here_cannot_be_calibrated(quantize):
    body = "a = Conv(x, w) b = own.Mystery(a) c = Conv(b, w) y = Conv(c, w)"
    model = parse("float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 8, 16, 16]))
    with pytest.raises(jedic.InputError, match="--plugin"):
        quantize(model)


def test_qlinear_operators_are_dequantized(build, caplog):
    body = """q = QuantizeLinear(x, s, z) a = QLinearConv(q, s, z, w, ws, wz, s, z, b)
        p = MaxPool <kernel_shape = [1, 1]> (a) c = com.microsoft.QLinearAdd(p, s, z, q, s, z, s, z)
        y = DequantizeLinear(c, s, z)"""
    weights = {"w": (noise(8, 8, 1, 1) * 30).astype(np.int8), "ws": 0.01, "wz": np.int8(0)}
    bias = np.arange(8, dtype=np.int32) * 200
    model = parse("float[1, 8, 16, 16] x", body, s=0.06, z=np.uint8(120), b=bias, **weights)
    bundle = build(model, "dla")
    assert "QLinear" in caplog.text
    assert (devices(bundle), ops(stage_graphs(bundle)[0])) == (["dla0"], ["Conv", "MaxPool", "Add"])
    assert relative_error(run_bundle(bundle, FRAME)["y"], run_onnx(model, FRAME)["y"]) < 0.05


@pytest.mark.parametrize("name", ["FastestDet_qdq", "yunet_int8_qlinear"])
def test_real_quantized_models_become_float(data, tmp_path, name):
    path = data / "onnx" / f"{name}.onnx"
    bundle = jedic.compile(path, split="gpu", target="orin", output=tmp_path / "out.jedic")
    assert "dequantized" in bundle.manifest.report.warnings[0]
    assert not [op for op in ops(stage_graphs(bundle)[0]) if "Linear" in op]
    stored = bundle.self_test()
    output = bundle.manifest.outputs[0].name
    assert np.corrcoef(stored[output].ravel(), run_onnx(path, stored)[output].ravel())[0, 1] > 0.8


@pytest.mark.parametrize("split", ["gpu", "dla"])
def test_what_would_overflow_fp16_stays_in_fp32_on_the_gpu(build, split):
    body = "a = Conv(x, w) b = Relu(a) c = Mul(b, k) d = Mul(c, c) e = Sqrt(d) y = Conv(e, w)"
    bundle = build(parse("float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1), k=1000.0), split)
    wide = {
        (node.outputs[0].name, stage.devices[0])
        for stage, net in zip(bundle.manifest.stages, stage_graphs(bundle))
        for node in net.nodes
        if node.attrs.get(PRECISION) == "fp32"
    }
    assert wide == {("d", "gpu"), ("e", "gpu")}
    assert "would overflow FP16 (d reaches" in bundle.manifest.report.lifts[0].reason


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("split", "allowed"), [("gpu", 0.005), ("dla:gpu@layer60", 0.01)])
def test_yolo_fastest_keeps_its_ap(data, tmp_path, split, allowed):
    bundle = jedic.compile(
        data / "darknet/trained/yolo-fastest-1.1.cfg",
        split=split,
        target="orin",
        precision="int8",
        calibration=data / "coco/calibration",
        max_loss=0.25,  # it loses about the default, and none of it is to fall back here
        output=tmp_path / "out.jedic",
    )
    scores = run_application(
        bundle,
        data / "coco/val2017",
        annotations=data / "coco/instances_val2017.json",
        options={"threshold": 0.005, "nms": 0.6},
    ).scores
    stages = bundle.manifest.stages
    assert scores["AP"] >= 0.1304 - allowed
    assert sum(s.int8_macs for s in stages) >= 0.8 * sum(s.macs for s in stages)
