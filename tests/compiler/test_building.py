"""`jedic build`, and the build at the end of `compile`, on the doubles."""

import errno
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jedic import Bundle, InputError, JedicError, Pipeline, build
from jedic.backends import Built, HostProgram, NodesRefused
from jedic.runtime.host.sessions import Session
from jedic.runtime.selftest import verify
from tests.backends.models import convolutions, frames, worst_error
from tests.runtime.chains import Arithmetic, name_of


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def portable(machines, compiled):
    """A bundle as it arrives from a laptop."""
    machines.laptop()
    return compiled().path


def test_a_bundle_from_a_laptop_is_finished_on_the_board(machines, portable, cli):
    assert "not a Jetson" in cli("build", portable, status=1).err
    board = machines.jetson()

    assert "Plan of stage 1 for the DLA" in cli("build", portable).out

    report = cli("inspect", portable, "--all").out
    assert re.search(r"r1: float16 CHW16, 2,048 bytes", report)
    assert re.search(r"x: float32 LINEAR, 768 bytes", report)
    files = sorted(path.read_bytes() for path in (portable / "plans").iterdir())
    assert files == sorted(each["plan"] for each in board.trt.builds)


def test_a_cpu_bundle_needs_no_plans(compiled, cli):
    assert "needs no plans" in cli("build", compiled("cpu:cpu", target="cpu").path).out


def test_only_what_changed_is_built_again(machines, compiled, model):
    builds = machines.jetson().trt.builds
    bundle = compiled()

    def built_by(action):
        before = len(builds)
        action()
        return len(builds) - before

    assert built_by(lambda: build(bundle)) == 0
    assert built_by(lambda: compiled(streams=4)) == 0
    convolutions(model, seed=1)
    assert built_by(compiled) == 1
    assert built_by(lambda: compiled(dla_sram=256)) == 1
    assert built_by(lambda: build(bundle, workspace=64)) == 3
    assert built_by(lambda: build(bundle, force=True)) == 3


def test_a_damaged_plan_is_not_reused(machines, compiled):
    machines.jetson()
    (compiled().path / "plans" / "0.gpu.plan").write_bytes(b"junk")
    verify(compiled()).require_pass()


@pytest.mark.parametrize(("version", "aux_streams"), [("8.5.2.2", None), ("10.3.0", 1)])
def test_options_reach_the_builder(machines, compiled, version, aux_streams):
    builds = machines.jetson(version).trt.builds
    compiled("gpu:dla1@layer2", precision="fp32:fp16", workspace=64, aux_streams=1, dla_sram=256)

    gpu, dla = builds
    assert gpu["pools"] == {"WORKSPACE": 64 << 20}
    assert (gpu["flags"], gpu["core"], gpu["aux_streams"]) == ([], -1, aux_streams)
    assert (dla["pools"]["DLA_MANAGED_SRAM"], dla["core"]) == (256 << 10, 1)


@pytest.mark.parametrize(("split", "kib"), [("dla0:gpu:dla1", 1024), ("dla0:gpu:dla0", 512)])
def test_loadables_that_share_a_core_share_its_sram(machines, compiled, split, kib):
    builds = machines.jetson().trt.builds
    compiled(f"{split}@layer1,layer3")
    assert [each["pools"]["DLA_MANAGED_SRAM"] for each in builds[1:]] == [kib << 10] * 2


def test_weak_typing_gives_the_dla_ranges_and_pins(machines, compiled):
    builds = machines.jetson().trt.builds
    calibration = [{"x": x} for x in frames(4)]
    options = {"precision": "int8", "calibration": calibration, "layer_precision": {"2": "fp16"}}
    compiled("dla", strict=True, **options)

    assert {"INT8", "FP16", "PREFER_PRECISION_CONSTRAINTS"} <= set(builds[0]["flags"])
    assert builds[0]["ranges"]["x"] == pytest.approx(1, abs=0.05)
    assert "r4" in builds[0]["ranges"]
    assert builds[0]["pins"]["conv2"] == "HALF"


