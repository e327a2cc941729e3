"""Each layer, key and activation against the plain statement in naive.py."""

import numpy as np
import pytest

import jedic
from tests.models.darknet.naive import ACTIVATIONS, Naive


def spelt(keys):
    return (
        ",".join(f"{key}={value}" for key, value in keys.items())
        if isinstance(keys, dict)
        else None
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(tmp_path, name):
    net = Naive(3, 8, 50)
    net.input[0] = np.linspace(-9, 9, 400).reshape(8, 50)
    net.input[:, 0] = -9  # where the sums of the channels are near their floor
    net.add("activation", activation=name).add("upsample").check(tmp_path)


CONVOLUTION = {"filters": 6, "size": 3}


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("convolutional", CONVOLUTION),  # logistic and unpadded
        ("convolutional", {**CONVOLUTION, "pad": 1, "padding": 3, "activation": "mish"}),
        ("convolutional", {**CONVOLUTION, "padding": 2, "stride": 2, "batch_normalize": 1}),
        ("convolutional", {**CONVOLUTION, "cbn": 1, "activation": "leaky"}),
        ("convolutional", {**CONVOLUTION, "stride_x": 3, "stride": 2}),
        ("convolutional", {**CONVOLUTION, "stride_y": 2, "pad": 1}),
        ("convolutional", {**CONVOLUTION, "groups": 2}),
        ("convolutional", {**CONVOLUTION, "groups": 2, "flipped": 1}),
        ("convolutional", {**CONVOLUTION, "dilation": 2, "pad": 1, "stride": 2}),
        ("convolutional", {**CONVOLUTION, "antialiasing": 1, "stride": 2, "pad": 1}),
        ("convolutional", {**CONVOLUTION, "antialiasing": 2, "stride_x": 2, "activation": "relu"}),
        ("convolutional", {"filters": 2, "size": 1, "dilation": 3, "pad": 1}),
        ("convolutional", {"filters": 2, "size": 2, "pad": 1}),
        ("connected", {"output": 5}),
        ("connected", {"output": 5, "batch_normalize": 1, "activation": "leaky"}),
        ("local", {"filters": 3, "size": 3, "stride": 1, "pad": 1, "activation": "leaky"}),
        ("local", {"filters": 3, "size": 2, "stride": 2, "pad": 0}),
        ("batchnorm", {}),
        ("maxpool", {"stride": 2}),
        ("maxpool", {"size": 2, "stride": 1}),
        ("maxpool", {"size": 3, "stride": 2}),
        ("maxpool", {"size": 3, "stride": 2, "padding": 0}),
        ("maxpool", {"size": 3, "stride": 2, "padding": 1}),
        ("maxpool", {"size": 4, "stride_x": 3, "stride_y": 1}),
        ("maxpool", {"size": 13, "stride": 1}),
        ("maxpool", {"size": 2, "stride": 2, "antialiasing": 1}),
        ("maxpool", {"size": 2, "stride": 2, "antialiasing": 2}),
        ("maxpool", {"maxpool_depth": 1}),
        ("maxpool", {"maxpool_depth": 1, "out_channels": 2, "stride": 2}),
        ("maxpool", {"maxpool_depth": 1, "out_channels": 3}),
        ("local_avgpool", {"size": 2, "stride": 2}),
        ("local_avgpool", {"size": 4, "stride_x": 2}),
        ("avgpool", {}),
        ("upsample", {}),
        ("upsample", {"stride": 3, "scale": 0.25}),
        ("crop", {"crop_height": 4, "crop_width": 6, "flip": 1, "exposure": 1.5}),
        ("crop", {"crop_height": 7, "crop_width": 9}),
        ("crop", {"crop_height": 2, "crop_width": 9, "noadjust": 1}),
        ("lrn", {}),
        ("lrn", {"size": 3, "alpha": 0.02, "beta": 0.6, "kappa": 2}),
        ("lrn", {"size": 4, "alpha": 0.02, "kappa": 2}),
        ("softmax", {}),
        ("softmax", {"groups": 4, "temperature": 2.5}),
        ("softmax", {"spatial": 1}),
    ],
    ids=spelt,
)
@pytest.mark.parametrize("size", [(7, 9), (8, 10)], ids=["odd", "even"])
def test_layers_with_one_input(tmp_path, kind, keys, size):
    Naive(4, *size).add(kind, **keys).check(tmp_path)


