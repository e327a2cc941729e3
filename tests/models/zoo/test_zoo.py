import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.ir.nodes import attributes
from jedic.models.darknet import load_darknet
from jedic.models.zoo import load_zoo
from jedic.models.zoo.catalog import MODELS
from tests.marks import slow_but
from tests.models.darknet.references import Reference

# Layers, and the bytes of a weights file for darknet's cfg.
DARKNET = {
    "yolov2": (32, 203_934_264),
    "yolov2-tiny": (16, 44_948_600),
    "yolov3": (107, 248_007_048),
    "yolov3-tiny": (24, 35_434_956),
    "yolov4": (162, 257_717_640),
    "yolov4-tiny": (38, 24_251_276),
    "yolov4-csp": (175, 211_944_840),
    "csresnext50-panet-spp": (138, 228_123_400),
    "densenet201-yolo": (306, 107_263_240),
}


def as_published(name):
    """Return the name of a network's cfg, and the classes that it has there."""
    return ("densenet201_yolo", 20) if name.startswith("densenet") else (name, 80)


def structure(graph):
    nodes = [
        (n.op, attributes(n), [(t.name, list(t.shape or ())) for t in n.inputs])
        for n in graph.nodes
    ]
    return nodes, [layer.type for layer in graph.layers], graph.metadata["darknet"]


@pytest.mark.parametrize("name", DARKNET)
def test_a_network_has_the_nodes_and_heads_of_its_cfg(data, name):
    cfg, classes = as_published(name)
    built = load_zoo(name, classes=classes, shapes_only=True)
    shape = tuple(built.inputs[0].shape)
    read = load_darknet(data / f"darknet/cfg/{cfg}.cfg", input_shape=shape, shapes_only=True)
    assert structure(built) == structure(read)


@pytest.mark.parametrize("name", slow_but(["yolov3-tiny"], DARKNET))
def test_a_network_matches_darknet_given_the_same_weights(data, tmp_path, name):
    cfg, classes = as_published(name)
    reference = Reference(data, cfg, tmp_path)
    graph = jedic.load(
        f"zoo:{name}", weights=reference.weights, classes=classes, input_shape=reference.input.shape
    )
    reference.weights.unlink()
    reference.check(graph.run({"input": reference.input}))
    assert "seeded_weights" not in graph.metadata


@pytest.mark.parametrize("name", DARKNET)
def test_a_relu_form_takes_weights_of_the_same_size_and_has_no_other_rectifier(name):
    graph = load_zoo(f"{name}-relu", classes=as_published(name)[1], shapes_only=True)
    weights = [t for node in graph.find("Conv", "BatchNormalization") for t in node.inputs[1:]]
    assert (len(graph.layers), 20 + sum(t.values.nbytes for t in weights)) == DARKNET[name]
    assert graph.find("Relu")
    assert not graph.find("LeakyRelu", "Softplus")
    assert len(graph.find("Sigmoid")) == (3 if name == "yolov4-csp" else 0)


def test_any_size_batch_and_number_of_classes():
    graph = jedic.load("zoo:YOLOv4-tiny", input_shape="1x3x64x160", batch=3, classes=2)
    assert [tensor.shape for tensor in graph.outputs] == [[3, 21, 2, 5], [3, 21, 4, 10]]


def blocky_image(seed, size=96):
    rng = np.random.default_rng(seed)
    scales = [np.kron(rng.random((1, 3, size // n, size // n)), np.ones((n, n))) for n in (2, 16)]
    return (0.3 * scales[0] + 0.7 * scales[1]).astype(np.float32)


@pytest.mark.parametrize(
    "name", slow_but(["yolov4", "centernet-dla34"], [n for n in MODELS if n != "shapes"])
)
def test_seeded_weights_keep_every_layer_alive_in_range_and_calm(name, caplog):
    caplog.set_level("INFO")
    graph = jedic.load(f"zoo:{name}", input_shape="3x3x96x96")
    assert graph.metadata["seeded_weights"]
    assert "seeded weights" in caplog.text
    first, other = blocky_image(0), blocky_image(1)
    images = np.concatenate([first, other, first + 1e-3 * (other - first)])
    images = (images - 0.5) * 4 if "centernet" in name else images
    names = list({layer.output.name: None for layer in graph.layers})
    for tensor, (y, y_other, y_near) in graph.run({"input": images}, names).items():
        effect = np.std(y_other - y)
        assert effect > 0.02, tensor
        assert np.abs(y).max() < 30, tensor
        assert np.std(y_near - y) < 0.01 * effect, tensor  # a thousandth grows at most tenfold


def test_seeded_weights_are_the_same_each_time_and_at_any_size():
    a, b = (jedic.load("zoo:yolov4-tiny", input_shape=(1, 3, n, n)) for n in (32, 96))
    for one, other in zip(*(graph.find("Conv", "BatchNormalization") for graph in (a, b))):
        for x, y in zip(one.inputs[1:], other.inputs[1:]):
            np.testing.assert_array_equal(x.values, y.values)


def test_shapes_is_trained_and_names_its_classes():
    graph = jedic.load("zoo:shapes", batch=2)
    assert graph.inputs[0].shape == [2, 3, 128, 128]
    assert graph.metadata["class_names"] == ["circle", "square", "triangle"]
    assert "seeded_weights" not in graph.metadata


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolo4", {}, "Did you mean yolov4"),
        ("yolov3-tiny", {"classes": 2_000_000_000}, "--classes cannot be"),
        ("yolov3-tiny", {"input_shape": "1x3x200x200"}, "zoo:yolov3-tiny: .*multiple of 32"),
        ("centernet-dla34", {"input_shape": "1x3x200x200"}, "multiples of 32"),
        ("centernet-dla34", {"weights": __file__}, "tkDNN folder"),
        ("shapes", {"classes": 4}, "trained for 3 classes"),
    ],
)
def test_faults_are_explained(name, options, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        jedic.load(f"zoo:{name}", **options)


def test_the_command_lists_every_model_and_says_which_are_seeded(cli):
    rows = [line.split() for line in cli("models").out.splitlines() if line.startswith("zoo:")]
    expected = {f"zoo:{name}{form}": "seeded" for name in DARKNET for form in ("", "-relu")}
    expected.update({"zoo:centernet-dla34": "seeded", "zoo:shapes": "trained"})
    assert {row[0]: row[3] for row in rows} == expected
