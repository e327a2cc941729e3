"""What earlier releases stored must open whole. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jedic
from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.bundle.manifest import checksum
from jedic.mapping import Split
from jedic.migrations import earlier_digest
from jedic.options import Options
from jedic.runtime.selftest import verify
from jedic.search.profiles import read_studies, write_studies
from jedic.tuning import session
from tests.apps.making import manifest_of, result, specs

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"
APPLICATIONS = {
    **json.loads((FORMAT_1 / "applications.json").read_text()),
    **json.loads((FORMAT_1 / "applications-typed.json").read_text()),
}


def test_a_profile_is_read_whole_and_corrects_the_estimates(tmp_path):
    stored = FORMAT_1 / "tiny.profile.json"
    write_studies(tmp_path / "again.json", read_studies(stored))
    again, before = (
        json.loads(p.read_text())["studies"] for p in (tmp_path / "again.json", stored)
    )
    assert again == before
    assert {type(key) for key in read_studies(stored)[0].stage_times} == {Split}

    model = shutil.copy(FORMAT_1 / "tiny.onnx", tmp_path)
    plain, corrected = (
        jedic.compile(model, target="cpu", profile=profile, output=tmp_path / "tiny.jedic")
        for profile in (None, stored)
    )
    assert plain.manifest.report.estimated_fps != corrected.manifest.report.estimated_fps


@pytest.mark.parametrize("name", APPLICATIONS)
def test_stored_applications_give_the_results_that_they_gave(name):
    case = APPLICATIONS[name]
    edges = specs({"input": (1, 3, 64, 64)}), specs(case["outputs"])
    app = open_application(manifest_of({"application": case["settings"]}, *edges))
    outputs = {
        name: (np.arange(np.prod(shape)) * 0.6180339887 % 1).astype(np.float32).reshape(shape)
        for name, shape in case["outputs"].items()
    }
    found = result(app, outputs)
    sums = {field: np.sum(getattr(found, field), dtype=float) for field in case["sums"]}
    assert sums == pytest.approx(case["sums"], rel=1e-4, abs=5e-4)  # stored to three places


def test_pre_processing_that_was_unknown_is_still_asked_for():
    settings = json.loads((FORMAT_1 / "unsettled.json").read_text())
    edges = specs({"input": (1, 3, 64, 64)}), specs({"y": (1, 10)})
    manifest = manifest_of({"application": settings}, *edges)

    with pytest.raises(jedic.InputError, match="--preprocess"):
        open_application(manifest).task.require_settled()
    assert open_application(manifest, TaskRequest(preprocess="unit")).task.is_settled


def test_the_rounding_that_a_plan_held_reaches_the_self_test(tmp_path):
    manifest = shutil.copytree(FORMAT_1 / "tiny.jedic", tmp_path / "x.jedic") / "manifest.json"
    fields = json.loads(manifest.read_text())
    plan = {"backend": "tensorrt", "built_from": "", "identity": {}, "rounding": 0.02}
    fields["stages"][1]["plans"] = {"gpu": {"file": "stages/1.onnx", **plan}}
    manifest.write_text(json.dumps({**fields, "checksum": checksum(fields)}))

    assert jedic.Bundle(manifest.parent).manifest.self_test.rounding == [0, 0.02]


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "1844c42cdbf0361d"),
        ({"cuda_graphs": False, "split": "dla:gpu@layer3", "streams": "1:2"}, "e9a0d96e9d01c29e"),
        (
            {"precision": "auto", "calibration": [{"x": [1.0]}], "max_loss": 0.0, "top_k": 9},
            "8ccc99fe852438fb",
        ),
    ],
)
def test_tune_knows_the_conditions_of_earlier_studies(monkeypatch, options, digest):
    monkeypatch.setattr(session, "available_cores", lambda: 2)
    monkeypatch.setattr(session, "power_mode", lambda: None)
    assert earlier_digest(session._conditions(Options(**options), ["a.jpg"])) == digest


EMBEDDED = FORMAT_1 / "embedded"


@pytest.mark.parametrize("stored", ["bundle", "graph", "cache with gains", "crowd"])
def test_what_was_stored_with_embed_finds_what_it_found(stored, tmp_path):
    bundle, options = EMBEDDED / "tiny.jedic", {"target": "orin", "output": tmp_path / "x.jedic"}
    if stored == "graph":
        bundle = jedic.compile(EMBEDDED / "tiny.onnx", **options)
    elif stored == "crowd":  # its tail keeps two candidates, and its frames are 48 x 20
        bundle = FORMAT_1 / "crowd.jedic"
    elif stored != "bundle":
        cache = bundle / "stages/calibration.cache"
        options.update(split="dla", precision="int8", calibration=cache, embed=True)
        bundle = jedic.compile(EMBEDDED / "plain.onnx", **options)
    with jedic.Predictor(bundle) as detect:
        found = detect((np.arange(24 * 32 * 3).reshape(24, 32, 3) * 7 % 256).astype(np.uint8))
    assert (found.classes[0], found.scores[0]) == (2, pytest.approx(0.732, abs=0.01))
    assert found.boxes[0] == pytest.approx([2.55, 11.4, 3.3, 17.4], abs=0.2)
    assert stored != "crowd" or len(found) == 132


def test_a_stored_bundle_knows_where_its_tensors_hold_their_frames():
    one_frame = np.arange(6, dtype=np.float32).reshape(3, 1, 2)
    with jedic.Pipeline(FORMAT_1 / "time-major.jedic") as pipeline:
        assert pipeline.run(one_frame)["y"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_profile_keeps_each_trials_precisions():
    (study,) = read_studies(EMBEDDED / "precisions.profile.json")
    assert [stage.precision for stage in study.trials[0].setting.stages(study.precision)] == [
        "fp16"
    ]


def test_a_packed_bundle_opens_whole():
    packed, folder = (jedic.Bundle(FORMAT_1 / name) for name in ("tiny.zip", "tiny.jedic"))
    assert packed.manifest == folder.manifest
    assert verify(packed).checks == verify(folder).checks != []


def test_a_bundle_of_plans_alone_runs_on_its_board(machines):
    """Its plans are those of the TensorRT double."""
    machines.jetson("10.3.0")
    verdict = verify(FORMAT_1 / "plans-only.zip")
    assert [(x.device, x.passed) for x in verdict.checks] == [("dla0", True), ("gpu", True)]
