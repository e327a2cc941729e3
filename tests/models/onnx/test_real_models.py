import numpy as np
import onnx
import pytest

import jedic
from jedic.ir.seeded_inputs import sample_inputs
from tests.graphs import assert_same, run_bundle, run_onnx
from tests.marks import slow_but

FLOAT_MODELS = {
    "FastestDet": None,
    "blazeface_front_nhwc": None,
    "ultraface_RFB-320": None,
    "yolox_nano": None,
    "yunet_n_dynamic": "1x3x256x320",
}
MODELS = {**FLOAT_MODELS, "FastestDet_qdq": None, "yunet_int8_qlinear": None}


@pytest.mark.parametrize("split", slow_but(["cpu:cpu:cpu"], ["cpu", "cpu:cpu:cpu"]))
@pytest.mark.parametrize("name", MODELS)
def test_real_models_match_onnx_runtime_whole_and_cut(data, tmp_path, name, split):
    path = data / "onnx" / f"{name}.onnx"
    bundle = jedic.compile(
        path, split=split, input_shape=MODELS[name], output=tmp_path / "out.jedic", verify=False
    )
    for stage in bundle.manifest.stages:
        onnx.checker.check_model(str(bundle.path / stage.onnx), full_check=True)
    for seed in range(2):
        inputs = sample_inputs(bundle.manifest.inputs, seed)
        assert_same(run_bundle(bundle, inputs), run_onnx(path, inputs, optimize=True), 5e-4)


@pytest.mark.parametrize("name", ["FastestDet", "blazeface_front_nhwc", "ultraface_RFB-320"])
def test_models_exported_for_one_frame_take_a_batch(data, name):
    path = data / "onnx" / f"{name}.onnx"
    net = jedic.load(path, batch=2)
    ((key, frames),) = sample_inputs(net.inputs, seed=1).items()
    each = [run_onnx(path, {key: frame[None]}) for frame in frames]
    expected = {name: np.concatenate([outputs[name] for outputs in each]) for name in each[0]}
    assert_same(net.run({key: frames}), expected, 5e-4)
