"""What the zoo holds."""

from __future__ import annotations

from typing import Callable, NamedTuple

from jedic.models.zoo import yolo
from jedic.models.zoo.sketch import Sketch


class ZooEntry(NamedTuple):
    size: int  # height and width, as in JEDI's benchmarks
    about: str
    draw: Callable[[Sketch], None] | None = None  # for the darknet networks
    classes: int = 80


CENTERNET, SHAPES, RELU = "centernet-dla34", "shapes", "-relu"

_DARKNET = {
    "yolov2": ZooEntry(416, "YOLOv2", yolo.yolov2),
    "yolov2-tiny": ZooEntry(416, "YOLOv2-tiny", yolo.yolov2_tiny),
    "yolov3": ZooEntry(416, "YOLOv3", yolo.yolov3),
    "yolov3-tiny": ZooEntry(416, "YOLOv3-tiny", yolo.yolov3_tiny),
    "yolov4": ZooEntry(416, "YOLOv4", yolo.yolov4),
    "yolov4-tiny": ZooEntry(416, "YOLOv4-tiny", yolo.yolov4_tiny),
    "yolov4-csp": ZooEntry(512, "Scaled-YOLOv4", yolo.yolov4_csp),
    "csresnext50-panet-spp": ZooEntry(416, "CSPResNeXt-50 with PANet", yolo.csresnext50_panet_spp),
    "densenet201-yolo": ZooEntry(416, "DenseNet-201 with YOLOv2's head", yolo.densenet201_yolo),
}
MODELS = {
    **{
        name + form: model._replace(about=model.about + remark)
        for name, model in _DARKNET.items()
        for form, remark in (("", ""), (RELU, ", ReLU throughout"))
    },
    CENTERNET: ZooEntry(512, "CenterNet on DLA-34, with deformable convolutions"),
    SHAPES: ZooEntry(128, "a small trained detector of circles, squares and triangles", classes=3),
}
