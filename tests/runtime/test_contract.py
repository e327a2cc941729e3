import pytest

from tests.doubles.kernels import OnSimulatedGpu
from tests.runtime.chains import OnHost, name_of
from tests.runtime.contract import Contract, DeviceContract


class TestOnThreads(Contract):
    @pytest.fixture
    def backend(self):
        return name_of(OnHost)


class TestOnTheCudaDouble(DeviceContract):
    @pytest.fixture(params=["jetson", "workstation"])
    def backend(self, request, machines, monkeypatch):
        monkeypatch.setattr(OnSimulatedGpu, "gpu", getattr(machines, request.param)().gpu)
        return name_of(OnSimulatedGpu)
