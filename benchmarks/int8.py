"""INT8 accuracy beside other quantizers, how well the check foresees it, and peak memory."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import cv2
import numpy as np
import onnx
from onnxruntime import quantization

import jedic
from benchmarks.measuring import cost_of
from benchmarks.settings import Settings
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.apps.evaluation.scorecard import Scorecard
from jedic.apps.evaluation.scoring import open_scorer
from jedic.apps.io.listing import list_files
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.passes.int8.fp16_fallback import OverBudget
from jedic.passes.int8.scheme import output_heads
from jedic.runtime.host.sessions import Session


class Model(NamedTuple):
    path: str
    labels: str | None = None
    options: Mapping[str, Any] = MappingProxyType({})


MODELS = {
    "Yolo-Fastest": Model("darknet/trained/yolo-fastest-1.1.cfg", "instances"),
    "yolox_nano": Model("onnx/yolox_nano.onnx", "instances"),
    "YOLOv8n": Model("modern/yolov8n_dynamic_int8.onnx", "instances"),
    "YOLOv8n-seg": Model("modern/yolov8n-seg_dynamic_int8.onnx", "masks"),
    "YOLO11n-pose": Model("modern/yolo11n-pose_qdq.onnx", "keypoints"),
    "DeepLabV3": Model(
        "modern/deeplabv3_mobilenetv2.onnx",
        options={"app": "segment", "app_options": {"mean": 0.5, "std": 0.5}},
    ),
    "MobileNetV2-YOLO": Model("darknet/trained/MobileNetV2-YOLO-Fastest-voc-v2.cfg"),
}
# On huggingface.co. They need: pip install ".[network]"
CLASSIFIERS = {
    "ResNet-50": Model("microsoft/resnet-50"),
    "ViT": Model("google/vit-base-patch16-224"),
    "EfficientNet-B0": Model("timm/efficientnet_b0.ra_in1k"),
    "MobileNetV3": Model("timm/mobilenetv3_large_100.ra_in1k"),
    "MobileNetV4": Model("timm/mobilenetv4_conv_small.e2400_r224_in1k"),
    "ResNet-18": Model("timm/resnet18.a1_in1k"),
}


def measure(settings: Settings) -> None:
    """`--only` takes a model's name, perhaps with `:ours`, `:peers` or `:check`; or `memory`."""
    run_trials(settings, _Trial, ("ours", "peers"))
    if settings.only.partition(":")[0] in ("", "memory"):
        _memory(settings.scratch)


def run_trials(
    settings: Settings, trial_of: Callable[[str, Model, Settings], object], usual: Sequence[str]
) -> None:
    """Call the `usual` methods of each model's trial, or those that `--only NAME:METHOD` picks."""
    name, _, part = settings.only.partition(":")
    logging.disable(logging.WARNING)
    for label, model in {**MODELS, **(CLASSIFIERS if find_spec("timm") else {})}.items():
        if name in ("", label):
            trial = trial_of(label, model, settings)
            for method in [part] if part else usual:
                getattr(trial, method)()


def source_of(name: str, model: Model, settings: Settings) -> Path:
    if name not in CLASSIFIERS:
        return settings.data / model.path
    from benchmarks import hub

    network, _ = hub.from_the_hub(model.path)
    return hub.export(model.path, network, (224, 224), settings.scratch, "dynamo")


