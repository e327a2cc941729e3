"""Each image gets its own labels, whichever of an export's files or folders is named."""

import os
from pathlib import Path

import pytest

from jedic import InputError
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.io.frame import Frame
from tests.apps.evaluation.exports import ELSEWHERE, LINE, PHOTO, coco, detector, one, run, write

NAMES = "names: [bolt, nut]\n"  # the model has them the other way round


def yolo(images, labels):
    """Both splits count from 1, and the second of val shows nothing."""
    return {
        **{f"set/{images % s}/{n}.jpg": PHOTO for s in ("train", "val") for n in (1, 2)},
        **{f"set/{labels % 'train'}/{n}.txt": f"0 {ELSEWHERE}" for n in (1, 2)},
        f"set/{labels % 'val'}/1.txt": f"0 {LINE}",
    }


def in_coco(images, annotations, prefix=""):
    train, val = f"{prefix and 'train/'}", f"{prefix and 'val/'}"
    return {
        **{f"set/{images % s}/{n}.jpg": PHOTO for s in ("train", "val") for n in (1, 2)},
        f"set/{annotations % 'train'}": coco({f"{train}1.jpg": 2, f"{train}2.jpg": 2}),
        f"set/{annotations % 'val'}": coco({f"{val}1.jpg": 1, f"{val}2.jpg": None}),
    }


EXPORTS = {
    "Ultralytics": (
        {**yolo("images/%s", "labels/%s"), "set/parts.yaml": NAMES},
        "images/val",
        ["labels", "labels/val", "parts.yaml", "images", "images/val"],
    ),
    "Roboflow YOLO": (
        {
            **yolo("%s/images", "%s/labels"),
            "set/data.yaml": f"train: ../train/images\n{NAMES}",
            "set/README.roboflow.txt": "Parts - v1",
        },
        "val/images",
        ["val", "val/labels", "val/images", "data.yaml"],
    ),
    "Roboflow darknet": (
        {**yolo("%s", "%s"), **{f"set/{s}/_darknet.labels": "bolt\nnut" for s in ("train", "val")}},
        "val",
        ["val", "val/_darknet.labels"],
    ),
    "CVAT YOLO 1.1": (
        {
            **yolo("obj_%s_data", "obj_%s_data"),
            "set/obj.names": "bolt\nnut",
            "set/obj.data": "classes = 2",
            "set/train.txt": "data/obj_train_data/1.jpg",
            "set/val.txt": "data/obj_val_data/1.jpg",
        },
        "obj_val_data",
        ["obj_val_data", "obj.names", "obj.data", "train.txt"],
    ),
    "CVAT COCO": (
        in_coco("images/%s", "annotations/instances_%s.json"),
        "images/val",
        ["annotations", "annotations/instances_val.json", "images", "images/val"],
    ),
    "COCO with subfolders": (
        in_coco("images/%s", "%s.json", prefix=True),
        "images/val",
        ["val.json", "images"],
    ),
    "Roboflow COCO": (
        in_coco("%s", "%s/_annotations.coco.json"),
        "val",
        ["val", "val/_annotations.coco.json"],
    ),
}


def found(file):
    """A false alarm in the empty image comes first, so AP is a half only if that one counts."""
    return one(score=0.5 if file.stem == "1" else 0.9)


@pytest.mark.parametrize("tool", EXPORTS)
def test_any_part_of_an_export_gives_the_same_score(tool):
    files, images, parts = EXPORTS[tool]
    write(files)
    write({f"copies/{n}.jpg": Path("set", images, f"{n}.jpg") for n in (1, 2)})
    Path("linked").symlink_to(f"set/{images}")
    app = detector()

    for n, part in enumerate([".", *parts]):
        for inputs in (f"set/{images}", f"set/{images}/*.jpg", "linked", "copies"):
            assert run(app, inputs, Path("set", part), found)["AP"] == 0.5, (part, inputs)
        if Path("set", part).is_dir():
            Path(f"link{n}").symlink_to(Path("set", part))
            assert run(app, f"set/{images}", f"link{n}", found)["AP"] == 0.5, part
    os.chdir(f"set/{images}")
    assert run(app, ".", os.path.relpath(parts[0], images), found)["AP"] == 0.5


@pytest.mark.parametrize("tool", EXPORTS)
def test_the_labels_of_one_split_serve_no_other(tool):
    files, images, parts = EXPORTS[tool]
    write(files)
    labels = Path("set", next(x for x in parts if "val" in x))

    assert run(detector(), "set", labels, found)["AP"] == 0.5
    with pytest.raises(InputError, match="none of the images"):
        run(detector(), f"set/{images}".replace("val", "train"), labels, found)


def test_images_that_are_kept_apart_go_by_their_folders():
    write({name: x for name, x in yolo("%s", "labels/%s").items() if x is not PHOTO})
    write({f"{folder}/{n}.jpg": PHOTO for folder in ("mine/valid", "frames") for n in (1, 2)})
    app = detector(["bolt", "nut"])

    def score(*arguments):
        return run(app, *arguments, lambda file: one(0, score=found(file).scores[0]))["AP"]

    assert score("mine/valid", "set") == score("frames", "set/labels/val") == 0.5
    with pytest.raises(InputError, match="none of the images"):
        score("mine/valid", "set/labels/train")
    with pytest.raises(InputError, match=r"could be those in \S+train/1.txt or in"):
        score("frames", "set")
    Path("set/labels/train/1.txt").unlink()
    with pytest.raises(InputError, match="the labels for frames could be"):
        score("frames", "set")


