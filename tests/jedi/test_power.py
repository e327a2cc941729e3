"""The power that a run of a JEDI file reports, from a script in tegrastats' place."""

import re
from pathlib import Path

import pytest

from jedic.apps import Outcome, Statistics
from jedic.board.tegrastats import Power
from tests.board.test_tegrastats import ORIN, XAVIER_NX, tegrastats  # noqa: F401
from tests.jedi.writing import write_config


def test_energy_is_power_times_time_over_the_frames_of_all_instances():
    outcome = Outcome([Statistics(frames=30), Statistics(frames=50)], 2.0, Power([XAVIER_NX]))
    assert outcome.joules_per_frame == 0.125
    assert "Power: 5.00 W (VDD_IN; mean of 1 readings), 0.125 J per frame" in outcome.lines()
    assert "GPU load: 62%" in outcome.lines()


@pytest.mark.usefixtures("tegrastats")
def test_even_a_short_run_reports_power(cli, shapes):
    out = cli("run", "-c", write_config(shapes), "-p", "power.log").out
    joules = float(re.search(r"Power: 28.00 W .*, (\S+) J per frame\nGPU load: 99%", out)[1])
    seconds = float(re.search(r"inference time: (\S+)", out)[1])
    assert joules == pytest.approx(28 * seconds / 8, rel=1e-3)
    assert Path("power.log").read_text().startswith(ORIN)


def test_without_tegrastats_the_run_goes_on(cli, shapes, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = cli("run", "-c", write_config(shapes), "-p", "power.log")
    assert "tegrastats, which comes with a Jetson, is not here" in outcome.err
    assert "8 images" in outcome.out
    assert "Power" not in outcome.out
