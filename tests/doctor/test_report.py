"""`jedic doctor --report`, and the process that it runs the probes in."""

import json
import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import pytest

from jedic import JedicError
from jedic.doctor import board_report, findings
from jedic.doctor.probes import timings
from jedic.doctor.probes.probe import Probe
from jedic.doctor.worker import ProbeProcess
from jedic.runtime.host import libraries
from tests.doubles.machines import on_a_jetson
from tools.published import read_cases


class InThisProcess:
    def run(self, work, seconds):
        return work()

    def close(self):
        pass


def fail(error):
    raise error


def probe(id, agrees=True, **more):
    return Probe("questions", id, partial(dict, agrees=agrees, **more))


@pytest.fixture
def doctor(machines, cli, monkeypatch):
    """Run the command with these probes. Return what it printed, and the report."""
    machines.jetson()
    monkeypatch.setattr(board_report, "ProbeProcess", InThisProcess)
    monkeypatch.setattr(findings, "_onnxruntime", findings._compiler)  # it starts a process

    def run(*probes, status=0):
        monkeypatch.setattr(board_report, "all_probes", lambda tensorrt: probes)
        outcome = cli("doctor", "--report", "board.json", status=status)
        return outcome.text, json.loads(Path("board.json").read_text())

    return run


def ids(entries):
    return [entry["id"] for entry in entries]


def test_a_probe_that_fails_or_hangs_is_noted_and_the_rest_run(doctor):
    crash = Probe("verdicts", "crash", partial(fail, JedicError("it crashed.")))
    hang = Probe("timings", "hang", partial(fail, TimeoutError()))

    text, found = doctor(crash, hang, probe("a"), probe("b", agrees=False))

    assert (ids(found["failures"]), ids(found["questions"])) == (["crash", "hang"], ["a", "b"])
    assert (found["machine"]["target"], found["machine"]["tensorrt"]) == ("orin", "10.3.0")
    assert "questions: 1 of 2 as predicted; not b" in text
    assert "hang failed: it had not ended after 300 seconds" in text


def test_a_run_that_time_or_the_user_ends_is_carried_on(doctor, monkeypatch):
    stop = Probe("questions", "b", partial(fail, KeyboardInterrupt()))
    _, found = doctor(probe("a", run=1), stop, probe("c"), status=130)
    assert found["not_run"] == ["b", "c"]

    monkeypatch.setattr(board_report, "SECONDS", 0)
    text, found = doctor(*(probe(id, run=2) for id in "abc"))
    assert "1 to go" in text

    _, found = doctor(*(probe(id, run=3) for id in "abc"))
    assert ([entry["run"] for entry in found["questions"]], found["not_run"]) == ([1, 2, 3], [])


def test_a_probe_that_the_deadline_cuts_short_has_not_failed(doctor):
    slow = Probe("timings", "slow", partial(fail, TimeoutError()), 2 * board_report.SECONDS)
    _, found = doctor(probe("a"), slow, probe("b"))
    assert (found["failures"], found["not_run"]) == ([], ["slow", "b"])


def test_results_of_another_power_mode_are_not_mixed_in(doctor, machines, monkeypatch):
    monkeypatch.setattr(board_report, "SECONDS", 0)
    doctor(probe("a"), probe("b"))
    machines.write("var/lib/nvpmodel/status", "pmode:0002")
    assert ids(doctor(probe("a"), probe("b"))[1]["questions"]) == ["a"]


def test_no_path_gets_into_the_report(doctor, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Given Family")
    reason = "y/Conv_node: no '/home/Given Family/x.so' or /mnt/given/plan (in I/O)"
    _, found = doctor(probe("a", found={"reason": reason}))
    assert found["questions"][0]["found"]["reason"] == "y/Conv_node: no 'PATH' or PATH (in I/O)"


def test_what_cannot_end_well_is_refused_at_once(doctor, machines, cli, monkeypatch):
    monkeypatch.setattr(board_report, "all_probes", lambda tensorrt: [Probe("", "a", pytest.fail)])
    Path("file").touch()
    assert "no plain file" in cli("doctor", "--report", ".", status=2).err
    assert "cannot write" in cli("doctor", "--report", "file/board.json", status=2).err

    machines.write("sys/devices/system/cpu/present", "0-11")
    machines.write("sys/devices/system/cpu/online", "0-7")
    monkeypatch.setattr(libraries, "onnxruntime_version", lambda: "1.23.2")
    assert "sudo nvpmodel -m" in cli("doctor", "--report", "board.json", status=1).err

    machines.laptop()
    assert "Run this on the board" in cli("doctor", "--report", "board.json", status=1).err
    assert not Path("board.json").exists()


def test_a_worker_serves_until_it_crashes_or_hangs():
    worker = ProbeProcess()
    first = worker.run(os.getpid, 60)
    assert worker.run(os.getpid, 60) == first != os.getpid()
    with pytest.raises(JedicError, match="crashed, with status 134"):
        worker.run(partial(os._exit, 134), 60)
    with pytest.raises(TimeoutError):
        worker.run(partial(time.sleep, 600), 0)
    assert multiprocessing.active_children() == []


@pytest.mark.slow
def test_the_whole_command_on_the_doubles(machines, cli, monkeypatch, tmp_path):
    machines.jetson()
    monkeypatch.setattr(timings, "NETWORKS", [timings.NETWORKS[0]._replace(size=64)])
    real = board_report.all_probes("10.3.0")
    probes = [x._replace(run=partial(on_a_jetson, machines.root, "10.3.0", x.run)) for x in real]
    broken = Probe("questions", "broken", partial(divmod, 1, 0))
    monkeypatch.setattr(board_report, "all_probes", lambda tensorrt: [broken, *probes])

    cli("doctor", "--report", "board.json")

    found = json.loads(text := Path("board.json").read_text())
    assert [x["reason"].split(":")[0] for x in found["failures"]] == [
        "unexpected ZeroDivisionError"
    ]
    assert [id for section in board_report.SECTIONS for id in ids(found[section])] == [
        x.id for x in real
    ]
    assert str(tmp_path.parent) not in text
    (tmp_path / "timings.json").write_text(json.dumps(found["timings"]))
    assert len(read_cases(tmp_path / "timings.json")) == 4
