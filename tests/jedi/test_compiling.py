"""From a JEDI file to cached bundles."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import jedic
from jedic import InputError
from jedic.ir.nodes import PRECISION, layer_of
from jedic.jedi import compile_config
from jedic.models.calibration_cache import read_cache
from jedic.models.darknet.tkdnn_layers import tkdnn_layers
from tests.jedi.writing import write_config
from tests.models.darknet.folders import write_tkdnn_folder
from tests.models.darknet.naive import Naive


def bundle_of(keys):
    (bundle,) = compile_config(write_config(keys))
    return bundle


@pytest.fixture
def tiny(pictures, tmp_path, monkeypatch):
    """JEDI counts: conv 0, 1; conv 2, 3; conv 4, 5; conv 6; yolo 7."""
    monkeypatch.chdir(tmp_path)
    net = Naive(3, 16, 16)
    for _ in range(3):
        net.conv(8, 3, pad=1, activation="leaky")
    write_tkdnn_folder(jedic.load(net.conv(6).add("yolo", classes=1).save(tmp_path)), Path("bin"))
    return {"model_dir": "models", "cfg_path": "net.cfg", "bin_path": "bin", "devices": "GPU"}


def test_compile_c_only_compiles(cli, tiny):
    keys = {
        "devices": "DLA,GPU",
        "cut_points": "3,7",
        "dla_cores": "2",
        "streams": "4,3",
        "batch": 2,
    }
    outcome = cli("compile", "-c", write_config({**tiny, **keys, "network_name": "../my net"}))
    (path,) = Path("models").iterdir()
    assert path.name.startswith("my_net-")
    assert str(path) in outcome.out
    manifest = jedic.Bundle(path).manifest
    assert [(s.devices, s.streams, s.layers) for s in manifest.stages] == [
        (["dla0", "dla1"], 4, (0, 1)),
        (["gpu"], 3, (2, 4)),
    ]
    assert manifest.batch == 2
    assert not Path("coco_results.json").exists()


def test_a_bundle_is_kept_for_as_long_as_its_content_is_the_same(tiny):
    first = bundle_of(tiny).path
    made = first.stat().st_ino
    shutil.copytree("bin", "moved")
    assert (
        bundle_of({**tiny, "bin_path": "moved", "sample_size": 3, "threshold": 0.5}).path == first
    )
    assert first.stat().st_ino == made

    changes = [{"data_type": "FP32"}, {"batch": 2}, {"target": "xavier"}, {"devices": "DLA"}]
    paths = {first, *(bundle_of({**tiny, **change}).path for change in changes)}
    Path("bin/layers/c1.bin").write_bytes(Path("bin/layers/c2.bin").read_bytes())
    paths.add(bundle_of(tiny).path)
    Path("net.cfg").write_text(Path("net.cfg").read_text().replace("leaky", "relu"))
    paths.add(bundle_of(tiny).path)
    assert len(paths) == 7


def test_a_damaged_bundle_is_made_again(tiny):
    bundle = bundle_of(tiny)
    (bundle.path / bundle.manifest.stages[0].onnx).write_bytes(b"damaged")
    with pytest.raises(InputError):
        bundle.check()
    bundle_of(tiny).check()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bin_path": "gone"}, "line 7: bin_path names gone, which does not exist"),
        ({"cfg_path": None}, "cfg_path is missing"),
        ({"model_dir": None}, "model_dir is missing"),
        ({"cfg_path": "jedi.cfg"}, "is a JEDI configuration file"),
        ({"name_path": "net.cfg"}, "names, but the model has 1 classes"),
        ({"data_type": "INT8", "calib_table": "gone"}, "calib_table names gone"),
        ({"data_type": "INT8"}, "line 9: data_type .*calib_table.*calib_image_path"),
    ],
)
def test_what_is_missing_is_named(tiny, keys, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        bundle_of({**tiny, **keys})


def write_table(graph, path):
    """Give tkDNN's layer N the range N + 2."""
    names = ["data", *(f"{x.type}{n}_out" for n, x in enumerate(tkdnn_layers(graph)[:-1])), "out"]
    lines = [f"{name}: {struct.pack('>f', n / 127).hex()}\n" for n, name in enumerate(names, 1)]
    Path(path).write_text("TRT-7103-EntropyCalibration2\n" + "".join(lines))
    return path


