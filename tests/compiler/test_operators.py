"""Operators that ONNX, TensorRT or the DLA would get wrong if they were passed on as they are."""

import pytest

from tests.graphs import assert_same, kernel, noise, parse, run_bundle, run_onnx, stage_graphs


@pytest.mark.parametrize("split", ["cpu", "dla:gpu@layer0"])
@pytest.mark.parametrize(
    ("op", "more"), [("MaxPool", ""), ("AveragePool", ""), ("AveragePool", ", count_include_pad=1")]
)
def test_a_pool_whose_last_window_would_start_in_the_padding_drops_it(build, split, op, more):
    window = f"kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1 {more}"
    body = f"p = {op} <{window}> (x) y = Conv(p, w)"
    model = parse("float[1, 8, 5, 6] x", body, w=kernel(8, 8, 1, 1))
    inputs = {"x": noise(1, 8, 5, 6)}
    assert_same(run_bundle(build(model, split), inputs), run_onnx(model, inputs))


def test_a_stage_that_is_handed_an_empty_tensor_can_be_opened_again(build):
    body = "e = Slice(x, one, one, one) r = Relu(x) y = Concat <axis = 1> (e, r)"
    bundle = build(parse("float[1, 8, 4, 4] x", body, one=[1]), "gpu:gpu@tensor:e")
    assert list(stage_graphs(bundle)[1].tensor("e").shape) == [1, 0, 4, 4]


@pytest.mark.parametrize(("target", "kept"), [("xavier", False), ("orin", True)])
@pytest.mark.parametrize("node", ["<axis = -2, epsilon = 0.1> (x, g, b)", "<axis = 1> (x, g)"])
def test_layer_norm_is_spelt_out_for_a_tensorrt_that_lacks_it(build, target, kept, node):
    constants = {"g": noise(5, 8), "b": noise(5, 8, seed=1)}
    model = parse("float[2, 5, 8] x", f"y = LayerNormalization {node}", **constants)
    bundle, inputs = build(model, "gpu", target=target), {"x": noise(2, 5, 8, seed=2)}
    assert bool(stage_graphs(bundle)[0].find("LayerNormalization")) == kept
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs))


def test_a_divisor_whose_reciprocal_overflows_fp16_is_not_made_a_scale(build):
    model = parse("float[1, 8, 4, 4] x", "a = Mul(x, t) r = Relu(a) y = Div(r, t)", t=1e-5)
    assert not any(net.find("BatchNormalization") for net in stage_graphs(build(model, "dla")))
