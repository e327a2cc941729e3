"""What DeepStream does around a model, from an export's files alone.

It follows DeepStream 9.1's sources: how nvinfer comes by its engine and fills a batch, the scaler,
the pre-processing, NvDsInferParseCustomTfSSD and NMS.
"""

import configparser
import json
from typing import NamedTuple

import cv2
import numpy as np
import onnx

from jedic.runtime.host.sessions import Session

_VIC_FACTOR = 16  # the most by which a Jetson's default scaler enlarges or shrinks


class Failed(Exception):
    """The pipeline ends with an error."""


class Settings(NamedTuple):
    colour: str
    scale: float
    offsets: list
    keeps_shape: bool
    is_centred: bool
    scales_on_gpu: bool
    batch: int
    classes: int = 0
    threshold: float = 0.0
    overlap: float = 1.0
    most: int = 10**9


class Element:
    """A subclass has `settings`, the `shape` of its input, and `run` for a batch of any length."""

    limits_each_class: bool

    def infer(self, images):
        """Return each picture's outputs, and its corner and zoom in the input."""
        assert len(images) <= self.settings.batch
        inputs, *places = zip(*map(self._preprocess, images))
        outputs = self.run(np.float32(inputs))
        rows = [{name: y[row] for name, y in outputs.items()} for row in range(len(images))]
        return [*zip(rows, *places)]

    def detect(self, images):
        """Return each picture's rows of left, top, right, bottom, score and class, best first."""
        return [self._parse(image, *found) for image, found in zip(images, self.infer(images))]

    def _preprocess(self, image):
        settings, (_, channels, height, width) = self.settings, self.shape
        size, own = np.array([width, height]), np.array(image.shape[1::-1])
        scaled = (own * (size / own).min() + 1e-9).astype(int) if settings.keeps_shape else size
        if max(*(own / scaled), *(scaled / own)) > _VIC_FACTOR and not settings.scales_on_gpu:
            raise Failed("NvBufSurfTransform failed")
        left, top = corner = (size - scaled) // 2 * settings.is_centred
        canvas = np.zeros((height, width, 3), np.uint8)
        canvas[top : top + scaled[1], left : left + scaled[0]] = cv2.resize(image, scaled.tolist())
        if settings.colour != "BGR":
            canvas = cv2.cvtColor(canvas, getattr(cv2, f"COLOR_BGR2{settings.colour}"))
        pixels = canvas.reshape(height, width, channels) - np.array(settings.offsets)
        return settings.scale * pixels.transpose(2, 0, 1), corner, scaled / own

    def _parse(self, image, outputs, corner, zoom):
        settings = self.settings
        boxes, scores, classes = (outputs[f"detection_{x}"] for x in ("boxes", "scores", "classes"))
        assert {boxes.dtype, scores.dtype, classes.dtype} == {np.dtype(np.float32)}
        assert (boxes.shape, scores.shape) == ((len(classes), 4), classes.shape)
        size = np.array(self.shape[:1:-1] * 2)
        boxes = (boxes[:, [1, 0, 3, 2]] * size).clip(0, size - 1)
        passed = (scores >= settings.threshold) & (classes < settings.classes)
        passed &= (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        kept = []
        for index in sorted(np.flatnonzero(passed), key=lambda index: -scores[index]):
            rivals = [boxes[other] for other in kept if classes[other] == classes[index]]
            has_room = len(rivals if self.limits_each_class else kept) < settings.most
            if has_room and all(_iou(boxes[index], x) <= settings.overlap for x in rivals):
                kept.append(index)
        boxes = ((boxes - np.tile(corner, 2)) / np.tile(zoom, 2)).clip(0, image.shape[1::-1] * 2)
        return np.column_stack([boxes, scores, classes])[kept]


class Nvinfer(Element):
    """`engine` has the builder's `flags`, and the `pins` of layers' precisions that hold."""

    limits_each_class = True

    def __init__(self, path):
        groups = configparser.ConfigParser(interpolation=None)
        groups.read_string(path.read_text())
        self.keys = keys = groups["property"]
        self.settings = Settings(
            ("RGB", "BGR", "GRAY")[keys.getint("model-color-format")],
            keys.getfloat("net-scale-factor"),
            [float(offset) for offset in keys["offsets"].split(";")],
            keys.getboolean("maintain-aspect-ratio"),
            keys.getboolean("symmetric-padding"),
            keys.get("scaling-compute-hw") == "1",
            keys.getint("batch-size"),
        )
        if keys["network-type"] == "0":
            assert keys["parse-bbox-func-name"] == "NvDsInferParseCustomTfSSD"
            each = groups["class-attrs-all"]
            self.settings = self.settings._replace(
                classes=keys.getint("num-detected-classes"),
                threshold=each.getfloat("pre-cluster-threshold"),
                overlap={"2": each.getfloat("nms-iou-threshold"), "4": 1}[keys["cluster-mode"]],
                most=each.getint("topk"),
            )
        plan = path.parent / keys["model-engine-file"]
        model = self._load(plan) if plan.exists() else self._build(path.parent)
        (entry,) = model.graph.input
        self._entry, sizes = entry.name, entry.type.tensor_type.shape.dim
        self.shape = [size.dim_value for size in sizes]
        if self.shape[0] < self.settings.batch:
            raise Failed("the engine's batch is smaller than batch-size")
        self._fewest = self.shape[0] if plan.exists() or "enable-dla" in keys else 1
        sizes[0].dim_param = "batch"
        self._session = Session(model.SerializeToString(), optimize=False)

    def run(self, x):
        """A short batch is raised to the engine's smallest, with whatever the buffer holds."""
        stale = np.ones((max(self._fewest - len(x), 0), *x.shape[1:]), x.dtype)
        return self._session.run({self._entry: np.concatenate([x, stale])})

    def _load(self, plan):
        """It is one of the TensorRT double's. nvinfer writes and reads only linear float32."""
        header, _, model = plan.read_bytes().partition(b"\n")
        self.engine = json.loads(header)
        edges = {(edge["dtype"], edge["format"]) for edge in self.engine["edges"].values()}
        assert edges == {("FLOAT", "LINEAR")}
        assert (self.engine["core"] >= 0) == ("enable-dla" in self.keys)
        return onnx.load_from_string(model)

    def _build(self, folder):
        """A mode sets one flag, and INT8's only with a cache. layer-device-precision is a hint."""
        if "onnx-file" not in self.keys:
            raise Failed("there is neither an engine nor a model")
        int8 = "INT8" if "int8-calib-file" in self.keys else "FP16"
        self.engine = {
            "flags": [[], [int8], ["FP16"]][self.keys.getint("network-mode")],
            "pins": {},
        }
        return onnx.load(folder / self.keys["onnx-file"])


class Nvinferserver(Element):
    """It sends Triton only the frames that it has. `serve` and `read` stand in for Triton."""

    limits_each_class = False

    def __init__(self, path, serve, read):
        # No key but the offsets comes twice, so the nesting can be ignored.
        pairs = [x.strip().split(": ", 1) for x in path.read_text().splitlines() if ": " in x]
        self.keys = keys = {key: value.strip('"') for key, value in pairs}
        assert keys["tensor_order"] == "TENSOR_ORDER_LINEAR"
        self.settings = Settings(
            keys["network_format"][len("IMAGE_FORMAT_") :],
            float(keys["scale_factor"]),
            [float(value) for key, value in pairs if key == "channel_offsets"],
            keys["maintain_aspect_ratio"] == "1",
            keys["symmetric_padding"] == "1",
            keys.get("frame_scaling_hw") == "FRAME_SCALING_HW_GPU",
            int(keys["max_batch_size"]),
            int(keys.get("num_detected_classes", 0)),
            float(keys.get("confidence_threshold") or keys["threshold"]),
            float(keys.get("iou_threshold", 1)),
            int(keys.get("topk", 10**9)),
        )
        root, name = path.parent / keys["root"], keys["model_name"]
        (entry,) = read(root / name).input
        self.shape = list(entry.dims)
        self.run = lambda x: serve(read, root, name, {entry.name: x})


def _iou(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)