def ranges_of(bundle):
    return read_cache(bundle.path / bundle.manifest.calibration_cache)


def test_a_tkdnn_table_gives_the_ranges_with_or_without_a_jedi_file(tiny):
    table = write_table(jedic.load("net.cfg"), "model-calibration.table")
    keys = {"devices": "DLA,GPU", "cut_points": "3,7", "data_type": "INT8", "calib_table": table}
    direct = jedic.compile("net.cfg", target="orin", precision="int8", calibration=table)
    for bundle in (bundle_of({**tiny, **keys}), direct):
        ranges = ranges_of(bundle)
        found = [ranges[name] for name in ("input", "layer0", "layer1", "layer2")]
        np.testing.assert_allclose(found, [1, 3, 5, 7], rtol=1e-6)
        assert all(stage.int8_macs for stage in bundle.manifest.stages)


def test_without_its_table_int8_is_calibrated_on_the_first_images(tiny, pictures):
    shutil.copytree(pictures, "pictures", ignore=shutil.ignore_patterns("*.txt"))
    Path("list.txt").write_text("".join(f"pictures/000{n}.jpg\n" for n in range(1, 9)))
    keys = {"data_type": "INT8", "calib_table": "later.table", "calib_image_path": "list.txt"}
    keys = {**tiny, **keys, "calib_images_num": 3}
    first = bundle_of(keys)
    assert first.manifest.report.calibration.startswith("3 samples")
    shutil.copy("pictures/0008.jpg", "pictures/0004.jpg")
    assert bundle_of(keys).path == first.path
    shutil.copy("pictures/0008.jpg", "pictures/0001.jpg")
    assert bundle_of(keys).path != first.path


def test_ranges_raise_precision_and_leave_the_dla(tiny):
    table = write_table(jedic.load("net.cfg"), "x.table")
    keys = {
        "devices": "DLA,GPU",
        "cut_points": "3,7",
        "data_type": "FP16,INT8",
        "calib_table": table,
    }
    ranges = {"gpu_ranges": "0-1,6", "fp16_ranges": "2-5", "fp32_ranges": "6"}
    bundle = bundle_of({**tiny, **keys, **ranges})
    stages = bundle.manifest.stages
    assert [(s.devices, s.layers[0]) for s in stages] == [(["gpu"], 0), (["dla0"], 1), (["gpu"], 2)]
    convolutions = jedic.load(bundle.path / stages[-1].onnx).find("Conv")
    assert {layer_of(n): n.attrs[PRECISION] for n in convolutions} == {2: "fp16", 3: "fp32"}


def test_instances_divide_a_cores_loadables_among_them(tiny, caplog):
    greedy = {**tiny, "devices": "DLA", "streams": 16}
    bundles = compile_config(write_config(greedy, greedy, {**greedy, "dla_cores": 1}))
    assert [(b.manifest.stages[0].devices, b.manifest.stages[0].streams) for b in bundles] == [
        (["dla0"], 8),
        (["dla0"], 8),
        (["dla1"], 16),
    ]
    with pytest.raises(InputError, match="17 instances on dla0"):
        compile_config(write_config(*[greedy] * 17))


def test_an_onnx_model_takes_its_shape_from_the_profile_and_ignores_stale_keys(tiny):
    jedic.load("net.cfg").save("net.onnx")
    Path("profiles.cfg").write_text('configs = { input = { opt = "1,3,32,64" }, other = {} }')
    keys = {"model_type": "OnnxModel", "onnx_file_path": "net.onnx", "bin_path": "stale"}
    keys = {**tiny, **keys, "optimization_cfg_path": "profiles.cfg", "cut_points": 100000}
    assert bundle_of(keys).manifest.inputs[0].shape == (1, 3, 32, 64)
