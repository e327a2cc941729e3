"""Real cfgs and trained models against the real darknet's answers."""

import shutil

import cv2
import numpy as np
import pytest

import jedic
from jedic.models.darknet import load_darknet
from tests.models.darknet.references import TOLERANCE, Reference

QUICK = ["enet-coco", "yolov4-tiny", "yolov7-tiny"]
SLOW = [
    "Gaussian_yolov3_BDD", "alexnet", "csresnext50-panet-spp", "darknet19", "densenet201_yolo",
    "resnet50", "yolov2", "yolov2-tiny", "yolov3", "yolov3-spp", "yolov3-tiny", "yolov4",
    "yolov4-csp", "yolov4x-mish",
]  # fmt: skip


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_a_cfg_matches_darknet_whole_and_cut_in_three(data, tmp_path, record_property, name):
    reference = Reference(data, name, tmp_path)
    frame = {"input": reference.input}
    graph = jedic.load(reference.cfg, weights=reference.weights, input_shape=reference.input.shape)
    reference.weights.unlink()
    record_property("whole", float(reference.check(graph.run(frame))))

    # A softmax would hide errors, so the tensor before it is held to the tolerance too.
    last = reference.stored["output_layers"][-1]
    (raw,) = graph.run(frame, [graph.layer(last - 1).output]).values()
    np.testing.assert_allclose(raw.ravel(), reference.stored[f"raw_{last}"].ravel(), atol=TOLERANCE)

    count = len(graph.layers)
    split = f"gpu:gpu:gpu@layer{count // 3},layer{2 * count // 3}"
    bundle = jedic.compile(graph, target="orin", split=split, output=tmp_path / "x", verify=False)
    assert len(bundle.manifest.stages) == 3
    with jedic.Pipeline(bundle) as pipeline:
        record_property("cut", float(reference.check(pipeline.run(frame))))
    shutil.rmtree(bundle)


@pytest.mark.parametrize("name", QUICK + SLOW)
def test_every_layer_has_darknets_number_and_shape(data, caplog, name):
    stored = np.load(data / f"darknet/reference/{name}.npz")
    shape = (1, 3, *map(int, stored["input_shape"][-2:]))
    graph = load_darknet(data / f"darknet/cfg/{name}.cfg", input_shape=shape, shapes_only=True)
    shapes = [[*layer.output_shape, 1, 1][1:4] for layer in graph.layers]
    assert shapes == stored["layer_shapes"].tolist()
    assert not caplog.text


def test_a_trained_model_gives_darknets_heads_for_a_photo(data):
    graph = jedic.load(data / "darknet/trained/yolo-fastest-1.1.cfg")
    photo = cv2.imread(str(data / "photos/dog_320.png"))[None, ..., ::-1].transpose(0, 3, 1, 2)
    outputs = graph.run({"input": (photo / 255).astype(np.float32)})
    stored = np.load(data / "darknet/trained/yolo-fastest-1.1.dog_320.npz")
    assert len(outputs) == 2
    for head in graph.metadata["darknet"]["heads"]:
        expected = stored[f"raw_{head['layer']}"]
        np.testing.assert_allclose(outputs[head["output"]][0], expected, atol=TOLERANCE)
