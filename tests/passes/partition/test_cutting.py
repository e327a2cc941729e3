import numpy as np
import onnx
import pytest

import jedic
from jedic.ir.nodes import layer_of
from tests.graphs import (
    assert_same,
    chain,
    devices,
    feed,
    kernel,
    load,
    noise,
    ops,
    parse,
    random_model,
    run_bundle,
    run_onnx,
    stage_graphs,
)

FOUR = chain("Conv", "Relu", "Conv", "Relu", "Conv", "Relu", "Conv")


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_cut_anywhere_give_the_same_results(build, seed):
    model, random = random_model(seed), np.random.RandomState(seed)
    net = load(model)
    nodes = sorted((n for n in net.nodes if layer_of(n) is not None), key=layer_of)
    ends = sorted(random.choice(len(nodes) - 1, random.randint(1, 4), replace=False))
    cuts = []
    for end in ends:
        ends_layer = layer_of(nodes[end]) != layer_of(nodes[end + 1])
        by_layer = ends_layer and random.rand() < 0.5
        name = nodes[end].outputs[0].name
        cuts.append(f"layer{layer_of(nodes[end])}" if by_layer else f"tensor:{name}")
    stages = random.choice(["cpu", "gpu", "dla", "dla0+dla1"], len(cuts) + 1)

    bundle = build(model, f"{':'.join(stages)}@{','.join(cuts)}", verify=False)

    assert_same(run_bundle(bundle, feed(net)), run_onnx(model, feed(net)), 1e-4)
    for stage in bundle.manifest.stages:
        onnx.checker.check_model(str(bundle.path / stage.onnx), full_check=True)
    computed = [t.name for g in stage_graphs(bundle) for n in g.nodes for t in n.outputs]
    assert len(computed) == len(set(computed))


def test_a_tensor_skips_a_stage_and_any_stage_gives_an_output(build):
    body = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) y = Add(a, c)"
    model = parse("float[1, 2, 4, 4] x", body, "y,b", w=kernel(2, 2, 1, 1))
    stages = build(model, "gpu:gpu:gpu@layer0,layer1").manifest.stages
    assert [[t.name for t in stage.inputs] for stage in stages] == [["x"], ["a"], ["b", "a"]]
    assert [stage.layers for stage in stages] == [(0, 0), (1, 1), (2, 3)]


def test_a_cut_resolves_against_the_file_as_given(build):
    body = "a = Conv(x, w) b = Identity(a) c = BatchNormalization(b, v, v, v, v) y = Relu(c)"
    model = parse("float[1, 2, 4, 4] x", body, w=kernel(2, 2, 1, 1), v=[1.0, 2.0])
    bundle = build(model, "gpu:gpu@tensor:b")
    assert list(map(ops, stage_graphs(bundle))) == [["Conv"], ["BatchNormalization", "Relu"]]


def test_no_constant_crosses_a_cut_of_a_quantized_graph(build):
    body = """w = DequantizeLinear(whole, scale) a = Conv(x, w) q = QuantizeLinear(a, scale, zero)
        b = DequantizeLinear(q, scale, zero) y = Conv(b, w)"""
    whole = (noise(2, 2, 1, 1) * 20).astype(np.int8)
    model = parse("float[1, 2, 4, 4] x", body, whole=whole, scale=0.05, zero=np.int8(0))
    bundle = build(model, "cpu:cpu@layer0")
    assert [len(stage.inputs) for stage in bundle.manifest.stages] == [1, 1]
    inputs = feed(bundle.manifest)
    assert_same(run_bundle(bundle, inputs), run_onnx(model, inputs), 1e-4)


def test_without_cuts_the_stages_get_equal_shares(build):
    bundle = build(FOUR, "dla:dla")
    assert bundle.manifest.report.split == "dla0:dla1@layer1"


def test_dla_takes_the_next_core_that_is_not_named(build):
    assert devices(build(FOUR, "dla:dla0:gpu")) == ["dla1", "dla0", "gpu"]


def test_options_spread_over_the_stages(build):
    stages = build(
        FOUR, " DLA0+dla1 : gpu:cpu", precision="FP16:fp32:fp32", streams=3
    ).manifest.stages
    assert [(s.precision, s.streams) for s in stages] == [("fp16", 3), ("fp32", 3), ("fp32", 3)]
    assert stages[0].stream_devices() == ["dla0", "dla1"] * 2


