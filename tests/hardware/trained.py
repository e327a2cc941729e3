"""Trained models must score on real plans as in the same bundle's reference run.

A subclass provides the machine, with an autouse fixture. Each test prints its scores.
"""

import re
from typing import NamedTuple

import pytest

import jedic
from jedic.apps import Writer, run_bundle
from jedic.apps.evaluation.agreement import as_truth
from jedic.apps.evaluation.scorecard import Scorecard
from jedic.backends import Unavailable
from jedic.runtime import loading
from jedic.runtime.selftest import verify

# On 100 images AP jumps with one box of a rare class. On ONNX Runtime, noise of 0.05% and 0.1% on
# the convolutions' constants, which is two and five times FP16's rounding, moved these models' AP
# by up to 1.2% and 4%. In INT8, where it makes later values round anew, that was 4.7% and 7.3%.
MOST_CHANGE = {"fp16": 0.05, "int8": 0.1}
# So they are also held to a steadier measure: AP with the reference's confident detections as the
# truth. Under the lesser noise it stayed above 0.996, and in INT8 above 0.9.
LEAST_AGREEMENT = {"fp16": 0.98, "int8": 0.85}
# A reference that found nothing would agree with a plan that found nothing.
LEAST_SHARE_OF_FLOAT = 0.85


class Model(NamedTuple):
    source: str
    in_float: dict  # its scores on ONNX Runtime
    annotations: str = "coco/instances_val2017.json"
    pictures: str = "coco/val2017"
    calibration: str = "coco/calibration"


MODELS = {
    "shapes": Model(
        "zoo:shapes",
        {"AP": 0.924},
        "shapes/pictures/annotations.json",
        "shapes/pictures",
        "shapes/calibration",
    ),
    "fastest": Model("darknet/trained/yolo-fastest-1.1.cfg", {"AP": 0.133}),
    "yolov8n": Model("modern/yolov8n_dynamic_int8.onnx", {"AP": 0.377}),
    "segmenter": Model(
        "modern/yolov8n-seg_dynamic_int8.onnx",
        {"AP": 0.259, "mask AP": 0.202},
        "coco/masks_val2017.json",
    ),
}
SPLITS = {"whole": "gpu", "split": "gpu:gpu", "dla": "dla:gpu"}

# A build takes minutes, so only the smallest model gets every combination.
GPU_CASES = [
    *(
        f"shapes-{precision}-{split}-{form}"
        for precision in ("fp16", "int8")
        for split in ("whole", "split")
        for form in ("plain", "embed")
    ),
    "fastest-fp16-whole-plain",
    "fastest-fp16-split-embed",
    "fastest-int8-whole-embed",
    "fastest-int8-split-plain",
    "yolov8n-fp16-whole-plain",  # split and embedded, it runs from the command line
    "yolov8n-int8-split-embed",
    "segmenter-fp16-split-embed",
    "segmenter-int8-whole-plain",
]
DLA_CASES = [
    "shapes-fp16-dla-plain",
    "shapes-int8-dla-embed",
    "fastest-int8-dla-plain",
    "yolov8n-fp16-dla-embed",
]


class Agreement(Writer):
    """Takes each image's first result as the truth, and marks the next one against it."""

    def __init__(self):
        self.card, self._truths = Scorecard(), {}

    def prepare(self, frame, image, result):
        if frame.name in self._truths:
            return self._truths[frame.name](result)
        self._truths[frame.name] = as_truth(result)
        return None

    def write(self, prepared):
        if prepared is not None:
            self.card.add(prepared)


def check_case(case, find, folder):
    name, precision, split, form = case.split("-")
    model = MODELS[name]
    source, *_ = map(find, (model.source, model.pictures, model.annotations))  # skip before a build
    options = {"precision": precision, "split": SPLITS[split], "embed": form == "embed"}
    if precision == "int8":
        # Fitting the weights takes minutes, and changes nothing that TensorRT has to do.
        samples = sorted(find(model.calibration).glob("*.jpg"))
        options.update(calibration=samples[:8], validation=samples[8:10], exact=True)

    bundle = jedic.compile(source, output=folder / "b", strict=split != "dla", **options)

    check_bundle(case, bundle, find)


def check_bundle(case, bundle, find):
    name, precision, split, _ = case.split("-")
    model, stages, agreement = MODELS[name], bundle.manifest.stages, Agreement()
    pictures, labels = find(model.pictures), find(model.annotations)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "usable_loader", lambda *_: (None, Unavailable("a test asks.")))
        reference = run_bundle(bundle, pictures, annotations=labels, writers=[agreement])
    run = run_bundle(bundle, pictures, annotations=labels, writers=[agreement])

    assert reference.is_reference
    assert not run.is_reference, "no plan ran"
    agreed = min(agreement.card.scores().values())
    pairs = [f"{k} {run.scores[k]:.4f} against {reference.scores[k]:.4f}" for k in model.in_float]
    print(f"\n{case}: {', '.join(pairs)}, agreement {agreed:.3f}")
    for key, in_float in model.in_float.items():
        share, change = (
            reference.scores[key] / in_float,
            run.scores[key] / reference.scores[key] - 1,
        )
        assert share > LEAST_SHARE_OF_FLOAT, f"the reference has {share:.0%} of the float {key}"
        assert abs(change) <= MOST_CHANGE[precision], f"{key} is off by {change:+.1%}"
    assert agreed >= LEAST_AGREEMENT[precision], f"the agreement is only {agreed:.3f}"
    assert all(stage.plans for stage in stages), "a stage went to the CPU"
    assert (len(stages) == 1) == (split == "whole")
    assert any("dla" in stage.plans for stage in stages) == (split == "dla")
    verify(bundle).require_pass()


@pytest.mark.timeout(3600)  # a Xavier builds slowly
class TrainedOnGpu:
    @pytest.mark.parametrize("case", GPU_CASES)
    def test_it_scores_as_its_reference_run(self, case, find, tmp_path):
        check_case(case, find, tmp_path)

    def test_yolov8n_scores_so_from_the_command_line(self, cli, find):
        model = MODELS["yolov8n"]
        source, pictures, labels = map(find, (model.source, model.pictures, model.annotations))
        options = "--target gpu --split gpu:gpu@layer100 --embed -o v8.jedic"

        cli("compile", source, *options.split())
        printed = cli("run", "v8.jedic", pictures, "--annotations", labels).text

        print(printed)
        assert "reference run" not in printed
        check_bundle("yolov8n-fp16-split-embed", jedic.Bundle("v8.jedic"), find)
        score = float(re.search(r"^AP ([0-9.]+)", printed, re.MULTILINE)[1])
        assert score == pytest.approx(model.in_float["AP"], abs=0.01)


@pytest.mark.timeout(3600)
class TrainedOnDla:
    @pytest.mark.parametrize("case", DLA_CASES)
    def test_it_scores_as_its_reference_run(self, case, find, tmp_path):
        check_case(case, find, tmp_path)
