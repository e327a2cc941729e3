"""Fixtures that turn this machine into a Jetson or a GPU workstation, for one test."""

import gc
import sys
import time
from typing import Any, NamedTuple

import pytest

from jedic.board import jetson as board
from tests.doubles.cuda import make_cuda
from tests.doubles.gpu import Gpu
from tests.doubles.nvrtc import make_driver, make_nvrtc
from tests.doubles.tensorrt import make_tensorrt

MODULES = {
    "xavier": "nvidia,p2972-0000\0nvidia,p2888-0001\0nvidia,tegra194\0",
    "orin": "nvidia,p3737-0000+p3701-0005\0nvidia,p3701-0005\0nvidia,tegra234\0",
    "orin-nano": "nvidia,p3768-0000+p3767-0005-super\0nvidia,p3767-0005\0nvidia,tegra234\0",
    "thor": "nvidia,p4071-0000+p3834-0008\0nvidia,tegra264\0",
}
# By TensorRT version: a module that has it, its L4T release, and the DLA cores that it can use.
JETPACKS = {
    "8.5.2.2": ("xavier", "35.4.1", 2),
    "8.6.2": ("orin", "36.3.0", 2),
    "10.3.0": ("orin", "36.4.3", 2),
    "10.16.2.10": ("orin", "39.2.0", 0),
    "11.4.1.5": ("orin", "39.2.2", 2),
}
BINDINGS = "cuda.bindings.runtime", "cuda.bindings.driver", "cuda.bindings.nvrtc"
OLD_BINDINGS = "cuda.cudart", "cuda.cuda", "cuda.nvrtc"
WITH_DLA = [version for version, (_, _, cores) in JETPACKS.items() if cores]


class Machine(NamedTuple):
    gpu: Gpu
    trt: Any  # its Controls, or None


class Machines:
    def __init__(self, root, monkeypatch):
        self.root, self._patch, self.gpus = root, monkeypatch, []
        monkeypatch.setattr(board, "ROOT", root)

    def jetson(self, version="10.3.0", module=None, dla_cores=None):
        usual, release, cores = JETPACKS[version]
        major, _, revision = release.partition(".")
        self.write("proc/device-tree/compatible", MODULES[module or usual])
        self.write("proc/device-tree/model", f"NVIDIA Jetson {module or usual}\0")
        self.write("etc/nv_tegra_release", f"# R{major} (release), REVISION: {revision}, GCID: 1\n")
        cores = cores if dla_cores is None else dla_cores
        machine = self._install(Gpu(integrated=True), version, cores, old_bindings=major == "35")
        machine.trt.xavier = (module or usual) == "xavier"
        return machine

    def workstation(self, version="10.16.2.10"):
        """`version` is TensorRT's, "rtx", or None for a GPU without either."""
        return self._install(Gpu(integrated=False), version, 0, old_bindings=version == "8.5.2.2")

    def laptop(self):
        for path in sorted(self.root.rglob("*"), reverse=True):
            path.unlink() if path.is_file() else path.rmdir()
        self.uninstall(*BINDINGS, *OLD_BINDINGS, "tensorrt", "tensorrt_rtx")

    def uninstall(self, *modules):
        for name in modules:
            self._patch.setitem(sys.modules, name, None)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def _install(self, gpu, version, dla_cores, old_bindings):
        self.gpus.append(gpu)
        self.uninstall(*BINDINGS, *OLD_BINDINGS, "tensorrt", "tensorrt_rtx")
        modules = make_cuda(gpu), make_driver(gpu), make_nvrtc()
        for name, module in zip(OLD_BINDINGS if old_bindings else BINDINGS, modules):
            self._patch.setitem(sys.modules, name, module)
        if version is None:
            return Machine(gpu, None)
        rtx = version == "rtx"
        module, controls = make_tensorrt(gpu, "1.7.1" if rtx else version, dla_cores, rtx)
        self._patch.setitem(sys.modules, module.__name__, module)
        return Machine(gpu, controls)


def eventually(condition, seconds=30):
    """Wait for what another thread does. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def machines(tmp_path_factory, monkeypatch):
    """Every test on a simulated GPU also shows that it caused no fault, and freed everything."""
    made = Machines(tmp_path_factory.mktemp("root"), monkeypatch)
    yield made
    for gpu in made.gpus:
        if gpu.leaks():
            gc.collect()  # an exception's frames may still hold a view of pinned memory
        assert gpu.take_faults() == ""
        assert gpu.leaks() == []


def on_a_jetson(root, version, work):
    """Do the work in a process of the doctor's, which no fixture reaches."""
    if root != board.ROOT:
        Machines(root, pytest.MonkeyPatch()).jetson(version)
    controls = sys.modules["tensorrt"]._controls
    result = work()
    controls.builds.clear()  # they hold the plans
    assert controls.gpu.take_faults() == ""
    return result
