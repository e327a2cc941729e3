"""The steps that make a network quantize well, each by itself."""

import shutil

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.arrays import relative_error
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import producer
from jedic.passes.int8.channels import FIXED, ChannelGroups, obstacles, scale_channels
from jedic.passes.int8.leaky import negate_channels
from tests.graphs import (
    chain,
    feed,
    graph,
    kernel,
    load,
    noise,
    parse,
    random_model,
    run_bundle,
    run_onnx,
    stage_graphs,
)

SAMPLES = noise(10, 8, 16, 16, seed=7)


def run(net, inputs):
    return open_session(net.nodes, net.inputs, net.outputs, net.opsets).run(inputs)


def with_random_gains(net, device="gpu"):
    """Return how many channels got one."""
    groups = ChannelGroups(net, {node.name for node in obstacles(net, lambda node: device)})
    by_group = 2.0 ** np.random.default_rng(0).uniform(-3, 3, groups.count)
    by_group[FIXED] = 1
    factors = {name: by_group[groups[name]] for name in groups if (groups[name] != FIXED).any()}
    scale_channels(net, factors, lambda node: device)
    return groups.count - 1


@pytest.mark.parametrize("seed", range(12))
def test_any_gains_that_respect_the_ties_change_nothing(seed):
    model = random_model(seed)
    net = load(model)
    inputs = feed(net)
    with_random_gains(net)
    for name, expected in run_onnx(model, inputs).items():
        assert relative_error(run(net, inputs)[name], expected) < 1e-4


@pytest.mark.parametrize("device", ["gpu", "dla"])
@pytest.mark.parametrize(
    ("between", "free"),
    [
        ("b = LeakyRelu(a)", 8),
        ("s = Sigmoid(a) b = Mul(a, s)", 8),
        ("r = Relu(a) c = Conv(r, w) b = Add(c, a)", 8),
        ("p, q = Split <axis = 1> (a) b = Concat <axis = 1> (q, p)", 8),
        ("b = MaxPool <kernel_shape = [2, 2]> (a)", 8),
        ("b = Tanh(a)", None),
        ("b = Mul(a, a)", None),
        ("b = HardSwish(a)", None),
        ("s = Softplus(a) t = Tanh(s) b = Mul(a, t)", None),
    ],
)
def test_gains_pass_through_what_commutes_with_them(between, free, device):
    """What does not commute gets its factors afterwards, and only on the GPU."""
    free = free or (8 if device == "gpu" else 0)
    body = f"a = Conv(x, w) {between} y = Conv(b, w)"
    net = graph("float[1, 8, 6, 6] x", body, w=kernel(8, 8, 1, 1))
    expected = run(net, inputs := feed(net))["y"]
    assert with_random_gains(net, device) == free
    assert relative_error(run(net, inputs)["y"], expected) < 1e-5


def test_a_channel_that_is_never_positive_is_turned_over_exactly():
    bias = np.array([-50] + [0] * 7, np.float32)
    body = "a = Conv(x, w, bias) b = LeakyRelu <alpha = 0.1> (a) y = Conv(b, w)"
    net = graph("float[1, 8, 6, 6] x", body, w=kernel(8, 8, 1, 1), bias=bias)
    expected = run(net, inputs := feed(net))["y"]
    negate_channels(net, {"a": bias < 0})
    assert net.nodes[0].inputs[2].values[0] == pytest.approx(5)
    assert relative_error(run(net, inputs)["y"], expected) < 1e-5


def test_a_transformers_outliers_move_into_the_weights(build):
    gamma = np.array([200] + [1] * 15, np.float32)
    body = """n = LayerNormalization(x, gamma) a = MatMul(n, undo) b = Erf(a)
        c = MatMul(b, w) d = Erf(c) y = MatMul(d, w)"""
    weights = {"w": kernel(16, 16), "undo": kernel(16, 16) / gamma[:, None], "gamma": gamma}
    model, tokens = parse("float[1, 40, 16] x", body, **weights), noise(9, 40, 16)
    bundle = build(model, "gpu", precision="int8", calibration=tokens[1:], exact=True)
    found, expected = run_bundle(bundle, {"x": tokens[:1]}), run_onnx(model, {"x": tokens[:1]})
    assert [lift.reason for lift in bundle.manifest.report.lifts] == ["output head"]
    assert relative_error(found["y"], expected["y"]) < 0.05


