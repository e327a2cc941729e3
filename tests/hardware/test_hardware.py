"""`make gpu-test`. Each part skips, with its reason, where its hardware is missing."""

import os

import pytest

from jedic.backends import Unavailable
from jedic.runtime.cuda.api import bindings, open_cuda
from jedic.runtime.machine import this_target
from jedic.runtime.tensorrt.library import TENSORRT, open_library
from tests.apps.region_cases import check_against_opencv
from tests.hardware import nvrtc
from tests.hardware.plans import DlaPlans, TensorRTPlans
from tests.hardware.trained import TrainedOnDla, TrainedOnGpu
from tests.runtime.chains import name_of
from tests.runtime.contract import DeviceContract

pytestmark = pytest.mark.gpu

USERS_CACHES = os.environ.get("XDG_CACHE_HOME", "")  # read before the suite moves them


@pytest.fixture(autouse=True)
def _users_caches(monkeypatch):
    """Kernel timings are most of a build, so share them with other runs and the benchmarks."""
    monkeypatch.setenv("XDG_CACHE_HOME", USERS_CACHES)


def need(part, opener, *arguments):
    try:
        return opener(*arguments)
    except Unavailable as absence:
        pytest.skip(f"needs {part}: {absence.message}")


def need_nvrtc():
    need("a CUDA GPU", open_cuda)
    try:
        bindings("nvrtc").nvrtcVersion()
    except (Unavailable, OSError, RuntimeError):
        pytest.skip("needs NVRTC, from the CUDA toolkit or: pip install nvidia-cuda-nvrtc")


class TestCudaDriver(DeviceContract):
    @pytest.fixture
    def backend(self):
        need_nvrtc()
        return name_of(nvrtc.OnRealGpu)


def test_the_region_kernel_matches_opencv():
    need_nvrtc()
    check_against_opencv(2000)


class TestTensorRT(TensorRTPlans, TrainedOnGpu):
    @pytest.fixture(autouse=True)
    def _machine(self):
        need("TensorRT on a GPU", open_cuda)
        if this_target().name != "rtx":
            need("TensorRT", open_library, TENSORRT)


class TestDla(DlaPlans, TrainedOnDla):
    @pytest.fixture(autouse=True)
    def _machine(self):
        if "dla0" not in this_target().devices:
            pytest.skip(f"needs a DLA: this machine's target is {this_target()}")
        need("a DLA", open_cuda)
        need("a DLA", open_library, TENSORRT)