@pytest.mark.parametrize("kind", ["reorg", "reorg3d"])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize(("stride", "channels"), [(2, 32), (3, 81)])
def test_reorg(tmp_path, kind, reverse, stride, channels):
    Naive(channels, 6, 12).add(kind, stride=stride, reverse=reverse).check(tmp_path)


@pytest.mark.parametrize("keys", [{"stride": -2}, {"stride": -3, "scale": 0.5}], ids=spelt)
def test_a_negative_stride_adds_up_blocks(tmp_path, keys):
    Naive(2, 6, 12).add("upsample", **keys).check(tmp_path)


@pytest.mark.parametrize("index", [0, -2])
def test_shared_convolutions_have_no_weights_of_their_own(tmp_path, index):
    net = Naive().conv(4, 3, pad=1, batch_normalize=1).conv(4)
    net.conv(4, 3, pad=1, dilation=2, batch_normalize=1, share_index=index).conv(2).check(tmp_path)


@pytest.mark.parametrize("version", [(0, 1, 0), (0, 2, 5), (1, 0, 0), (0, 1001, 0)])
def test_every_version_of_the_weights_file(tmp_path, version):
    Naive(version=version).conv(2).add("connected", output=3).check(tmp_path)


def test_a_connected_layer_can_feed_layers_that_take_images(tmp_path):
    net = Naive().conv(5).add("avgpool").add("connected", output=3).add("batchnorm")
    net.add("connected", output=3).add("shortcut", from_=-2).add("route", layers=(-1, 2))
    net.add("connected", output=5).add("scale_channels", from_=0).conv(2).check(tmp_path)


def test_implicit_values_join_every_image_of_a_batch(tmp_path):
    net = Naive(4, 3, 1).conv(2).add("implicit", filters=5, atoms=3, mean=1, std=0.1)
    net.add("route", layers=(0, 1)).add("shortcut", from_=1).conv(3).check(tmp_path, batch=3)


@pytest.mark.parametrize("kind", ["dropout", "empty", "cost", "contrastive"])
def test_layers_that_do_nothing_keep_their_number(tmp_path, kind):
    graph = Naive().conv(3).add(kind).conv(3).add("shortcut", from_=1).add(kind).check(tmp_path)
    assert [len(layer.nodes) for layer in graph.layers] == [1, 0, 1, 1, 0]
    assert graph.layer(1).output.name == "layer0"


@pytest.mark.parametrize(
    "keys",
    [
        {"layers": 0},
        {"layers": (-1, 0, 1)},
        {"layers": (0, 0)},
        {"layers": (-1, -3), "groups": 2, "group_id": 1},
    ],
    ids=spelt,
)
def test_routes(tmp_path, keys):
    Naive().conv(4).conv(2).conv(6).add("route", **keys).check(tmp_path)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_grouped_route_takes_channels_and_not_images(tmp_path, batch):
    net = Naive(64, 2, 2).add("dropout").add("route", layers=-1, groups=2, group_id=1)
    np.testing.assert_array_equal(net.outputs[-1], net.input[32:])
    net.check(tmp_path, batch)


def test_a_stride_one_pool_keeps_the_size_and_never_pads_with_zeros(tmp_path):
    graph = jedic.load(Naive(1, 13, 13).add("maxpool", size=2, stride=1).save(tmp_path))
    (y,) = graph.run({"input": np.full((1, 1, 13, 13), -3, np.float32)}).values()
    np.testing.assert_array_equal(y, np.full((1, 1, 13, 13), -3))


