import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import jedic
from jedic.passes import simplify
from tests.graphs import assert_same, devices, feed, load, noise, parse, run_bundle, run_onnx

CONSTANTS = {
    "up": [1.0, 1.0, 2.0, 3.0],
    "down": [1.0, 1.0, 0.6, 0.6],
    "none": np.zeros(0, np.float32),
    "axes": [2, 3],
    "sizes": [1, 4, 10, 12],
    "two": [1.5, 2.0],
    "pads": [1, 0, 2, 3],
    "g": noise(4),
    "v": 1 + noise(4) ** 2,
    "rois": [[0.5, 0.5, 4.0, 3.0]],
    "first": [0],
    "grid": noise(1, 3, 3, 2),
    "eight_by_three": [8, 3],
    "blocks": [1, 4, 30],
    "six_by_seven": [6, 7],
    "ten_by_six": [10, 6],
    "two_by_two": [2, 2],
    "thetas": [20, 2, 3],
    "grid_size": [20, 1, 3, 4],
    "last": [4],
    "one": 1,
}
SPREAD = "strides = [2, 1], dilations = [1, 2], pads = [0, 1, 1, 1]"
SYMMETRIC = 'coordinate_transformation_mode = "half_pixel_symmetric"'
TENSORFLOWS_GRID = 'coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor"'
CASES = [
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "nearest"> (x)'),
    (7, "y = BatchNormalization <spatial = 1> (x, g, g, g, v)"),
    (7, "y = Dropout <ratio = 0.5> (x)"),
    (9, 'y = Upsample <mode = "linear"> (x, up)'),
    (9, "y = Slice <starts = [1], ends = [3], axes = [1]> (x)"),
    (9, "y, i = TopK <k = 2> (x)"),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, down)"),
    (10, "y = Clip <min = 0.0> (x)"),
    (10, "y = Clip <max = 0.5> (x)"),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 0, 1, 0], value = 3.0> (x)"),
    (10, "y = RoiAlign <output_height = 2, output_width = 2> (x, rois, first)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax <axis = 3> (x)"),
    (11, "y = Resize(x, none, none, sizes)"),
    (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
    (11, "a = Unsqueeze <axes = [2]> (x) y = Squeeze <axes = [0]> (a)"),
    (11, "y = ReduceSum <axes = [1]> (x)"),
    (11, f"y = Resize <{TENSORFLOWS_GRID}> (x, none, up)"),
    (11, f"y = Resize <{TENSORFLOWS_GRID}> (x, none, none, sizes)"),
    (11, f"y = Resize <{TENSORFLOWS_GRID}> (x, none, down)"),
    (18, "y = ReduceMean(x, axes)"),
    (18, "a = Identity(axes) y = ReduceMax <keepdims = 0> (x, a)"),
    (18, "y = ReduceMin(x)"),
    (18, "a, b, y = Split <axis = 2, num_outputs = 3> (x)"),
    (18, "y = Mish(x)"),
    (18, "y = Pad(x, pads, , axes)"),
    (18, "y = Resize <axes = [2, 3], antialias = 0> (x, , two)"),
    (18, "s = Identity(two) y = Resize <axes = [2, 3]> (x, , s)"),
    (18, "y = GroupNormalization <num_groups = 2> (x, two, two)"),
    (19, "y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x)"),
    (19, "y = Cast <to = 1, saturate = 1> (x)"),
    (20, "y = Gelu(x)"),
    (20, 'y = Gelu <approximate = "tanh"> (x)'),
    (20, 'y = GridSample <mode = "linear"> (x, grid)'),
    (21, "y = GroupNormalization <num_groups = 2> (x, g, v)"),
    (18, "y = CenterCropPad <axes = [2, 3]> (x, eight_by_three)"),
    (18, "r = Reshape(x, blocks) y = Col2Im(r, six_by_seven, two_by_two)"),
    (18, f"r = Reshape(x, blocks) y = Col2Im <{SPREAD}> (r, ten_by_six, two_by_two)"),
    (18, 'y = Resize <antialias = 1, mode = "linear"> (x, , down)'),
    (18, 'y = Resize <antialias = 1, mode = "cubic", axes = [2, 3]> (x, , , eight_by_three)'),
    (19, f'y = Resize <{SYMMETRIC}, mode = "linear"> (x, , down)'),
    (19, f"y = Resize <{SYMMETRIC}, axes = [2, 3]> (x, , two)"),
    (19, 'y = Pad <mode = "wrap"> (x, pads, , axes)'),
    (19, "y = AveragePool <kernel_shape = [2, 2], dilations = [2, 3], pads = [1, 0, 1, 1]> (x)"),
    (20, "t = Reshape(x, thetas) y = AffineGrid(t, grid_size)"),
    (20, "t = Reshape(x, thetas) y = AffineGrid <align_corners = 1> (t, grid_size)"),
    (20, "r = Unsqueeze(x, last) y = DFT(r)"),
    (20, "r = Unsqueeze(x, last) y = DFT(r, , one)"),
]


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_every_opset_becomes_17_with_the_same_results(tmp_path, opset, body):
    model = parse("float[1, 4, 5, 6] x", body, opset=opset, **CONSTANTS)
    net = load(model)
    net.save(tmp_path / "saved.onnx")

    assert net.opsets[""] == 17
    onnx.checker.check_model(str(tmp_path / "saved.onnx"), full_check=True)
    assert_same(run_onnx(tmp_path / "saved.onnx", feed(net)), run_onnx(model, feed(net)))


