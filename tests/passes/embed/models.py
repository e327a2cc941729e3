"""A small model for each built-in task, with seeded weights."""

import numpy as np

from jedic.apps.tasks.preprocessing import IMAGENET
from tests.graphs import kernel, load, noise, parse

CELLS = 8 * 8 + 4 * 4 + 2 * 2
STEM = """s = Conv <strides = [4, 4], pads = [2, 2, 2, 2]> (images, stem, shift) r = Relu(s)
    t = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (r, more) f8 = Relu(t)"""
LEVELS = """f16 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f8)
    f32 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f16)"""


def network(body, outputs, batch, properties=(), darknet=None, **constants):
    stem = {"stem": kernel(8, 3, 5, 5) * 3, "shift": noise(8) / 3, "more": kernel(8, 8, 3, 3) * 2}
    graph = load(
        parse(f"float[{batch}, 3, 64, 64] images", f"{STEM} {body}", outputs, **stem, **constants)
    )
    graph.properties.update(properties)
    if darknet:
        graph.metadata["darknet"] = {"heads": darknet}
    return graph


def every_cell(channels):
    """Make `raw`: batch x channels x cells."""
    heads = " ".join(f"h{s} = Conv(f{s}, head) c{s} = Reshape(h{s}, flat)" for s in (8, 16, 32))
    constants = {"head": kernel(channels, 8, 1, 1), "flat": [0, channels, -1]}
    return f"{LEVELS} {heads} raw = Concat <axis = 2> (c8, c16, c32)", constants


def ultralytics(batch, task):
    """Boxes come from distributions over four bins, as YOLOv8's do from sixteen."""
    extra = {"detect": 0, "segment": 2, "pose": 6, "obb": 1}[task]
    body, constants = every_cell(19 + max(extra, 1))
    body += """ bins, logits, spare = Split <axis = 1> (raw, parts)
        b = Reshape(bins, sides) turned = Transpose <perm = [0, 2, 1, 3]> (b)
        shares = Softmax <axis = 1> (turned) expected = Conv(shares, steps)
        reach = Reshape(expected, four) before, after = Split <axis = 1> (reach, halves)
        moved = Sub(after, before) middle = Add(moved, anchors) size = Add(after, before)
        cells = Concat <axis = 1> (middle, size) boxes = Mul(cells, strides)
        scores = Sigmoid(logits)"""
    body += f" output0 = Concat <axis = 1> (boxes, scores{', spare' * bool(extra)})"
    body += " output1 = Conv(r, planes)" * (task == "segment")
    constants.update(
        parts=[16, 3, max(extra, 1)], sides=[0, 4, 4, -1], four=[0, 4, -1], halves=[2, 2],
        steps=np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1), planes=kernel(2, 8, 1, 1),
        anchors=1 + abs(noise(1, 2, CELLS)),
        strides=np.repeat(np.float32([8, 16, 32]), [64, 16, 4]),
    )  # fmt: skip
    properties = {"task": task, "names": "['a', 'b', 'c']"}
    properties.update({"kpt_shape": "[2, 3]"} if task == "pose" else {})
    return network(
        body, "output0" + ",output1" * (task == "segment"), batch, properties, **constants
    )


def rows(batch, channels, ending="Sigmoid", **constants):
    body, own = every_cell(channels)
    body += f" active = {ending}(raw) output = Transpose <perm = [0, 2, 1]> (active)"
    return network(body, "output", batch, **own, **constants)


def queries(batch):
    body, constants = every_cell(8)
    body += """ all = Transpose <perm = [0, 2, 1]> (raw) logits, b = Split <axis = 2> (all, halves)
        pred_boxes = Sigmoid(b)"""
    return network(body, "logits,pred_boxes", batch, halves=[4, 4], **constants)


def darknet(batch, *heads, ending="Identity"):
    """Each head has two anchors, and lies on a coarser grid than the last."""
    body, constants, described = LEVELS, {}, []
    for stride, head in zip((8, 16), heads):
        head = {"type": "yolo", "classes": 3, "anchors": [[3, 2], [5, 9]], **head}
        channels = 2 * ((9 if head["type"] == "Gaussian_yolo" else 5) + head["classes"])
        body += f" h{stride} = Conv(f{stride}, w{stride}) y{stride} = {ending}(h{stride})"
        constants[f"w{stride}"] = kernel(channels, 8, 1, 1, seed=stride)
        described.append({**head, "output": f"y{stride}"})
    return network(
        body, ",".join(h["output"] for h in described), batch, (), described, **constants
    )