@pytest.mark.parametrize("sources", [0, 1, 2, (0, -3, 2)], ids=["equal", "fewer", "more", "all"])
@pytest.mark.parametrize(
    "keys",
    [
        {"activation": "mish"},
        {"weights_type": "per_feature"},
        {"weights_type": "per_layer", "weights_normalization": "softmax"},
        {"weights_type": "per_channel", "weights_normalization": "relu", "activation": "leaky"},
        {"weights_type": "per_channel", "weights_normalization": "softmax"},
    ],
    ids=spelt,
)
def test_shortcuts_add_the_channels_that_both_have(tmp_path, sources, keys):
    net = Naive().conv(5).conv(3).conv(8).conv(5)
    net.add("shortcut", from_=sources, **keys).conv(2).check(tmp_path)


@pytest.mark.parametrize("size", [(8, 12), (9, 13)])
def test_shortcuts_between_sizes_take_strides_as_in_the_original_darknet(tmp_path, size):
    net = Naive(2, *size).conv(3).conv(5, 2, stride=2).add("shortcut", from_=0)
    net.check(tmp_path)
    net.add("route", layers=0).add("shortcut", from_=2).check(tmp_path)


def test_attention(tmp_path):
    net = Naive().conv(4).conv(4, activation="logistic").add("sam", from_=-2, activation="leaky")
    net.add("avgpool").add("scale_channels", from_=-2).conv(1)
    net.add("scale_channels", from_=-2, scale_wh=1, activation="relu").check(tmp_path)


def test_heads_become_outputs_and_metadata_that_survive_export(tmp_path):
    anchors = {"num": 3, "anchors": (1, 2, 3, 4, 5.5, 6), "classes": 2}
    net = Naive(letter_box=1).conv(14, activation="logistic")
    net.add("yolo", **anchors, mask=(2, 0), scale_x_y=2, new_coords=1, nms_kind="diounms")
    net.add("route", layers=0).conv(11).add("Gaussian_yolo", **anchors, mask=1, beta_nms=0.5)
    net.add("route", layers=0).conv(21).add("region", **anchors, softmax=1)
    net.add("route", layers=0).add("connected", output=48)
    net.add("detection", classes=2, side=2, num=2, coords=4, sqrt=1)
    net.check(tmp_path).save(tmp_path / "net.onnx")

    graph = jedic.load(tmp_path / "net.onnx")
    plain = {
        "classes": 2,
        "scale_x_y": 1,
        "new_coords": False,
        "nms_kind": "default",
        "beta_nms": 0.6,
    }
    assert [tensor.name for tensor in graph.outputs] == ["layer0", "layer3", "layer6", "layer9"]
    assert graph.metadata["darknet"] == {
        "letter_box": True,
        "heads": [
            {**plain, "type": "yolo", "layer": 1, "output": "layer0", "anchors": [[5.5, 6], [1, 2]],
             "scale_x_y": 2, "new_coords": True, "nms_kind": "diounms"},
            {**plain, "type": "Gaussian_yolo", "layer": 4, "output": "layer3", "anchors": [[3, 4]],
             "beta_nms": 0.5},
            {**plain, "type": "region", "layer": 7, "output": "layer6",
             "anchors": [[1, 2], [3, 4], [5.5, 6]], "coords": 4, "softmax": True},
            {**plain, "type": "detection", "layer": 10, "output": "layer9", "anchors": [],
             "side": 2, "num": 2, "coords": 4, "sqrt": True, "softmax": False},
        ],
    }  # fmt: skip


def test_class_names_beside_the_cfg_are_taken_when_there_is_no_doubt(tmp_path):
    cfg = Naive().conv(7).add("yolo", classes=2).save(tmp_path)
    (tmp_path / "three.names").write_text("a\nb\nc\n")
    (tmp_path / "pets.names").write_bytes(b"cat\r\nbig dog \r\n\r\n")
    assert jedic.load(cfg).metadata["class_names"] == ["cat", "big dog"]
    (tmp_path / "food.names").write_text("rice\nbeans")
    assert "class_names" not in jedic.load(cfg).metadata
    (tmp_path / "net.names").write_text("yes\nno")
    assert jedic.load(cfg).metadata["class_names"] == ["yes", "no"]