def test_a_cvat_task_is_called_train_whatever_it_is_for():
    write({"task/labels/train/a.txt": f"0 {LINE}", "task/data.yaml": NAMES, "val/a.jpg": PHOTO})
    write({"task/train.txt": "data/images/train/a.jpg"})

    assert run(detector(), "val", "task", one())["AP"] == 1


def test_two_images_cannot_share_one_entry():
    write({"a.json": coco({"x.jpg": 1}), "day/x.jpg": PHOTO, "night/x.jpg": PHOTO})

    with pytest.raises(InputError, match=r"those of day/x\.jpg or of night/x\.jpg"):
        run(detector(), ["day", "night"], "a.json", one())


def test_names_that_differ_only_by_zeros_or_suffix_stay_apart():
    write({f"images/{name}": PHOTO for name in ("1.jpg", "01.jpg", "1.png")})
    write({"labels/1.txt": f"1 {LINE}", "a.json": coco({"1.jpg": 1, "1.png": None})})

    assert run(detector(), "images/*.jpg", "labels", found)["AP"] == 0.5
    assert run(detector(), "images/1.*", "a.json", lambda x: one(score=len(x.name)))["AP"] == 1


def test_a_data_yaml_may_lie_far_from_its_set():
    write({**yolo("images/%s", "labels/%s"), "configs/parts.yaml": f"path: parts\n{NAMES}"})

    assert run(detector(), "set/images/val", "configs/parts.yaml", found)["AP"] == 0.5


@pytest.mark.parametrize(
    "written",
    [
        "images/0a1b2c3d-my_photo_1.jpg",
        "images\\0a1b2c3d__my%20photo%20%281%29.jpg",
        "../../label-studio/media/upload/3/0a1b2c3d-my_photo_1.jpg",
        "/data/local-files/?d=shop%5Cmy%20photo%20(1).jpg",
    ],
)
def test_label_studio_s_names_lead_to_the_photos_that_were_uploaded(written):
    write({"out/result.json": coco({written: 0}, [(0, "bolt"), (1, "nut")])})
    write({"photos/my photo (1).jpg": PHOTO})

    assert run(detector(), "photos", "out", one())["AP"] == 1


@pytest.mark.parametrize("named", ["out", "out/labels"])
def test_label_studio_s_notes_number_its_classes_and_it_has_a_file_for_each_image(named):
    notes = {"categories": [{"id": 1, "name": "bolt"}, {"id": 0, "name": "nut"}]}
    write({"out/classes.txt": "bolt\nnut\n", "out/notes.json": notes})
    write({"out/labels/0a1b2c3d-1.txt": f"1 {LINE}", "photos/1.jpg": PHOTO, "photos/2.jpg": PHOTO})

    assert run(detector(), "photos", named, found)["AP"] == 1


def test_an_image_of_another_size_than_stated_is_refused():
    dataset = coco({"a.jpg": 1})
    dataset["images"][0].update(width=160, height=80)
    write({"a.json": dataset, "a.jpg": PHOTO})

    with pytest.raises(InputError, match=r"is 80x40, but a\.json labels an image of 160x80"):
        open_scorer("a.json", detector()).check([Path("a.jpg")])


def test_results_get_the_ids_of_their_own_split():
    write(EXPORTS["Roboflow COCO"][0])
    scorer, second = open_scorer("set", detector()), Path("set/val/2.jpg")

    scorer.check([second])
    assert scorer.categories == {0: 2, 1: 1}
    assert scorer.image_id(Frame(7, str(second), second)) == 1
    scorer.check([second, Path("set/train/2.jpg")])
    with pytest.raises(InputError, match="one split at a time"):
        _ = scorer.categories


def test_a_scorer_lists_the_files_that_it_reads():
    write(EXPORTS["Ultralytics"][0])
    scorer = open_scorer("set/labels/val", detector())

    scorer.check([Path("set/images/val/1.jpg")])

    assert [file.name for file in scorer.files] == ["1.txt", "parts.yaml"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("annotations.xml", "<annotations><version>1.1</version></annotations>"),
        ("Annotations/a.xml", "<annotation><filename>a.jpg</filename></annotation>"),
        ("project-1.json", [{"id": 1, "annotations": [], "data": {"image": "a.jpg"}}]),
        ("annotations/default.json", {"categories": {}, "items": []}),
        ("valid/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax"),
        ("valid/_annotations.txt", "a.jpg 20,10,60,30,1"),
    ],
)
def test_a_form_that_is_not_read_names_the_one_to_export(name, content):
    write({f"set/{name}": content, "set/a.jpg": PHOTO})

    for named in ("set", f"set/{name}"):
        with pytest.raises(InputError, match=r"Export .* as COCO"):
            run(detector(), "set", named, one())
