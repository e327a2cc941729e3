"""Small exports as the labelling tools lay them out, and a run of a model that is always right."""

import json
import zlib
from pathlib import Path

import numpy as np
import PIL.Image

from jedic.apps import Detections, Source
from jedic.apps.evaluation.scoring import open_scorer
from tests.apps.making import application, floats, scores

PHOTO = object()  # 80x40, and unlike any other
BOX = [20, 10, 60, 30]
LINE = "0.5 0.5 0.5 0.5"  # that box
ELSEWHERE = "0.1 0.1 0.1 0.1"


def write(files):
    for name, content in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is PHOTO:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            content = random.integers(0, 256, (40, 80, 3), np.uint8)
        if isinstance(content, np.ndarray):
            PIL.Image.fromarray(content).save(path)
        elif isinstance(content, Path):
            path.write_bytes(content.read_bytes())
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def coco(images, categories=((1, "bolt"), (2, "nut")), **fields):
    """`images` has the category of each one's box, or None."""
    return {
        "images": [
            {"id": n, "file_name": name, "width": 80, "height": 40} for n, name in enumerate(images)
        ],
        "annotations": [
            {"image_id": n, "category_id": id_, "bbox": [20, 10, 40, 20], "area": 800, **fields}
            for n, id_ in enumerate(images.values())
            if id_ is not None
        ],
        "categories": [{"id": id_, "name": name} for id_, name in categories],
    }


def detector(names=("nut", "bolt"), classes=None):
    if classes == 0:
        return application({"y": (1, 300, 6)}, "end2end", names=list(names))
    return application({"y": (1, 4 + (classes or len(names)), 999)}, "yolov8", names=list(names))


def one(index=1, box=BOX, score=0.9, **extras):
    return Detections(floats([box]), floats([score]), np.array([index]), **extras)


def run(app, inputs, annotations, result):
    """`result` is that of every image, or a function of its file."""
    source, scorer = Source(inputs), open_scorer(annotations, app)
    source.leave_out(scorer.is_label)
    results = (result(file) if callable(result) else result for file in source.images)
    return scores(scorer, source.images, results)
