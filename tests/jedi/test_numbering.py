"""JEDI's layer numbers, as ours."""

import sys

import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.jedi import compile_config
from jedic.jedi.config import read_config
from jedic.jedi.numbering import Numbering
from jedic.models.darknet import load_darknet
from jedic.models.darknet.tkdnn_layers import rename_ranges, tkdnn_layers
from jedic.models.zoo import load_zoo
from tests.jedi.stock import STOCK
from tests.jedi.writing import write_config
from tests.models.darknet.naive import Naive


@pytest.mark.parametrize("name", STOCK)
def test_jedis_own_files_resolve_to_the_known_layers(data, name):
    cfg, last, heads, split = STOCK[name]
    (settings,) = read_config(data / f"jedi/configs/{name}.cfg")
    if cfg is None:
        graph = load_zoo("centernet-dla34", shapes_only=True)
    else:
        graph = load_darknet(data / f"darknet/cfg/{cfg}.cfg", shapes_only=True)
    layers = tkdnn_layers(graph)
    outputs = [tensor.name for tensor in graph.outputs] if cfg is None else []
    found = [n for n, x in enumerate(layers) if x.type in ("Yolo", "Region") or x.tensor in outputs]
    assert (len(layers) - 1, settings.cut_points[-1], found) == (last, last, heads)
    assert str(Numbering(settings, graph).mapping()) == split


def test_centernets_layers_are_jedis():
    graph = load_zoo("centernet-dla34", shapes_only=True)
    shapes = {n: graph.layer(n).output_shape[1:3] for n in (5, 21, 50, 79, 95, 101, 115, 150)}
    assert list(shapes.values()) == [
        [32, 256], [64, 128], [128, 64], [256, 32], [512, 16], [256, 32], [128, 64], [64, 128],
    ]  # fmt: skip
    assert graph.layer(54).output is graph.layer(50).output
    assert [graph.layer(n).output.name for n in (154, 155, 159, 163)] == [
        "hm",
        "hm_max",
        "wh",
        "reg",
    ]


@pytest.fixture
def graph(tmp_path, monkeypatch):
    """JEDI counts: conv 0, 1; conv 2; shortcut 3, 4; route 5; pool 6; conv 7; yolo 8."""
    monkeypatch.chdir(tmp_path)
    net = Naive(3, 8, 8).conv(4, 3, pad=1, batch_normalize=1, activation="mish").conv(4)
    net.add("shortcut", from_=0, activation="leaky").add("route", layers=-1).add(
        "maxpool", stride=2
    )
    return jedic.load(net.conv(6).add("yolo", classes=1).save(tmp_path))


def split_of(graph, cut_points, **keys):
    devices = ",".join(["DLA", "GPU", "DLA"][: len(cut_points.split(","))])
    (settings,) = read_config(write_config({"devices": devices, "cut_points": cut_points, **keys}))
    return str(Numbering(settings, graph).mapping())


@pytest.mark.parametrize(
    ("cut_points", "split"),
    [
        ("0,8", "dla0:gpu@tensor:layer0/linear"),
        ("1,8", "dla0:gpu@layer0"),
        ("2,3,100000", "dla0:gpu:dla0@layer1,tensor:layer2/linear"),
        ("5,8", "dla0:gpu@layer3"),
        ("4,5,8", "dla0:dla0@layer2"),  # the route alone computes nothing
        ("7,8", "dla0"),  # nor does the head
        ("layer1,8", "dla0:gpu@layer1"),
    ],
)
def test_cut_points(graph, cut_points, split):
    assert split_of(graph, cut_points) == split


@pytest.mark.parametrize(
    ("cut_points", "message"), [("2,6", "ends at 6, but .* ends at 8"), ("8,9", "has 8 before")]
)
def test_cut_points_of_another_network_are_refused(graph, cut_points, message):
    with pytest.raises(InputError, match=f"line 6: cut_points {message}"):
        split_of(graph, cut_points)


def test_a_cut_parts_a_convolution_from_its_activation(graph):
    keys = {"model_dir": ".", "cfg_path": "net.cfg", "devices": "GPU,GPU", "cut_points": "0,8"}
    (bundle,) = compile_config(write_config(keys))
    first, second = (jedic.load(bundle.path / stage.onnx) for stage in bundle.manifest.stages)
    assert [node.op for node in first.nodes] == ["Conv"]
    assert second.nodes[0].op == "Softplus"


TABLE = {
    "data": 1, "Conv2d0_convOut": 9, "Conv2d0_out": 2, "ActivationMish1_out": 3, "Conv2d2_out": 4,
    "Shortcut3_pool0Out": 9, "Shortcut3_out": 5, "ActivationLeaky4_out": 6, "Pooling6_out": 7,
    "Conv2d7_out": 8, "out": 9,
}  # fmt: skip


def test_tkdnns_names_in_a_calibration_table(graph):
    assert rename_ranges(graph, TABLE, "x.table") == {
        "input": 1, "layer0/linear": 2, "layer0": 3, "layer1": 4, "layer2/linear": 5, "layer2": 6,
        "layer4": 7, "layer5": 8,
    }  # fmt: skip
    assert rename_ranges(graph, {"input": 1, "layer0": 2}, "ours") == {"input": 1, "layer0": 2}
    for name, there in (("Conv2d6_out", "a Pooling"), ("Route9_out", "past its end")):
        with pytest.raises(InputError, match=f"x.table is not a table of net: .* is {there}"):
            rename_ranges(graph, {**TABLE, name: 1}, "x.table")


@pytest.fixture
def onnx_keys(tmp_path, monkeypatch):
    """TensorRT's parser counts: conv 0, constant 1, shuffle 2, mul 3, pool 4, relu 5."""
    monkeypatch.chdir(tmp_path)
    graph = jedic.Graph()
    x = graph.add_input("x", (1, 3, 8, 8))
    with graph.append() as new:
        x = new.op("Conv", x, np.ones((3, 3, 1, 1), np.float32), name="conv")
        x = new.op("Mul", x, np.full((3, 1, 1), 2, np.float32), name="mul")
        x = new.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, name="pool")
        graph.add_output(new.op("Relu", x, name="y"))
    graph.save("model.onnx")
    return {"model_type": "OnnxModel", "onnx_file_path": "model.onnx", "app_type": "enhance"}


def test_an_onnx_cut_counts_the_layers_of_tensorrts_parser(onnx_keys, caplog):
    pytest.importorskip("tensorrt_rtx")
    graph = jedic.load("model.onnx")
    ends = [split_of(graph, f"{n},5", **onnx_keys).partition("tensor:")[2] for n in range(5)]
    assert ends == ["conv", "conv", "conv", "mul", "pool"]
    assert not caplog.text
    split_of(graph, "3,6", **onnx_keys)
    assert "ends at 6, but this TensorRT's parser ends at 5" in caplog.text


def test_without_a_parser_an_onnx_cut_says_what_is_needed(onnx_keys, monkeypatch):
    for module in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module, None)
    graph = jedic.load("model.onnx")
    with pytest.raises(InputError, match=r"(?s)line 6: cut_points .*tensorrt-rtx.*tensor:NAME"):
        split_of(graph, "3,5", **onnx_keys)
    assert split_of(graph, "tensor:mul,5", **onnx_keys) == "dla0:gpu@tensor:mul"
    assert split_of(graph, "2807", **onnx_keys) == "dla0"
