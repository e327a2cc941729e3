"""The benchmarks must compare like with like. No test looks at a time."""

import re
import sys

import numpy as np
import onnx
import pytest

import jedic
from benchmarks import detection_peers, gpu, host, split_peers, synthetic
from benchmarks.measuring import cost_of, interleave
from benchmarks.release import CHECKOUT
from benchmarks.reporting import judge
from benchmarks.settings import Settings, data_file
from benchmarks.workload import networks
from jedic.apps.evaluation.demo_dataset import write_dataset
from tests.doubles.machines import JETPACKS, machines  # noqa: F401


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """A trained network, some pictures, and the number of shapes that jedic finds in them."""
    folder = tmp_path_factory.mktemp("shapes")
    settings = Settings(folder, folder, given_rounds=1)
    write_dataset(folder, 4, seed=1)
    (network,), files = networks(settings, "shapes"), sorted(folder.glob("*.jpg"))
    bundle = jedic.compile(network.source, target="cpu", output=folder / "m.jedic")
    count = jedic.apps.run_bundle(bundle, files).detections
    assert count > 10
    return settings, network, files, count


def test_contenders_take_turns_in_both_directions():
    order = []
    results = interleave({name: lambda n=name: order.append(n) or n for name in "abc"}, 3)
    assert "".join(order) == "abccbaabc"
    assert results["b"] == ["b"] * 3


def test_a_target_is_judged_by_the_median(capsys):
    judge("lead", [1.0, 1.3, 9.0], at_least=1.4)
    judge("time", [0.1, 0.3, 9.0], at_most=0.33)
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("1.30 x (1.00 to 9.00); at least 1.4: SHORT")
    assert second.endswith(": met")


@pytest.mark.skipif(sys.platform != "linux", reason="others count memory in other units")
def test_a_command_is_charged_its_own_memory_and_not_that_of_the_benchmark():
    ballast = np.ones(200_000_000, np.uint8)
    assert 50 < cost_of(sys.executable, "-S", "-c", "b'x' * 50_000_000").megabytes < 100
    assert ballast[-1]


def test_a_command_that_fails_gives_no_figure():
    with pytest.raises(RuntimeError, match="no good"):
        cost_of(sys.executable, "-S", "-c", "raise SystemExit('no good')")


@pytest.mark.parametrize("peer", ["plain_loop", "thread_pool", "opencv_dnn", "openvino_queue"])
def test_each_peer_finds_what_jedic_finds(peer, shapes):
    if peer == "openvino_queue":
        pytest.importorskip("openvino")
    _, network, files, count = shapes
    assert getattr(detection_peers, peer)(network)(files) == pytest.approx(count, abs=1)


@pytest.mark.parametrize("peer", ["polygraphy", "extract_model"])
def test_each_peer_cuts_the_model_into_two_whole_parts(peer, tmp_path):
    if peer == "polygraphy":
        pytest.importorskip(peer)
    synthetic.write_residual_chain(tmp_path / "m.onnx", 12)
    first, second = str(tmp_path / "1.onnx"), str(tmp_path / "2.onnx")
    parts = [(first, ["input"], ["sum0"]), (second, ["sum0"], ["sum2"])]
    split_peers.PEERS[peer](str(tmp_path / "m.onnx"), parts)
    assert [len(onnx.load(path).graph.node) for path in (first, second)] == [4, 8]


@pytest.mark.parametrize(
    ("version", "precision"),
    [
        ("8.5.2.2", "fp16"),
        *(pytest.param(version, "int8", marks=pytest.mark.slow) for version in JETPACKS),
    ],
)
def test_on_a_simulated_gpu_every_contender_runs_every_image(
    shapes,
    machines,  # noqa: F811
    capsys,
    version,
    precision,
):
    settings, network, files, count = shapes
    machine = machines.workstation(version) if precision == "fp16" else machines.jetson(version)

    gpu.measure_case(network, precision, files, settings, batch=2)

    printed = capsys.readouterr().out
    decoded, of_files, of_video = np.int_(re.findall(r"(\d+) detections", printed)).reshape(3, 3)
    assert of_files == pytest.approx([count] * 3, abs=1)
    for counts in (decoded, of_video):
        assert 0 < max(counts) <= min(counts) + len(files)
    assert [printed.count(x) for x in ("images/s", "latency", "=>")] == [15, 9, 12]
    assert machine.trt.runs["gpu"] >= 15 * len(files)  # a warm-up and a round, in batches of two
    assert "without a CUDA graph" not in printed


@pytest.mark.slow
def test_each_network_of_the_gpu_benchmark_runs_on_a_simulated_gpu(
    data,
    machines,  # noqa: F811
    tmp_path,
    monkeypatch,
    capsys,
):
    machines.workstation("8.5.2.2")
    monkeypatch.setattr(gpu, "IMAGES", 8)

    gpu.measure(Settings(tmp_path, data, given_rounds=1))

    found = re.findall(r"([\d,]+) detections", capsys.readouterr().out)
    counts = np.reshape([int(each.replace(",", "")) for each in found], (3 * len(gpu.USUAL), 3))
    assert counts.min() > 0
    for plain, embedded, peer in counts:
        assert embedded == pytest.approx(plain, abs=2)
        assert peer == pytest.approx(plain, rel=0.3)  # it resizes and suppresses in its own way


def test_the_gpu_benchmark_names_the_machine_and_what_it_lacks(shapes, machines, capsys):  # noqa: F811
    machines.workstation("8.5.2.2")
    gpu.measure(shapes[0]._replace(only="yolov8n:int8"))
    printed = " ".join(capsys.readouterr().out.split())
    for fact in ["Double (SM 8.6)", "TensorRT 8.5.2.2", "cores of", "yolov8n left out"]:
        assert fact in printed


@pytest.mark.parametrize(
    ("only", "reason"),
    [("", "as TensorRT is not installed"), ("yolo", "Choose from: yolov8n:fp16")],
)
def test_the_gpu_benchmark_stops_with_its_reason(shapes, machines, only, reason):  # noqa: F811
    machines.workstation(None)
    with pytest.raises(SystemExit, match=reason):
        gpu.measure(shapes[0]._replace(only=only))


def test_the_engine_runs_alone_where_no_graph_can_be_captured(shapes, machines, capsys):  # noqa: F811
    settings, network, files, _ = shapes
    machines.workstation("8.5.2.2").trt.capturable = False
    gpu.measure_case(network, "fp16", files[:1], settings)
    printed = capsys.readouterr().out
    assert "without a CUDA graph" in printed
    assert printed.count("images/s") == 15


def test_trained_models_are_found_with_or_without_the_folder_around_them(tmp_path):
    name = "darknet/trained/net.cfg"
    assert data_file(tmp_path, name) == tmp_path / name
    (tmp_path / "trained").mkdir()
    (tmp_path / "trained/net.cfg").touch()
    assert data_file(tmp_path, name) == tmp_path / "trained/net.cfg"


@pytest.mark.slow
def test_the_stand_in_gives_every_frame_the_networks_own_results(shapes, capsys):
    settings, network, files, _ = shapes
    host.measure_streams(network, files[0], {"jedic": CHECKOUT}, settings, frames=40)
    alone = jedic.apps.run_bundle(settings.scratch / "m.jedic", files[0]).detections
    assert re.findall(r"(\d+) results each", capsys.readouterr().out) == [str(alone)] * 3
