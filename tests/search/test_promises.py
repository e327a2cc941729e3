"""What the search prints is the bundle that is written, at a loss that is known."""

import json

import numpy as np
import pytest

import jedic
from jedic.compiler import preparation
from jedic.ir.nodes import PRECISION
from jedic.search.losses import LossModel
from tests.graphs import devices, kernel, load, noise, parse
from tests.search.graphs import convolutions
from tests.search.test_auto import plan

SAMPLES = noise(4, 32, 40, 40)


def sensitive_start():
    """The second layer reads a channel 300 times the rest, past an Abs that stops any gain."""
    scale = np.array([300] + [1] * 31, np.float32).reshape(32, 1, 1, 1)
    lines = ["a = Conv(x, up) b = Abs(a) q0 = Conv <pads = [1, 1, 1, 1]> (b, undo)"]
    lines += [f"q{i + 1} = Conv <pads = [2, 2, 2, 2]> (q{i}, w)" for i in range(3)]
    weights = {
        "up": kernel(32, 32, 1, 1) * scale,
        "undo": kernel(32, 32, 3, 3) / scale.reshape(1, 32, 1, 1),
        "w": kernel(32, 32, 5, 5),
        "last": kernel(1, 32, 1, 1),
    }
    return parse("float[1, 32, 40, 40] x", f"{' '.join(lines)} y = Conv(q3, last)", **weights)


def test_precision_auto_keeps_the_sensitive_start_in_fp16_and_shows_the_trade(build, cli):
    bundle = build(
        sensitive_start(),
        target="orin-nano",
        precision="auto",
        calibration=iter(SAMPLES),
        exact=True,
    )

    report, stages = bundle.manifest.report, bundle.manifest.stages
    chosen, accurate, fastest, alone = report.candidates
    precisions = [x.precision for x in stages for _ in range(x.layers[0], x.layers[1] + 1)]
    assert precisions[1:] == ["fp16", "int8", "int8", "int8", "int8"]
    assert chosen.precision == ":".join(stage.precision for stage in stages)
    assert (chosen.fps, chosen.loss) == (report.estimated_fps, report.accuracy.loss)
    assert accurate.fps < chosen.fps < fastest.fps
    assert accurate.loss == 0 < chosen.loss <= 0.1 < fastest.loss
    assert (alone.role, alone.split) == ("GPU alone", chosen.split)
    shown = cli("inspect", bundle.path).out
    assert "chosen, GPU alone " in shown
    assert "most accurate" in shown


def test_with_the_users_cuts_only_the_precisions_are_chosen(build):
    options = {"precision": "auto", "calibration": SAMPLES, "exact": True, "target": "xavier"}
    bundle = build(sensitive_start(), "gpu:dla@layer1", **options)
    assert [(x.devices, x.precision) for x in bundle.manifest.stages] == [
        (["gpu"], "fp16"),
        (["dla0"], "int8"),
    ]


@pytest.mark.parametrize("split", [None, "gpu", "gpu:gpu@layer1"])
def test_a_loss_that_the_search_did_not_foresee_ends_in_float(build, monkeypatch, split):
    monkeypatch.setattr(LossModel, "most_noise", np.inf)
    options = {"precision": "auto", "calibration": SAMPLES, "exact": True, "max_loss": 1e-7}
    manifest = build(sensitive_start(), split, target="orin-nano", **options).manifest
    assert {stage.precision for stage in manifest.stages} == {"fp16"}
    assert "more accuracy than --max-loss allows" in manifest.report.advice[0]
    assert manifest.report.error < 1e-5


def test_precision_auto_needs_images_to_compile_and_says_what_it_assumes_without(build):
    with pytest.raises(jedic.InputError, match="--calibration"):
        build(sensitive_start(), precision="auto")
    assert "taken to lose nothing" in plan(convolutions(), precision="auto").report.advice[0]


def test_the_search_starts_again_when_layers_are_forced_off_the_dla(tmp_path):
    free = plan(convolutions())
    on_dla = [layer.index for layer in free.layers if "dla" in layer.devices]

    def overflow(c):
        for index in on_dla[1::2]:
            for node in c.graph.layer(index).nodes:
                node.attrs[PRECISION] = "fp32"

    at = jedic.PASSES.index(preparation.guard_fp16)
    passes = [*jedic.PASSES[:at], overflow, *jedic.PASSES[at:]]
    options = {"target": "xavier", "split": "auto", "verify": False, "output": tmp_path / "x.jedic"}
    bundle = jedic.compile(convolutions(), passes=passes, **options)

    report = bundle.manifest.report
    assert (report.split != free.report.split, report.moves) == (True, [])
    assert (report.candidates[0].split, report.candidates[0].fps) == (
        report.split,
        report.estimated_fps,
    )
    assert ":".join(devices(bundle)) == report.split.partition("@")[0]
    assert report.estimated_fps >= (report.estimated_gpu_only_fps or 0)


def test_a_given_split_that_loses_to_the_gpu_names_a_better_one():
    (advice,) = plan(convolutions(), target="orin", split="dla:gpu@layer5").report.advice
    assert advice.startswith("This split is estimated slower than the GPU alone.")
    assert advice.endswith("--split gpu")
    assert plan(convolutions(), split=plan(convolutions()).report.split).report.advice == []


def test_the_host_is_counted_and_embedding_relieves_it(cli):
    def facts(*flags):
        usual = "--target", "orin", "--split", "gpu", "--precision", "int8", "--json"
        return json.loads(cli("inspect", "zoo:shapes", *usual, *flags).out)

    plain, embedded = facts(), facts("--embed")
    assert plain["estimated_end_to_end_fps"] < plain["estimated_fps"]
    assert "The host is the bottleneck" in plain["advice"][0]
    assert "--embed" in plain["advice"][0]
    assert plain["estimated_embedded_fps"] == pytest.approx(embedded["estimated_host_fps"])
    assert plain["estimated_embedded_fps"] > plain["estimated_end_to_end_fps"]
    slow = plan("zoo:yolov4-tiny", target="xavier-nx", split="gpu", precision="fp32").report
    assert (slow.estimated_end_to_end_fps, slow.advice) == (slow.estimated_fps, [])


@pytest.mark.parametrize(
    "dearer", [{"app": "segment"}, {"app_options": {"interpolation": "pillow-bicubic"}}]
)
def test_work_on_every_pixel_of_the_frame_is_counted(dearer):
    usual = {"target": "cpu", "app": "features", "preprocess": "unit"}
    graph = load(parse("float[1, 3, 32, 32] x", "y = Conv(x, w)", w=kernel(4, 3, 1, 1)))
    cheap, dear = (plan(graph, **{**usual, **more}).report for more in ({}, dearer))
    assert dear.estimated_host_fps < cheap.estimated_host_fps / 2
