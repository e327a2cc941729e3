"""tegrastats' lines, and a script in its place. No real board has been measured."""

import os
import random
import sys
import time

import pytest

from jedic.board.tegrastats import Power, recording
from tests.models.darknet.mutation import mutate

MEMORY = (
    "RAM 900/31000MB (lfb 70x4MB) SWAP 0/15000MB (cached 0MB) CPU [2%@1190,off] EMC_FREQ 9%@665"
)
XAVIER = (
    f"{MEMORY} GR3D_FREQ 40%@318 MTS fg 0% bg 0% GPU@37.5C "
    "GPU 4000/10 CPU 1000/20 SOC 900/30 CV 600/40 VDDRQ 500/50 SYS5V 2000/60"
)
XAVIER_NX = f"{MEMORY} GR3D_FREQ 62%@306 VDD_IN 5000/1 VDD_CPU_GPU_CV 700/1 VDD_SOC 1300/1"
ORIN = (
    f"01-02-2025 10:00:00 {MEMORY} GR3D_FREQ 99%@[1300,1300] NVDLA0 off gpu@37.75C   "
    "VDD_GPU_SOC 20000mW/1mW VDD_CPU_CV 3000mW/1mW VIN_SYS_5V0 5000mW/1mW NC 0mW/0mW "
    "VDDQ_VDD2_1V8AO 1500mW/1mW"
)
ORIN_NANO = f"{MEMORY} GR3D_FREQ 5% VDD_IN 7000mW/1mW/9mW VDD_SOC 1400mW/1mW/9mW"


@pytest.mark.parametrize(
    ("line", "watts", "load"),
    [
        (XAVIER, 9, 40),
        (XAVIER_NX, 5, 62),  # VDD_IN holds the other rails
        (ORIN, 28, 99),  # and VIN_SYS_5V0 the memory's
        (ORIN_NANO, 7, 5),
        (f"{MEMORY} GR3D_FREQ 3%", None, 3),
        ("Unknown command: --interval", None, None),
    ],
)
def test_each_boards_line(line, watts, load):
    power = Power([line + "\r\n"])
    assert (power.watts, power.gpu_percent) == (watts and pytest.approx(watts), load)


def test_means_are_of_the_present_readings_and_survive_a_cut_line():
    other = XAVIER.replace("GPU 4000", "GPU 6000").replace("40%", "70%")
    power = Power([XAVIER, "", other, other.replace("6000", "5000").split(" CPU 1000")[0]])
    assert (power.samples, power.watts, power.gpu_percent) == (3, pytest.approx(10), 60)


def test_damaged_lines_give_figures_in_range_or_none():
    rng = random.Random(0)
    for _ in range(1000):
        power = Power([mutate(rng.choice([XAVIER, XAVIER_NX, ORIN, ORIN_NANO]), rng)])
        assert 0 <= (power.watts or 0) < 1e5
        assert 0 <= (power.gpu_percent or 0) <= 100


@pytest.fixture
def tegrastats(tmp_path, monkeypatch):
    """Put a script first on the PATH. It notes its process and arguments beside itself."""
    script = tmp_path / "tools/tegrastats"
    script.parent.mkdir()
    script.write_text(
        f"#!{sys.executable} -S\nimport os, sys, time\n"
        "open(sys.argv[0] + '.seen', 'w').write(f'{os.getpid()} {sys.argv[1:]}')\n"
        f"while True:\n    print({ORIN!r}, flush=True)\n    time.sleep(0.01)\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    return script


def test_a_recording_replaces_the_log_and_ends_its_process(tegrastats, tmp_path):
    (tmp_path / "power.log").write_text(f"{ORIN} old\n")
    with recording(tmp_path / "power.log") as power:
        while power.samples < 3:
            time.sleep(0.01)
    assert (tmp_path / "power.log").read_text() == f"{ORIN}\n" * power.samples
    process, arguments = tegrastats.with_suffix(".seen").read_text().split(" ", 1)
    assert arguments == "['--interval', '100']"
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)
