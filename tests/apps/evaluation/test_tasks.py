"""Each tool's labels for oriented boxes, masks, keypoints, segmentation and classification."""

import numpy as np
import onnx
import onnx.parser
import pytest

import jedic
from jedic import InputError
from jedic.apps import Mask, Ranking
from jedic.apps.results import rle
from tests.apps.evaluation.exports import ELSEWHERE, LINE, PHOTO, coco, detector, one, run, write
from tests.apps.making import application, floats

INSIDE = np.zeros((40, 80), bool)
INSIDE[10:30, 20:60] = True
POLYGON = ".25 .25 .75 .25 .75 .75 .25 .75"


def from_coco(result, **fields):
    write({"a.json": coco({"a.jpg": 1}, **fields), "a.jpg": PHOTO})
    return run(detector(), "a.jpg", "a.json", result)


def from_yolo(result, text, settings=""):
    write({"labels/a.txt": text, "images/a.jpg": PHOTO})
    write({"data.yaml": f"names: [nut, bolt]\n{settings}"})
    return run(detector(), "images", "labels", result)


def test_cvat_s_rotation_turns_a_box_for_every_kind_of_detector():
    turned = {"attributes": {"occluded": False, "rotation": 60.0}}
    reach = 20 * np.cos(np.pi / 3) + 10 * np.sin(np.pi / 3)

    assert from_coco(one(angles=floats([np.pi / 3])), **turned)["AP"] == 1
    assert from_coco(one(angles=floats([-np.pi / 3])), **turned)["AP75"] == 0
    assert from_coco(one(box=[40 - reach, 0, 40 + reach, 40]), **turned)["AP"] == 1
    with pytest.raises(InputError, match="rotation 'n/a'"):
        from_coco(one(), attributes={"rotation": "n/a"})


def test_an_oriented_detector_needs_an_angle_or_an_outline():
    diamond = one(box=[30, 10, 50, 30], angles=floats([np.pi / 4]))
    corners = [[40, 5.86, 54.14, 20, 40, 34.14, 25.86, 20]]

    assert from_coco(diamond, segmentation=corners)["AP"] == 1
    assert from_coco(one(angles=floats([0])), segmentation=rle.encode(INSIDE))["AP"] == 1
    with pytest.raises(InputError, match="have no angle"):
        from_coco(diamond)
    with pytest.raises(InputError, match="have no angle"):
        from_yolo(diamond, f"1 {LINE}")


def test_cvat_s_painted_masks_are_no_crowds():
    painted = {"segmentation": rle.encode(INSIDE), "iscrowd": 1}
    found = one(masks=INSIDE[None])

    assert from_coco(found, **painted, attributes={"occluded": False})["mask AP"] == 1
    assert from_coco(found, **painted) == {}


def test_a_box_among_polygons_counts_only_as_a_box():
    score = from_yolo(one(masks=INSIDE[None]), f"1 {POLYGON}\n1 {ELSEWHERE}")

    assert (score["AP"], score["mask AP"]) == (51 / 101, 1)


@pytest.mark.parametrize(
    ("rest", "settings"),
    [(".1 .1 2 .9 .9 1", ""), (".1 .1 2", ""), (".1 .1 .9 .9", "kpt_shape: [2, 2]"), ("17", "")],
)
def test_keypoints_and_tracks_are_no_polygon(rest, settings):
    assert from_yolo(one(), f"1 {LINE} {rest}", settings)["AP"] == 1


def test_keypoints_that_do_not_fit_are_refused():
    pose = one(keypoints=np.ones((1, 2, 3)))
    loose = coco({"a.jpg": 1})
    loose["annotations"].append(
        {"image_id": 0, "category_id": 2, "bbox": [1, 1, 0, 0], "keypoints": [1, 1, 2] * 2}
    )
    write({"loose.json": loose, "a.jpg": PHOTO})

    with pytest.raises(InputError, match="have 3 keypoints, and the model's 2"):
        from_yolo(pose, f"1 {LINE} .1 .1 .2 .2 .3 .3", "kpt_shape: [3, 2]")
    with pytest.raises(InputError, match="which box its keypoints belong to"):
        run(detector(), "a.jpg", "loose.json", pose)


