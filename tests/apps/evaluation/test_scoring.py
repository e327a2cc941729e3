import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jedic import InputError
from jedic.apps import DepthMap, Detections, Features, Mask, Ranking
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.results import rle
from jedic.apps.tasks.class_names import COCO_IDS, COCO_NAMES
from tests.apps.making import agreement, application, floats, scores


def found(*rows):
    rows = floats(rows).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


DATASET = {
    "images": [{"id": 5, "file_name": "a/x.jpg"}, {"id": 6, "file_name": "b\\X.jpg"}],
    "annotations": [
        {"image_id": 5, "category_id": 7, "bbox": [0, 0, 10, 10]},
        {"image_id": "6", "category_id": 3, "bbox": ["0", 0, 10, 10], "iscrowd": False},
    ],
    "categories": [{"id": 7, "name": "Cat "}, {"id": 3, "name": "dog"}],
}
FILES = [Path("set/a/x.jpg"), Path("set/b/x.jpg")]


@pytest.fixture
def scorer(tmp_path):
    def scorer(names=("cat", "dog"), classes=2, text=None, **changes):
        text = text or json.dumps({**DATASET, **changes}, indent=1)
        (tmp_path / "a.json").write_text(text, "utf-16")
        app = application({"y": (1, 4 + classes, 999)}, "yolov8", names=list(names))
        return open_scorer(tmp_path / "a.json", app)

    return scorer


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ([0, 0, 10, 10, 0.9, 1], 1),
        ([0, 0, 10, 7.2, 0.9, 1], 0.75),
        ([0, 0, 10, 10, 0.9, 0], 0.5),
        ([], 0.5),
    ],
)
def test_average_precision(scorer, second, expected):
    score = scores(scorer(), FILES, [found(0, 0, 10, 10, 1, 0), found(*second)])

    assert score["AP"] == pytest.approx(expected)


def test_only_the_images_that_were_run_count_and_nothing_found_is_zero(scorer):
    assert scores(scorer(), FILES[:1], [found(0, 0, 10, 10, 1, 0)])["AP"] == pytest.approx(1)
    assert scores(scorer(), FILES, [found(), found()])["AP"] == 0


def test_annotations_that_were_edited_by_hand(scorer):
    text = json.dumps(DATASET, indent=1).replace('"images": [', '"Images": [  // a "list"')
    text = "# mine\n" + text.replace("\n ]", ",\n ]").replace("a/x", "a//x")

    score = scores(scorer(text=text), FILES, [found(0, 0, 10, 10, 1, n) for n in range(2)])

    assert score["AP"] == pytest.approx(1)


def test_classes_are_paired_with_categories(scorer):
    coco = [{"id": n, "name": name} for n, name in zip(COCO_IDS, COCO_NAMES)]
    darknet_names = [name.replace("couch", "sofa") for name in COCO_NAMES]

    assert scorer().categories == {0: 7, 1: 3}
    assert scorer(names=[]).categories == {0: 3, 1: 7}
    assert scorer(darknet_names, 80, categories=coco).categories == dict(enumerate(COCO_IDS))
    assert scorer(["bird", "dog"], categories=coco).categories == {0: 16, 1: 18}
    assert scorer([], 91, categories=coco).categories[18] == 18


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"text": '{\n"images": [?]}'}, "on line 2"),
        ({"text": "[]"}, "file of results"),
        ({"annotations": [{"image_id": 5, "category_id": 7}]}, r"bbox.*annotations\[0\]"),
        ({"images": [{"id": 1}, {"id": 1}]}, "two images"),
        ({"images": [{"id": 1, "file_name": "y.jpg"}]}, "none of the images"),
        ({"names": "abc", "classes": 3}, "match none"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(scorer, keywords, message):
    with pytest.raises(InputError, match=message):
        scorer(**keywords).check(FILES)


def test_categories_without_a_class_are_left_out_of_the_score(scorer):
    only_dogs = scorer(["Dog"], 1)

    assert scores(only_dogs, FILES, [found(), found(0, 0, 10, 10, 1, 0)])["AP"] == 1


def test_a_supercategory_and_a_repeated_name_are_no_further_classes(scorer):
    pets = [{"id": 3, "name": "dog", "supercategory": "pets"}, {"id": 7, "name": "cat"}]
    listed = [{"id": 0, "name": "pets", "supercategory": "none"}, *pets]
    merged = [{"id": 3, "name": "dog"}, {"id": 7, "name": "dog"}]
    dogs = [found(0, 0, 10, 10, 1, 0), found()]

    assert scorer(names=[], categories=listed).categories == {0: 3, 1: 7}
    assert scores(scorer(["dog"], 1, categories=merged), FILES, dogs)["AP"] == 51 / 101


def random_objects(random, count):
    starts = random.uniform(0, 30, (count, 2))
    return np.hstack([starts, starts + random.uniform(8, 30, (count, 2))])


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_of_ap_is_that_of_coco_s_own_evaluation(scorer, seed):
    from faster_coco_eval import COCO, COCOeval_faster

    random, labels, results, records = np.random.default_rng(seed), [], [], []
    for image in range(8):
        boxes, classes = random_objects(random, 6), random.integers(0, 2, 6)
        points = random.uniform(boxes[:, None, :2], boxes[:, None, 2:], (6, 17, 2))
        for (x, y, right, bottom), kind, own in zip(boxes.tolist(), classes.tolist(), points):
            seen = (random.random(17) < 0.7) * (random.random() < 0.8)
            labels.append({
                "id": len(labels) + 1, "image_id": image, "category_id": kind,
                "bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y) / 2,
                "iscrowd": int(random.random() < 0.15), "num_keypoints": int(seen.sum()),
                "segmentation": [[x, y, right, y, right, bottom, x, bottom]],
                "keypoints": (np.column_stack([own, np.ones(17)]) * seen[:, None]).ravel().tolist(),
            })  # fmt: skip
        picks = random.integers(0, 6, 12)
        near = (boxes[picks] + random.normal(0, 1, (12, 4))).round(2)
        masks = np.zeros((12, 64, 64), bool)
        for mask, (x, y, right, bottom) in zip(masks, near.clip(0).round().astype(int)):
            mask[y:bottom, x:right] = True
        poses = np.dstack([points[picks] + random.normal(0, 0.7, (12, 17, 2)), np.ones((12, 17))])
        best_first = np.sort(random.random(12))[::-1]
        results.append(Detections(near, best_first, classes[picks], masks, poses.round(3)))
        records += [{"image_id": image, **each} for each in results[-1].to_coco({})]
    dataset = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 64} for n in range(8)],
        "annotations": labels,
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    }

    ours = scores(scorer(**dataset), [Path(f"{n}.jpg") for n in range(8)], results)

    for kind, name in (("bbox", "AP"), ("segm", "mask AP"), ("keypoints", "keypoint AP")):
        truth = COCO(json.loads(json.dumps(dataset)))
        peer = COCOeval_faster(truth, truth.loadRes(json.loads(json.dumps(records))), kind)
        peer.run()
        assert 0.05 < ours[name] < 0.95
        assert [ours[name + end] for end in ("", "50", "75")] == pytest.approx(peer.stats[:3])


