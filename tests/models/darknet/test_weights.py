"""Weights files and tkDNN folders that fit, and those that do not."""

import random
import shutil
import tracemalloc

import numpy as np
import pytest

import jedic
from jedic import InputError
from tests.models.darknet.folders import write_floats, write_tkdnn_folder
from tests.models.darknet.naive import Naive


@pytest.fixture
def net():
    net = Naive().conv(6, 3, batch_normalize=1, groups=2).add("maxpool", stride=2).conv(7)
    return net.add("yolo", classes=2, num=2, mask=1, anchors=(1, 2, 3, 4))


@pytest.fixture
def cfg(net, tmp_path):
    return net.save(tmp_path)


@pytest.fixture
def folder(cfg, tmp_path):
    return write_tkdnn_folder(jedic.load(cfg), tmp_path / "bin")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-4], r"740 bytes, but .* 744: it runs out in layer 2 .*line 16"),
        (lambda data: data[:100], "100 bytes, but .* 744: it runs out in layer 0"),
        (lambda data: data[:14], "runs out in its header"),
        (lambda data: data + bytes(4), "748 bytes, but .* 744: 4 bytes are left"),
        (lambda data: b"", "not a darknet weights file"),
        (lambda data: b"PK\x03\x04" + data[4:], "not a darknet weights file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "not finite in layer 2"),
        (lambda data: data[:92] + np.float32(-1).tobytes() + data[96:], "negative variance"),
    ],
)
def test_weights_that_do_not_fit_are_refused(cfg, change, message):
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(InputError, match=message):
        jedic.load(cfg)


def test_missing_weights_are_named(cfg):
    cfg.with_suffix(".weights").unlink()
    with pytest.raises(InputError, match=r"(?s)net.weights does not exist.*--weights"):
        jedic.load(cfg)


def test_damaged_weights_are_refused_or_finite(cfg):
    weights, rng, refused = cfg.with_suffix(".weights"), random.Random(0), 0
    whole = weights.read_bytes()
    for _ in range(150):
        data, start = bytearray(whole), rng.choice([0, 4, 8, rng.randrange(len(whole))])
        data[start : start + rng.choice([4, 4, 4, 9, 999])] = rng.choices(b"\0\1\x7f\xff", k=4)
        weights.write_bytes(data)
        try:
            nodes = jedic.load(cfg).find("Conv", "BatchNormalization")
        except InputError:
            refused += 1
        else:
            assert all(np.isfinite(t.values).all() for node in nodes for t in node.inputs[1:])
    assert 0 < refused < 150


def test_weights_are_in_memory_once(tmp_path):
    net = Naive(500, 1, 1)
    for _ in range(12):
        net.add("connected", output=500)
    cfg = net.save(tmp_path)
    jedic.load(cfg)
    tracemalloc.start()
    try:
        jedic.load(cfg)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * cfg.with_suffix(".weights").stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("inner", ["", "layers"])
def test_a_tkdnn_folder_gives_what_the_weights_file_does(net, cfg, folder, inner):
    (found,) = jedic.load(cfg, weights=folder / inner).run({"input": net.input[None]}).values()
    np.testing.assert_allclose(found[0], net.outputs[-1], atol=1e-5)


def test_the_anchors_in_a_tkdnn_folder_count(cfg, folder, caplog):
    def anchors(mask, values):
        write_floats(folder / "layers/g3.bin", [mask, values])
        return jedic.load(cfg, weights=folder).metadata["darknet"]["heads"][0]["anchors"]

    assert anchors([1], [1, 2, 3, 4]) == [[3, 4]]
    assert not caplog.text
    assert anchors([0], [10, 20, 30, 40]) == [[10, 20]]
    assert "g3.bin has other anchors than layer 3" in caplog.text
    with pytest.raises(InputError, match="mask beyond"):
        anchors([2], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layers: (layers / "c2.bin").unlink(), "c2.bin does not exist"),
        (lambda layers: (layers / "c2.bin").write_bytes(bytes(8)), "8 bytes, but .* needs 196"),
        (lambda layers: (layers / "c5.bin").write_bytes(bytes(8)), "c5.bin belongs to no conv"),
        (shutil.rmtree, "not a tkDNN weight folder"),
    ],
)
def test_a_tkdnn_folder_of_another_network_is_refused(cfg, folder, change, message):
    change(folder / "layers")
    with pytest.raises(InputError, match=message):
        jedic.load(cfg, weights=folder)
