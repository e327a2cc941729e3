import numpy as np
import pytest

from jedic.ir.nodes import PRECISION
from jedic.passes import simplify
from tests.graphs import assert_same, feed, graph, kernel, load, noise, ops, parse, run_onnx

NORM = "BatchNormalization <epsilon = 0.01> (a, g, b, m, v)"
CONSTANTS = {
    "w": kernel(4, 4, 3, 3),
    "grouped": kernel(4, 2, 2, 2),
    "matrix": kernel(144, 4),
    "g": noise(4, seed=1),
    "b": noise(4, seed=2),
    "m": noise(4, seed=3),
    "v": noise(4, seed=4) ** 2,
    "each": 1 + noise(4, 1, 1) ** 2,
    "row": noise(4),
    "sides": [0, 0, 1, 0, 0, 0, 0, 1],
    "wide": [0, 0, 3, 3, 0, 0, 3, 3],
    "one": 1.0,
    "first": [0],
    "rest": [-1],
    "yes": True,
}
POOL = "<kernel_shape = [3, 3], strides = [2, 2]>"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = Conv(x, w, b) y = {NORM}", ["Conv"]),
        (f"a = ConvTranspose <group = 2> (x, grouped) y = {NORM}", ["ConvTranspose"]),
        (f"f = Flatten(x) a = Gemm <beta = 2.0> (f, matrix, b) y = {NORM}", ["Flatten", "Gemm"]),
        ("a = Conv(x, w) c = Div(a, each) y = Sub(each, c)", ["Conv"]),
        ("a = Conv(x, w) y = Mul(a, row)", ["Conv", "Mul"]),
        (f"a = Conv(x, w) c = {NORM} y = Add(a, c)", ["Conv", "BatchNormalization", "Add"]),
        (f"a = Conv(x, w) c = {NORM} d = Conv(x, w) y = Add(c, d)", ["Conv", "Conv", "Add"]),
        ("a = Pad(x, sides) y = Conv <pads = [1, 1, 0, 0]> (a, w)", ["Conv"]),
        ('a = Pad(x, sides) y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (a, w)', ["Conv"]),
        (f"a = Pad(x, sides) y = AveragePool {POOL} (a)", ["AveragePool"]),
        (f"r = Relu(x) a = Pad(r, sides) y = MaxPool {POOL} (a)", ["Relu", "MaxPool"]),
        (f"a = Pad(x, sides) y = MaxPool {POOL} (a)", ["Pad", "MaxPool"]),
        (f"a = Pad(x, wide) y = AveragePool {POOL} (a)", ["Pad", "AveragePool"]),
        ("a = Pad(x, sides, one) y = Conv(a, w)", ["Pad", "Conv"]),
        ('a = Pad <mode = "reflect"> (x, sides) y = Conv(a, w)', ["Pad", "Conv"]),
        (
            "s = Shape(x) n = Gather(s, first) t = Concat <axis = 0> (n, rest) y = Reshape(x, t)",
            ["Reshape"],
        ),
        ("t = Transpose <perm = [1, 0, 2, 3]> (w) y = Conv(x, t)", ["Conv"]),
        ("a = Identity(x) c = Relu(a) d = Dropout(c) unused = Neg(d) y = Identity(d)", ["Relu"]),
        (
            "r = Relu(x) y = If(yes) "
            "<then_branch = t () => (float[] p) { q = Conv(r, w) p = Abs(q) },"
            " else_branch = e () => (float[] p) { p = Neg(r) }>",
            ["Relu", "Conv", "Abs"],
        ),
    ],
)
def test_simplification_keeps_the_result(body, left):
    model = parse("float[1, 4, 6, 6] x", body, **CONSTANTS)
    net = load(model)
    net.apply(simplify)
    assert ops(net) == left
    assert_same(net.run(feed(net)), run_onnx(model, feed(net)), 1e-4)


def test_random_values_are_not_folded():
    net = load(parse("float[2] x", "r = RandomUniform <shape = [2]> () y = Add(x, r)"))
    net.apply(simplify)
    assert ops(net) == ["RandomUniform", "Add"]


def test_fusion_leaves_the_weights_of_a_copy_alone():
    net = load(parse("float[1, 4, 6, 6] x", f"a = Conv(x, w) y = {NORM}", **CONSTANTS))
    net.copy().apply(simplify)
    np.testing.assert_array_equal(net.tensor("w").values, CONSTANTS["w"])


