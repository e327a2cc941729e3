"""Each task and form that Ultralytics exports, with seeded weights, against its own predictor."""

import os

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps import Writer, run_bundle
from jedic.apps.evaluation.demo_dataset import paint

pytestmark = pytest.mark.ultralytics

SIZE, OVERLAP = 160, 0.6
DETECTORS = [
    (f"{family}n{task}", form)
    for task in ("", "-seg", "-pose", "-obb")
    for family, form in (
        ("yolov8", {}),
        ("yolo11", {}),
        ("yolo11", {"nms": True}),
        ("yolo26", {}),
        ("yolo26", {"nms": True}),
        ("yolo26", {"nms": False}),
    )
]


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("ultralytics"))
    os.environ.update(YOLO_CONFIG_DIR=folder, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    package = pytest.importorskip("ultralytics")
    package.settings.update({"sync": False})
    return package


@pytest.fixture
def picture(tmp_path):
    cv2.imwrite(str(tmp_path / "1.png"), paint(np.random.default_rng(0), 2 * SIZE, 256)[0])
    return tmp_path / "1.png"


def export(kind, name, folder, **form):
    """Fresh weights give the same output everywhere, until their batch norms have seen pictures."""
    import torch

    torch.manual_seed(0)
    model, random = kind(f"{name}.yaml"), np.random.default_rng(1)
    pictures = np.stack([paint(random, SIZE, SIZE)[0] for _ in range(8)]).transpose(0, 3, 1, 2)
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data *= 0.5
            module.train()
        else:
            module.training = False
    with torch.no_grad():
        model.model(torch.tensor(pictures / 255).float())
    model.model.pt_path = str(folder / f"{name}.pt")
    return model.export(format="onnx", imgsz=SIZE, opset=17, **form)


class Keep(Writer):
    def write(self, prepared):
        self.result = prepared


def ours(model, picture, **options):
    bundle = jedic.compile(model, target="orin", output=picture.with_name("b"))
    run_bundle(bundle, picture, options=options, writers=[kept := Keep()])
    assert not any("misread" in warning for warning in bundle.manifest.report.warnings)
    return kept.result


@pytest.mark.parametrize(("name", "form"), [*DETECTORS, ("rtdetr-l", {})], ids=str)
def test_detectors(ultralytics, picture, name, form):
    kind = ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO
    inside = {"conf": 1e-6, "iou": OVERLAP} if form.get("nms") else {}
    model = export(kind, name, picture.parent, **form, **inside)

    def predict(least):
        return kind(model)(picture, imgsz=SIZE, conf=least, iou=OVERLAP, retina_masks=True)[0]

    every = predict(1e-6)
    scores = (every.obb or every.boxes).conf.numpy()[4:17]
    gap = int(np.argmax(scores[:-1] / scores[1:]))
    expected = predict(threshold := float(scores[gap : gap + 2].mean()))
    is_final = form or "rtdetr" in name
    suppression = {} if is_final else {"nms": OVERLAP, "best_class": True}

    found = ours(model, picture, threshold=threshold, **suppression)

    boxes = expected.obb or expected.boxes
    assert found.classes.tolist() == boxes.cls.tolist()
    np.testing.assert_allclose(found.scores, boxes.conf, rtol=1e-3)
    if expected.obb is None:
        clipped = boxes.xyxy.numpy().clip(0, [2 * SIZE, 256] * 2)
        np.testing.assert_allclose(found.boxes, clipped, atol=0.1)
    else:
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        rows = np.column_stack([centres, found.boxes[:, 2:] - found.boxes[:, :2], found.angles])
        np.testing.assert_allclose(rows, boxes.xywhr, atol=0.1)
    if "pose" in name:
        np.testing.assert_allclose(found.keypoints, expected.keypoints.data, atol=0.1)
    if "seg" in name:
        masks = expected.masks.data.numpy() > 0
        assert (found.masks & masks).sum() > 0.95 * (found.masks | masks).sum()


@pytest.mark.parametrize("name", ["yolov8n-cls", "yolo11n-cls", "yolo26n-cls"])
def test_classifiers(ultralytics, picture, name):
    model = export(ultralytics.YOLO, name, picture.parent)
    expected = ultralytics.YOLO(model)(picture, imgsz=SIZE)[0].probs

    found = ours(model, picture, interpolation="pillow-bilinear")

    assert found.classes.tolist() == expected.top5
    np.testing.assert_allclose(found.scores, expected.top5conf, rtol=1e-3)