class _Trial:
    """Calibrates on one set of COCO images, and scores on another."""

    def __init__(self, name: str, model: Model, settings: Settings) -> None:
        self._name, self._model, self._scratch = name, model, settings.scratch
        self._source, self._coco = source_of(name, model, settings), settings.data / "coco"
        bundle = self._compile("float", precision="fp16")
        manifest = bundle.manifest
        self._onnx, self._input = bundle.path / manifest.stages[0].onnx, manifest.inputs[0]
        request = TaskRequest(options={"nms": 0.6} if model.labels else {})
        self._app = open_application(manifest, request, scoring=True)
        self._files = list_files([self._coco / "val2017"])
        print(f"\n| {name} | On the DLA | INT8 | SNR | Agreement | AP | Images/s | Check | Took |")
        print("|---" * 9 + "|")
        self._row("float", "|", [Session(self._onnx)])

    def _compile(self, name: str, **options: Any) -> jedic.Bundle:
        output = self._scratch / f"{name}.jedic"
        return jedic.compile(
            self._source, target="orin", output=output, **self._model.options, **options
        )

    def ours(self) -> None:
        if self._name not in CLASSIFIERS:
            self._ours("`--split dla`", split="dla")
        if self._name in ("Yolo-Fastest", "yolox_nano"):
            self._ours("all pinned to the DLA", split="dla", pin=self._all_on_the_dla())
        self._ours("`--split gpu`", split="gpu")

    def _all_on_the_dla(self) -> list[str]:
        layers = jedic.load(self._source).layers
        return [f"{layer.index}=dla" for layer in layers if layer.macs]

    def _ours(self, name: str, **options: Any) -> None:
        start, options = time.perf_counter(), {"calibration": self._coco / "calibration", **options}
        try:
            bundle = self._compile("int8", precision="int8", **options)
        except OverBudget:
            print(f"| {name} | refused, as over the budget |")
            return
        seconds, stages, report = (
            time.perf_counter() - start,
            bundle.manifest.stages,
            bundle.manifest.report,
        )
        on_dla = [stage for stage in stages if stage.assignment.on_dla]
        own = on_dla or stages
        dla_share = sum(s.macs for s in on_dla) / sum(s.macs for s in stages)
        int8_share = sum(s.int8_macs for s in own) / sum(s.macs for s in own)
        warns = any(re.search("INT8|outside the calibrated", text) for text in report.warnings)
        low, high = report.accuracy.interval
        check = f"{report.accuracy.loss:.3f} ({low:.2f} to {high:.2f}){', warns' * warns}"
        sessions = [Session(bundle.path / (s.reference or s.onnx), simulate=True) for s in stages]
        after = f"{report.estimated_fps:.0f} | {check} | {seconds:.0f} s"
        self._row(name, f"{dla_share:.0%} | {int8_share:.1%}", sessions, after)

    def check(self) -> None:
        """Calibrate well and badly, to set what the check says beside what is really lost."""
        good = [cv2.imread(str(path)) for path in list_files([self._coco / "calibration"])]
        rng = np.random.default_rng(0)
        sets = {
            "dim": [image // 5 for image in good],
            "blurred": [cv2.GaussianBlur(image, (0, 0), 8) for image in good],
            "noise": [rng.integers(256, size=image.shape, dtype=np.uint8) for image in good],
            "four images": good[:4],
        }
        for name, images in sets.items():
            self._ours(name, split="dla", calibration=images, max_loss=1)
        self._ours("`--exact`, max", split="dla", exact=True, calibration_method="max", max_loss=1)

    def peers(self) -> None:
        """Each is set up as its documentation does for TensorRT, and follows the GPU's rules."""
        theirs, samples = self._scratch / "theirs.onnx", list_files([self._coco / "calibration"])
        frames = (inputs for inputs, _ in self._frames(samples))

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, Any] | None:
                return next(frames, None)

        with redirect_stdout(None):  # it prints its progress
            quantization.quantize_static(
                self._onnx,
                theirs,
                Reader(),
                per_channel=True,
                op_types_to_quantize=["Conv", "MatMul"],
                calibrate_method=quantization.CalibrationMethod.Percentile,
                extra_options={
                    "ActivationSymmetric": True,
                    "QuantizeBias": False,
                    "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"],
                    "MatMulConstBOnly": True,
                },
            )
        self._row("ONNX Runtime, percentile", "|", [Session(theirs, simulate=True)])
        if find_spec("nncf"):
            onnx.save(self._nncf([inputs for inputs, _ in self._frames(samples)]), theirs)
            self._row("NNCF", "|", [Session(theirs, simulate=True)])

    def _nncf(self, frames: list[dict[str, Any]]) -> onnx.ModelProto:
        os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
        import nncf

        graph = jedic.load(self._onnx)
        heads = output_heads(graph)
        spared = [node.name for node in graph.nodes if node.name in heads]
        with redirect_stdout(None):
            return nncf.quantize(
                onnx.load(self._onnx),
                nncf.Dataset(frames),
                preset=nncf.QuantizationPreset.PERFORMANCE,
                subset_size=len(frames),
                model_type=nncf.ModelType.TRANSFORMER if graph.find("LayerNormalization") else None,
                ignored_scope=nncf.IgnoredScope(names=spared, validate=False),
            )

    def _frames(self, files: Sequence[Path]) -> Iterator[tuple[dict[str, Any], Any]]:
        for path in files:
            inputs = {self._input.name: np.zeros(self._input.shape, np.float32)}
            yield inputs, self._app.preprocess(self._app.read(path), inputs)

    def _row(self, name: str, before: str, sessions: Sequence[Session], after: str = "||") -> None:
        """SNR is the variance of the float outputs over the mean squared error."""
        exact, labels = Session(self._onnx), self._model.labels
        scorer = labels and open_scorer(self._coco / f"{labels}_val2017.json", self._app)
        if scorer:
            scorer.check(self._files)
        agreement, labelled, energies = Scorecard(), Scorecard(), np.zeros(2)
        for path, (tensors, context) in zip(self._files, self._frames(self._files)):
            expected = exact.run(tensors)
            for session in sessions:
                tensors.update(session.run(tensors))
            for key, array in expected.items():
                energies += array.var() * array.size, np.square(tensors[key] - array).sum()
            found = self._app.postprocess(context, tensors)
            agreement.add(as_truth(self._app.postprocess(context, expected))(found))
            labelled.add((scorer.mark(path, found) or {}) if scorer else {})
        snr = f"{10 * np.log10(energies[0] / energies[1]):.1f}" if energies[1] else ""
        scores = ", ".join(f"{x:.4f}" for key, x in labelled.scores().items() if key.endswith("AP"))
        same = min(agreement.scores().values())
        print(f"| {name} | {before} | {snr} | {same:.3f} | {scores} | {after} |", flush=True)


def _memory(scratch: Path) -> None:
    print()
    for count in (100, 1000):
        write_dataset(scratch / str(count), count, count)
        options = (
            f"compile zoo:shapes --split dla:gpu --target orin --precision int8 -o {scratch}/m"
        )
        command = ["env", f"XDG_CACHE_HOME={scratch}", sys.executable, "-m", "jedic"]
        cost = cost_of(*command, *options.split(), "--calibration", scratch / str(count))
        print(f"Peak memory, calibrating zoo:shapes on {count} images: {cost.megabytes:.0f} MB")
