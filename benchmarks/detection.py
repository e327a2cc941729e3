"""JPEG files to detections on the CPU, in FP32, and for YOLOv8n in INT8 too."""

from __future__ import annotations

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

import jedic
from benchmarks import detection_peers as peers
from benchmarks.reporting import heading, judge, line, ratios
from benchmarks.settings import Settings
from benchmarks.throughput import EMBEDDED, Contender, compare, jedic_on_tensors, jedic_run
from benchmarks.workload import YOLOV5, Network, jpeg_files, networks
from jedic.apps import run_bundle
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.io.listing import list_files
from jedic.apps.tasks.registry import open_application
from jedic.board.cpu import int8_sums_saturate
from jedic.runtime.host.libraries import import_openvino

PLAIN, THREADS = "ONNX Runtime, plain loop", "ONNX Runtime, a thread a core"
OPENVINO, OPENCV = "OpenVINO, async queue", "OpenCV DNN"
OURS_ON_ORT, LIMIT = "jedic --backend onnxruntime", "ready tensors, jedic's graph"
OURS_INT8, THEIRS_INT8 = "jedic --embed --precision int8", "OpenVINO, async queue, NNCF's INT8"
_PEERS = {
    PLAIN: peers.plain_loop,
    THREADS: peers.thread_pool,
    OPENVINO: peers.openvino_queue,
    OPENCV: peers.opencv_dnn,
}


class Case(NamedTuple):
    images: int  # in one turn
    rounds: int


CASES = {
    "yolo-fastest": Case(200, 7),
    "yolov4-tiny": Case(40, 5),
    "yolov4": Case(8, 3),
    YOLOV5: Case(60, 5),
    "yolov8n": Case(40, 5),
}


def measure(settings: Settings) -> None:
    for network in networks(settings, *CASES):
        with ExitStack() as opened:
            _measure(network, settings, opened)


def _measure(network: Network, settings: Settings, opened: ExitStack) -> None:
    def load(name: str, **options: Any) -> jedic.Pipeline:
        output = settings.scratch / f"{name}.jedic"
        bundle = jedic.compile(network.source, target="cpu", output=output, **options)
        return opened.enter_context(jedic.Pipeline(bundle))

    case = CASES[network.name]
    heading(f"JPEG files to detections: {network.name}, {case.images} images a turn")
    files, plain = jpeg_files(settings, case.images), load("plain")
    contenders = {
        "jedic": jedic_run(plain),
        EMBEDDED: jedic_run(load("embedded", embed=True)),
        OURS_ON_ORT: jedic_run(load("ort", backend="onnxruntime")),
        **{name: load_peer(network) for name, load_peer in _PEERS.items()},
        LIMIT: jedic_on_tensors(plain, network.processing.read(files[0])[0]),
    }
    if network.name == "yolov8n":
        contenders.update(_for_yolov8(network, settings, plain, load))
    rates = compare(contenders, files, settings.rounds(case.rounds))
    judge("against the plain loop", ratios(rates["jedic"], rates[PLAIN]), at_least=1.4)
    for ours in ("jedic", EMBEDDED):
        judge(f"{ours} against OpenVINO", ratios(rates[ours], rates[OPENVINO]), at_least=1)
    judge("on ONNX Runtime, against its best", ratios(rates[OURS_ON_ORT], rates[THREADS]))
    judge(f"share of {LIMIT}", ratios(rates["jedic"], rates[LIMIT]))
    if OURS_INT8 in rates:
        judge(
            "INT8 against OpenVINO's FP32", ratios(rates[OURS_INT8], rates[OPENVINO]), at_least=1.7
        )
        judge("INT8 against OpenVINO's INT8", ratios(rates[OURS_INT8], rates[THEIRS_INT8]))


def _for_yolov8(
    network: Network,
    settings: Settings,
    plain: jedic.Pipeline,
    load: Callable[..., jedic.Pipeline],
) -> dict[str, Contender]:
    coco = settings.data / "coco"
    samples, labels = list_files([coco / "calibration"]), coco / "instances_val2017.json"
    ours = load("int8", precision="int8", embed=True, calibration=samples)
    if int8_sums_saturate():
        line(OURS_INT8, "only simulated: without VNNI, this CPU's integer sums would overflow")
    theirs = peers.quantized_by_nncf(network, samples)
    files = list_files([coco / "val2017"])
    for name, pipeline in (("FP32", plain), (OURS_INT8, ours)):
        line(f"AP, {name}", f"{run_bundle(pipeline, files, annotations=labels).scores['AP']:.4f}")
    line(f"AP, {THEIRS_INT8}", f"{_score(theirs, plain.bundle, files, labels):.4f}")
    contenders = {OURS_INT8: jedic_run(ours), THEIRS_INT8: peers.openvino_queue(network, theirs)}
    if not find_spec("ultralytics"):
        line("Ultralytics", "left out: make bench WITH=ultralytics installs it")
        return contenders
    return {**contenders, "Ultralytics' predictor": peers.ultralytics_predictor(network)}


def _score(model: Any, bundle: jedic.Bundle, files: Sequence[Path], labels: Path) -> float:
    """Return the AP of an OpenVINO model between the bundle's pre- and post-processing."""
    manifest, config = bundle.manifest, {"INFERENCE_PRECISION_HINT": "f32"}
    (entry,), (output,) = manifest.inputs, manifest.outputs
    app = open_application(manifest, scoring=True)
    run, scorer = import_openvino().compile_model(model, "CPU", config), open_scorer(labels, app)
    inputs = {entry.name: np.zeros(entry.shape, entry.dtype)}
    scorer.check(files)
    for file in files:
        placement = app.preprocess(app.read(file), inputs)
        scorer.write(scorer.mark(file, app.postprocess(placement, {output.name: run(inputs)[0]})))
    return scorer.scores()["AP"]