def vector(batch, size, ending="Identity", **more):
    body = f"{LEVELS} v = Flatten(f32) z = MatMul(v, w) y = {ending}(z)"
    return network(body, "y", batch, w=kernel(size, 32).T, **more)


def first_yolo(batch):
    head = {"type": "detection", "output": "y", "classes": 3, "side": 2, "num": 2, "sqrt": True}
    return vector(batch, 4 * 13, "Sigmoid", darknet=[head])


def five_axes(batch):
    body = "h = Conv(f8, w) a = Reshape(h, shape) y = Transpose <perm = [0, 1, 3, 4, 2]> (a)"
    return network(body, "y", batch, w=kernel(16, 8, 1, 1), shape=[0, 2, 8, 8, 8])


def centernet(batch):
    body = "hm = Conv(f8, a) wh = Conv(f8, b) reg = Conv(f8, c)"
    weights = {name: kernel(size, 8, 1, 1, seed=ord(name)) for name, size in zip("abc", (3, 2, 2))}
    return network(body, "hm,wh,reg", batch, **weights)


def planes(batch, count, ending="Identity", outputs="y"):
    return network(f"p = Conv(f8, w) y = {ending}(p)", outputs, batch, w=kernel(count, 8, 1, 1))


def _of(app, **options):
    return {"app": app, "app_options": {**IMAGENET, **options}}


def _table(**options):
    return {"app": "table", "preprocess": "unit", "app_options": {"units": "fractions", **options}}


# How to make each from a batch size, and the options that it needs.
TASKS = {
    **{
        task: (lambda n, task=task: ultralytics(n, task), {})
        for task in ("detect", "segment", "pose", "obb")
    },
    "yolov5": (lambda n: rows(n, 8), {"app": "yolov5", "app_options": {"units": "fractions"}}),
    # A power of two folds into the weights exactly, so no INT8 level rounds the other way.
    "yolox": (lambda n: rows(n, 8), {"app": "yolox", "app_options": {"scale": 2**-8}}),
    "landmarks": (
        lambda n: rows(n, 10),
        _table(columns="box,keypoints:2x2,scores", box_form="corner-size"),
    ),
    "logits": (
        lambda n: rows(n, 7, "Identity"),
        _table(columns="objectness,scores,box", box_form="corners-yx", activation="sigmoid"),
    ),
    "detr": (queries, {"app": "detr"}),
    "darknet": (lambda n: darknet(n, {"scale_x_y": 1.2}, {}), {}),
    "mixed heads": (lambda n: darknet(n, {"type": "Gaussian_yolo"}, {"classes": 2}), {}),
    "new_coords": (lambda n: darknet(n, {"new_coords": True}, ending="Sigmoid"), {}),
    "region": (lambda n: darknet(n, {"type": "region", "softmax": True}), {}),
    "first yolo": (first_yolo, {}),
    "yolo-heads": (five_axes, {"app": "yolo-heads", "app_options": {"anchors": "3,2,5,9"}}),
    "centernet": (centernet, {"app": "centernet"}),
    "classify": (lambda n: vector(n, 12), _of("classify")),
    "probabilities": (lambda n: vector(n, 12, "Softmax"), _of("classify")),
    "multi-label": (lambda n: vector(n, 12), _of("classify", activation="sigmoid")),
    "coarse classes": (lambda n: planes(n, 5), _of("segment", enlarge="classes")),
    "classes": (lambda n: planes(n, 5), _of("segment")),
    "own classes": (lambda n: planes(n, 5, "ArgMax <axis = 1>", "int64[] y"), _of("segment")),
    "foreground": (lambda n: planes(n, 1), _of("segment", sigmoid=True)),
    "depth": (lambda n: planes(n, 1), _of("depth")),
    "enhance": (lambda n: planes(n, 3, "Sigmoid"), _of("enhance")),
    "features": (lambda n: vector(n, 12), _of("features")),
}
