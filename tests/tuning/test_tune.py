import errno
import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jedic
from jedic.options import Options
from jedic.passes.int8.quantizer import Quantizer
from jedic.search import profiles as measurements
from jedic.search.profiles import read_studies
from jedic.tuning import tune
from jedic.tuning.session import _conditions
from tests.graphs import noise
from tests.search.graphs import convolutions
from tests.tuning.standins import TARGET, TIMED, Timed, Truth


def files_here():
    return sorted(path.name for path in Path().iterdir())


def mapping_of(path):
    manifest = jedic.Bundle(path).manifest
    return [(s.devices, s.layers, s.streams) for s in manifest.stages], manifest.buffers


def test_the_cpu_is_tuned_for_real(cli, model, trials, tmp_path):
    out = cli("tune", model).out
    cli("verify", "net.jedic")
    manifest = jedic.Bundle("net.jedic").manifest
    (study,) = read_studies(tmp_path / "net.profile.json")

    assert "Tuned, measured" in out
    assert manifest.pre_workers >= 1
    assert all(candidate.measured for candidate in manifest.report.candidates)
    assert len(study.corrections.layer_ms["cpu"]) == 3
    assert files_here() == ["net.jedic", "net.onnx", "net.profile.json"]


def test_the_printed_line_and_the_profile_serve_on_another_machine(cli, model, board, trials):
    trials(6)
    out = cli("tune", model, *board).out
    line = shlex.split(re.search("Compile it with: (.*)", out)[1])
    cli("compile", model, "--target", TARGET.name, "-o", "again.jedic", "--no-verify", *line)
    assert mapping_of("again.jedic") == mapping_of("net.jedic")

    auto = "inspect", model, "--target", TARGET.name, "--split", "auto", "--json"
    unaided = json.loads(cli(*auto).out)
    corrected = json.loads(cli(*auto, "--profile", "net.profile.json").out)
    assert unaided["estimated_fps"] > 5000
    assert corrected["estimated_fps"] < 1500  # as each of three layers takes at least 1 ms


@pytest.mark.parametrize("split", ["dla:gpu@layer0", "dla:gpu"])
def test_a_given_split_is_kept(cli, model, board, trials, tmp_path, split):
    notes = cli("tune", model, *board, "--split", split, "--precision", "fp16:fp32").err
    assert "warning" not in notes
    (study,) = read_studies(tmp_path / "net.profile.json")
    assert all(
        str(trial.setting.split).startswith(split.replace("dla", "dla0")) for trial in study.trials
    )
    assert [s.precision for s in jedic.Bundle("net.jedic").manifest.stages] == ["fp16", "fp32"]


def test_precision_auto_is_tuned_with_one_calibration_for_all_trials(
    cli, model, board, trials, tmp_path, monkeypatch
):
    np.save("frames.npy", noise(4, *jedic.load(model).inputs[0].shape[1:]))
    calibrations, apply = [], Quantizer.apply

    def counted(self, *given, weights):
        calibrations.extend([self] * (weights and bool(self.data.samples)))
        return apply(self, *given, weights=weights)

    monkeypatch.setattr(Quantizer, "apply", counted)
    trials(16)

    out = cli(
        "tune", model, *board, "--precision", "auto", "--calibration", "frames.npy", "--max-loss", 1
    ).out

    (study,) = read_studies(tmp_path / "net.profile.json")
    builds = {trial.setting.build for trial in study.trials}
    assert {"fp16", "int8"} <= {each for _, own in builds for each in own or ["int8"]}
    assert len(builds) > 2
    assert len(calibrations) <= 2  # for the trials and the winner
    stages = jedic.Bundle("net.jedic").manifest.stages
    assert f"--precision {':'.join(stage.precision for stage in stages)}" in out


def test_a_boards_cpu_can_be_tuned(cli, model, board, trials):
    assert "--split cpu" in cli("tune", model, *board, "--split", "cpu").out


def test_a_second_run_goes_on_and_other_studies_stay(cli, model, trials, tmp_path):
    def run(*options):
        trials(2)
        return cli("tune", model, *options).err, read_studies(tmp_path / "net.profile.json")

    _, (first,) = run()
    notes, (second,) = run()
    assert "resuming from the" in notes
    assert second.trials[: len(first.trials)] == first.trials
    assert len(second.trials) > len(first.trials)
    assert run("--batch", 2)[1][0] == second
    assert first.trials[0] not in run("--fresh")[1][-1].trials