def test_an_int8_stage_with_nothing_to_quantize_builds_in_fp16(machines, compiled):
    builds = machines.jetson().trt.builds
    calibration = [{"x": x} for x in frames(4)]
    compiled(
        "gpu:gpu@layer3", precision="int8", calibration=calibration, layer_precision={"4-6": "fp16"}
    )
    assert ["INT8" in each["flags"] for each in builds] == [True, False]


def test_an_fp32_layer_also_stores_its_result_in_fp32(machines, compiled):
    builds = machines.jetson().trt.builds
    compiled("gpu", layer_precision={"2": "fp32"})
    assert builds[0]["pins"] == builds[0]["stored_as"] == {"conv2": "FLOAT", "relu2": "FLOAT"}


def test_a_format_that_the_builder_refuses_becomes_linear_on_both_sides(machines, compiled):
    board = machines.jetson("11.4.1.5")
    bundle = compiled()

    plans = [plan for stage in bundle.manifest.stages for plan in stage.plans.values()]
    assert {layout.format for plan in plans for layout in plan.layouts.values()} == {"LINEAR"}
    assert "r1 to nvm" in plans[1].reformats
    board.trt.breaking = {"conv0", "conv5"}  # so that any further attempt would fail
    assert build(bundle).manifest.stages == bundle.manifest.stages


def test_timings_are_kept_between_builds(machines, compiled, tmp_path, caplog):
    trt = machines.jetson().trt
    bundle = compiled()
    first = trt.timed
    build(bundle, force=True)
    assert trt.timed == first > 0

    (other := tmp_path / "notes.txt").write_text("no cache")
    build(bundle, force=True, timing_cache=other)
    assert other.read_text() == "no cache"
    assert "is left unused" in caplog.text


@pytest.mark.parametrize(
    ("how", "reason"), [("off_the_dla", "Unsupported on DLA"), ("breaking", "any implementation")]
)
def test_a_layer_that_the_dla_refuses_moves_to_the_gpu(machines, portable, model, cli, how, reason):
    setattr(machines.jetson().trt, how, {"relu2"})
    before = contents(portable)

    refusal = cli("build", portable, "--strict", status=2).err
    assert re.search(f"stage 1 from the DLA to the GPU:\n  layer 2 .*{reason}", refusal)
    assert contents(portable) == before

    assert re.search(
        f"warning: .* stage 1 to the GPU: layer 2 .*{reason}", cli("build", portable).err
    )
    plan = Bundle(portable).manifest.stages[1].plans["dla"]
    assert ([part.layers for part in plan.fallbacks], plan.loadables) == ([[2]], 2)
    cli("build", portable, "--strict", status=2)
    with Pipeline(portable) as pipeline:
        assert worst_error(model, pipeline) < 3e-3


def test_the_log_tells_the_placement_if_the_plan_does_not(machines, compiled, monkeypatch):
    machines.jetson().trt.off_the_dla = {"relu2"}
    inspector = sys.modules["tensorrt"].EngineInspector
    monkeypatch.setattr(inspector, "get_engine_information", lambda self, format: "{,")

    plan = compiled().manifest.stages[1].plans["dla"]

    assert ([part.layers for part in plan.fallbacks], plan.loadables) == ([[2]], 2)


def test_the_casts_of_strong_typing_count_as_reformats(machines, compiled):
    machines.jetson("11.4.1.5")
    plan = compiled("dla", strict=True).manifest.stages[0].plans["dla"]
    assert (plan.fallbacks, len(plan.reformats)) == ([], 4)  # a copy and a cast at each end


def test_reformats_are_reported_and_recorded(machines, compiled, caplog):
    caplog.set_level("INFO", "jedic")
    machines.jetson()
    bundle = compiled("dla:gpu@layer2", strict=True)
    assert bundle.manifest.stages[0].plans["dla"].reformats == ["x to nvm"]
    assert "stage 0 uses the GPU to reformat: x to nvm" in caplog.text


def test_a_build_that_breaks_the_limit_on_loadables_is_refused(machines, portable, monkeypatch):
    machines.jetson().trt.off_the_dla = {"relu2"}
    monkeypatch.setattr("jedic.runtime.dla_ledger.LIMIT", 1)
    with pytest.raises(InputError, match="dla0 takes 1 loadables; this bundle needs 2"):
        build(portable)


