import cv2
import numpy as np
import pytest

import jedic
from jedic import InputError
from tests.apps.making import application, preprocessed, result
from tests.graphs import kernel, noise, parse

INSIDE = np.zeros((16, 16), bool)
INSIDE[6:8, 4:12] = True


@pytest.mark.parametrize(
    ("output", "options"),
    [
        (np.float32([[~INSIDE, INSIDE]]), {}),
        (np.float32([[INSIDE * 0.4 + 0.3]]), {}),
        (np.float32([INSIDE * 0.4 - 0.2]), {"sigmoid": True}),
        (np.int64([INSIDE]), {}),
    ],
    ids=["scores", "probability", "logit", "classes"],
)
def test_a_mask_is_mapped_back_through_the_letterbox(output, options):
    app = application({"y": output}, "segment", resize="letterbox", enlarge="classes", **options)

    expected = np.zeros((64, 128))
    expected[16:32, 32:96] = 1
    np.testing.assert_array_equal(result(app, {"y": output}).classes, expected)


@pytest.mark.parametrize("size", [(200, 130), (64, 64), (9, 31)])
@pytest.mark.parametrize("classes", [1, 5, 300])
def test_logits_are_enlarged_before_a_class_is_chosen(classes, size):
    logits = noise(1, classes, 16, 16)
    app = application({"y": logits}, "segment", sigmoid=True)

    planes = np.stack([cv2.resize(plane, size) for plane in logits[0]])
    expected = planes.argmax(axis=0) if classes > 1 else planes[0] > 0
    assert np.mean(result(app, {"y": logits}, *size).classes != expected) < 1e-3


def test_enlarged_logits_are_mapped_back_through_the_letterbox():
    logits = noise(1, 4, 16, 16)
    app = application({"y": logits}, "segment", resize="letterbox")

    whole = np.stack([cv2.resize(plane, (128, 128)) for plane in logits[0]]).argmax(axis=0)
    assert np.mean(result(app, {"y": logits}).classes != whole[32:96]) < 1e-3


@pytest.mark.parametrize(
    ("image", "output", "axis"),
    [
        ((1, 3, 64, 64), (1, 16, 16, 21), "last"),
        ((1, 64, 64, 3), (1, 21, 16, 16), "first"),
        ((1, 3, 65, 97), (1, 9, 13, 10), "last"),
        ((1, 3, 64, 64), (1, 17, 16, 16), "first"),
    ],
)
def test_the_class_axis_is_the_one_beside_the_grid(image, output, axis):
    assert application({"y": output}, "segment", image=image).options["class_axis"] == axis


@pytest.mark.parametrize(
    ("ending", "axis"), [("Relu", "first"), ("Transpose <perm = [0, 2, 3, 1]>", "last")]
)
def test_the_graph_tells_the_class_axis_of_a_cube(build, ending, axis):
    body = f"c = Conv <strides = [4, 4]> (x, w) y = {ending}(c)"
    model = parse("float[1, 3, 32, 32] x", body, w=kernel(8, 3, 4, 4))
    with jedic.Predictor(build(model, target="cpu", app="segment", preprocess="unit")) as segment:
        assert segment.inference.app.options["class_axis"] == axis


def test_a_cube_that_nothing_explains_is_refused():
    with pytest.raises(InputError, match=r"class_axis=first, or .*class_axis=last"):
        application({"y": (1, 16, 16, 16)}, "segment")
    assert application({"y": (1, 16, 16, 16)}, "segment", class_axis="last").classes == 16


@pytest.mark.parametrize("image", [(1, 3, 64, 64), (1, 64, 64, 3)])
def test_a_model_that_changes_nothing_gives_the_image_back(image):
    app = application({"y": image}, "enhance", image=image, resize="letterbox", mean=0.5, std=0.25)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)

    placement, tensor = preprocessed(app, pixels)

    np.testing.assert_array_equal(app.postprocess(placement, {"y": tensor}).pixels, pixels)


def test_a_depth_map_is_stretched_to_bytes_and_keeps_its_magnification():
    depth = cv2.resize(np.float32([[5, 9]]), (128, 128), interpolation=cv2.INTER_NEAREST)[None]

    pixels = result(application({"y": depth}, "enhance", range="auto"), {"y": depth}).pixels

    assert pixels.shape == (128, 256, 3)
    assert (pixels[0, 0].tolist(), pixels[-1, -1].tolist()) == ([0] * 3, [255] * 3)