def test_a_pool_that_rounds_up_has_no_window_beyond_its_input(tmp_path):
    pool = "MaxPool <kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>"
    model = parse("float[1, 1, 4, 4] x", f"a = {pool} (x) y = Flatten(a)")
    options = {"split": "dla:gpu@layer0", "target": "orin", "output": tmp_path / "a.jedic"}
    bundle = jedic.compile(load(model), **options)
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), {"y": inputs["x"][..., ::2, ::2].reshape(1, 4)})


needs_opset_23 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="onnx predates it")
HEADS = "q_num_heads = 4, kv_num_heads = 2"
OF_TRANSFORMERS = {
    "k": noise(2, 4, 7, 6, seed=1),
    "shared": noise(2, 2, 7, 6, seed=2),
    "flat": noise(2, 7, 12, seed=3),
    "tokens": [2, 5, 24],
    "bias": noise(5, 7),
    "allowed": np.arange(5)[:, None] > np.arange(7),  # the first query sees nothing
    "cos": np.cos(noise(9, 3)),
    "sin": np.sin(noise(9, 3)),
    "few": np.cos(noise(2, 5, 2)),
    "places": np.arange(10).reshape(2, 5) % 9,
    "gain": noise(6),
}


@needs_opset_23
@pytest.mark.parametrize(
    "body",
    [
        "y = Attention(x, k, k)",
        "y = Attention <scale = 0.3, is_causal = 1> (x, k, k)",
        "y = Attention <softcap = 2.0> (x, k, k, bias)",
        "y = Attention(x, shared, shared, allowed)",
        f"t = Reshape(x, tokens) y = Attention <{HEADS}> (t, flat, flat)",
        "a, y, b = Attention <is_causal = 1> (x, x, x, , k, k)",
        "y, a, b = Attention <is_causal = 1> (x, x, x, , k, k)",
        'a, "", "", y = Attention <qk_matmul_output_mode = 3> (x, k, k, bias)',
        "y = RotaryEmbedding(x, cos, sin, places)",
        "y = RotaryEmbedding <interleaved = 1, rotary_embedding_dim = 4> (x, few, few)",
        "t = Reshape(x, tokens) y = RotaryEmbedding <num_heads = 4> (t, cos, sin, places)",
        "y = RMSNormalization(x, gain)",
    ],
)
def test_transformer_operators_give_what_the_standard_says(tmp_path, body):
    model = parse("float[2, 4, 5, 6] x", body, opset=23, **OF_TRANSFORMERS)
    net = load(model)
    simplify(net)
    net.save(tmp_path / "saved.onnx")

    assert opset_of(tmp_path / "saved.onnx") == 17
    (expected,) = ReferenceEvaluator(model).run(None, feed(net))
    assert_same(run_onnx(tmp_path / "saved.onnx", feed(net)), {"y": expected})


def opset_of(path):
    return next(item.version for item in onnx.load(str(path)).opset_import if not item.domain)


@pytest.mark.parametrize(
    ("op", "step"),
    [("L1", abs), ("L2", abs), ("LogSum", np.log), ("SumSquare", np.square), ("Max", np.array)],
)
def test_a_reduction_over_no_axis_still_takes_its_other_steps(op, step):
    x = np.float32([0.5, 2, 3]) * (1 if op == "LogSum" else -1)
    model = parse("float[3] x", f"y = Reduce{op} <noop_with_empty_axes = 1> (x)", opset=18)
    np.testing.assert_allclose(load(model).run({"x": x})["y"], step(x), rtol=1e-6)


# Opset 17 cannot take the maximum of truth values.
STUCK = """a = Gelu(x)  b, c = Split <axis = 1, num_outputs = 2> (a)  d = Less(b, c)
    e = ReduceMax(d, axes)  f = Cast <to = 1> (e)  g = GridSample <mode = "linear"> (b, grid)
    h = ReduceMean(g, axes)  y = Add(f, h)"""


def stuck():
    return parse("float[1, 4, 5, 6] x", STUCK, opset=20, axes=[2, 3], grid=CONSTANTS["grid"])


def test_an_operator_without_an_older_form_is_saved_with_the_rest_in_its_spelling(tmp_path):
    net = load(stuck())
    net.save(tmp_path / "saved.onnx")

    assert not net.find("Gelu")
    onnx.checker.check_model(str(tmp_path / "saved.onnx"), full_check=True)
    again = jedic.load(tmp_path / "saved.onnx")
    assert_same(again.run(feed(net)), run_onnx(stuck(), feed(net)))


@pytest.mark.parametrize(
    ("target", "opsets"), [("xavier", {"gpu": 17, "cpu": 20}), ("orin", {"gpu": 20})]
)
def test_no_stage_is_newer_than_its_board_reads(tmp_path, target, opsets):
    bundle = jedic.compile(load(stuck()), target=target, output=tmp_path / "b")

    files = [bundle.path / stage.onnx for stage in bundle.manifest.stages]
    assert set(zip(devices(bundle), map(opset_of, files))) == set(opsets.items())
    assert ["needs opset 20" in move.reason for move in bundle.manifest.report.moves] == [True] * (
        "cpu" in opsets
    )
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(stuck(), inputs))


def test_strict_refuses_to_move_what_the_board_cannot_read(tmp_path):
    with pytest.raises(jedic.InputError, match="ReduceMax needs opset 20"):
        jedic.compile(load(stuck()), target="xavier", strict=True, output=tmp_path / "b")