@pytest.mark.parametrize(
    ("nodes", "place"),
    [
        ({"conv4", "relu4", "conv5", "relu5", "skip"}, "stage 2 for gpu"),
        ({"conv2", "relu2", "conv3", "relu3"}, "stage 1 for dla0"),
    ],
)
def test_a_failed_build_names_its_place_keeps_the_log_and_changes_nothing(
    machines, portable, cli, nodes, place
):
    trt = machines.jetson().trt
    trt.breaking, trt.names_the_node = nodes, False
    before = contents(portable)

    error = cli("build", portable, status=1).err

    assert error.count("error:") == 1
    assert re.search(f"cannot build {place}.*Could not find any implementation", error)
    assert "[ERROR] Error Code" in Path(re.search(r"log is in (.*)", error)[1]).read_text()
    assert contents(portable) == before
    assert not list(portable.parent.glob(".*"))


def test_a_full_disk_leaves_the_bundle_as_it_was(machines, portable, cli, monkeypatch):
    machines.jetson()
    before, write = contents(portable), Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "", str(path))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert "Free some space" in cli("build", portable, status=1).err
    assert contents(portable) == before
    assert not list(portable.parent.glob(".*"))


class Killed(Arithmetic):
    def build(self, job):
        if job.stage.layers[0] > 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return Built(b"plan")


def test_a_killed_build_leaves_the_bundle_whole_and_the_next_cleans_up(machines, portable):
    command = [sys.executable, "-m", "jedic", "build", portable, "--backend", name_of(Killed)]
    before = contents(portable)

    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL

    assert contents(portable) == before
    assert list(portable.parent.glob(".*"))
    machines.jetson()
    verify(build(portable)).require_pass()
    assert not list(portable.parent.glob(".*"))


def test_ctrl_c_stops_the_builder(machines, portable):
    trt, stopped = machines.jetson().trt, threading.Event()

    def progress(task, done, total):
        if done and not stopped.is_set():
            stopped.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        build(portable, progress=progress)
    assert len(trt.builds) < 3
    assert not (portable / "plans").exists()


def test_plugin_libraries_are_loaded_recorded_and_only_taken_from_the_user(
    machines, compiled, tmp_path, monkeypatch
):
    machines.jetson()
    (library := tmp_path / "libops.so").write_bytes(b"no library")
    with pytest.raises(InputError, match="cannot load the plugin library"):
        compiled(plugins=[library])

    loaded = []
    monkeypatch.setattr("ctypes.CDLL", lambda path, mode=0: loaded.append(path))
    bundle = compiled(plugins=[library])
    assert loaded.count(str(library)) == 1
    assert bundle.manifest.stages[0].plans["gpu"].plugins == ["libops.so"]


class _Interpreted(HostProgram):
    def __init__(self, plan):
        self.session = Session(plan.read_bytes())

    def run(self, arrays):
        self.session.run_into(arrays)


class NoAdd(Arithmetic):
    """A whole plug-in: its plan is the lowered graph, and it refuses one node."""

    on_host = True

    def build(self, job):
        if "skip" in job.layers:
            raise NodesRefused({"skip": "it cannot add"})
        return Built(job.onnx.read_bytes())

    def load(self, plan, stage, device, plugins):
        return _Interpreted(plan)


def test_a_plug_in_builds_refuses_and_runs(compiled, model):
    bundle = compiled("gpu:gpu@layer2", target="gpu", backend=name_of(NoAdd))

    assert [stage.devices for stage in bundle.manifest.stages] == [["gpu"], ["gpu"], ["cpu"]]
    with Pipeline(bundle, backend=name_of(NoAdd)) as pipeline:
        assert not pipeline.is_reference
        assert worst_error(model, pipeline) < 3e-3


class NoCast(Arithmetic):
    def build(self, job):
        raise NodesRefused({next(iter(job.layers)): "it cannot cast"})


def test_a_refusal_that_no_move_can_answer_is_an_error(compiled):
    with pytest.raises(JedicError, match="it cannot cast"):
        compiled("gpu", target="gpu", backend=name_of(NoCast))