def test_a_layer_with_a_precision_of_its_own_is_not_fused_into_another():
    body = "a = Conv(x, w) r = Reshape(k, shape) y = Mul(a, r)"
    net = graph("float[1, 8, 4, 4] x", body, w=kernel(8, 8, 1, 1), k=noise(8), shape=[8, 1, 1])
    net.find("Mul")[0].attrs[PRECISION] = "fp32"
    net.apply(simplify)
    assert ops(net) == ["Conv", "Mul"]


def test_weights_that_are_one_broadcast_value_take_their_scale():
    net = graph("float[1, 2, 4, 4] x", "a = Conv(x, w) y = Mul(a, k)", w=kernel(2, 2, 1, 1), k=3.0)
    net.find("Conv")[0].inputs[1].values = np.broadcast_to(np.float32(1), (2, 2, 1, 1))
    net.apply(simplify)
    assert (net.run({"x": np.ones((1, 2, 4, 4), np.float32)})["y"] == 6).all()


ATTENTION = """r = Reshape(x, heads)  q = Transpose <perm = [0, 2, 1, 3]> (r)
    s = Reshape(x, heads)  t = Transpose <perm = [0, 2, 1, 3]> (s)  u = Reshape(t, merged)
    v = Transpose <perm = [0, 2, 1]> (u)  k = Reshape(v, turned)  p = MatMul(q, k)
    m = Add(p, mask)  a = Softmax(m)  n = IsNaN(a)  g = Where(n, zero, a)  y = MatMul(g, q)"""
SHAPES = {"heads": [2, 5, 3, 4], "merged": [6, 5, 4], "turned": [2, 3, 4, 5], "zero": 0.0}
HIDING = np.where(np.arange(5)[:, None] > np.arange(5), 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("mask", "between"),
    [
        (np.zeros((5, 5), np.float32), ["Softmax", "MatMul"]),
        (np.triu(HIDING, 1), ["Add", "Softmax", "MatMul"]),
        (HIDING, ["Add", "Softmax", "MatMul", "IsNaN", "Where"]),
    ],
    ids=["no mask", "a mask that leaves something", "a mask that hides a row"],
)
def test_what_the_dynamo_exporter_leaves_in_an_attention_goes(mask, between):
    model = parse("float[2, 5, 12] x", ATTENTION, mask=mask, **SHAPES)
    simplify(net := load(model))

    assert ops(net) == [*["Reshape", "Transpose"] * 2, "MatMul", *between]
    assert_same(net.run(feed(net)), run_onnx(model, feed(net)))


@pytest.mark.parametrize("seed", range(40))
def test_any_run_of_reshapes_and_transposes_keeps_its_values(seed):
    random, shape = np.random.default_rng(seed), [2, 3, 1, 4]
    lines, constants = [], {}
    for step in range(5):
        if random.random() < 0.5:
            perm = random.permutation(len(shape)).tolist()
            shape = [shape[axis] for axis in perm]
            lines.append(f"t{step + 1} = Transpose <perm = {perm}> (t{step})")
        else:
            shapes = [[2, 12], [6, 1, 4], [2, 3, 2, 2], [4, 6], [1, 2, 3, 4], [3, 2, 4]]
            shape = constants[f"s{step}"] = shapes[random.integers(len(shapes))]
            lines.append(f"t{step + 1} = Reshape(t{step}, s{step})")
    model = parse("float[2, 3, 1, 4] t0", " ".join(lines), "t5", **constants)
    simplify(net := load(model))

    assert len(net.nodes) <= 5
    assert_same(net.run(feed(net)), run_onnx(model, feed(net)))


@pytest.mark.parametrize(("keepdims", "rest"), [(1, []), (0, ["Flatten"])])
def test_a_mean_over_a_map_becomes_a_pool(keepdims, rest):
    model = parse(
        "float[2, 3, 4, 5] x", f"y = ReduceMean <axes = [-1, -2], keepdims = {keepdims}> (x)"
    )
    simplify(net := load(model))

    assert ops(net) == ["GlobalAveragePool", *rest]
    assert_same(net.run(feed(net)), run_onnx(model, feed(net)))
