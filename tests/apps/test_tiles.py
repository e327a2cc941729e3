import tracemalloc

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps import Detections
from jedic.apps.evaluation.demo_dataset import paint
from jedic.apps.results import rle
from jedic.apps.results.boxed_masks import BoxedMasks, Patch
from jedic.apps.tiles import merge, tiles_of
from jedic.runtime.frames import Region
from tests.apps.making import application, floats, result
from tests.apps.test_run import read_lines


@pytest.mark.parametrize("seed", range(5))
def test_tiles_cover_the_frame_and_overlap(seed):
    width, height, *size = np.random.default_rng(seed).integers(20, 400, 4).tolist()
    tiles = tiles_of(2 * width + size[0], height, size)
    covered = np.zeros((height, 2 * width + size[0]), int)
    for tile in tiles:
        assert (
            covered[tile.y : tile.y + tile.height, tile.x : tile.x + tile.width].shape
            == tile[1::-1]
        )
        covered[tile.y : tile.y + tile.height, tile.x : tile.x + tile.width] += 1
    assert covered.min() > 0
    assert np.diff(sorted({tile.x for tile in tiles})).max() <= 0.8 * size[0] + 1
    assert tiles_of(*size, size) == []


def seen_through(view, objects):
    """What a perfect detector reports of rectangles: the part of each that lies in the view."""
    size, corner = np.tile(view[:2], 2), np.tile(view[2:4], 2)
    boxes = (floats(objects) - corner).clip(0, size).astype(np.float32)
    visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    masks = np.zeros((len(boxes), view.height, view.width), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int)):
        mask[top:bottom, left:right] = True
    ends = (floats(objects) - corner).reshape(-1, 2, 2)
    seen = (ends == boxes.reshape(-1, 2, 2)).all(axis=2, keepdims=True)
    points = np.concatenate([boxes.reshape(-1, 2, 2), seen], axis=2, dtype=np.float32)
    scores = np.linspace(0.9, 0.8, len(boxes), dtype=np.float32)
    return Detections(boxes, scores, np.zeros(len(boxes), int), masks, points)[visible]