def test_other_calibration_data_or_a_budget_of_zero_is_another_study(cli, model, trials, tmp_path):
    def resumes(seed, *options):
        trials(1)
        np.save("frames.npy", np.random.default_rng(seed).random((4, 3, 8, 8), np.float32))
        int8 = "--precision", "int8", "--calibration", "frames.npy"
        return "resuming" in cli("tune", model, *int8, *options).err

    assert [resumes(0), resumes(0), resumes(1)] == [False, True, False]
    options = Options(calibration="frames.npy")
    assert _conditions(options, []) != _conditions(replace(options, max_loss=0), [])


def test_energy_is_read_from_tegrastats(cli, model, trials, tmp_path, monkeypatch):
    program = tmp_path / "bin/tegrastats"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'GR3D_FREQ 0% VDD_IN 8000mW/8000mW'\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")

    assert "J an image" in cli("tune", model, "--objective", "energy").out
    trial = read_studies(tmp_path / "net.profile.json")[0].trials[0]
    assert trial.joules == pytest.approx(8 / trial.fps)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--budget", "0"], "--budget cannot be"),
        (["--objective", "enrgy"], "Did you mean energy?"),
        (["--objective", "energy"], "needs tegrastats"),
        (["--target", "orin"], "cannot tune for target orin here"),
        (["--split", "dla"], "target cpu has no dla0"),
        (["--profile", "net.onnx"], "not a profile"),
        (["-o", "net.onnx"], "is not a bundle"),
        (["missing.jpg"], "missing.jpg"),
    ],
)
def test_a_bad_request_changes_nothing(cli, model, trials, options, words):
    before = model.read_bytes()
    assert words in cli("tune", model, *options, status=2).err
    assert (files_here(), model.read_bytes()) == (["net.onnx"], before)


def test_an_unreachable_latency_is_an_error_that_keeps_the_measurements(cli, model, trials):
    assert "measurements are kept" in cli("tune", model, "--max-latency", 1e-6, status=2).err
    assert files_here() == ["net.onnx", "net.profile.json"]


def test_two_runs_do_not_share_a_bundle(cli, model, tmp_path):
    (tmp_path / ".net.jedic.tuning").mkdir()
    handle = os.open(tmp_path / ".net.jedic.tuning", os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    assert "another jedic tune" in cli("tune", model, status=2).err
    os.close(handle)


def test_a_full_disk_loses_nothing(cli, model, trials, tmp_path, monkeypatch):
    cli("compile", model)
    before, saves, write = jedic.Bundle("net.jedic").manifest, [], measurements.write_bytes

    def fill_up(path, data):
        if saves:
            raise OSError(errno.ENOSPC, "full")
        saves.append(write(path, data))

    monkeypatch.setattr(measurements, "write_bytes", fill_up)
    assert "Free some space" in cli("tune", model, status=1).err
    assert jedic.Bundle("net.jedic").manifest == before
    assert len(read_studies(tmp_path / "net.profile.json")[0].trials) == 1
    assert files_here() == ["net.jedic", "net.onnx", "net.profile.json"]


def test_a_killed_run_loses_nothing_and_the_next_cleans_up(cli, model, trials, tmp_path):
    cli("compile", model)
    environment = {**os.environ, "PYTHONPATH": str(Path(jedic.__file__).parents[1])}
    command = [sys.executable, "-m", "jedic", "tune", model, "--budget", "0.5"]
    with subprocess.Popen(command, env=environment) as process:
        while not (tmp_path / "net.profile.json").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    (tmp_path / ".net.profile.json.0123abcd.partial").touch()

    cli("verify", "net.jedic")
    assert "resuming from the" in cli("tune", model).err
    assert files_here() == ["net.jedic", "net.onnx", "net.profile.json"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_timed_devices_are_tuned_to_within_five_percent(tmp_path, monkeypatch, seed):
    """The judge is the stand-ins' own table of times, and not the clock."""
    graph = convolutions(10, channels=256)
    monkeypatch.setattr(Timed, "truth", truth := Truth(graph, seed))
    options = {"target": TARGET.name, "backend": TIMED, "verify": False}
    best = tune(graph, output=tmp_path / "x.jedic", budget=1, **options).best
    assert truth.period(best.setting.split) < 1.05 * truth.best_period()


def test_batch_auto_is_tuned_within_the_latency(model, trials, tmp_path):
    trials(2)
    given = {"batch": "auto", "target": "cpu", "buffers": 2, "output": tmp_path / "a.jedic"}
    free = jedic.compile(model, **given).manifest
    with suppress(jedic.InputError):  # the measured latency may be over it
        tune(model, **given, max_latency=free.report.estimated_latency_ms / 2)
    (study,) = read_studies(tmp_path / "a.profile.json")
    assert study.trials[0].batch < free.batch
