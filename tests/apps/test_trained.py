"""Real weights from huggingface.co. Needs: pip install torch transformers."""

import json

import pytest

import jedic
from jedic.apps import run_bundle

pytestmark = pytest.mark.network


@pytest.fixture
def exporting():
    pytest.importorskip("transformers")
    from tests.apps import exporting

    return exporting


def results(model, photos, folder):
    bundle = jedic.compile(model, split="cpu:cpu", output=folder / "model.jedic")
    run_bundle(bundle, photos, results=folder / "results.jsonl")
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_resnet18_classifies(exporting, data, tmp_path):
    photos = [data / "photos/eagle.jpg", data / "photos/dog.jpg"]

    eagle, dog = results(exporting.resnet18(tmp_path / "resnet18.onnx"), photos, tmp_path)

    assert eagle["top"][0]["class"] in (21, 22)  # kite, bald eagle
    assert dog["top"][0]["class"] in (248, 249, 250)  # Eskimo dog, malamute, husky


def test_detr_detects(exporting, data, tmp_path):
    (photo,) = results(exporting.detr(tmp_path / "detr.onnx"), data / "photos/dog.jpg", tmp_path)

    boxes = {found["name"]: found["bbox"] for found in photo["detections"] if found["score"] > 0.8}
    assert boxes["dog"] == pytest.approx([130, 220, 180, 320], abs=15)
    assert boxes["bicycle"] == pytest.approx([125, 130, 440, 290], abs=25)
    assert boxes.get("truck", boxes.get("car")) == pytest.approx([468, 75, 225, 95], abs=15)