def test_reconstruction_takes_back_what_rounding_costs_and_exact_leaves_it_out(build):
    body = "a = Conv(x, w, b) r = Relu(a) c = Conv(r, w, b) s = Relu(c) y = Conv(s, w, b)"
    model = parse("float[1, 8, 16, 16] x", body, w=kernel(8, 8, 3, 3), b=noise(8))
    smooth = 3 + SAMPLES / 10  # so that the weights' errors add up
    unseen = {"x": smooth[:1]}
    errors = {}
    for exact in (True, False):
        bundle = build(model, "gpu", precision="int8", calibration=smooth[1:], exact=exact)
        assert ("weights reconstructed" in bundle.manifest.report.calibration) != exact
        errors[exact] = relative_error(
            run_bundle(bundle, unseen)["y"], run_onnx(model, unseen)["y"]
        )
    assert errors[False] < 0.7 * errors[True]


def test_the_gpu_carries_one_scale_through_joins_and_pools(build):
    body = """a = Conv(x, w) r = Relu(a)
        p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (r)
        j = Concat <axis = 1> (r, p) b = Conv(j, v) y = Conv(b, w)"""
    model = parse("float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1), v=kernel(8, 16, 1, 1))
    bundle = build(model, "gpu", precision="int8", calibration=SAMPLES)
    net = jedic.load(bundle.path / bundle.manifest.stages[0].reference)
    sources = [producer(t) for node in net.find("Concat", "MaxPool") for t in node.inputs]
    assert [source.op for source in sources] == ["DequantizeLinear"] * 3
    assert len({float(source.inputs[1].values) for source in sources}) == 1


def test_the_last_block_of_a_residual_backbone_is_its_only_head(build):
    body = " ".join(f"c{i} = Conv(t{i}, w) t{i + 1} = Add(c{i}, t{i})" for i in range(6))
    model = parse("float[1, 8, 16, 16] t0", body, "t6", w=kernel(8, 8, 1, 1))
    (stage,) = build(model, "gpu", precision="int8", calibration=SAMPLES).manifest.stages
    assert stage.int8_macs == stage.macs * 5 // 6


def test_a_silu_that_was_trained_in_int8_stays_so_on_the_dla(build):
    body = """w = DequantizeLinear(whole, step)
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) a = Conv(d, w)
        g = Sigmoid(a) m = Mul(a, g)
        r = QuantizeLinear(m, s, z) e = DequantizeLinear(r, s, z) y = Conv(e, w)"""
    constants = {"whole": (noise(8, 8, 1, 1) * 30).astype(np.int8), "step": 0.01}
    model = parse("float[1, 8, 16, 16] x", body, s=0.04, z=np.int8(0), **constants)
    (net,) = stage_graphs(build(model, "dla"))
    assert {"a", "g", "m"} <= net.metadata["int8_ranges"].keys()


def test_a_cache_is_refused_once_the_weights_were_trained_further(build, tmp_path):
    def model(size):
        body = "a = Conv(x, w) b = Conv(a, v) y = Conv(b, w)"
        return parse(
            "float[1, 8, 16, 16] x", body, w=kernel(8, 8, 1, 1), v=size * kernel(8, 8, 1, 1)
        )

    old = build(model(1), "gpu", precision="int8", calibration=SAMPLES, output=tmp_path / "old")
    with pytest.raises(jedic.InputError, match="made for other weights"):
        build(model(3), "gpu", precision="int8", calibration=old.path / "stages/calibration.cache")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_dataset(folder := tmp_path_factory.mktemp("shapes"), 4, 1)
    return [cv2.imread(str(path)) for path in sorted(folder.glob("*.*g"))]


def warnings_of(tmp_path, **options):
    bundle = jedic.compile(
        "zoo:shapes", precision="int8", exact=True, output=tmp_path / "out.jedic", **options
    )
    return " ".join(bundle.manifest.report.warnings)


def test_four_images_cannot_show_a_small_budget(pictures, tmp_path):
    assert "too few samples to show --max-loss" in warnings_of(
        tmp_path, calibration=pictures, max_loss=0.1
    )


def test_dim_or_blurred_calibration_images_are_named(pictures, tmp_path):
    assert "images are dim" in warnings_of(tmp_path, calibration=[x // 5 for x in pictures])
    blurred = [cv2.GaussianBlur(x, (0, 0), 12) for x in pictures[:2]]
    assert "images are blurred" in warnings_of(tmp_path, calibration=blurred)
    assert not warnings_of(tmp_path, calibration=pictures)


def test_validation_samples_beyond_the_ranges_are_counted(build):
    options = {"precision": "int8", "calibration": SAMPLES, "validation": 3 * SAMPLES[:4]}
    model = chain("Conv", "Relu", "Conv", "Conv")
    with pytest.raises(jedic.JedicError, match=r"(?s)cannot meet.*4 of 4 validation samples lie"):
        build(model, "gpu", **options)
    report = build(model, "gpu", **options, max_loss=1).manifest.report
    assert "4 of 4 validation samples lie outside" in report.warnings[0]


def test_a_gated_network_in_which_nothing_is_rounded_compiles(build):
    model = parse(
        "float[1, 8, 16, 16] x", "a = Conv(x, w) s = Sigmoid(a) y = Mul(a, s)", w=kernel(8, 8, 1, 1)
    )
    report = build(model, "gpu", precision="int8", calibration=SAMPLES).manifest.report
    assert report.accuracy.loss == 0


def test_a_gelu_with_outlying_channels_is_equalized_and_its_cache_repeats_that(build, tmp_path):
    sizes = np.where(np.arange(32) < 2, 200, 1).astype(np.float32)
    body = "a = MatMul(x, up) g = Gelu(a) b = MatMul(g, down) y = MatMul(b, last)"
    weights = {"up": noise(16, 32) / 4 * sizes, "down": noise(32, 16, seed=1) / sizes[:, None]}
    model = parse("float[1, 50, 16] x", body, opset=20, last=noise(16, 4), **weights)
    given, inputs = {"precision": "int8", "max_loss": 1}, {"x": noise(1, 50, 16, seed=5)}
    expected = run_onnx(model, inputs)["y"]

    bundle = build(model, calibration=noise(10, 50, 16, seed=7), **given)

    assert relative_error(run_bundle(bundle, inputs)["y"], expected) < 0.05
    cache = shutil.copy(bundle.path / "stages/calibration.cache", tmp_path)
    again = build(model, calibration=cache, precision="int8")
    assert relative_error(run_bundle(again, inputs)["y"], expected) < 0.05


def test_a_channel_that_is_quiet_in_every_sample_is_not_cut_off_when_it_wakes(build):
    quiet = np.where(np.arange(8) == 0, 0.01, 1).astype(np.float32)[:, None, None]
    body = "a = Conv(x, same) r = Relu(a) b = Conv(r, w) y = Conv(b, whole)"
    weights = {"same": np.eye(8, dtype=np.float32)[..., None, None], "w": kernel(8, 8, 1, 1)}
    model = parse("float[1, 8, 7, 7] x", body, whole=kernel(32, 8, 7, 7), **weights)
    options = {"precision": "int8", "max_loss": 1, "exact": True, "layer_precision": "0=fp16"}

    bundle = build(model, calibration=noise(10, 8, 7, 7) * quiet, **options)

    inputs = {"x": noise(1, 8, 7, 7, seed=3)}
    assert relative_error(run_bundle(bundle, inputs)["y"], run_onnx(model, inputs)["y"]) < 0.05