def test_segmentation_is_scored_against_coco_s_masks(tmp_path):
    truth = np.zeros((4, 4), bool)
    truth[:2] = True
    cat = {**DATASET["annotations"][0], "segmentation": rle.encode(truth)}
    (tmp_path / "a.json").write_text(json.dumps({**DATASET, "annotations": [cat]}))
    app = application({"y": (1, 3, 8, 8)}, "segment", names=["background", "dog", "cat"])
    result = Mask(np.repeat(np.uint8([[2], [0], [0], [0]]), 4, axis=1))

    score = scores(open_scorer(tmp_path / "a.json", app), FILES[:1], [result])

    assert score == {"mIoU": pytest.approx((1 / 2 + 2 / 3) / 2)}


def test_agreement_takes_confident_float_detections_as_the_truth():
    reference = [found([0, 0, 9, 9, 0.9, 0], [20, 20, 29, 29, 0.8, 1], [5, 5, 7, 7, 0.1, 2])]

    assert agreement(reference, [reference[0][:2]]) == {"agreement": 1}
    assert agreement(reference, [reference[0][:1]]) == {"agreement": 0.5}
    assert agreement([found()], reference) == {}


def test_agreement_of_other_results():
    first, second = (Ranking(np.array([n]), floats([1])) for n in range(2))
    across, diagonal = (Features({"y": floats(row)}) for row in ([1, 0], [1, 1]))

    assert agreement([first, first], [first, second]) == {"top-1 agreement": 0.5}
    assert agreement([Mask(np.eye(2, dtype=int))], [Mask(np.ones((2, 2), int))]) == {"mIoU": 0.25}
    assert agreement([across], [diagonal]) == {"cosine": pytest.approx(0.5**0.5)}
    depths = [DepthMap(np.full((2, 2), level)) for level in (4.0, 5.0)]
    assert agreement(depths[:1], depths[1:]) == {"depth agreement": 0.75}
    assert as_truth({"y": floats([1])}) is None


def test_scoring_needs_little_memory_even_with_masks_and_one_class(scorer):
    extras = {"segmentation": [[0, 0, 10, 0, 10, 10]], "keypoints": [5, 5, 2] * 17}
    scoring = scorer(annotations=[{**DATASET["annotations"][0], **extras}])
    boxes = found(*[[0, 0, 10, 10, 0.5, 0]] * 100)

    def result():
        masks, keypoints = np.ones((100, 32, 32), bool), np.ones((100, 17, 3), np.float32)
        return Detections(boxes.boxes.copy(), boxes.scores, boxes.classes, masks, keypoints)

    def peak(images):
        tracemalloc.start()
        try:
            measures = scores(scoring, FILES[:1] * images, (result() for _ in range(images)))
            assert {"mask AP", "keypoint AP"} < measures.keys()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # so that imports do not count
    assert peak(8) - peak(2) < 400 * 6 * len(boxes)
