import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from jedic import JedicError
from jedic.arrays import selection_error, unordered_error
from jedic.runtime.selftest import verify
from tests.backends.models import frames, save, with_selection
from tests.doubles.tensorrt import runtime


def test_every_stage_is_compared_on_every_device(machines, compiled, cli):
    machines.jetson()
    report = cli("verify", compiled().path).out

    assert re.findall(r"(\d) +(gpu|dla\d) .* ok", report) == [
        ("0", "gpu"),
        ("1", "dla0"),
        ("1", "dla1"),
        ("2", "gpu"),
    ]


@pytest.mark.parametrize("fault", [1.2, np.nan])
def test_the_first_stage_that_differs_is_named(machines, compiled, cli, monkeypatch, fault):
    machines.jetson()
    stored = runtime._stored
    bundle = compiled()

    def wrong_on_the_second_core(array, port):
        return stored(array * fault if port["device"] == "dla1" else array, port)

    monkeypatch.setattr(runtime, "_stored", wrong_on_the_second_core)
    outcome = cli("verify", bundle.path, status=1)

    assert "stage 1 on dla1 is the first to differ from the reference: 'r3'" in outcome.err
    assert outcome.out.count("FAILED") == 2


def test_a_model_that_is_sensitive_to_fp16_is_allowed_for(machines, compiled, tmp_path):
    machines.jetson()
    nearly_cancelling = np.float32([1.0004, -1, 0.004]).reshape(1, 3, 1, 1)
    nodes = [
        helper.make_node("Conv", ["x", "copy"], ["same"], "copies"),
        helper.make_node("Conv", ["same", "w"], ["y"], "difference"),
    ]
    weights = {"copy": np.ones((3, 3, 1, 1), np.float32), "w": nearly_cancelling}
    source = save(tmp_path / "touchy.onnx", nodes, [("y", 1, (1, 1, 8, 8))], weights)

    (check,) = verify(compiled("gpu", source)).checks

    assert check.error == pytest.approx(0.0004 / 0.0044, rel=0.01)  # FP16 has no 1.0004
    assert check.passed


def test_a_fault_on_the_device_gets_an_owner(machines, compiled):
    board = machines.jetson()
    bundle = compiled()
    board.gpu.crashing = "dla1"
    with pytest.raises(JedicError, match=r"stage 1 on dla1 failed: .*cudaErrorLaunchFailure"):
        verify(bundle)


def test_selections_are_compared_only_where_rounding_cannot_change_them(
    machines, compiled, tmp_path
):
    machines.jetson()
    source = with_selection(tmp_path / "select.onnx")
    assert verify(compiled("gpu", source, precision="fp32")).skipped == []
    assert sorted(verify(compiled("gpu", source, precision="fp16")).skipped) == ["best", "found"]


def test_without_a_self_test_only_hashes_are_checked(compiled, cli):
    bundle = compiled("cpu", target="cpu", verify=False).path
    assert "only the hashes" in cli("verify", bundle).out

    (bundle / "stages" / "0.onnx").write_bytes(b"junk")
    assert "stages/0.onnx does not match" in cli("verify", bundle, status=2).err


WITHOUT_THE_COMPILER = """
import sys, pathlib, pytest
sys.modules.update(onnx=None, onnx_graphsurgeon=None)
from jedic.arrays import unordered_error
from jedic.cli import main

def jedic(*arguments):
    try:
        main(arguments)
    except SystemExit as stop:
        print("status", stop.code or 0, flush=True)

from tests.doubles.machines import Machines
machines = Machines(pathlib.Path(sys.argv[1]), pytest.MonkeyPatch())
bundle, tensors = sys.argv[2:]
machines.laptop()
jedic("run", bundle, tensors)
machines.jetson("10.3.0")
jedic("run", bundle, tensors)
jedic("verify", bundle)
machines.jetson("8.6.2")
jedic("run", bundle, tensors)
"""