def test_boxes_masks_and_keypoints_are_joined_across_the_seams():
    objects = [
        (5, 5, 20, 20),
        (70, 10, 90, 30),  # whole in one tile, and cut in the next
        (30, 50, 240, 65),  # too long for any
        (60, 67, 200, 78),  # its neighbour
        (120, 90, 190, 170),  # cut both ways
    ]
    whole, app = Region(900, 180), application({"output0": (1, 5, 84)}, "yolov8")
    views = [whole, *tiles_of(900, 180, (100, 100))]
    results = [seen_through(view, objects) for view in views]
    results[0] = results[0][:1]

    found, expected = merge(app, views, results), seen_through(whole, objects)

    found = found[np.argsort(found.boxes[:, 1])]
    for name in ("boxes", "masks", "keypoints"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize(
    ("in_the_frame", "in_the_tiles"),
    [([], (10, 10, 400, 170)), ([(20, 40, 260, 90)], (30, 50, 240, 65))],
)
def test_pieces_of_a_large_object_make_no_other(in_the_frame, in_the_tiles):
    whole, app = Region(900, 180), application({"output0": (1, 5, 84)}, "yolov8")
    tiles = tiles_of(900, 180, (100, 100))
    expected = seen_through(whole, [(800, 5, 820, 20), *in_the_frame])
    expected.scores[:], expected.classes[:] = 0.95, 1

    found = merge(
        app, [whole, *tiles], [expected, *(seen_through(x, [in_the_tiles]) for x in tiles)]
    )

    assert sorted(found.boxes.tolist()) == sorted(expected.boxes.tolist())


@pytest.fixture(scope="module")
def mosaic():
    rng = np.random.default_rng(1)
    pictures = [paint(rng, 128, 128) for _ in range(24)]
    rows = [np.hstack([x[0] for x in pictures[start : start + 6]]) for start in range(0, 24, 6)]
    objects = [
        (128 * (n % 6) + x, 128 * (n // 6) + y, width, height)
        for n, (_, labels) in enumerate(pictures)
        for _, (x, y, width, height) in labels
    ]
    return np.vstack(rows), floats(objects)


def times_found(found, objects):
    overlaps = rle._library().iou(
        floats(found.coco_boxes()).reshape(-1, 4).astype(float),
        objects.astype(float),
        [0] * len(objects),
    )
    return (np.reshape(overlaps, (len(found), len(objects))) > 0.5).sum(axis=0)


@pytest.mark.parametrize("options", [{}, {"batch": 4, "embed": True}])
def test_tiles_find_what_is_too_small_in_the_whole_frame(mosaic, tmp_path, options):
    pixels, objects = mosaic
    bundle = jedic.compile("zoo:shapes", target="cpu", output=tmp_path / "a.jedic", **options)
    with jedic.Predictor(bundle) as whole, jedic.Predictor(bundle, tile=True) as tiled:
        assert np.mean(times_found(whole(pixels), objects) > 0) < 0.5
        for found in tiled.map([pixels] * 2):
            assert np.mean(times_found(found, objects) == 1) > 0.95
        small = pixels[:128, :128]
        assert tiled(small).to_json() == whole(small).to_json()


@pytest.mark.slow
def test_a_mosaic_of_photos_gives_most_of_what_they_give_one_by_one(data, tmp_path):
    bundle = jedic.compile(data / "onnx/yolox_nano.onnx", target="cpu", output=tmp_path / "a.jedic")
    files, objects = sorted((data / "coco/val2017").glob("*.jpg"))[:24], []
    pixels = np.full((2160, 3840, 3), 114, np.uint8)
    with jedic.Predictor(bundle) as whole, jedic.Predictor(bundle, tile=True) as tiled:
        for number, photo in enumerate(map(cv2.imread, map(str, files))):
            zoom, x, y = min(540 / len(photo), 1), number % 6 * 640, number // 6 * 540
            photo = cv2.resize(photo, None, fx=zoom, fy=zoom)
            pixels[y : y + photo.shape[0], x : x + photo.shape[1]] = photo
            objects += [np.add(box, (x, y, 0, 0)) for box in whole(photo).coco_boxes()]
        assert len(whole(pixels)) < 0.1 * len(objects)
        assert np.mean(times_found(tiled(pixels), floats(objects)) > 0) >= 0.75


def test_the_flag_takes_a_size_or_none(cli, detector, mosaic, pictures):
    cv2.imwrite("m.png", mosaic[0])

    def count(*words):
        cli("run", detector, *words, "-r", "r.jsonl")
        return len(read_lines("r.jsonl")[0]["detections"])

    assert count("--tile", "m.png") == count("m.png", "--tile", "128x128") > count("m.png")
    assert count("m.png", "--tile=4000x4000") == count("m.png")
    for wrong in ("128", "2x2"):
        assert "like 640x640" in cli("run", detector, "m.png", "--tile", wrong, status=2).err
    assert (
        "no detector" in cli("run", detector, "m.png", "--tile", "--app", "features", status=2).err
    )


def test_masks_stay_inside_their_boxes_until_they_are_read():
    table = np.zeros((1, 6, 84), np.float32)
    table[0, :, :50] = floats(
        [[4 + n % 10 * 6, 20 + n // 10 * 6, 4, 4, 0.9, 1] for n in range(50)]
    ).T
    outputs = {"output0": table, "output1": np.ones((1, 1, 16, 16), np.float32)}
    app = application(outputs, "yolov8", columns="box,scores,mask:1/prototypes")
    result(app, outputs, 32, 18)[:1].to_json()  # its imports
    tracemalloc.start()
    found = result(app, outputs, 1920, 1080)
    records = found[::-1][::-1].to_json()["detections"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 10 * 1920 * 1080  # the picture takes three of those
    assert (found.masks.shape, found.masks.dtype) == ((50, 1080, 1920), bool)
    assert np.array_equal(rle.decode(records[7]["segmentation"]), found.masks[7])
    assert found.masks[7].sum() == 120 * 120


@pytest.mark.parametrize("seed", range(20))
def test_a_patch_is_encoded_as_its_dense_mask_is(seed):
    rng = np.random.default_rng(seed)
    left, top = rng.integers(0, 3, 2).tolist()
    pixels = rng.random(rng.integers([0, 0], [5 - top, 6 - left])) < 0.8
    masks = BoxedMasks([Patch(left, top, pixels)], (4, 5))
    expected = rle._library().encode(np.asfortranarray(masks.dense()[0], np.uint8))
    assert masks.encoded()[0]["counts"] == expected["counts"].decode()
