import pytest

from jedic.tuning import rig
from tests.search.graphs import convolutions
from tests.tuning.standins import TARGET, TIMED, Timed, Truth


@pytest.fixture
def model(tmp_path):
    """A tiny model, `net.onnx` in the folder in which `cli` runs."""
    convolutions(3, channels=8, size=8).save(tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.fixture
def trials(monkeypatch):
    """Make trials brief, and end the budget after a number of them instead of by the clock."""
    monkeypatch.setattr(rig, "_TRIAL_SECONDS", (0, 0))

    def allow(count):
        left = iter(range(count, 0, -1))
        monkeypatch.setattr(rig.Machine, "can_afford", lambda *_: bool(next(left, 0)))

    allow(4)
    return allow


@pytest.fixture
def board(monkeypatch, model):
    """The options for a board whose DLA is as fast as its GPU."""
    truth = Truth(convolutions(3, channels=8, size=8), 0)
    for ms in truth.ms.values():
        ms[:] = 1
    monkeypatch.setattr(Timed, "truth", truth)
    return "--target", TARGET.name, "--backend", TIMED, "--no-verify"
