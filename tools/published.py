"""Turn each row of a table of published timings into a question for the cost model."""

from __future__ import annotations

import json
import lzma
import re
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Callable, Dict, NamedTuple, Sequence

from jedic import Graph
from jedic.compiler.compilation import Extent
from jedic.compiler.opening import open_compilation
from jedic.ir.nodes import elements
from jedic.models import load_model
from jedic.options import Options
from jedic.search.costs import CostModel, Edges, InFlight
from jedic.search.estimate import Workload
from jedic.search.operations import float_layers
from jedic.search.rates import Constants
from jedic.targets import TARGETS, Target
from tools import networks
from tools.pipelines import pipeline_options

Row = Dict[str, Any]
Predict = Callable[[Constants], float]
Source = Any  # a builder, a zoo network's name or the path of a compressed ONNX file

GATHERED = Path(__file__).with_name("timings.json")  # the rows that come with this tool

# By the first words of the name in the table. Any other is looked for in graphs/, beside it.
NETWORKS: dict[str, Source] = {
    "GoogLeNet": networks.googlenet,
    "ResNet-50": networks.resnet50,
    "ResNet-34": networks.resnet34_backbone,
    "SSD-MobileNetV1": networks.ssd_mobilenet,
    "YOLOv5s": networks.yolov5s,
    "YOLOv8n": networks.yolov8n,
    "YOLO11n": networks.yolo11n,
    "OWL-ViT-B/32": partial(networks.owl_vit, patch=32),
    "OWL-ViT-B/16": partial(networks.owl_vit, patch=16),
    "yolov4": "zoo:yolov4",
    "yolov2 (ReLU)": "zoo:yolov2-relu",
    "yolov3 (ReLU)": "zoo:yolov3-relu",
    "DenseNet + YOLO (ReLU)": "zoo:densenet201-yolo-relu",
}
# Patterns for the names that do not spell out a target.
_BOARDS = {
    "Orin-X": "orin",
    "Orin with 8 SMs": "orin-nx",
    "Orin NX 16 GB$": "orin-nx-super",  # no mode is stated, but it beats an Orin Nano Super
}
_GOOGLENET_LAYERS = {"conv1 ": 0, "pool1": 1, "conv2/3x3": 4}
_JEDI_STREAMS = 4


class Case(NamedTuple):
    network: str
    kind: str
    board: str
    device: str
    precision: str
    published: float  # ms, or a slowdown
    predict: Predict
    is_old: bool  # from before TensorRT 8.5, the first that jedic supports
    host_bound: bool  # every core prepared frames, so the devices may have been faster

    @property
    def label(self) -> str:
        return f"{self.board} {self.device} {self.precision}"

    @property
    def is_whole(self) -> bool:
        return self.kind in ("network", "application")


def read_cases(path: Path) -> list[Case]:
    """Rows of unknown networks or boards are left out, and so are rates that hold host work."""
    rows = json.loads(path.read_text())
    return [case for row in rows if (case := _case(row, rows, path.parent / "graphs"))]


def _case(row: Row, rows: Sequence[Row], graphs: Path) -> Case | None:
    if (board := _board(row["board"])) is None:
        return None
    name = next((name for name in NETWORKS if f"{row['network']} ".startswith(f"{name} ")), None)
    source = NETWORKS[name] if name else graphs / f"{row['network']}.onnx.xz"
    kind, what = row["kind"], row["what"]
    published = row.get("ms") or 1e3 / row["fps"]
    predict: Predict | None = None
    if kind == "contention":
        if "blames" in what or "second process" in what:
            return None  # processes take turns on the GPU, which the streams of one pipeline do not
        published, predict = _slowdown(row, rows)
    elif kind == "transition" and (shape := re.search(r"reformat for a (\d+)x(\d+)x(\d+)", what)):
        edges = Edges(1, int(shape[1]) * int(shape[2]) * int(shape[3]), 1)
        predict = lambda c: CostModel(board, c).hand_over_ms("dla", edges)[1]  # noqa: E731
    elif name or source.exists():
        predict = _network_question(source, board, row, rows)
    if predict is None:
        return None
    version = tuple(map(int, re.findall(r"\d+", row.get("tensorrt") or "")))
    return Case(
        name or row["network"].split()[0],
        kind,
        board.name,
        row.get("devices", row["device"]).lower().replace(",", ":"),
        row.get("precision") or row["data_type"].lower().replace(",", ":"),
        published,
        predict,
        is_old=() < version < (8, 5),
        host_bound=int(row.get("pre_thread_num", 0)) >= board.peaks.cpu_cores,
    )


def _board(text: str) -> Target | None:
    """Read a name such as "AGX Orin 64 GB, MAXN", or "Orin NX Super" from `doctor --report`."""
    words = {*re.findall("[a-z]+", text.lower())}
    names = [name for name, each in TARGETS.items() if each.jetson and words >= {*name.split("-")}]
    name = next((name for pattern, name in _BOARDS.items() if re.match(pattern, text)), None)
    return TARGETS.get(name or max(names, key=len, default=""))