def test_a_pin_gives_layers_a_stage_on_their_device(build):
    bundle = build(FOUR, "gpu", pin={1: "cpu", "2-2": "dla"})
    assert devices(bundle) == ["gpu", "cpu", "dla0", "gpu"]
    assert bundle.manifest.boundaries == {"t5": "float16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": ""}, "without a device"),
        ({"split": "gpu:"}, "without a device"),
        ({"split": "gup"}, "Did you mean gpu"),
        ({"split": "dla2"}, "unknown device"),
        ({"split": "dla0+dla0"}, "uses dla0 twice"),
        ({"split": "gpu@layer1"}, "take 0 cut"),
        ({"split": "gpu:gpu@1"}, "Did you mean layer1"),
        ({"split": "gpu:gpu@"}, "is not a cut"),
        ({"split": "gpu:gpu@layer200"}, "has layers 0 to 3"),
        ({"split": "gpu:gpu@layer3"}, "nothing to compute"),
        ({"split": "gpu:gpu:gpu@layer2,layer1"}, "does not come after"),
        ({"split": "gpu:gpu:gpu@layer1,layer1"}, "does not come after"),
        ({"split": "gpu:gpu@tensor:x"}, "it is an input"),
        ({"split": "gpu:gpu@tensor:w0"}, "it is a constant"),
        ({"split": "gpu:gpu@tensor:t11"}, "Did you mean t1"),
        ({"split": "gpu:gpu:gpu:gpu:gpu"}, "room for only 4"),
        ({"split": "dla", "target": "orin-nano"}, "has no dla0"),
        ({"split": "dla", "target": "orin@10.16"}, "up to 10.7"),
        ({"split": "gpu", "target": "cpu"}, "has no gpu"),
        ({"target": "orn"}, "Did you mean orin"),
        ({"target": "orin@7"}, "not a TensorRT version"),
        ({"split": "dla", "precision": "fp32"}, "no FP32"),
        ({"precision": "fp16:fp16"}, "gives 2 values"),
        ({"precision": "int8"}, "--calibration"),
        ({"streams": 0}, "--streams cannot be"),
        ({"streams": "many"}, "--streams cannot be"),
        ({"buffers": 10**6}, "--buffers cannot be"),
        ({"dla_sram": 500}, "power of two"),
        ({"pin": ["9=gpu"]}, "no layer 9"),
        ({"pin": ["gpu"]}, "cannot read"),
        ({"layer_precision": {0: "int8"}}, "cannot be int8"),
    ],
)
def test_a_bad_option_is_explained_and_leaves_the_bundle_alone(build, tmp_path, options, message):
    before = build(FOUR, verify=False).manifest
    with pytest.raises(jedic.InputError, match=message):
        build(FOUR, **options)
    after = jedic.Bundle(tmp_path / "out.jedic")
    after.check()
    assert after.manifest == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.jedic"]


def test_any_text_is_a_split_or_gets_an_input_error():
    from jedic.mapping import parse_split

    random, read = np.random.RandomState(0), 0
    words = ["gpu", "dla", "dla1", ":", ":", "+", "@", ",", "layer", "3", "tensor:", " ", "²", "\0"]
    for _ in range(5000):
        try:
            split = parse_split("".join(random.choice(words, random.randint(1, 8))))
        except jedic.InputError:
            continue
        read += 1
        assert len(split.cuts) in (0, len(split.devices) - 1)
        assert parse_split(str(split)) == split
    assert read > 50


def test_a_batch_is_one_even_if_an_output_does_not_begin_with_it(build):
    model = parse("float[n, 3, 2] x", "y = Transpose <perm = [1, 0, 2]> (x)")
    bundle = build(model, "cpu", batch=4)
    assert bundle.manifest.batch == 4
    assert run_bundle(bundle, {"x": noise(2, 3, 2)})["y"].shape == (3, 2, 2)


def test_a_graph_is_left_as_it_was(tmp_path):
    net = load(chain("Conv", "Mish", "Conv"))
    before = [(node.name, dict(node.attrs)) for node in net.nodes]
    jedic.compile(net, split="dla:gpu", target="orin", output=tmp_path / "out.jedic")
    assert [(node.name, dict(node.attrs)) for node in net.nodes] == before


def test_a_misspelt_keyword_gets_a_suggestion(build):
    with pytest.raises(TypeError, match="Did you mean precision"):
        build(FOUR, precison="fp16")


def test_each_pass_is_dumped_as_a_model_that_runs(build, tmp_path):
    build(FOUR, "dla:gpu", dump_passes=tmp_path / "passes")
    names = sorted(path.name for path in (tmp_path / "passes").iterdir())
    assert (names[0], names[3], names[-1]) == (
        "00-import.onnx",
        "03-place.onnx",
        "17-verify-stage1.onnx",
    )
    inputs = feed(load(FOUR))
    for name in (name for name in names if "-stage" not in name):
        assert_same(run_onnx(tmp_path / "passes" / name, inputs), run_onnx(FOUR, inputs))


def test_a_pass_that_changes_the_result_stops_the_compile(build, tmp_path, monkeypatch):
    def wrong(net):
        net.remove(net.find("Relu")[0])

    monkeypatch.setattr("jedic.passes.simplify", wrong)
    with pytest.raises(jedic.JedicError, match="differs from the source model"):
        build(FOUR)
    assert not (tmp_path / "out.jedic").exists()
