import json
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest

import jedic
from jedic.apps.benchmark import summarise
from jedic.apps.evaluation.demo_dataset import write_dataset
from jedic.runtime.timeline import Span
from tests.runtime.chains import chain
from tests.search.graphs import convolutions

QUICKLY = "--seconds", 0, "--warm-up", 0


def steady(steps, period=0.010, count=20):
    """Return the spans of batches that each go through (step, device, seconds) without a wait."""
    spans = []
    for batch in range(count):
        now = batch * period
        for step, device, seconds in steps:
            device = device.split("+")[batch % len(device.split("+"))]
            spans.append(Span(batch, step, device, 0, now, now + seconds))
            now += seconds
    return spans


@pytest.mark.parametrize(
    ("pre", "post", "bottleneck"),
    [
        (0.002, 0.001, "gpu (stages 0, 2)"),
        (0.019, 0.001, "pre-processing"),
        (0.002, 0.0095, "post-processing"),
    ],
)
def test_the_bottleneck_is_the_busiest_device_or_pool_of_workers(tmp_path, pre, post, bottleneck):
    manifest = chain(tmp_path / "b", "gpu:dla0+dla1:gpu", shape=(2, 4)).manifest
    stages = [("stage 0", "gpu", 0.004), ("stage 1", "dla0+dla1", 0.010), ("stage 2", "gpu", 0.004)]
    spans = steady([("pre", "cpu", pre), *stages, ("post", "cpu", post)])

    result = summarise(spans, manifest, {"pre": 2, "post": 1}, is_reference=False)

    assert (result.fps, result.frames) == pytest.approx((200, 40))
    assert result.latency_ms["p50"] == pytest.approx(1e3 * (pre + 0.018 + post))
    assert [step.busy for step in result.steps] == pytest.approx(
        [pre * 50, 0.4, 0.5, 0.4, post * 100]
    )
    assert result.bottleneck == bottleneck


def test_a_first_batch_that_ends_last_does_not_inflate_the_rate(tmp_path):
    manifest = chain(tmp_path / "b", "gpu", shape=(1, 4)).manifest
    spans = steady([("pre", "cpu", 0.001), ("stage 0", "gpu", 0.001), ("post", "cpu", 0.001)])
    spans[2] = spans[2]._replace(end=spans[-1].end + 0.01)

    result = summarise(spans, manifest, {"pre": 2, "post": 2}, is_reference=False)

    assert result.fps == pytest.approx(100)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    output = tmp_path_factory.mktemp("bench") / "shapes.jedic"
    return jedic.compile("zoo:shapes", split="cpu:cpu", output=output, verify=False).path


def test_bench_reports_speed_latency_steps_and_a_baseline(cli, shapes):
    facts = json.loads(cli("bench", shapes, "--json", "--baseline", *QUICKLY).out)
    assert facts["fps"] == pytest.approx(facts["frames"] / facts["seconds"])
    assert 0 < facts["latency_ms"]["p50"] <= facts["latency_ms"]["p99"]
    assert [step["name"] for step in facts["steps"]] == ["pre", "stage 0", "stage 1", "post"]
    assert facts["made_up_input"]
    assert facts["baseline"]["fps"] > 0


def test_the_trace_has_each_step_of_each_batch_after_the_warm_up(cli, shapes, tmp_path):
    write_dataset(tmp_path / "images", 2, seed=0)
    assert "Bottleneck" in cli("bench", shapes, "images", "--trace", "t.json", *QUICKLY).out
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    batches = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        batches[event["args"]["batch"]].append(event["name"])
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}

    assert min(batches) >= 2
    assert all(names == ["pre", "stage 0", "stage 1", "post"] for names in batches.values())
    assert named == {(event["pid"], event["tid"]) for event in events if event["ph"] == "X"}


@pytest.mark.parametrize("inputs", [(), ("x.npy",)])
def test_a_reference_run_on_arrays_in_batches_says_so(cli, inputs):
    jedic.compile(convolutions(2, 8, 8, batch=3), split="dla:gpu", output="n.jedic", verify=False)
    np.save("x.npy", np.zeros((2, 3, 8, 8), np.float32))
    assert "Measured (a reference run on the CPU)" in cli("bench", "n.jedic", *inputs, *QUICKLY).out


def test_bad_input_is_refused(cli, shapes, tmp_path):
    (tmp_path / "empty.jpg").touch()
    assert "cannot read empty.jpg" in cli("bench", shapes, "empty.jpg", status=2).err
    assert "--seconds cannot be nan" in cli("bench", shapes, "--seconds", "nan", status=2).err


def test_bench_needs_no_compiler(shapes):
    script = (
        "import sys; sys.modules.update(onnx=None, onnx_graphsurgeon=None)\n"
        "from jedic.cli import main; main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "bench", shapes, *map(str, QUICKLY)]
    assert "images/s" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