def _network_question(
    source: Source, board: Target, row: Row, rows: Sequence[Row]
) -> Predict | None:
    kind, device, what = row["kind"], row["device"], row["what"]
    shape = (row["batch"] or 1, *row["input"]) if "input" in row else None
    overlapped = what.startswith("JEDI") or "cut_points" in row
    if kind not in ("network", "group", "layer") and not overlapped:
        return None
    graph = _graph(source, shape)
    if (options := _options(graph, row, _JEDI_STREAMS if overlapped else 1)) is None:
        return None
    # A GPU's work is the same on every board, so it is counted once.
    counted_on = "orin" if device == "gpu" else board.name
    strict = device != "gpu" and ("no fallback" in what or "FP16 outputs" in what)
    work = _workload(source, shape, counted_on, *options, strict, "FP16 outputs" in what)
    model = partial(CostModel, board)

    if kind in ("group", "layer"):
        if (layers := _googlenet_layers(graph, row, rows)) is None:
            return None
        own = (work.work[device].layers >= layers[0]) & (work.work[device].layers <= layers[1])
        return lambda c: float(model(c).step_ms(work.work[device], device, "fp16")[own].sum())
    if "native I/O" in what or source is networks.yolov5s:  # no reformats on the GPU
        work.edges = [edges._replace(tensors=0, elements=0) for edges in work.edges]
    if overlapped or device == "2 x dla":
        return lambda c: work.estimate(model(c), InFlight()).period / (row.get("batch") or 1)
    # A transfer reads and writes four bytes for each element, twice as many as a reformat.
    copied = sum(map(elements, [*graph.inputs, *graph.outputs])) if "host transfers" in what else 0
    transfers = Edges(0, 2 * copied, 0)
    return lambda c: (
        sum(work.estimate(model(c), InFlight()).stage_ms)
        + model(c).hand_over_ms("dla", transfers)[1]
    )


def _options(graph: Graph, row: Row, streams: int) -> tuple[str, str, str] | None:
    """Return --split, --precision and --streams, if the row says enough."""
    if "cut_points" in row:
        return pipeline_options(graph, row)
    split = {"gpu": "gpu", "dla": "dla", "2 x dla": "dla0+dla1"}.get(row["device"])
    if split is None and "groups" in graph.metadata:  # after inception 3b, before its pool
        split = f"gpu:dla@layer{graph.metadata['groups'][2] - 1}"
    return None if split is None else (split, row["precision"], str(streams))


def _googlenet_layers(graph: Graph, row: Row, rows: Sequence[Row]) -> tuple[int, int] | None:
    if row["kind"] == "layer":
        found = [n for start, n in _GOOGLENET_LAYERS.items() if row["what"].startswith(start)]
        return (found[0], found[0]) if found else None
    groups = [
        other for other in rows if (other["kind"], other["device"]) == ("group", row["device"])
    ]
    ends = [-1, *graph.metadata["groups"]]
    return ends[groups.index(row)] + 1, ends[groups.index(row) + 1]


def _slowdown(row: Row, rows: Sequence[Row]) -> tuple[float, Predict]:
    """Every device that takes part is saturated, so each adds its share of contention."""
    same = ("network", "device", "precision")
    alone = next(x for x in rows if x["kind"] == "network" and all(x[k] == row[k] for k in same))
    slowdown = (row.get("ms") or 1e3 / row["fps"]) / (alone.get("ms") or 1e3 / alone["fps"])
    others = 1 if "otherwise idle" in row["what"] else 2
    return slowdown, lambda constants: 1 + others * constants.contention


@lru_cache(maxsize=1)  # a network's rows come together, and its weights may be large
def _graph(source: Source, shape: tuple[int, ...] | None) -> Graph:
    if callable(source):
        return source(shape)
    if isinstance(source, str):
        return load_model(source, None, shape, None, None, shapes_only=True)
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, source.stem)).write_bytes(lzma.decompress(source.read_bytes()))
        return load_model(model, None, shape, None, None, shapes_only=True)


@lru_cache(maxsize=None)
def _workload(
    source: Source,
    shape: tuple[int, ...] | None,
    board: str,
    split: str,
    precision: str,
    streams: str,
    strict: bool,
    fp16_heads: bool,
) -> Workload:
    """Place the network as `compile` would."""
    options = Options(
        split=split, precision=precision, streams=streams, strict=strict, verify=False
    )
    with open_compilation(_graph(source, shape), TARGETS[board], options) as compilation:
        compilation.run(Extent.STAGES)
    in_fp16 = float_layers(compilation.baseline.network) if fp16_heads else set()
    return Workload(compilation.stages, in_fp16)
