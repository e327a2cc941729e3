import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import jedic
from jedic.apps import Detections, Image, run_bundle
from jedic.apps.cascade import regions_of
from tests.apps.test_run import Watcher, read, read_lines
from tests.apps.watching import PATIENCE, level_meter


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    return level_meter(tmp_path_factory.mktemp("meter") / "level.jedic", batch=4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """It names a picture's strongest colour."""
    graph = jedic.Graph(name="colours")
    x = graph.add_input("input", [8, 3, 16, 16])
    with graph.append(layer="mean") as new:
        graph.add_output(new.op("Flatten", new.op("GlobalAveragePool", x)))
    path, names = tmp_path_factory.mktemp("colours") / "c.jedic", ["red", "green", "blue"]
    return jedic.compile(
        graph, target="cpu", app="classify", preprocess="imagenet", names=names, output=path
    ).path


def grey(level):
    return np.full((5, 7, 3), level, np.uint8)


def level(result):
    (outputs,) = vars(result).values()
    return round(float(outputs["level"].mean()))


def test_arrays_and_paths_give_the_results_of_a_run(detector, pictures):
    files, expected = sorted(pictures.glob("*.jpg")), []
    run_bundle(detector, files, options={"decode": "full"}, writers=[Watcher(expected.append)])

    with jedic.Predictor(detector, options={"decode": "full"}) as detect:
        ways = list(detect.map(files)), [detect(cv2.imread(str(file))) for file in files]

    for found in ways:
        assert [x.to_json() for x in found] == [x.to_json() for x in expected]
    assert sum(map(len, expected)) > 7


def test_threads_share_batches_and_get_their_own_results(meter):
    with jedic.Predictor(meter) as predict, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: level(predict(grey(x))), range(99))) == list(range(99))


def test_asyncio_awaits_futures_and_a_picture_may_be_reused(meter):
    async def levels(predict):
        picture, waits = grey(0), []
        for value in range(20):
            picture[...] = value
            waits.append(asyncio.wrap_future(predict.submit(picture)))
        return list(map(level, await asyncio.gather(*waits)))

    with jedic.Predictor(meter) as predict:
        assert asyncio.run(levels(predict)) == list(range(20))


def test_a_bad_or_cancelled_picture_leaves_its_batch_alone(meter, tmp_path):
    with jedic.Predictor(meter, max_wait=PATIENCE) as predict:
        futures = [predict.submit(x) for x in (grey(1), tmp_path / "gone.jpg", grey(2))]
        assert futures[2].cancel()
        last = predict.submit(grey(3))  # only now does the batch leave
        with pytest.raises(jedic.InputError, match="not an image"):
            predict.submit(grey(1) / 255)
        assert (level(futures[0].result()), level(last.result())) == (1, 3)
        assert "gone.jpg" in str(futures[1].exception())


def test_map_gives_the_results_before_an_error(meter):
    with jedic.Predictor(meter) as predict:
        results = predict.map([grey(1), grey(2), None, grey(3)])
        assert [level(next(results)) for _ in range(2)] == [1, 2]
        with pytest.raises(jedic.InputError, match="NoneType is not an image"):
            next(results)


def test_closing_or_dropping_finishes_what_was_submitted(meter):
    before = set(threading.enumerate())
    with jedic.Predictor(meter, max_wait=PATIENCE) as predict:
        future = predict.submit(grey(7))
    assert level(future.result(0)) == 7
    with pytest.raises(jedic.JedicError, match="closed"):
        predict(grey(7))

    predict = jedic.Predictor(meter)
    future = predict.submit(grey(8))
    del predict
    gc.collect()
    assert level(future.result(0)) == 8
    assert set(threading.enumerate()) <= before


def test_then_gives_the_results_of_the_second_bundle_on_the_same_crops(
    cli, detector, classifier, pictures
):
    cli("run", detector, pictures, "--then", classifier, "-r", "r.jsonl", "--draw", "d")

    checked = 0
    with jedic.Predictor(classifier) as classify:
        for record in read_lines("r.jsonl"):
            image = cv2.imread(record["file_name"])
            for found in record["detections"]:
                x, y, width, height = found["bbox"]
                part = image[round(y) : round(y + height), round(x) : round(x + width)]
                assert found["then"] == classify(part).to_json(classify.names)
                checked += 1
    assert checked > 7


def test_then_takes_some_classes_only(cli, detector, classifier, pictures):
    names = jedic.Bundle(detector).manifest.metadata["application"]["names"]
    run = "run", detector, pictures, "--then", classifier, "--then-classes"

    cli(*run, f"{names[0]}, 2", "-r", "r.json")

    marks = {(x["category_id"], "then" in x) for x in read("r.json")}
    assert marks == {(0, True), (1, False), (2, True)}
    assert "no class '3'" in cli(*run, "3", status=2).err
    assert "no detector" in cli("run", classifier, pictures, "--then", detector, status=2).err


def test_crops_of_several_frames_share_a_batch(detector, classifier, pictures):
    """No picture has 8 objects, so a batch that waits to be full needs those of others."""
    results, spans = [], []
    run_bundle(detector, pictures, writers=[Watcher(results.append)])
    files = sorted(pictures.glob("*.jpg")) * 8  # whole batches in all
    assert max(map(len, results)) < 8

    with jedic.Predictor(classifier, max_wait=PATIENCE, timeline=spans.append) as second:
        run_bundle(detector, files, then=second, buffers=16, writers=[Watcher(results.append)])

    assert sum(span.step == "stage 0" for span in spans) == sum(map(len, results[:7]))
    assert results[-1][::-1].then == results[-1].then[::-1]


def crop(pixels, found, index):
    return Image.of(pixels).crop(regions_of(found, *pixels.shape[1::-1])[index]).pixels


def test_a_rotated_box_is_cropped_upright_and_an_empty_one_keeps_a_pixel():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    boxes, one = np.array([[4.0, 8, 16, 12], [20, 20, 20, 20]]), np.ones(2)

    turned = crop(pixels, Detections(boxes, one, one, angles=one * np.pi / 2), 0)

    np.testing.assert_array_equal(turned, np.rot90(pixels[4:16, 8:12]))
    np.testing.assert_array_equal(crop(pixels, Detections(boxes, one, one), 1), pixels[19:, 19:])