VALUES = INSIDE.astype(np.uint8)  # in the labels, the road is class 1
COLOURS = np.uint8([[0, 0, 0], [250, 50, 83]])[VALUES]
ROADS = {
    "Roboflow": (
        {
            **{f"set/{split}/a.jpg": PHOTO for split in ("train", "valid")},
            "set/train/a_mask.png": VALUES * 2,
            "set/valid/a_mask.png": VALUES,
            "set/valid/b.png": PHOTO,
            "set/valid/b_mask.png": VALUES,
            "set/valid/_classes.csv": "Pixel Value, Class\n0, background\n1, road\n2, sky\n",
        },
        ["valid", "valid/*.jpg"],
        [".", "valid", "valid/_classes.csv"],
    ),
    "CVAT": (
        {
            "set/JPEGImages/a.png": PHOTO,
            "set/SegmentationClass/a.png": COLOURS,
            "set/SegmentationObject/a.png": COLOURS // 2,
            "set/ImageSets/Segmentation/default.txt": "a",
            "set/labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\n"
            "road:250,50,83::\nsky:1,2,3::\n",
        },
        [".", "JPEGImages"],
        [".", "SegmentationClass", "SegmentationObject", "JPEGImages", "labelmap.txt"],
    ),
    "Ultralytics masks": (
        {
            **{f"set/images/{split}/a.png": PHOTO for split in ("train", "val")},
            "set/masks/train/a.png": VALUES * 7,
            "set/masks/val/a.png": np.vstack([np.full((1, 80), 3, np.uint8), VALUES[1:] * 7]),
            "set/data.yaml": "names: [background, road, sky]\n"
            "label_mapping: {3: ignore_label, 7: 1}",
        },
        [".", "images/val"],
        [".", "masks", "masks/val", "images/val", "data.yaml"],
    ),
    "Ultralytics polygons": (
        {
            "set/images/val/a.png": PHOTO,
            "set/labels/val/a.txt": f"0 {POLYGON}",
            "set/data.yaml": "names: [road, sky]",
        },
        ["."],
        [".", "labels/val", "data.yaml"],
    ),
    "Label Studio": (
        {
            "set/images/a.png": PHOTO,
            "set/result.json": coco(
                {"images/a.png": 0},
                [(0, "road"), (1, "sky")],
                segmentation=[[20, 10, 60, 10, 60, 30, 20, 30]],
            ),
        },
        ["."],
        [".", "images", "result.json"],
    ),
}


def segmenter(names=(), classes=None):
    return application({"y": (1, classes or len(names), 8, 8)}, "segment", names=list(names))


@pytest.mark.parametrize("tool", ROADS)
def test_segmentation_follows_the_names_of_the_classes(tool, caplog):
    files, inputs, parts = ROADS[tool]
    write(files)
    app, right = segmenter(["road", "sky", "background"]), Mask(np.where(INSIDE, 0, 2))

    for part in parts:
        for given in inputs:
            assert run(app, f"set/{given}", f"set/{part}", right) == {"mIoU": 1}, (given, part)
    assert "2 images are not in" not in caplog.text  # the photo of the other split is the only one


def test_the_maps_that_a_run_drew_serve_as_labels():
    write({"a.jpg": PHOTO, "drawn/a.jpg": PHOTO, "drawn/a.mask.png": VALUES})

    assert run(segmenter(classes=2), "a.jpg", "drawn", Mask(VALUES)) == {"mIoU": 1}


def test_a_list_without_the_background_leaves_the_pixel_values_in_doubt():
    write({"images/a.jpg": PHOTO, "masks/a.png": VALUES, "classes.txt": "road\nsky"})

    with pytest.raises(InputError, match="0 could be that or road"):
        run(segmenter(["background", "road", "sky"]), "images", "masks", Mask(VALUES))


def test_white_is_a_class_only_in_a_set_that_is_black_and_white():
    write({"images/a.jpg": PHOTO, "masks/a.png": VALUES * 255})
    app, nothing = segmenter(classes=2), Mask(VALUES * 0)

    assert run(app, "images", "masks", nothing) == {"mIoU": 0.375}
    write({"masks/b.png": VALUES})
    assert run(app, "images", "masks", nothing) == {"mIoU": 1}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"set/a.png": COLOURS}, "no labelmap.txt"),
        ({"set/a.png": COLOURS, "set/labelmap.txt": "a:0,0,0::\nb:1,1,1::"}, "of 0 classes"),
        ({"set/a.png": COLOURS, "set/labelmap.txt": "a:0,0,0::\nb:0,0,0::"}, "of 2 classes"),
        ({"set/a.png": VALUES * 2}, "has class 2"),
        ({"set/a.txt": f"0 {LINE}"}, "no segmentation"),
        ({"set/task-1-annotation-1-by-1-tag-road-0.png": VALUES}, "Export them as COCO"),
    ],
)
def test_segmentation_in_doubt_is_refused(files, message):
    write({**files, "a.jpg": PHOTO})

    with pytest.raises(InputError, match=message):
        run(segmenter(classes=2), "a.jpg", "set", Mask(VALUES))


