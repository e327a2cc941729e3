"""The predicted share of stock networks on Orin's DLA, with and without the rewrites."""

from __future__ import annotations

from benchmarks.settings import Settings
from jedic import Graph
from jedic.ir.nodes import STAGE
from jedic.mapping import Assignment
from jedic.models import load_model
from jedic.passes import simplify
from jedic.passes.dla.fitting import fit_stages
from jedic.passes.dla.loadables import loadables
from jedic.passes.partition.cuts import tag_stages
from jedic.targets import ORIN_DLA

AT_416 = (
    "yolov2", "yolov3-spp", "yolov4", "yolov4-tiny", "yolov4-csp", "yolov7-tiny",
    "csresnext50-panet-spp", "resnet50",
)  # fmt: skip
AT_THEIR_OWN_SIZE = ("darknet/trained/yolo-fastest-1.1.cfg", "onnx/yolox_nano.onnx")


def measure(settings: Settings) -> None:
    models = [(settings.data / f"darknet/cfg/{name}.cfg", "1x3x416x416") for name in AT_416]
    print("| Network | No rewrites | Exact rewrites | All rewrites |\n|---|---|---|---|")
    for path, shape in (*models, *((settings.data / name, None) for name in AT_THEIR_OWN_SIZE)):
        graph = load_model(path, None, shape, None, None, shapes_only=True)
        tag_stages(graph, ())
        graph.apply(simplify)
        cells = (
            _placed(graph, exact=exact, rewrite=rewrite)
            for exact, rewrite in ((True, False), (True, True), (False, True))
        )
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


def _placed(graph: Graph, *, exact: bool, rewrite: bool) -> str:
    """Count the source model's work, so that what a rewrite adds cannot raise the share."""
    fit = fit_stages(
        graph, [Assignment(("dla0",), precision="fp16")], ORIN_DLA, exact=exact, rewrite=rewrite
    )
    on_dla = [index for index, stage in enumerate(fit.assignments) if stage.on_dla]
    work = sum(
        before.macs
        for before, after in zip(graph.layers, fit.graph.layers)
        if after.nodes and after.nodes[0].attrs[STAGE] in on_dla
    )
    stages = (fit.graph.find(where=lambda n, i=i: n.attrs.get(STAGE) == i) for i in on_dla)
    count = sum(len(loadables(nodes)) for nodes in stages)
    return f"{work / sum(layer.macs for layer in graph.layers):.1%} in {count}"
