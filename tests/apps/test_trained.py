"""Trained models from huggingface.co, held to their own libraries. Run: make test-network"""

import functools
import json

import numpy as np
import PIL.Image
import pytest

import jedic
from tests.graphs import parse, save

pytestmark = [pytest.mark.network, pytest.mark.timeout(1800)]

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
DINOV2, DETR = "facebook/dinov2-small", "facebook/detr-resnet-50"
EFFICIENTNET = "timm/efficientnet_b0.ra_in1k"
EXPORTERS = "torchscript", "dynamo"
SIZES = {DETR: (800, 1066)}  # what its processor makes of a 4:3 photo


@pytest.fixture(scope="module")
def library():
    """Return a function from a model's name to its network and processor."""
    pytest.importorskip("timm")
    from benchmarks import hub

    return functools.lru_cache(2)(hub.from_the_hub)


@pytest.fixture(scope="module")
def exported(library, tmp_path_factory):
    from benchmarks import hub

    @functools.lru_cache(None)
    def export(name, exporter):
        size, folder = SIZES.get(name, (224, 224)), tmp_path_factory.mktemp("export")
        return hub.export(name, library(name)[0], size, folder, exporter)

    return export


@pytest.fixture(params=[False, True], ids=["plain", "embedded"])
def results(request, exported, data, tmp_path):
    """Yield each shared photo as Pillow reads it, jedic's result for it, and jedic's names."""

    def run(name, exporter):
        options = {"target": "orin", "embed": request.param, "output": tmp_path / "m.jedic"}
        bundle = jedic.compile(exported(name, exporter), **options)
        with jedic.Predictor(bundle) as predict:
            for path in sorted((data / "photos").glob("*.jpg")):
                yield PIL.Image.open(path).convert("RGB"), predict(path), predict.names

    return run


def outputs_of(network, processor, photo, **options):
    import torch

    with torch.no_grad():
        if not hasattr(processor, "preprocess"):  # timm's
            return network(processor(photo)[None])
        return network(processor(photo, return_tensors="pt", **options).pixel_values)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", [RESNET, VIT, EFFICIENTNET])
def test_a_classifier_ranks_and_names_as_its_library_does(library, results, name, exporter):
    network, processor = library(name)
    for photo, ranking, names in results(name, exporter):
        outputs = outputs_of(network, processor, photo)
        scores, classes = getattr(outputs, "logits", outputs)[0].softmax(0).topk(5)

        assert ranking.classes[0] == classes[0]
        np.testing.assert_allclose(ranking.scores, scores, atol=5e-3)
        labels = {} if name == EFFICIENTNET else network.config.id2label  # timm's file has none
        assert dict(enumerate(names)) == labels


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_dinov2_gives_its_librarys_features(library, results, exporter):
    for photo, features, _ in results(DINOV2, exporter):
        outputs = outputs_of(*library(DINOV2), photo)
        for found, expected in zip(features.arrays.values(), outputs.values()):
            assert np.linalg.norm(found - expected.numpy()) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_detr_finds_and_names_what_its_library_does(library, results, exporter):
    """An export has one size, so the library's processor is asked for that too."""
    network, processor = library(DETR)
    for photo, found, names in results(DETR, exporter):
        outputs = outputs_of(network, processor, photo, size={"height": 800, "width": 1066})
        (own,) = processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])

        assert len(own["scores"]) == np.count_nonzero(found.scores > 0.5)
        for score, label, box in zip(*own.values()):
            distances = np.abs(found.boxes - box.numpy().clip(0, photo.size * 2)).max(axis=1)
            same = distances.argmin()
            assert distances[same] < 1.5
            assert found.scores[same] == pytest.approx(float(score), abs=0.02)
            assert names[found.classes[same]] == network.config.id2label[int(label)]


@pytest.mark.parametrize("name", [RESNET, VIT, DINOV2, DETR])
def test_tensorrt_builds_one_stage_whichever_exporter_wrote_it(exported, tmp_path, name):
    pytest.importorskip("tensorrt_rtx")
    rates = []
    for exporter in EXPORTERS:
        model, options = exported(name, exporter), {"verify": False, "output": tmp_path / "m.jedic"}
        (stage,) = jedic.compile(model, target="rtx", **options).manifest.stages
        assert (stage.devices, [*stage.plans]) == (["gpu"], ["gpu"])
        rates.append(jedic.compile(model, target="orin", **options).manifest.report.estimated_fps)
    assert rates[0] == pytest.approx(rates[1], rel=0.05)


@pytest.mark.parametrize("name", [RESNET, VIT, EFFICIENTNET])
def test_int8_keeps_nine_answers_in_ten_with_nine_tenths_of_the_work(
    library, exported, data, tmp_path, name
):
    model, options = exported(name, "dynamo"), {"target": "orin", "output": tmp_path / "m.jedic"}
    bundle = jedic.compile(
        model, precision="int8", calibration=data / "coco/calibration", **options
    )
    (stage,), agreed = bundle.manifest.stages, []
    with jedic.Predictor(bundle, backend="onnxruntime") as predict:
        for path in sorted((data / "coco/val2017").glob("*.jpg")):
            outputs = outputs_of(*library(name), PIL.Image.open(path).convert("RGB"))
            agreed.append(predict(path).classes[0] == getattr(outputs, "logits", outputs).argmax())

    assert np.mean(agreed) >= 0.9
    assert stage.int8_macs >= 0.9 * stage.macs


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        *(
            (kind, {"size": SQUARE})
            for kind in ("ViT", "Beit", "Siglip", "Segformer", "DPT", "Pvt")
        ),
        *(
            (kind, {"size": SQUARE})
            for kind in ("Detr", "DeformableDetr", "RTDetr", "EfficientNet")
        ),
        *(
            (kind, {"size": 40, "crop_size": 32})
            for kind in ("DeiT", "Bit", "CLIP", "MobileNetV1", "MobileNetV2", "MobileViT")
        ),
        *((kind, {"size": 32, "crop_size": 32}) for kind in ("Levit", "PoolFormer")),
        ("ConvNext", {"size": 32}),
        ("ConvNext", {"size": 384}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
@pytest.mark.parametrize("is_whole", [True, False], ids=["as saved today", "with its defaults"])
def test_each_processor_is_followed(library, data, tmp_path, kind, given, is_whole):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**given)
    processor.save_pretrained(tmp_path)
    if not is_whole and kind != "Pvt":  # which jedic does not know
        short = {"image_processor_type": f"{kind}ImageProcessor", **given}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(short))
    photo = PIL.Image.open(data / "photos/dog.jpg")
    expected = processor(photo, return_tensors="pt").pixel_values.numpy()
    model = save(parse(f"float{list(expected.shape)} x", "y = Identity(x)"), tmp_path / "m.onnx")

    with jedic.Predictor(jedic.compile(model, target="cpu", output=tmp_path / "b")) as predict:
        found = predict(data / "photos/dog.jpg").arrays["y"]

    assert np.abs(found - expected).max() < 2.5 / 255 * np.ptp(expected)