def test_the_accuracy_check_takes_label_maps_as_labels_and_not_as_samples():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,3,40,80] x) => (float[1,2,40,80] y)
        <float[2,3,1,1] w = {0, 0, 0, 1, 1, 1}> { y = Conv(x, w) }""")
    onnx.save(model, "m.onnx")
    photo = np.dstack([VALUES * 255] * 3)
    write({"valid/a.png": photo, "valid/a_mask.png": VALUES})
    options = {
        "app": "segment",
        "preprocess": "imagenet",
        "precision": "int8",
        "target": "orin",
        "annotations": "valid",
    }

    bundle = jedic.compile("m.onnx", calibration="valid", validation="valid", **options)

    assert bundle.manifest.report.accuracy.float_score == 1
    with pytest.raises(InputError, match="needs image files"):
        jedic.compile("m.onnx", calibration="valid", validation=[photo], **options)


PETS = {"val/cat/1.jpg": PHOTO, "val/dog/1.jpg": PHOTO, "val/dog/cat_like.jpg": PHOTO}
FLAT = {"val/a.jpg": PHOTO, "val/b.jpg": PHOTO, "val/c d.jpg": PHOTO}


def classify(inputs, annotations, names=("dog", "bird", "cat"), best=0, **options):
    """The model sees a dog in everything."""
    app = application({"y": (1, 3)}, "classify", names=list(names), **options)
    return run(app, inputs, annotations, Ranking(np.array([best]), floats([1])))


@pytest.mark.parametrize(
    ("files", "parts"),
    [
        ({**PETS, "val/no_label/2.jpg": PHOTO}, [".", "val", "val/dog"]),
        ({**PETS, "classes.txt": "cat\ndog"}, ["classes.txt"]),
        (
            {**FLAT, "val/_classes.csv": "filename, cat, dog\na.jpg, 1, 0\nb.jpg,0,1\nc d.jpg,0,1"},
            [".", "val", "val/_classes.csv"],
        ),
        (
            {
                **FLAT,
                "task/synsets.txt": "cat\ndog",
                "task/default.txt": 'a.jpg 0\nb 1\n"c d.jpg" 1\nuntagged.jpg',
            },
            ["task", "task/default.txt", "task/synsets.txt"],
        ),
        (
            {
                **FLAT,
                "project-1.csv": "annotation_id,annotator,choice,id,image,lead_time\n"
                "1,1,cat,1,/data/upload/1/0a1b2c3d-a.jpg,2.5\n"
                "2,1,dog,2,/data/upload/1/1a1b2c3d-b.jpg,2.5\n"
                "3,1,dog,3,/data/upload/1/2a1b2c3d-c_d.jpg,2.5\n",
            },
            ["project-1.csv"],
        ),
    ],
)
def test_classes_come_from_folders_tables_and_lists(files, parts):
    write(files)

    for part in parts:
        assert classify("val", part)["top-1"] == 2 / 3, part


def test_a_split_that_lacks_a_class_keeps_the_others_in_their_places():
    write({**PETS, "train/bird/1.jpg": PHOTO})

    assert classify("val", "val", names=(), best=2)["top-1"] == 2 / 3


def test_a_label_is_a_whole_word_of_the_image_s_own_path(monkeypatch):
    write({"cat/pets/labels.txt": "dog\nbird\ncat", "cat/pets/dog/1.jpg": PHOTO})
    write({f"cat/pets/all/{name}.jpg": PHOTO for name in ("dog2", "location", "cat_and_dog")})
    monkeypatch.chdir("cat/pets/dog")

    assert classify([".", "../all/dog2.jpg", "../all/location.jpg"], "../labels.txt")["top-1"] == 1
    with pytest.raises(InputError, match="names several classes"):
        classify("../all", "../labels.txt")


def test_top_5_is_left_out_where_fewer_classes_are_kept():
    write(PETS)

    assert classify("val", "val", top=1) == {"top-1": 2 / 3}


def test_an_image_with_several_classes_is_refused(tmp_path):
    write({**PETS, "tags.csv": "filename,cat,dog\n1.jpg,1,1"})
    write({"val/dog/1.jpg": tmp_path / "val/cat/1.jpg"})

    for named in ("val", "tags.csv"):
        with pytest.raises(InputError, match="one class for each image"):
            classify("val", named)
