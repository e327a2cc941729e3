import numpy as np
import pytest

from jedic.ir.activation_curves import mish
from jedic.ir.nodes import layer_of
from jedic.passes.cpu import (
    apply_winograd,
    optimize_for_cpu,
    pool_before_joining,
    spell_mish_with_exp,
)
from tests.graphs import assert_same, feed, graph, kernel, load, noise, ops, random_model


def rewritten(model, rewrite, *arguments):
    """Apply a rewrite, and check that values and layers stay, and that the shapes it left hold."""
    inputs, layers = feed(model), len(model.layers)
    expected = model.run(inputs)
    rewrite(model, *arguments)
    shapes = [list(node.outputs[0].shape) for node in model.nodes]
    assert None not in map(layer_of, model.find("Conv", "Gather"))
    model.refresh()
    assert [list(node.outputs[0].shape) for node in model.nodes] == shapes
    assert len(model.layers) == layers
    assert_same(model.run(inputs), expected, 2e-5)
    return model


@pytest.mark.parametrize(
    "spelling",
    [
        "s = Softplus(x) t = Tanh(s) y = Mul(x, t)",
        "e = Exp(x) p = Add(e, one) s = Log(p) t = Tanh(s) y = Mul(t, x)",
    ],
)
def test_fast_mish_is_right_to_the_last_bits_even_where_exp_overflows(spelling):
    x = np.float32([*np.linspace(-30, 30, 601), -3e38, -200, -87, 44, 45, 88, 89, 200, 3e38])
    model = graph(f"float[{len(x)}] x", spelling, one=1.0)

    model.apply(spell_mish_with_exp)

    assert set(ops(model)) == {"Exp", "Add", "Mul", "Div"}
    np.testing.assert_allclose(model.run({"x": x})["y"], mish(x.astype(float)), 1e-6, 1e-30)


def test_a_curve_that_only_resembles_mish_is_left_alone():
    model = graph("float[8] x", "s = Softplus(x) t = Sigmoid(s) y = Mul(x, t)")
    assert ops(rewritten(model, spell_mish_with_exp)) == ["Softplus", "Sigmoid", "Mul"]


@pytest.mark.parametrize(
    ("axis", "outputs", "expected"),
    [
        (1, "y", ["MaxPool", "MaxPool", "Concat"]),
        (2, "y", ["Concat", "MaxPool"]),
        (1, "y,c", ["Concat", "MaxPool"]),
    ],
)
def test_a_pool_moves_before_a_join_of_channels_that_nothing_else_reads(axis, outputs, expected):
    body = f"""
        c = Concat <axis = {axis}> (a, b)
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    """
    model = graph("float[1, 2, 5, 4] a, float[1, 2, 5, 4] b", body, outputs)
    assert ops(rewritten(model, pool_before_joining)) == expected


def wide_convolution(shape=(1, 64, 24, 24), window=(3, 3), attributes=""):
    body = f"y = Conv <pads = [1, 1, 1, 1] {attributes}> (x, w, b)"
    weights = kernel(96, shape[1], *window)
    return graph(f"float{list(shape)} x", body, w=weights, b=noise(96))


@pytest.mark.parametrize("seed", range(12))
def test_winograd_gives_the_same_values_for_any_height_padding_and_batch(seed):
    random = np.random.RandomState(seed)
    batch, height, width = random.randint(1, 4), random.randint(24, 32), random.choice([3, 5])
    window = f"pads = {random.randint(0, 4, 4).tolist()}, dilations = [1, {random.randint(1, 3)}]"
    body = f"y = Conv <{window}> (x, w {random.choice(['', ', b'])})"
    weights = kernel(96, 72, 3, width)
    model = graph(f"float[{batch}, 72, {height}, 30] x", body, w=weights, b=noise(96))

    kernels = {tuple(c.inputs[1].shape[2:]) for c in rewritten(model, apply_winograd).find("Conv")}

    assert kernels == {(6, 1), (1, width)}


def test_winograd_halves_the_work_and_leaves_the_file_its_size(tmp_path):
    model = wide_convolution()
    before = model.layer(0)
    macs, parameters = before.macs, before.parameters

    rewritten(model, apply_winograd).save(tmp_path / "x.onnx")

    assert 0.5 < model.layer(0).macs / macs < 0.55
    assert model.layer(0).parameters > 2 * (parameters - 96)
    assert (tmp_path / "x.onnx").stat().st_size < 1.2 * 4 * parameters + 8 * 96 * 24


@pytest.mark.parametrize(
    "unsuited",
    [
        {"shape": (1, 16, 24, 24)},
        {"shape": (1, 64, 13, 13)},
        {"window": (1, 3)},
        {"window": (2, 3), "attributes": ", dilations = [2, 1]"},
        {"attributes": ", dilations = [2, 1]"},
        {"attributes": ", strides = [2, 2]", "shape": (1, 64, 48, 48)},
    ],
)
def test_thin_small_and_other_convolutions_stay_whole(unsuited):
    assert ops(rewritten(wide_convolution(**unsuited), apply_winograd)) == ["Conv"]


@pytest.mark.parametrize("seed", range(10))
def test_any_graph_keeps_its_values(seed):
    rewritten(load(random_model(seed)), optimize_for_cpu, True)
