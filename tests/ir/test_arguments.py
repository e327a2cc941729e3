"""A graph takes what people have at hand, and refuses the rest with an InputError."""

import numpy as np
import onnx
import pytest

import jedic
from jedic.apps.evaluation.demo_dataset import write_dataset
from tests.graphs import assert_same, chain, feed, load, noise, ops, parse, run_bundle, run_onnx
from tests.passes.int8.test_budget import CLASSIFY, classifier, pictures


@pytest.fixture
def net():
    return load(chain("Conv", "Relu", "Conv", "Sigmoid", "Conv"))


def test_a_model_in_memory_loads_and_compiles_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("float[N, 3] x", "a = Relu(x) y = Add(a, b)", b=noise(3))
    model.graph.name, before = "../up", model.SerializeToString
    kept, x = before(), {"x": noise(2, 3)}
    assert_same(jedic.load(model, batch=2).run(x), run_onnx(model, x))
    bundle = jedic.compile(model, batch=2, target="cpu")
    assert_same(run_bundle(bundle, x), run_onnx(model, x))
    assert (bundle.path.name, model.SerializeToString()) == ("model.jedic", kept)


def test_a_model_in_memory_must_hold_its_weights(tmp_path):
    onnx.save(chain("Conv"), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(jedic.InputError, match="without its external data"):
        jedic.load(onnx.load(tmp_path / "m.onnx", load_external_data=False))


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_bundle_loads_as_one_graph_that_saves_and_compiles(build, tmp_path, precision, embed):
    given = {"precision": precision, "calibration": pictures(4), "embed": embed, **CLASSIFY}
    bundle = build(classifier(0), "dla:gpu@layer1", **given)
    graph, picture = jedic.load(bundle), pictures(1, seed=5)[0]
    assert len(graph.layers) == len(load(classifier(0)).layers)
    graph.save(tmp_path / "whole.onnx")
    again = jedic.compile(tmp_path / "whole.onnx", target="orin", output=tmp_path / "again.jedic")
    with jedic.Predictor(bundle) as first, jedic.Predictor(again) as second:
        np.testing.assert_allclose(second(picture).scores, first(picture).scores, atol=0.02)
    assert list(graph.run(picture)) == [tensor.name for tensor in bundle.manifest.outputs]


def test_a_loaded_bundle_computes_what_its_stages_do(compiled):
    bundle = compiled()
    x = feed(bundle.manifest)
    assert_same(jedic.load(str(bundle.path)).run(x), run_bundle(bundle, x))


def test_a_bundle_is_not_compiled_over_itself(compiled):
    bundle = compiled()
    with pytest.raises(jedic.InputError, match="overwrite the input"):
        jedic.compile(bundle, output=bundle.path)


def test_a_layer_or_its_name_stands_for_its_output(net):
    x, layer = feed(net), net.layer(1)
    assert net.tensor(layer) is net.tensor("layer1") is net.layer("layer1").output
    expected = net.run(x, ["t3"])["t3"]
    assert_same(net.run(x, "layer1"), {"layer1": expected})
    assert_same(net.extract(outputs=layer).run(x), {"t3": expected})
    assert ops(net.extract("layer1")) == ["Conv"]
    with net.insert_after(layer) as new:
        new.op("Sub", "layer1", net.layer(1))
    net.add_output("layer0")
    found = net.run(x)
    assert (list(found), found["y"].any()) == (["y", "t1"], False)


def test_a_tensors_own_name_comes_before_a_layers():
    net = load(parse("float[1, 2] x", "layer1 = Softmax(x) y = Softmax(layer1)"))
    assert net.tensor("layer1") is net.layer(0).output


def test_find_takes_patterns():
    model = chain("Conv", "Relu", "Conv")
    for node, name in zip(model.graph.node, ["/stem/conv", "/stem/act", "/head[0]/conv"]):
        node.name = name
    net = load(model)

    def found(*words, **keywords):
        return [node.name for node in net.find(*words, **keywords)]

    assert found(name="/stem/*") == found("/stem/*") == ["/stem/conv", "/stem/act"]
    assert found("Conv", name="/stem/*") == found(name="t0") == ["/stem/conv"]
    assert found("/head[0]/conv") == found("Gemm", "*/head*") == ["/head[0]/conv"]
    assert found("Re*") == ["/stem/act"]
    assert found("y") == ["/head[0]/conv"]


def test_run_takes_a_bare_array(net):
    x = feed(net)
    for given in (x["x"], x["x"][0], x["x"].astype(float), x["x"].tolist()):
        assert_same(net.run(given), net.run(x))


def test_run_prepares_a_picture_as_a_bundle_does(tmp_path):
    import cv2

    write_dataset(tmp_path, 1, seed=0)
    (path,), graph = tmp_path.glob("*.jpg"), jedic.load("zoo:shapes", input_shape="1x3x96x96")
    pixels = cv2.resize(cv2.imread(str(path)), (96, 96))
    expected = graph.run(pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 255)
    cv2.imwrite(str(tmp_path / "small.png"), pixels)
    for picture in (pixels, tmp_path / "small.png", jedic.apps.Image.of(pixels)):
        assert_same(graph.run(picture), expected, 1e-4)


def test_a_picture_needs_known_pre_processing():
    graph = load(classifier(0))
    with pytest.raises(jedic.InputError, match="--preprocess"):
        graph.run(pictures(1)[0])
    assert graph.run(pictures(1)[0], preprocess="imagenet")["y"].shape == (1, 10)


def entering(manager):
    with manager:
        pass


CALLS = {
    "load": lambda net, x: jedic.load(x),
    "compile": lambda net, x: jedic.compile(x),
    "compare": lambda net, x: jedic.compare(net, x, feed(net)),
    "compare on": lambda net, x: jedic.compare(net, net, x),
    "plan": lambda net, x: jedic.plan(x),
    "Graph": lambda net, x: jedic.Graph(x or 3),
    "Bundle": lambda net, x: jedic.Bundle(x),
    "Pipeline": lambda net, x: jedic.Pipeline(x),
    "Predictor": lambda net, x: jedic.Predictor(x),
    "build": lambda net, x: jedic.build(x),
    "simplify": lambda net, x: jedic.passes.simplify(x),
    "fit_to_dla": lambda net, x: jedic.passes.fit_to_dla(x),
    "embed": lambda net, x: jedic.passes.embed(x),
    "quantize": lambda net, x: jedic.passes.quantize(x, []),
    "split": lambda net, x: jedic.passes.split(x, "gpu"),
    "layer": lambda net, x: net.layer(x),
    "tensor": lambda net, x: net.tensor(x),
    "add_output": lambda net, x: net.add_output(x),
    "add_input": lambda net, x: net.add_input(x, 3),
    "replace": lambda net, x: entering(net.replace(x)),
    "insert_after": lambda net, x: entering(net.insert_after(x)),
    "remove": lambda net, x: net.remove(x),
    "redirect": lambda net, x: net.redirect("t1", x),
    "set_input": lambda net, x: net.set_input(x, 0, "t1"),
    "set_input to": lambda net, x: net.set_input(net.nodes[0], 0, x),
    "swap_output": lambda net, x: net.swap_output("y", x),
    "apply": lambda net, x: net.apply(x),
    "extract": lambda net, x: net.extract(outputs=[x]),
    "join": lambda net, x: net.join(x),
    "run": lambda net, x: net.run(x),
    "run for": lambda net, x: net.run(feed(net), [x]),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_argument_is_an_input_error_and_changes_nothing(net, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for wrong in (None, 2.5, "nonsense", [object()], {"a": 1}, object(), b"x"):
        with pytest.raises(jedic.InputError):
            CALLS[call](net, wrong)
    assert (len(net.nodes), list(tmp_path.iterdir())) == (5, [])


def test_a_layer_is_no_node_and_a_removed_node_is_known(net):
    with pytest.raises(jedic.InputError, match="a layer's nodes"):
        net.remove(net.layer(0))
    net.remove(relu := net.find("Relu")[0])
    with pytest.raises(jedic.InputError, match="taken out"):
        net.remove(relu)
