"""The networks and JPEG files that the detection benchmarks run."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path
from typing import Iterator, NamedTuple

import cv2
import numpy as np

import jedic
from benchmarks.peer_processing import Yolo, YoloV5, YoloV8
from benchmarks.reporting import line
from benchmarks.settings import Settings, data_file
from benchmarks.synthetic import write_yolov5_layout
from jedic.compiler.compiling import convert
from jedic.passes.int8.dequantizing import dequantize

YOLOV5 = "yolov5-layout"

_TRAINED = {
    "yolo-fastest": "darknet/trained/yolo-fastest-1.1.cfg",
    "yolov8n": "modern/yolov8n_dynamic_int8.onnx",
    "yolov8n-seg": "modern/yolov8n-seg_dynamic_int8.onnx",
}


class Network(NamedTuple):
    name: str
    source: str  # what jedic compiles
    onnx: Path  # what the peers load: batch norms folded, and none of jedic's other rewrites
    graph: jedic.Graph

    @property
    def processing(self) -> Yolo:
        of_a_table = YoloV5 if self.name == YOLOV5 else YoloV8
        return (Yolo if "darknet" in self.graph.metadata else of_a_table)(self.graph)


def networks(settings: Settings, *names: str) -> Iterator[Network]:
    for name in (name for name in names if settings.only in ("", name)):
        file = data_file(settings.data, _TRAINED[name]) if name in _TRAINED else None
        source = str(file or f"zoo:{name}")
        if file and not file.exists():
            line(name, f"left out: there is no {source}")
            continue
        onnx = settings.scratch / f"{name}.onnx"
        if name == YOLOV5:
            write_yolov5_layout(Path(source := str(settings.scratch / f"{name}-source.onnx")))
        elif source.endswith(".onnx"):  # it is at hand only with quantized weights
            dequantize(graph := jedic.load(source))
            graph.save(source := str(settings.scratch / f"{name}-float.onnx"))
        yield Network(name, source, onnx, convert(source, onnx))


def jpeg_files(settings: Settings, count: int) -> list[Path]:
    """Return COCO's photos, or without them made-up ones of their usual size."""
    files = sorted((settings.data / "coco/val2017").glob("*.jpg"))
    if not files:
        rng = np.random.default_rng(0)
        files = [settings.scratch / f"{index}.jpg" for index in range(20)]
        for file in files:
            coarse = rng.integers(0, 256, (60, 80, 3), np.uint8)
            cv2.imwrite(str(file), cv2.resize(coarse, (640, 480), interpolation=cv2.INTER_CUBIC))
    return list(islice(cycle(files), count))
