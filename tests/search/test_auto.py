import json

import pytest

import jedic
from jedic.options import Options
from jedic.report.inspection import inspect_model
from jedic.wording import about
from tests.marks import slow_but
from tests.search.graphs import convolutions, random_network
from tools import networks


def plan(model, **options):
    return inspect_model(model, Options(**{"target": "xavier", "split": "auto", **options}))


def uses_dla(inspection):
    return any("dla0" in stage.devices for stage in inspection.stages)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda: random_network(1, 12), {}),
        (lambda: random_network(2, 12), {"target": "xavier-nx", "max_loadables": 1}),
        (lambda: convolutions(batch=4), {"target": "orin", "precision": "int8"}),
        (lambda: "zoo:yolov4-tiny", {}),
    ],
)
def test_each_candidate_is_estimated_as_the_search_predicted(model, options):
    graph = model()
    report = plan(graph, **options).report
    assert (report.split, report.estimated_fps) == (
        report.candidates[0].split,
        pytest.approx(report.candidates[0].fps),
    )
    assert "gpu" in [candidate.split for candidate in report.candidates]
    for candidate in report.candidates:
        again = plan(graph, **options, split=candidate.split, streams=candidate.streams).report
        assert again.moves == []
        assert again.estimated_fps == pytest.approx(candidate.fps)
        assert again.estimated_latency_ms == pytest.approx(candidate.latency_ms)


def test_compile_shows_the_best_few_beside_the_gpu_alone(cli, tmp_path):
    convolutions().save(tmp_path / "net.onnx")
    _, out, _ = cli("compile", "net.onnx", "--split", "auto", "--target", "xavier", "--no-verify")
    facts = json.loads(cli("inspect", "net.jedic", "--json").out)

    assert "Estimated, not measured" in out
    low, high = facts["estimated_fps_range"]
    assert low < facts["estimated_fps"] < high
    assert f"(likely {about(low)} to {about(high)})" in out
    assert f"On the GPU alone: {about(facts['estimated_gpu_only_fps'])} images/s" in out
    assert all(candidate["split"] in out for candidate in facts["candidates"])
    assert facts["estimated_fps"] > 1.1 * facts["estimated_gpu_only_fps"]
    assert facts["candidates"][-1]["fps"] == pytest.approx(facts["estimated_gpu_only_fps"])


def test_the_gpu_alone_wins_where_the_dla_is_slow(caplog):
    caplog.set_level("INFO")
    resnet = networks.resnet50((1, 3, 224, 224))
    assert plan(resnet, target="orin").report.split == "gpu"
    assert "the DLA is not worth it" in caplog.text
    assert uses_dla(plan(resnet, target="orin", precision="int8"))


@pytest.mark.parametrize(
    ("options", "split"),
    [
        ({"target": "orin-nano"}, "gpu"),
        ({"target": "orin@10.16"}, "gpu"),
        ({"target": "rtx"}, "gpu"),
        ({"target": "cpu"}, "cpu"),
        ({"precision": "fp32"}, "gpu"),
    ],
)
def test_without_a_usable_dla_there_is_one_stage(options, split):
    report = plan(convolutions(), **options).report
    assert (report.split, report.estimated_gpu_only_fps) == (split, None)
    assert report.estimated_fps > 0


def test_stages_on_one_device_add_up():
    one, three = (plan(convolutions(), split=split).report for split in ("gpu", "gpu:gpu:gpu"))
    assert three.estimated_fps == pytest.approx(one.estimated_fps)
    assert three.bottleneck == "gpu (stages 0, 1, 2)"


def test_a_limit_on_latency_costs_throughput():
    free = plan(convolutions()).report
    tight = plan(convolutions(), max_latency=free.estimated_latency_ms / 3).report
    assert tight.estimated_latency_ms <= free.estimated_latency_ms / 3
    assert tight.estimated_fps < free.estimated_fps


def test_pins_and_given_settings_are_kept():
    pins = {"0-1": "gpu", "6": "dla"}
    found = plan(convolutions(), pin=pins, streams=3, buffers=9)
    assert [found.layers[n].devices[:3] for n in (0, 1, 6)] == ["gpu", "gpu", "dla"]
    assert {stage.streams for stage in found.stages} == {3}
    assert found.report.estimated_latency_ms == pytest.approx(9e3 / found.report.estimated_fps)


def test_exact_keeps_mish_off_the_dla():
    found = plan("zoo:yolov4", exact=True, input_shape="1x3x256x256")
    assert uses_dla(found)
    assert found.report.moves == []
    assert all(rewrite.max_error is None for rewrite in found.report.rewrites)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_latency": 0.01}, "no mapping is estimated to stay within 0.01 ms"),
        ({"max_latency": -1}, "--max-latency cannot be -1"),
        ({"max_latency": float("nan")}, "--max-latency cannot be nan"),
        ({"streams": "2:4"}, "--streams gives a value for each stage"),
        ({"profile": "missing.json"}, "does not exist"),
    ],
)
def test_what_cannot_be_met_is_refused(options, words):
    with pytest.raises(jedic.InputError, match=words):
        plan(convolutions(), **options)


@pytest.mark.parametrize("op", ["Identity", "Relu", "NonZero"])
def test_a_network_of_one_node_has_one_stage_and_a_finite_estimate(op):
    net = networks.Net("one", (1, 3, 8, 8))
    report = plan(net.finish(net.op(op, net.input))).report
    assert report.split == "gpu"
    assert 0 < report.estimated_fps <= 1e6


@pytest.mark.parametrize("split", slow_but(["auto"], [None, "auto", "gpu:gpu"]))
def test_batch_auto_is_as_large_as_pays_within_the_latency(split):
    def chosen(**options):
        found = plan("zoo:shapes", target="orin-nano", split=split, batch="auto", **options)
        return found.recipe["batch"], found.report

    batch, free = chosen()
    alone = plan("zoo:shapes", target="orin-nano", split=split or "gpu").report
    assert (batch > 1, free.estimated_fps > 1.5 * alone.estimated_fps) == (True, True)
    smaller, tight = chosen(max_latency=free.estimated_latency_ms / 8)
    assert 1 <= smaller < batch
    assert tight.estimated_latency_ms <= free.estimated_latency_ms / 8
    with pytest.raises(jedic.InputError, match="no mapping is estimated to stay within"):
        chosen(max_latency=1e-3)