def test_a_built_bundle_runs_without_onnx_and_graphsurgeon(machines, compiled, tmp_path):
    machines.jetson("10.3.0")
    bundle = compiled()
    np.save(tensors := tmp_path / "x.npy", frames(1)[0])
    command = [sys.executable, "-c", WITHOUT_THE_COMPILER, machines.root, bundle.path, tensors]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert re.findall(r"status (\d)", done.stdout) == ["0", "0", "0", "1"], done.stderr
    assert done.stderr.count("warning: this is a reference run") == 1
    assert "passed on this machine's devices" in done.stdout
    assert re.search(r"needs the full install.*\n.*pip install.*jedic build", done.stderr)


def test_a_model_that_is_noisy_in_int8_is_allowed_for(machines, compiled, tmp_path, monkeypatch):
    machines.jetson()
    nodes = [
        helper.make_node("Conv", ["x", "copy"], ["same"], "copies"),
        helper.make_node("Conv", ["same", "w"], ["y"], "difference"),
    ]
    copy = np.float32([[1, 0, 0], [1, 0.02, 0], [0, 0, 1]]).reshape(3, 3, 1, 1)
    weights = {"copy": copy, "w": np.float32([-1, 1, 0]).reshape(1, 3, 1, 1)}
    source = save(tmp_path / "noisy.onnx", nodes, [("y", 1, (1, 1, 8, 8))], weights)
    options = {"calibration": [{"x": x} for x in frames(4)], "layer_precision": {"0-1": "int8"}}
    bundle = compiled("gpu", source, precision="int8", max_loss=1, **options)
    stored = runtime._stored

    def passes_if_off_by(error):
        monkeypatch.setattr(runtime, "_stored", lambda x, port: stored(x * (1 + error), port))
        return verify(bundle).checks[0].passed

    assert passes_if_off_by(0.31)
    assert not passes_if_off_by(0.6)


def test_a_quiet_int8_model_keeps_the_usual_limit(machines, compiled):
    machines.jetson()
    bundle = compiled("gpu", precision="int8", calibration=[{"x": x} for x in frames(8)])
    assert [check.tolerance for check in verify(bundle).checks] == [0.25]


def test_candidates_that_tie_may_come_in_either_order(cli):
    cli("compile", "zoo:shapes", "--target", "orin", "--embed")
    assert "The self-test passed" in cli("verify", "shapes.jedic").out


def test_they_may_in_fp32_too_but_may_not_change(machines, cli, monkeypatch):
    machines.jetson()
    cli("compile", "zoo:shapes", "--precision", "fp32", "--embed")
    stored = runtime._stored

    def spoil_candidates(change):
        def store(array, port):
            return stored(change(array) if array.shape[2:] == (6,) else array, port)

        monkeypatch.setattr(runtime, "_stored", store)

    spoil_candidates(lambda rows: rows[:, ::-1])
    assert "The self-test passed" in cli("verify", "shapes.jedic").out
    spoil_candidates(lambda rows: rows * 1.01)
    assert "'candidates' is off" in cli("verify", "shapes.jedic", status=1).err


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_only_whole_candidates_may_change_places(axes):
    rng = np.random.default_rng(0)
    stored = rng.random((2, 50, 6), np.float32)
    reordered = np.stack([rng.permutation(frame) for frame in stored])
    mixed, repeated = stored.copy(), stored.copy()
    mixed[..., 4] = reordered[..., 4]
    repeated[:, 25:] = stored[:, :25]

    def error(found):
        return unordered_error(found.transpose(axes), stored.transpose(axes))

    assert error(reordered) == 0
    assert min(error(mixed), error(repeated), error(stored[::-1])) > 0.1


def test_a_class_that_flips_at_a_near_tie_counts_by_its_share_of_the_map():
    stored = np.random.default_rng(0).integers(3, size=(1, 64, 64), dtype=np.int32)
    flipped = stored.copy()
    flipped[0, 5, 5] = 20

    assert selection_error(flipped, stored) == 1 / 4096
    assert selection_error(stored.transpose(0, 2, 1), stored) > 0.5
